# Four set-ups with all five probes. For each one's page: stabgap explain DIR/PART
seeds: 3
set: {eval.probes: all}
parts:
  constant: {base: ../constant.yaml}
  cyclic: {base: ../cyclic.yaml}
  split_mnist: {base: ../papers/delange_split_mnist.yaml}
  no_gap: {base: ../no_gap.yaml}
