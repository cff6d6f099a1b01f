"""Many runs of the MLP with plain SGD as one stacked model, for GPUs, where one small run is all kernel launches."""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, stack_module_state, vmap
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stabgap_pl.core.eval_sets import Sampling
from stabgap_pl.core.evaluator import Evaluator
from stabgap_pl.core.host import Host, ScalarLog
from stabgap_pl.core.model_state import are_finite
from stabgap_pl.core.monitor import GapMonitor
from stabgap_pl.core.options import Options
from stabgap_pl.core.readout import Readout
from stabgap_pl.core.scoring import NOT_FINITE, Scores
from stabgap_pl.data.buffers import Ids
from stabgap_pl.data.stream import Stream
from stabgap_pl.data.tasks import Tasks
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.experiment.schedules import Variant
from stabgap_pl.metrics.curves import default_task_names
from stabgap_pl.recipes.networks import MLP
from stabgap_pl.storage.configs import flatten

_REQUIRED = {"model.network.class_path": "stabgap_pl.MLP", "model.optimizer.class_path": "torch.optim.SGD"}
# The keys that may have any value, because this engine follows them or they change no result.
_FOLLOWED = {
    *("seed_everything", "threads", "model.optimizer.init_args.lr", "gap.window", "gap.smoothing"),
    *(f"model.network.init_args.{key}" for key in ("input_size", "hidden_sizes", "num_classes")),
    *(f"data.{key}" for key in ("rotations", "steps_per_task", "batch_size", "task_type", "num_tasks", "replay")),
    *(f"data.{key}" for key in ("buffer_size", "grow_batch", "dataset", "root", "image_size", "holdout")),
    *(f"data.{key}" for key in ("replay_ratio", "buffer_type", "epochs_per_task", "normalize")),
    *(f"eval.{key}" for key in ("num_samples", "resample", "every_n_steps", "dense_steps", "seen_only", "seed")),
    *("eval.batch_size", "scheduler_reset.enabled", "scheduler_reset.optimizer_state", "checkpoint.every_n_steps"),
    *(f"trainer.{key}" for key in ("accelerator", "devices", "logger", "default_root_dir", "deterministic")),
    *(f"trainer.enable_{key}" for key in ("checkpointing", "progress_bar", "model_summary")),
}
_SCHEDULER = "model.lr_scheduler"

Samples = tuple[Tensor, Tensor]


