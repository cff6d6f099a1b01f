"""Adaptive runs against their exact twins. The rule's constants were chosen on none of these kinds."""

from pathlib import Path

import numpy as np

from benchmarks.measuring import CONFIGS
from stabgap_pl import load
from stabgap_pl.cli.main import main
from stabgap_pl.storage.runs import read_metrics

_SPLIT = "--data.task_type=class_split --data.num_tasks=5 --data.steps_per_task=80 --data.replay=buffer"
_SLOWER = "--model.optimizer.lr=0.05"
KINDS = {
    "Adam": f"-c {CONFIGS}/beyond/adam.yaml",
    "momentum": f"-c {CONFIGS}/beyond/momentum.yaml",
    "cyclic LR": f"-c {CONFIGS}/cyclic.yaml",
    "permuted tasks": f"-c {CONFIGS}/beyond/permuted.yaml",
    "Fashion-MNIST": f"-c {CONFIGS}/beyond/fashion_mnist.yaml",
    "LR 0.02, almost no gap": "--model.optimizer.lr=0.02 --data.rotations=[0,10,20]",
    "500 samples": "--eval.num_samples=500",
    "De Lange's Split-MNIST": (
        f"-c {CONFIGS}/papers/delange_split_mnist.yaml --eval.resample=false --data.epochs_per_task=2"
    ),
    "DER++, split": f"{_SPLIT} {_SLOWER} --model.method=DERpp",
    "ER-ACE, split": f"{_SPLIT} {_SLOWER} --model.method=ERACE",
    "A-GEM": f"--data.replay=buffer {_SLOWER} --model.method=AGEM",
    "LwF": f"--data.replay=none {_SLOWER} --model.method=LwF",
    "EWC, task-incremental": f"{_SPLIT} --data.replay=none {_SLOWER} --model.method=EWC --eval.task_incremental=true",
    "CNN with pooling": "--model.network=benchmarks.loops.PoolingCNN --model.optimizer.lr=0.1 --eval.num_samples=1000",
    "thin ResNet, split Fashion-MNIST": (
        f"-c {CONFIGS}/beyond/resnet_split_fashion.yaml --model.network.base_channels=4 --data.steps_per_task=50 "
        "--eval.every_n_steps=1 --eval.num_samples=500 --gap.window=null"
    ),
}


def compare(kind, seed):
    """The forward share, the errors of the curves, heights and recovery times, and the error that the run reported."""
    runs = []
    for adaptive in ("false", "true"):
        folder = Path(f"{[*KINDS].index(kind)}-{seed}-{adaptive}")
        length = [] if "split" in KINDS[kind] else ["--data.steps_per_task=200"]
        common = [f"--seed_everything={seed}", "--threads=1", f"--trainer.default_root_dir={folder}", *length]
        if main(["fit", *KINDS[kind].split(), *common, f"--eval.adaptive={adaptive}"]) != 0:
            raise RuntimeError("fit failed")
        runs.append(load(folder))
    exact, estimated = runs
    errors, metrics = np.abs(exact.curves.score - estimated.curves.score), read_metrics(Path(estimated.runs.run[0]))
    times = [run.gaps.filter(regex="^recovery").fillna(-1).to_numpy().ravel() for run in runs]
    return {
        "share": metrics["forward_share"],
        "mean": float(errors.mean()),
        "worst": float(errors.max()),
        "reported": metrics["adaptive"]["mean_error"],
        "heights": np.abs(exact.gaps.height - estimated.gaps.height).tolist(),
        "times": (times[0] == times[1]).tolist(),
    }
