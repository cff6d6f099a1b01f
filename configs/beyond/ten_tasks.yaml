# Ten rotations from 0 to 160 degrees, with a batch that does not grow.
data:
  num_tasks: 10
  steps_per_task: 200
  grow_batch: false