@dataclass
class Member:
    """One run. Its real optimizer and scheduler act on a dummy parameter, only to say what the LR is."""

    seed: int
    variant: Variant
    folder: Path

    def __post_init__(self) -> None:
        self.restart_schedule()

    def restart_schedule(self) -> None:
        model = self.variant.model
        assert model is not None
        self.optimizer: Optimizer = model.make_optimizer([torch.zeros(1, 1, requires_grad=True)])
        self._scheduler = model.make_scheduler(self.optimizer) if model.make_scheduler else None

    @property
    def lr(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def step_schedule(self, loss: float) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(loss)
        elif self._scheduler is not None:
            self._scheduler.step()


def can_stack(member: Member, defaults: dict[str, Any]) -> bool:
    """Any key that this engine does not know must have its default, so a new option is never ignored."""
    given, usual = flatten(member.variant.settings), flatten(defaults)
    changed = {key for key, value in given.items() if key not in usual or value != usual[key]}
    return (
        _REQUIRED.items() <= given.items()
        and all(key in _FOLLOWED or key.startswith(_SCHEDULER) for key in changed)
        and member.optimizer.param_groups[0]["momentum"] == 0  # a scheduler may have set it
    )


class _Stack:
    """The members' networks, with one leading dimension over members."""

    def __init__(self, network: MLP, seeds: list[int], device: torch.device) -> None:
        self._network = network
        self._parameters, _ = stack_module_state([_initialised(network, seed).to(device) for seed in seeds])
        self.seeds = [*dict.fromkeys(seeds)]
        self._seed_of_member = torch.tensor([self.seeds.index(seed) for seed in seeds], device=device)

    def update(self, batch: Samples, lrs: list[float]) -> Tensor:
        """Returns each member's loss."""
        logits, labels = self._forward(*batch)
        losses: Tensor = vmap(functional.cross_entropy)(logits, labels)
        parameters = list(self._parameters.values())
        rates = torch.tensor(lrs, dtype=logits.dtype).to(logits.device, non_blocking=True)
        # A sum's gradient with respect to one member's weights involves that member alone, NaN or not.
        for parameter, gradient in zip(parameters, torch.autograd.grad(losses.sum(), parameters), strict=True):
            parameter.data.addcmul_(gradient, rates.view(-1, *[1] * (gradient.ndim - 1)), value=-1)
        return losses.detach()

    @torch.no_grad()
    def count_correct(self, batch: Samples) -> Tensor:
        logits, labels = self._forward(*batch)
        best, classes = logits.max(2)
        return (classes == labels).sum(1).float().masked_fill(~(best < torch.inf).all(1), NOT_FINITE)

    def weights_are_finite(self, member: int) -> bool:
        return are_finite(parameter[member] for parameter in self._parameters.values())

    def _forward(self, inputs: Tensor, labels: Tensor) -> Samples:
        """Both have a row for each of `seeds`."""
        is_shared = len(self.seeds) == 1
        if is_shared or len(self.seeds) < len(self._seed_of_member):
            inputs, labels = inputs[0] if is_shared else inputs[self._seed_of_member], labels[self._seed_of_member]
        call = vmap(lambda own, x: functional_call(self._network, own, (x,)), in_dims=(0, None if is_shared else 0))
        return call(self._parameters, inputs), labels


def _take(tasks: Tasks, ids_by_seed: list[Ids]) -> Samples:
    """All seeds' samples in one go, since on a GPU the number of operations is what costs."""
    ids = torch.from_numpy(np.stack(ids_by_seed)).to(tasks.device, non_blocking=True)
    inputs, labels = tasks.take(ids.flatten())
    return inputs.unflatten(0, ids.shape), labels.view(ids.shape)


class _Scores:
    """All members' accuracies on the samples that each would be scored on, computed when the first asks."""

    def __init__(self, stack: _Stack, tasks: Tasks, options: Options) -> None:
        self.stack, self.tasks, self.readout, self._options = stack, tasks, Readout(), options
        self._fixed_samples = cache(self._samples)
        self.of_all = lru_cache(len(tasks))(self._accuracies)

    def _accuracies(self, task: int, step: int) -> Callable[[], list[float]]:
        batch = self._samples(task, step) if self._options.resample else self._fixed_samples(task, 0)
        correct, samples = self.readout.later(self.stack.count_correct(batch)), batch[1].shape[1]
        return cache(lambda: [100 * count / samples for count in correct().tolist()])

    def _samples(self, task: int, step: int) -> Samples:
        options, start, size = self._options, self.tasks.starts[task - 1], self.tasks.sizes[task - 1]
        seeds = (seed if options.seed is None else options.seed for seed in self.stack.seeds)
        samplings = (Sampling(options.num_samples, options.resample, seed) for seed in seeds)
        return _take(self.tasks, [start + sampling.positions(size, task - 1, step) for sampling in samplings])


class _MemberEvaluator(Evaluator):
    def __init__(self, scores: _Scores, member: int) -> None:
        self._scores, self._member, self.device, self.readout = scores, member, scores.tasks.device, scores.readout
        self.sizes = dict(zip(default_task_names(len(scores.tasks)), scores.tasks.sizes, strict=True))

    def scores(self, tasks: Sequence[int], step: int, arrived: Collection[int], together: bool = False) -> Scores:
        waiting = {task: self._scores.of_all(task, step) for task in tasks}
        return {"": {task: read()[self._member] for task, read in waiting.items()}}

    def weights_are_finite(self) -> bool:
        return self._scores.stack.weights_are_finite(self._member)


class _WithoutLoggers(Host):
    def loggers(self, directory: Path) -> list[ScalarLog]:
        return []


def train(experiment: Experiment, members: list[Member]) -> None:
    """Each member's monitor writes its files into the member's folder."""
    data, network, device = experiment.stream, experiment.model.network, experiment.trainer.strategy.root_device
    assert isinstance(network, MLP)
    assert data is not None
    stack, tasks = _Stack(network, [member.seed for member in members], device), data.tasks("train", device)
    streams = [Stream(tasks, data.plan, seed) for seed in stack.seeds]
    scores = _Scores(stack, data.tasks("eval", device), experiment.evaluation.options)
    monitors = [_monitor(experiment, member, _MemberEvaluator(scores, index)) for index, member in enumerate(members)]

    for step in range(data.planned_updates):
        if step == 0 or step in data.planned_task_ends:
            for member, monitor in zip(members, monitors, strict=True):
                monitor.begin_task()
                if experiment.settings["scheduler_reset"]["enabled"]:
                    member.restart_schedule()
        batch = _take(tasks, [stream.ids(step) for stream in streams])
        losses = scores.readout.later(stack.update(batch, [member.lr for member in members]))
        for index, (member, monitor) in enumerate(zip(members, monitors, strict=True)):
            loss = partial(_loss_of, losses, index)
            monitor.count_update(loss, member.lr, may_be_last=True)
            monitor.score_update()
            member.step_schedule(loss())
    for monitor in monitors:
        monitor.close()


def _loss_of(losses: Callable[[], Tensor], member: int) -> float:
    return float(losses()[member])


def _monitor(experiment: Experiment, member: Member, evaluator: Evaluator) -> GapMonitor:
    options = experiment.evaluation.options
    seed = member.seed if options.seed is None else options.seed
    return GapMonitor(
        experiment.model,
        None,
        window=experiment.gaps.window,
        smoothing=experiment.gaps.smoothing,
        host=_WithoutLoggers(),
        evaluator=evaluator,
        **vars(
            replace(options, seed=seed, setting=member.variant.setting, run_seed=member.seed, dirpath=member.folder)
        ),
    )


def _initialised(network: MLP, seed: int) -> MLP:
    copy = deepcopy(network)
    torch.manual_seed(seed)
    for layer in copy.linear_layers:
        layer.reset_parameters()
    return copy
