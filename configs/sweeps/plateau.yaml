# The thesis's IncreaseLROnPlateau grid: 3,200 settings, and the winner again on 20 fresh seeds.
base: ../plateau.yaml
seeds: 1
set:
  eval.resample: true
grid:
  model.lr_scheduler.init_args.min_lr: [0.001, 0.005, 0.01, 0.05]
  model.lr_scheduler.init_args.max_lr: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]
  model.lr_scheduler.init_args.factor: [1.1, 1.2, 1.3, 1.4, 1.5]
  model.lr_scheduler.init_args.patience: [5, 10, 15, 20]
  model.lr_scheduler.init_args.threshold: [1.0e-2, 1.0e-3, 1.0e-4, 1.0e-5]
rerun: {best: 1, seeds: 20}
