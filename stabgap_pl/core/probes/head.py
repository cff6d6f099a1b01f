"""Is it the head or the features? Łapacz et al. (2024) asked this."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from stabgap_pl.core.observers import Predicted, joined
from stabgap_pl.core.probes.base import Probe
from stabgap_pl.core.probes.classes import percent
from stabgap_pl.core.probes.moment import Moment
from stabgap_pl.errors import InputError

_NAME_THE_LAYER = 'Name the module whose output is the features, as in HeadProbe(layer="backbone")'


class HeadProbe(Probe):
    """The accuracy of a nearest-class-mean classifier on the features, beside the real head's.

    Each task has a mean for each of its classes, from the features as they are now. No sample is in the mean that
    it is compared with.

    Args:
        layer: The name of the module whose output is the features. Default: they are the last layer's input.
        **kwargs: Those of `Probe`.
    """

    at_lows = True

    def __init__(self, layer: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer = layer

    def measure(self, now: Moment) -> None:
        found, layers = {}, {}
        for task in now.tasks:
            batches, names = zip(*self._features(now, task), strict=True)
            found[task], layers[task] = joined([*batches]), names[0]
        if not all(one.predictions.isfinite().all() for one in found.values()):
            return
        means = {task: _class_means(one.predictions, one.targets) for task, one in found.items()}
        for task, (_, features, labels, _) in found.items():
            distances = {other: torch.cdist(features, centres) for other, (_, centres) in means.items()}
            distances[task] = _without_own_part(distances[task], labels)
            nearest = torch.cat([classes for classes, _ in means.values()])[
                torch.cat([*distances.values()], 1).argmin(1)
            ]
            scored = now.predictions(task)
            answers = scored.predictions.argmax(1) if scored.predictions.ndim == 2 else scored.predictions
            now.record(
                task=task,
                head_accuracy=percent(answers == scored.targets),
                class_mean_accuracy=percent(nearest == labels),
                class_mean_accuracy_in_task=percent(means[task][0][distances[task].argmin(1)] == labels),
                features=layers[task],
            )

    def _features(self, now: Moment, task: int) -> Iterator[tuple[Predicted, str]]:
        """Each batch with its features in place of its predictions, and where they are from."""
        last: list[Any] = []  # the name, the inputs and the output of the last watched module that has run
        with ExitStack() as hooks:
            for name, module in self._watched(now.model).items():

                def keep(_: nn.Module, inputs: Any, output: Any, name: str = name) -> None:
                    last[:] = name, inputs, output.clone() if self.layer and isinstance(output, Tensor) else output

                hooks.enter_context(module.register_forward_hook(keep))
            for batch in now.forward(task):
                features, source = self._features_in(batch, *last or ("", (), None))
                yield now.counted(task, batch, features.flatten(1).double()), source
                last.clear()

    def _watched(self, model: nn.Module) -> dict[str, nn.Module]:
        modules = dict(model.named_modules())
        if self.layer is None:
            return {name: module for name, module in modules.items() if _is_a_layer(module)}
        if self.layer not in modules:
            raise InputError(f"the model has no module {self.layer!r}; its last are {', '.join([*modules][-6:])}")
        return {self.layer: modules[self.layer]}

    def _features_in(self, batch: Predicted, name: str, inputs: Any, output: Any) -> tuple[Tensor, str]:
        features = output if self.layer else next(iter(inputs), None)
        if not (isinstance(features, Tensor) and features.ndim > 1 and len(features) == len(batch.positions)):
            raise InputError(f"{self.layer or 'the last layer'} has no features for each sample. {_NAME_THE_LAYER}")
        if self.layer:
            return features, f"output of {name}"
        has_logits = all(isinstance(one, Tensor) and one.ndim > 1 for one in (output, batch.predictions))
        if not has_logits or output[0].numel() > batch.predictions.shape[1]:
            raise InputError(f"the last layer to run, {name}, does not give the logits. {_NAME_THE_LAYER}")
        return features, f"input of {name or 'the model'}"


def _is_a_layer(module: nn.Module) -> bool:
    """Whether it has weights, and no part that has any. The parts of a parametrized layer only compute its weights."""
    parts = (part for name, part in module.named_children() if name != "parametrizations")
    return any(True for _ in module.parameters()) and not any(True for part in parts for _ in part.parameters())


def _class_means(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    classes, members, sizes = labels.unique(return_inverse=True, return_counts=True)
    return classes, features.new_zeros(len(classes), features.shape[1]).index_add_(0, members, features) / sizes[
        :, None
    ]


def _without_own_part(distances: Tensor, labels: Tensor) -> Tensor:
    """Without a sample, the mean of its class of n lies n / (n - 1) times as far from it.

    >>> _without_own_part(torch.tensor([[1.0, 5.0], [1.0, 3.0], [4.0, 0.0]]), torch.tensor([0, 0, 1])).tolist()
    [[2.0, 5.0], [2.0, 3.0], [4.0, inf]]
    """
    _, members, sizes = labels.unique(return_inverse=True, return_counts=True)
    own, size = distances.gather(1, members[:, None]), sizes[members, None]
    return distances.scatter(1, members[:, None], (own * size / (size - 1)).where(size > 1, torch.inf))
