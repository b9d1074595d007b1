"""Sharded checkpoints: a safetensors file per rank and one JSON index. docs/checkpoints.md defines the format."""
