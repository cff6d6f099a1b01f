seed_everything: 0
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      lr: 0.3
      momentum: 0.85
      nesterov: true
  lr_scheduler:
    class_path: torch.optim.lr_scheduler.LinearLR
    init_args:
      start_factor: 0.02
      total_iters: 50
ema:
  decay: 0.99
