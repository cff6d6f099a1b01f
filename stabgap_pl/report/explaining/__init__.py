"""`stabgap explain`: a figure and a reading for each of a run's probes."""
