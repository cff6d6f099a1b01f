"""Figures, tables and a page for any runs or sweeps, made from their files alone."""
