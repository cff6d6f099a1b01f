# One decay through all the tasks.
model:
  lr_scheduler:
    class_path: torch.optim.lr_scheduler.CosineAnnealingLR
    init_args: {T_max: 1500}
scheduler_reset:
  enabled: false
