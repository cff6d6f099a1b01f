"""Timings for docs/performance.md. Run them with `make bench`, on an otherwise idle machine."""
