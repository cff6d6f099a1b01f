# Each task after the first shuffles the pixels in its own way.
data:
  task_type: permuted
