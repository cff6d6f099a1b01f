# Weight averaging beside the baseline, and with each of its two ingredients alone, on seeds that were not tuned on.
seeds: [100, 101, 102, 103, 104, 105, 106, 107, 108, 109]
set:
  eval.record_raw: false
grid:
  - base: [../ema.yaml, ../constant.yaml, ../beyond/ema_plain_sgd.yaml]
  - base: [../ema.yaml]
    ema.decay: [null]
