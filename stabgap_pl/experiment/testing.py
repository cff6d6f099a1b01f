"""`stabgap test`: a checkpoint's accuracy on every task's whole test set."""

import warnings
from statistics import fmean

from stabgap_pl.errors import InputError
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.experiment.preflight import check_network
from stabgap_pl.report.table import Table


def score_checkpoint(args: list[str]) -> int:
    experiment = Experiment("test", args)
    saved, data = experiment.saved_run, experiment.datamodule
    if saved is None:
        raise InputError("stabgap test needs --ckpt_path, such as lightning_logs/version_0/checkpoints/last.ckpt.")
    saved.refuse_changes(experiment.settings, ("model.network", "ema.", "data.dataset", "data.image_size"))
    check_network(experiment)
    with warnings.catch_warnings():
        # The data is in memory, and the training callbacks are left out on purpose.
        for message in (".*does not have many workers", "Be aware that when using `ckpt_path`", ".*LeafSpec"):
            warnings.filterwarnings("ignore", message)
        results = experiment.trainer.test(experiment.model, datamodule=data, ckpt_path=saved.path, verbose=False)
    accuracies = [results[index][f"test_accuracy/task_{index + 1}"] for index in range(len(results))]
    rows = [
        [f"task_{task}", description, f"{accuracy:.2f}"]
        for task, (description, accuracy) in enumerate(zip(data.describe_tasks(), accuracies, strict=True), 1)
    ]
    weights = "weights" if experiment.average.decay is None else "averaged weights"
    print(f"The {weights} after {saved.step} steps, on each task's whole test set:\n")
    print(Table(["task", "images", "accuracy"], [*rows, ["mean", "", f"{fmean(accuracies):.2f}"]]).as_text())
    return 0
