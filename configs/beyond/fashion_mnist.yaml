# Rotated Fashion-MNIST, downloaded on first use.
data:
  dataset: fashion_mnist
