# The method in mine.py against experience replay, on two rotations of MNIST.
seeds: 5
set:
  data.rotations: [0, 80]
  data.steps_per_task: 300
  data.replay: buffer
  eval.num_samples: 1000
grid:
  model.method: [stabgap_pl.methods.ER, mine.WarmUp]
