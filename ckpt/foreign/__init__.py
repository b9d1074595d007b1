"""Other projects' checkpoints, read and written one tensor at a time. Start at formats.py; see docs/convert.md."""
