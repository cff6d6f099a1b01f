# Two LRs again on other seeds, to tell a real difference from the thesis from one that seeds 0 to 9 share by chance.
base: ../constant.yaml
seeds: [20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39]
set:
  eval.resample: true
grid:
  model.optimizer.init_args.lr: [0.5, 0.9]
