"""The measurement itself. It needs torch, but no training framework."""
