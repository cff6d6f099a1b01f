# A small CNN on rotated CIFAR-10, downloaded on first use.
model:
  network:
    class_path: stabgap_pl.SmallCNN
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.05, momentum: 0.9}
data:
  dataset: cifar10
eval:
  num_samples: 1000
