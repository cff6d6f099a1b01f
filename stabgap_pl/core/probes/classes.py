"""Who suffers?"""

from typing import Any

import torch
from torch import Tensor

from stabgap_pl.core.probes.base import Probe
from stabgap_pl.core.probes.moment import Moment
from stabgap_pl.core.trials import MASKED


class ClassesProbe(Probe):
    """Each class's curve, the curve with the logits masked to the task's classes, and the samples that flip.

    A task's classes are the labels that its samples have. A sample flips if it is right at the switch, and wrong
    where its task's accuracy is lowest. The arguments are those of `Probe`.
    """

    dense_steps = 30
    every_n_steps = 10
    at_lows = True

    def measure(self, now: Moment) -> None:
        if not now.steps_in_task:
            now.memory.clear()
        for task in now.tasks:
            samples, predictions, labels, _ = now.predictions(task)
            if not (predictions < torch.inf).all():
                continue
            has_logits, classes = predictions.ndim == 2, labels.unique()
            answers = predictions.argmax(1) if has_logits else predictions.long()
            is_right = answers == labels
            now.record(
                task=task,
                accuracy=percent(is_right),
                masked_accuracy=percent(classes[predictions[:, classes].argmax(1)] == labels) if has_logits else None,
                classes=len(classes),
                logits=(predictions > -MASKED).any(0).sum() if has_logits else None,
            )
            sizes, hits = (own.bincount(minlength=int(classes[-1]) + 1) for own in (labels, labels[is_right]))
            for label, size, right in zip(
                *(own.tolist() for own in (classes, sizes[classes], hits[classes])), strict=True
            ):
                now.record("by_class", task=task, label=label, accuracy=100 * right / size, samples=size)
            if task in now.old_tasks:
                _note_flips(now, task, torch.stack([torch.from_numpy(samples), labels, answers], 1))

    def task_ended(self, now: Moment) -> None:
        for task, kept in now.memory.items():
            for sample, label, answer in kept["flips"].tolist():
                now.record("flips", task=int(task), lowest_step=kept["step"], sample=sample, label=label, answer=answer)


def _note_flips(now: Moment, task: int, rows: Tensor) -> None:
    """`rows` has each sample's index, label and answer."""
    is_right = rows[:, 1] == rows[:, 2]
    kept: dict[str, Any] = now.memory.setdefault(str(task), {"was_right": is_right, "right": len(rows) + 1})
    if (right := int(is_right.sum())) < kept["right"]:
        kept.update(right=right, step=now.step, flips=rows[kept["was_right"] & ~is_right])


def percent(is_right: Tensor) -> float:
    return 100 * int(is_right.sum()) / len(is_right)
