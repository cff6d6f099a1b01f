"""Many runs of the MLP with plain SGD as one stacked model, for GPUs, where one small run is all kernel launches."""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call, stack_module_state, vmap
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stabgap_pl.core.eval_sets import Sampling
from stabgap_pl.core.evaluator import NOT_FINITE, Evaluator, Scores
from stabgap_pl.core.host import Host, ScalarLog
from stabgap_pl.core.model_state import are_finite
from stabgap_pl.core.monitor import GapMonitor
from stabgap_pl.core.options import Options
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

Batch = tuple[Tensor, Tensor]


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
        self._network, self._seeds = network, seeds
        self._parameters, _ = stack_module_state([_initialised(network, seed).to(device) for seed in seeds])

    def update(self, batch_of: Callable[[int], Batch], lrs: list[float]) -> list[float]:
        logits, labels = self._forward(batch_of)
        losses = vmap(functional.cross_entropy)(logits, labels)
        parameters = list(self._parameters.values())
        rates = logits.new_tensor(lrs)
        # A sum's gradient with respect to one member's weights involves that member alone, NaN or not.
        for parameter, gradient in zip(parameters, torch.autograd.grad(losses.sum(), parameters), strict=True):
            parameter.data.addcmul_(gradient, rates.view(-1, *[1] * (gradient.ndim - 1)), value=-1)
        values: list[float] = losses.tolist()
        return values

    @torch.no_grad()
    def accuracies(self, batch_of: Callable[[int], Batch]) -> list[float]:
        logits, labels = self._forward(batch_of)
        best, classes = logits.max(2)
        correct = (classes == labels).sum(1).float().masked_fill(~(best < torch.inf).all(1), NOT_FINITE)
        return [100 * count / labels.shape[1] for count in correct.tolist()]

    def weights_are_finite(self, member: int) -> bool:
        return are_finite(parameter[member] for parameter in self._parameters.values())

    def _forward(self, batch_of: Callable[[int], Batch]) -> Batch:
        batches = {seed: batch_of(seed) for seed in set(self._seeds)}
        is_shared = len(batches) == 1
        inputs = batches[self._seeds[0]][0] if is_shared else torch.stack([batches[seed][0] for seed in self._seeds])
        call = vmap(lambda own, x: functional_call(self._network, own, (x,)), in_dims=(0, None if is_shared else 0))
        return call(self._parameters, inputs), torch.stack([batches[seed][1] for seed in self._seeds])


class _Scores:
    """All members' accuracies on the samples that each would be scored on, computed when the first asks."""

    def __init__(self, stack: _Stack, tasks: Tasks, options: Options) -> None:
        self.stack, self.tasks, self._options = stack, tasks, options
        self._fixed_samples = cache(self._samples)
        self.of_all = lru_cache(len(tasks))(self._accuracies)

    def _accuracies(self, task: int, step: int) -> list[float]:
        samples = (
            partial(self._samples, task, step) if self._options.resample else partial(self._fixed_samples, task, 0)
        )
        return self.stack.accuracies(samples)

    def _samples(self, task: int, step: int, seed: int) -> Batch:
        options, tasks = self._options, self.tasks
        sampling = Sampling(options.num_samples, options.resample, seed if options.seed is None else options.seed)
        positions = torch.from_numpy(sampling.positions(tasks.sizes[task - 1], task - 1, step))
        return tasks.take(tasks.starts[task - 1] + positions.to(tasks.device))


class _MemberEvaluator(Evaluator):
    def __init__(self, scores: _Scores, member: int) -> None:
        self._scores, self._member, self.device = scores, member, scores.tasks.device
        self.sizes = dict(zip(default_task_names(len(scores.tasks)), scores.tasks.sizes, strict=True))

    def scores(self, tasks: Sequence[int], step: int, arrived: Collection[int]) -> Scores:
        return {"": {task: self._scores.of_all(task, step)[self._member] for task in tasks}}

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
    streams = {member.seed: Stream(tasks, data.plan, member.seed) for member in members}
    scores = _Scores(stack, data.tasks("eval", device), experiment.evaluation.options)
    monitors = [_monitor(experiment, member, _MemberEvaluator(scores, index)) for index, member in enumerate(members)]

    def batch(step: int, seed: int) -> Batch:
        inputs, targets = streams[seed].batch(step)
        return inputs, targets

    for step in range(data.planned_updates):
        if step == 0 or step in data.planned_task_ends:
            for member, monitor in zip(members, monitors, strict=True):
                monitor.begin_task()
                if experiment.settings["scheduler_reset"]["enabled"]:
                    member.restart_schedule()
        losses = stack.update(partial(batch, step), [member.lr for member in members])
        for member, monitor, loss in zip(members, monitors, losses, strict=True):
            monitor.step(loss, member.lr)
            member.step_schedule(loss)
    for monitor in monitors:
        monitor.close()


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
