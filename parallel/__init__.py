"""How one training step is spread over ranks. Start with grid.py, then collectives.py, then any axis."""
