"""The arithmetic of the stability gap, as pure NumPy functions."""
