"""The `stabgap` command."""
