# SGD with momentum, which carries over from task to task.
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.05, momentum: 0.9}
