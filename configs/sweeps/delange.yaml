# De Lange et al.'s claims: replay has a gap, projecting the gradient does not remove it, and sparse evaluation hides it.
base: ../papers/delange_split_mnist.yaml
seeds: 5
grid:
  - eval.every_n_steps: [1, 10, 100]
  - model.method: [stabgap_pl.methods.AGEM]
