# Almost no gap: the thesis's network and data, evaluated through a moving average of the weights
# (Soutif-Cormerais, Carta and van de Weijer, CoLLAs 2023). Chosen with sweeps/ema_search.yaml.
seed_everything: 0
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      lr: 0.31
      momentum: 0.86
      nesterov: true
      weight_decay: 1.0e-4
  lr_scheduler:  # 50 steps of warm-up in each task
    class_path: torch.optim.lr_scheduler.LinearLR
    init_args:
      start_factor: 0.02
      total_iters: 50
ema:
  decay: 0.99
eval:
  record_raw: false  # true also records the weights being trained, which still have the gap
