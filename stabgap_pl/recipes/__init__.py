"""The shipped classifier, networks and LR schedules."""
