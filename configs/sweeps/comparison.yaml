# The thesis's Table 1 and Figure 12: its best setting of each schedule.
seeds: 20
set:
  eval.resample: true
  eval.seen_only: false  # its figures show tasks before they arrive
grid:
  base: [../constant.yaml, ../cyclic.yaml, ../plateau.yaml]
