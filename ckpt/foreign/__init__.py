"""Other projects' checkpoints, read and written one tensor at a time. Start at source.py; see docs/convert.md."""
