# A warm-up and then a cosine decay, in every task.
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.4}
  lr_scheduler:
    class_path: stabgap_pl.SequentialSchedule
    init_args:
      schedulers:
        - {class_path: torch.optim.lr_scheduler.LinearLR, init_args: {start_factor: 0.02, total_iters: 50}}
        - {class_path: torch.optim.lr_scheduler.CosineAnnealingLR, init_args: {T_max: 450}}
      milestones: [50]
