# An Optuna search for the averaged model's schedule, momentum and decay, scored on held-out training images.
base: ../ema.yaml
seeds: 1
set:
  eval.num_samples: null  # all 6,000 held-out images, since the differences are small
  eval.every_n_steps: 10
rank_by: objective
search:
  trials: 70
  ranges:
    model.optimizer.init_args.lr: {low: 0.1, high: 0.9, log: true}
    model.optimizer.init_args.momentum: {low: 0.7, high: 0.96}
    model.optimizer.init_args.weight_decay: {low: 1.0e-5, high: 5.0e-4, log: true}
    ema.decay: {low: 0.975, high: 0.995}
    model.lr_scheduler:
      - {class_path: torch.optim.lr_scheduler.LinearLR, init_args: {start_factor: 0.02, total_iters: 50}}
      - {class_path: torch.optim.lr_scheduler.LinearLR, init_args: {start_factor: 0.02, total_iters: 200}}
      - class_path: stabgap_pl.SequentialSchedule
        init_args:
          schedulers:
            - {class_path: torch.optim.lr_scheduler.LinearLR, init_args: {start_factor: 0.02, total_iters: 50}}
            - {class_path: torch.optim.lr_scheduler.CosineAnnealingLR, init_args: {T_max: 600}}
          milestones: [50]
      - class_path: stabgap_pl.SequentialSchedule
        init_args:
          schedulers:
            - {class_path: torch.optim.lr_scheduler.LinearLR, init_args: {start_factor: 0.02, total_iters: 150}}
            - {class_path: torch.optim.lr_scheduler.CosineAnnealingLR, init_args: {T_max: 500}}
          milestones: [150]
