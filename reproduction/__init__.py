"""The comparison of stabgap's runs with the thesis's tables."""
