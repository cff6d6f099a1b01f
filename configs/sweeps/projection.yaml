# Replay against gradient projection on the thesis's rotated MNIST, where the tasks share their classes.
base: ../constant.yaml
seeds: 5
set:
  data.replay: buffer
  data.buffer_size: 2000
  data.replay_ratio: 1
grid:
  model.method: [ER, AGEM]
