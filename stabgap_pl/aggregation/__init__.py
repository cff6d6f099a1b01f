"""Runs grouped by setting, and statistics across their seeds."""
