# One to two minutes on two cores: four LRs, two seeds and shorter tasks.
base: ../constant.yaml
seeds: 2
set:
  data.steps_per_task: 300
grid:
  model.optimizer.init_args.lr: [0.05, 0.1, 0.2, 0.4]
