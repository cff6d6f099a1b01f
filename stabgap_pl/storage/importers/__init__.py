"""Curves from a run folder or from other tools, brought into the convention of the metrics."""
