"""Many runs. This process imports torch only to count GPUs; the workers do the training."""
