"""`stabgap test`: a checkpoint's accuracy on every task's whole test set."""

import warnings
from statistics import fmean

from lightning.pytorch import LightningModule

from stabgap_pl.errors import InputError
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.experiment.preflight import check_network
from stabgap_pl.recipes.classifier import Classifier
from stabgap_pl.report.table import Table

# The weights mean nothing under other values of these.
_KEPT = (
    "model.network",
    "model.class_path",
    "ema.",
    "data.dataset",
    "data.image_size",
    "data.normalize",
    "data.shuffle_classes",
)


def score_checkpoint(args: list[str]) -> int:
    experiment = Experiment("test", args)
    saved, classifier, stream = experiment.saved_run, experiment.classifier, experiment.stream
    if saved is None:
        raise InputError("stabgap test needs --ckpt_path, such as lightning_logs/version_0/checkpoints/last.ckpt.")
    is_shuffled = stream is not None and stream.shuffle_classes
    saved.refuse_changes(experiment.settings, (*_KEPT, "seed_everything") if is_shuffled else _KEPT)
    check_network(experiment)
    if type(experiment.model).test_step is LightningModule.test_step:
        raise InputError(f"stabgap test runs your module's test_step, which {type(experiment.model).__name__} lacks.")
    if classifier is not None and (classes := experiment.evaluation.options.task_incremental):
        classifier.task_classes = getattr(experiment.datamodule, "task_classes", None) if classes is True else classes
    is_ours = stream is not None and type(experiment.model).test_step is Classifier.test_step
    with warnings.catch_warnings():
        # The data is in memory, and the training callbacks are left out on purpose.
        for message in (".*does not have many workers", "Be aware that when using `ckpt_path`", ".*LeafSpec"):
            warnings.filterwarnings("ignore", message)
        results = experiment.trainer.test(
            experiment.model, datamodule=experiment.datamodule, ckpt_path=saved.path, verbose=not is_ours
        )
    if is_ours and stream is not None:
        accuracies = [results[index][f"test_accuracy/task_{index + 1}"] for index in range(len(results))]
        weights = "weights" if experiment.average.decay is None else "averaged weights"
        print(f"The {weights} after {saved.step} steps, on each task's whole test set:\n")
        print(_table(stream.describe_tasks(), accuracies).as_text())
    return 0


def _table(descriptions: list[str], accuracies: list[float]) -> Table:
    rows = [
        [f"task_{task}", description, f"{accuracy:.2f}"]
        for task, (description, accuracy) in enumerate(zip(descriptions, accuracies, strict=True), 1)
    ]
    return Table(["task", "images", "accuracy"], [*rows, ["mean", "", f"{fmean(accuracies):.2f}"]])
