# Almost no gap in the weights being trained, and no lag: the thesis's network, data, steps and batches.
# For tasks of another length, scale `steps`, `total_iters` and `milestones` with it.
seed_everything: 0
model:
  method:
    class_path: stabgap_pl.methods.Anchoring
    init_args:
      strength: 1.5
      steps: 400
      label_smoothing: 0.1
  optimizer:  # Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam" (ICLR 2025)
    class_path: pytorch_optimizer.SOAP
    init_args:
      lr: 0.0025
      betas: [0.85, 0.98]
      weight_decay: 0.1
      precondition_frequency: 5
  lr_scheduler:  # falls over the last 300 of each task's 500 steps
    class_path: stabgap_pl.SequentialSchedule
    init_args:
      schedulers:
        - {class_path: torch.optim.lr_scheduler.ConstantLR, init_args: {factor: 1.0}}
        - class_path: torch.optim.lr_scheduler.LinearLR
          init_args: {start_factor: 1.0, end_factor: 0.02, total_iters: 300}
      milestones: [200]
