"""Task streams for the shipped experiment."""
