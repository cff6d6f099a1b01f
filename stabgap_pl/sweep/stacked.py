"""Many runs of the MLP with plain SGD as one stacked model, for GPUs, where one small run is all kernel launches."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor
from torch.func import functional_call, stack_module_state, vmap
from torch.nn import functional
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stabgap_pl.callbacks.checks import describe_environment
from stabgap_pl.callbacks.eval_batches import Sampling
from stabgap_pl.callbacks.record import Record
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.metrics.curves import default_task_names
from stabgap_pl.module import TRAIN_LOSS, Classifier
from stabgap_pl.networks import MLP

_PLAIN_SGD = {"momentum": 0, "weight_decay": 0, "maximize": False}
_PLAIN_TRAINER = {"callbacks": None, "gradient_clip_val": None, "accumulate_grad_batches": 1}

Batch = tuple[Tensor, Tensor]


@dataclass
class Member:
    """One run. Its real optimizer and scheduler act on a dummy parameter, only to say what the LR is."""

    seed: int
    model: Classifier

    def __post_init__(self) -> None:
        self.restart_schedule()

    def restart_schedule(self) -> None:
        self.optimizer: Optimizer = self.model.make_optimizer([torch.zeros(1, 1, requires_grad=True)])
        self._scheduler = self.model.make_scheduler(self.optimizer) if self.model.make_scheduler else None

    @property
    def lr(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def step_schedule(self, loss: float) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(loss)
        elif self._scheduler is not None:
            self._scheduler.step()


def can_stack(experiment: Experiment, member: Member) -> bool:
    return (
        type(experiment.model.network) is MLP
        and type(member.optimizer) is SGD
        and _PLAIN_SGD.items() <= member.optimizer.param_groups[0].items()
        and _PLAIN_TRAINER.items() <= experiment.settings["trainer"].items()
        and experiment.trainer.precision == "32-true"
        and member.model.monitor == TRAIN_LOSS
        and experiment.evaluation.every_n_steps == 1
        and experiment.average.decay is None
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
        correct = (classes == labels).sum(1).float().masked_fill(best.isnan().any(1), math.nan)
        return [100 * count / labels.shape[1] for count in correct.tolist()]

    def _forward(self, batch_of: Callable[[int], Batch]) -> Batch:
        batches = {seed: batch_of(seed) for seed in set(self._seeds)}
        is_shared = len(batches) == 1
        inputs = batches[self._seeds[0]][0] if is_shared else torch.stack([batches[seed][0] for seed in self._seeds])
        call = vmap(lambda own, x: functional_call(self._network, own, (x,)), in_dims=(0, None if is_shared else 0))
        return call(self._parameters, inputs), torch.stack([batches[seed][1] for seed in self._seeds])


class _Evaluation:
    """The evaluation callback's choice of samples and tasks, for all members at once."""

    def __init__(self, experiment: Experiment, device: torch.device) -> None:
        self._settings, self._tasks = experiment.evaluation, experiment.datamodule.tasks("eval", device)
        self._fixed_samples = cache(self._samples)

    def fill_last_rows(self, stack: _Stack, records: list[Record], task: int, step: int) -> None:
        live = [position for position, record in enumerate(records) if not record.diverged]
        for index in range(task if self._settings.seen_only else len(self._tasks)):
            resample = self._settings.resample
            scores = stack.accuracies(
                partial(self._samples, index, step) if resample else partial(self._fixed_samples, index, 0)
            )
            for position in live:
                records[position].set_scores({index: scores[position]})
                records[position].diverged |= math.isnan(scores[position])

    def _samples(self, index: int, step: int, seed: int) -> Batch:
        settings, tasks = self._settings, self._tasks
        sampling = Sampling(settings.num_samples, settings.resample, seed if settings.seed is None else settings.seed)
        positions = torch.from_numpy(sampling.positions(tasks.sizes[index], index, step))
        return tasks.take(tasks.starts[index] + positions.to(tasks.device))


def train(experiment: Experiment, members: list[Member]) -> list[Record]:
    if not members:
        return []
    data, network, device = experiment.datamodule, experiment.model.network, experiment.trainer.strategy.root_device
    assert isinstance(network, MLP)
    stack, evaluation = _Stack(network, [member.seed for member in members], device), _Evaluation(experiment, device)
    tasks = data.tasks("train", device)
    streams = {member.seed: data.stream(tasks, member.seed) for member in members}
    names, environment = default_task_names(data.num_tasks), describe_environment(device, 1)
    records = [Record(names, experiment.evaluation.measure, environment, has_raw=False) for _ in members]

    def batch(step: int, seed: int) -> Batch:
        return streams[seed].batch(step)

    for task in range(1, data.num_tasks + 1):
        start = (task - 1) * data.steps_per_task
        for member, record in zip(members, records, strict=True):
            record.task = task
            if task == 1:
                record.add_row()
            if experiment.settings["scheduler_reset"]["enabled"]:
                member.restart_schedule()
        evaluation.fill_last_rows(stack, records, task, start)
        for step in range(start, start + data.steps_per_task):
            losses = stack.update(partial(batch, step), [member.lr for member in members])
            for member, record, loss in zip(members, records, losses, strict=True):
                if not record.diverged:
                    record.step, record.lr, record.loss = step + 1, member.lr, loss
                    record.diverged = not math.isfinite(loss)
                    record.add_row()
                    member.step_schedule(loss)
            evaluation.fill_last_rows(stack, records, task, step + 1)
        for record in records:
            record.task_ends += [] if record.diverged else [record.step]
    return records


def _initialised(network: MLP, seed: int) -> MLP:
    copy = deepcopy(network)
    torch.manual_seed(seed)
    for layer in copy.linear_layers:
        layer.reset_parameters()
    return copy
