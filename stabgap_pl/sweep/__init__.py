"""Many runs. Only the workers import torch."""
