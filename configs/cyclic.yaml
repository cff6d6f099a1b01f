# The thesis's best cyclic schedule: one triangle in each task.
seed_everything: 0
model:
  network:
    class_path: stabgap_pl.MLP
    init_args:
      hidden_sizes: [400, 400]
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      lr: 0.05  # the scheduler replaces it
  lr_scheduler:
    class_path: torch.optim.lr_scheduler.CyclicLR
    init_args:
      base_lr: 0.05
      max_lr: 0.8
      step_size_up: 250
      mode: triangular2
      cycle_momentum: false  # torch's default would turn plain SGD into SGD with momentum
data:
  rotations: [0, 80, 160]
  steps_per_task: 500
  batch_size: 128  # for each task seen so far
eval:
  num_samples: 2000
  resample: false  # true draws new test images at every step, as the thesis did
  every_n_steps: 1
gap:
  window: null  # the whole task; the thesis used 100 for this schedule, which leaves out the fall at the LR's peak
