# The field's usual network on Split Fashion-MNIST, with replay. Only the steps after a switch are all evaluated.
model:
  network: stabgap_pl.SlimResNet18
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      lr: 0.05
data:
  dataset: fashion_mnist
  task_type: class_split
  num_tasks: 5
  steps_per_task: 200
  normalize: true
  batch_size: 32
  replay: buffer
  replay_ratio: 1
  buffer_type: class_balanced
eval:
  num_samples: 250
  seen_only: true
  every_n_steps: 20
  dense_steps: 30
gap:
  window: 30
