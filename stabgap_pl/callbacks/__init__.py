"""Callbacks for any Lightning model. They know nothing of the shipped module and data."""
