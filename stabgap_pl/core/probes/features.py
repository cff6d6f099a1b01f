"""Finding a classifier's features: what its head is given, or what a named module returns."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from stabgap_pl.core.observers import Predicted, joined
from stabgap_pl.core.probes.moment import Moment
from stabgap_pl.core.trials import MASKED
from stabgap_pl.errors import InputError

_NAME_THE_LAYER = 'Name the module whose output is the features, as in HeadProbe(layer="backbone")'

_Calls = dict[str, tuple[Any, Any]]  # each module's input and output, in the order in which they ran


def output_of(now: Moment, task: int, name: str) -> Predicted:
    """The task's samples, with the module's output in place of their predictions."""
    modules = dict(now.model.named_modules())
    if name not in modules:
        raise InputError(f"the model has no module {name!r}; its last are {', '.join([*modules][-6:])}")
    passes = _passes(now, task, {name: modules[name]})
    return joined([_with_features(now, task, batch, calls.get(name, (None, None))[1]) for batch, calls in passes])


def input_of_head(now: Moment, task: int, known: str | None) -> tuple[Predicted, str]:
    """Likewise for the input of the layer that gives the logits, and its name.

    A `known` head stands unless a task begins and another fits, since training may bend the logits that follow it.
    """
    layers = {name: module for name, module in now.model.named_modules() if _is_a_layer(module)}
    batches, head = [], None
    for batch, calls in _passes(now, task, layers):
        if head is None:
            fitting = (name for name in reversed(calls) if _gives(calls[name][1], batch.predictions))
            is_known = known in calls
            head = known if is_known and now.steps_in_task else next(fitting, known if is_known else None)
        if head is None or head not in calls:
            raise InputError(f"no layer is seen to give the logits. {_NAME_THE_LAYER}")
        batches.append(_with_features(now, task, batch, calls[head][0]))
    assert head is not None
    return joined(batches), head


def _passes(now: Moment, task: int, watched: dict[str, nn.Module]) -> Iterator[tuple[Predicted, _Calls]]:
    calls: _Calls = {}
    with ExitStack() as hooks:
        for name, module in watched.items():

            def keep(_: nn.Module, inputs: Any, output: Any, name: str = name) -> None:
                is_needed = isinstance(output, Tensor) and (len(watched) == 1 or output.ndim == 2)
                calls[name] = next(iter(inputs), None), output.clone() if is_needed else output  # it may be edited

            hooks.enter_context(module.register_forward_hook(keep))
        for batch in now.forward(task):
            yield batch, calls
            calls.clear()


def _with_features(now: Moment, task: int, batch: Predicted, features: Any) -> Predicted:
    if not (isinstance(features, Tensor) and features.ndim > 1 and len(features) == len(batch.positions)):
        raise InputError(f"the layer has no features for each sample. {_NAME_THE_LAYER}")
    return now.counted(task, batch, features.flatten(1).cpu().double())


def _is_a_layer(module: nn.Module) -> bool:
    """Whether it has a matrix of weights, and no part with weights but those that compute its own."""
    parts = (part for name, part in module.named_children() if name != "parametrizations")
    has_matrix = any(weights.ndim > 1 for weights in module.parameters())
    return has_matrix and not any(True for part in parts for _ in part.parameters())


def _gives(output: Any, logits: Any) -> bool:
    """Whether some adjacent logits rise and fall from class to class as `output` does, for every sample.

    That holds through a softmax, a temperature, a mask and the joining of several heads.
    """
    if not all(isinstance(one, Tensor) and one.ndim > 1 and len(one) == len(logits) for one in (logits, output)):
        return False
    own = output.flatten(1).diff().sign()
    theirs = logits.diff().sign().where((logits[:, 1:] > -MASKED) & (logits[:, :-1] > -MASKED), 0)
    starts = range(theirs.shape[1] - own.shape[1] + 1) if own.shape[1] else ()
    return any(not (own * theirs[:, start : start + own.shape[1]] < 0).any() for start in starts)
