# Two new digits in each task, with one output layer for all.
data:
  task_type: class_split
  num_tasks: 5
  steps_per_task: 200
