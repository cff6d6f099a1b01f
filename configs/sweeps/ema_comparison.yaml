# Weight averaging under the thesis's resampled evaluation and on a fixed subset, on seeds that were not tuned on.
base: ../ema.yaml
seeds: [100, 101, 102, 103, 104, 105, 106, 107, 108, 109, 110, 111, 112, 113, 114, 115, 116, 117, 118, 119]
grid:
  eval.resample: [true, false]
