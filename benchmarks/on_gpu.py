"""Steps on a CUDA device, one job after the other in one process."""

import torch

from benchmarks import baselines, loops, subjects


def steps(device="cuda"):
    """The device's name, and each job's seconds a step: by hand, exact and adaptive."""
    found = []
    for network, length in (("PoolingCNN", 300), ("SlimResNet18", 150)):
        loops.plain(network=network, how="by hand", steps=9, device=device)  # loads the kernels
        ways = ("by hand", "exact", "adaptive")
        found.append((network, [loops.plain(network=network, how=how, steps=length, device=device) for how in ways]))
    by_hand = baselines.hand_written_loop(1500, device=device)
    # Last, since `fit` leaves torch's deterministic kernels switched on.
    fits = [subjects.fit(1500, args=[f"--eval.adaptive={is_on}"], device=device) for is_on in ("false", "true")]
    return torch.cuda.get_device_name(), [*found, ("The default run", [by_hand, *fits])]
