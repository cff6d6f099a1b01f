# No replay against replay of half of the first task's images.
base: config.yaml
seeds: 5
grid:
  data.init_args.replayed: [0, 0.5]
