# Calls main() in train.py for each setting and seed. The keys are the script's own.
function: train.main
seeds: 5
set:
  lr: 0.1
  images: 10000
grid:
  momentum: [0, 0.8]
