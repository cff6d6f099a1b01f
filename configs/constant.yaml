# The thesis's baseline: plain SGD at its best constant LR.
seed_everything: 0
model:
  network:
    class_path: stabgap_pl.MLP
    init_args:
      hidden_sizes: [400, 400]
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      lr: 0.2
  lr_scheduler: null
data:
  rotations: [0, 80, 160]
  steps_per_task: 500
  batch_size: 128  # for each task seen so far
eval:
  num_samples: 2000
  resample: false  # true draws new test images at every step, as the thesis did
  every_n_steps: 1
gap:
  window: null  # the whole task
