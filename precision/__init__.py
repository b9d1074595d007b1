"""Which numbers are held in which format, and how the weights are updated without losing digits."""
