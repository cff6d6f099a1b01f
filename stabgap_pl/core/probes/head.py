"""Is it the head or the features? Łapacz et al. (2024) asked this."""

from typing import Any

import torch
from torch import Tensor

from stabgap_pl.core.observers import Predicted
from stabgap_pl.core.probes.base import Probe
from stabgap_pl.core.probes.classes import percent
from stabgap_pl.core.probes.features import input_of_head, output_of
from stabgap_pl.core.probes.moment import Moment
from stabgap_pl.core.trials import MASKED


class HeadProbe(Probe):
    """The accuracy of a nearest-class-mean classifier on the features, beside the real head's.

    Each task has a mean for each of its classes, from the features as they are now. No sample is in the mean that
    it is compared with.

    Args:
        layer: Names the module whose output is the features. Default: the input of the layer that gives the logits.
        **kwargs: Those of `Probe`.
    """

    at_lows = True

    def __init__(self, layer: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer = layer

    def measure(self, now: Moment) -> None:
        found = {task: self._features(now, task) for task in now.tasks}
        if not all(batch.predictions.isfinite().all() for batch, _ in found.values()):
            return
        means = {task: _class_means(batch.predictions, batch.targets) for task, (batch, _) in found.items()}
        classes, scored = torch.cat([own for own, _ in means.values()]), {task: now.predictions(task) for task in found}
        # A model is told its task if the tasks differ in their head, or in the classes that are masked.
        heads = {
            (source, *(scored[task].predictions[0] < -MASKED).flatten().tolist()) for task, (_, source) in found.items()
        }
        for task, ((_, features, labels, _), source) in found.items():
            distances = {other: torch.cdist(features, centres) for other, (_, centres) in means.items()}
            distances[task] = _without_own_part(distances[task], labels)
            answers = scored[task].predictions
            now.record(
                task=task,
                head_accuracy=percent((answers.argmax(1) if answers.ndim == 2 else answers) == scored[task].targets),
                class_mean_accuracy=percent(classes[torch.cat([*distances.values()], 1).argmin(1)] == labels),
                class_mean_accuracy_in_task=percent(means[task][0][distances[task].argmin(1)] == labels),
                features=source,
                knows_task=len(heads) > 1,
            )

    def _features(self, now: Moment, task: int) -> tuple[Predicted, str]:
        """Also where they are from."""
        if self.layer is not None:
            return output_of(now, task, self.layer), f"output of {self.layer}"
        known = now.memory.get(str(task), next(reversed(now.memory.values()), None))
        batch, now.memory[str(task)] = input_of_head(now, task, known)
        return batch, f"input of {now.memory[str(task)] or 'the model'}"


def _class_means(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    classes, members, sizes = labels.unique(return_inverse=True, return_counts=True)
    sums = features.new_zeros(len(classes), features.shape[1]).index_add_(0, members, features)
    return classes, sums / sizes[:, None]


def _without_own_part(distances: Tensor, labels: Tensor) -> Tensor:
    """Without a sample, the mean of its class of n lies n / (n - 1) times as far from it.

    >>> _without_own_part(torch.tensor([[1.0, 5.0], [1.0, 3.0], [4.0, 0.0]]), torch.tensor([0, 0, 1])).tolist()
    [[2.0, 5.0], [2.0, 3.0], [4.0, inf]]
    """
    _, members, sizes = labels.unique(return_inverse=True, return_counts=True)
    own, size = distances.gather(1, members[:, None]), sizes[members, None]
    return distances.scatter(1, members[:, None], (own * size / (size - 1)).where(size > 1, torch.inf))
