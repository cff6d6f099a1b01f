# Weight averaging without momentum or warm-up, beside the curves of the weights being trained.
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.6}
ema:
  decay: 0.99
eval:
  record_raw: true
