# The thesis's study of constant LRs: 15 settings.
base: ../constant.yaml
seeds: 20
set:
  eval.resample: true
  eval.seen_only: false  # its figures show tasks before they arrive
grid:
  - model.optimizer.init_args.lr: [0.001, 0.005, 0.01]
    data.steps_per_task: [2500]
  - model.optimizer.init_args.lr: [0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.5]
