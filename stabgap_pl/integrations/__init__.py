"""Adapters that translate a training framework's hooks into calls on the core."""
