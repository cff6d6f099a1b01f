# The thesis's best setting of IncreaseLROnPlateau: the LR rises whenever the training loss stalls.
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
    class_path: stabgap_pl.IncreaseLROnPlateau
    init_args:
      min_lr: 0.05
      max_lr: 0.9
      factor: 1.5
      patience: 5
      threshold: 1.0e-5
      mode: min
  monitor: train_loss  # or accuracy/current_task, with mode: max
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
