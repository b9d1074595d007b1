"""Triton kernels for what happens between the matmuls. None is needed to understand the model. Start with fused.py."""
