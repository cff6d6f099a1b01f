"""Figures. Each function takes numbers and an axis; none computes a metric."""
