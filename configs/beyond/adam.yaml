# Adam, with its moment estimates forgotten at each switch.
model:
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 0.001}
scheduler_reset:
  optimizer_state: true
