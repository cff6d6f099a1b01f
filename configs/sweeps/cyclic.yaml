# The thesis's CyclicLR grid: 1,200 settings, and the winner again on 20 fresh seeds.
base: ../cyclic.yaml
seeds: 1
set:
  eval.resample: true
  gap.window: 100  # as the thesis measured this schedule
grid:
  - model.lr_scheduler.init_args.mode: [triangular, triangular2]
    model.lr_scheduler.init_args.base_lr: &base_lrs [0.001, 0.005, 0.01, 0.05]
    model.lr_scheduler.init_args.max_lr: &max_lrs [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]
    model.lr_scheduler.init_args.step_size_up: &steps [250, 125, 100, 50, 1]
  - model.lr_scheduler.init_args.mode: [exp_range]
    model.lr_scheduler.init_args.base_lr: *base_lrs
    model.lr_scheduler.init_args.max_lr: *max_lrs
    model.lr_scheduler.init_args.step_size_up: *steps
    model.lr_scheduler.init_args.gamma: [0.9999, 0.9995, 0.99, 0.98]
rerun: {best: 1, seeds: 20}
