import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler as lrs

from stabgap_pl import IncreaseLROnPlateau, SchedulerResetCallback
from tests.models import Net, TaskPerEpoch, loader, trainer

SCHEDULES = {
    "cyclic": lambda o: lrs.CyclicLR(o, 0.01, 0.5, step_size_up=2, mode="triangular2", cycle_momentum=False),
    "cyclic with momentum": lambda o: lrs.CyclicLR(o, 0.01, 0.5, step_size_up=4),
    "cosine": lambda o: lrs.CosineAnnealingLR(o, 9),
    "restarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 4, 2),
    "step": lambda o: lrs.StepLR(o, 2, 0.5),
    "multistep": lambda o: lrs.MultiStepLR(o, [1, 4]),
    "exponential": lambda o: lrs.ExponentialLR(o, 0.8),
    "linear": lambda o: lrs.LinearLR(o),
    "lambda": lambda o: lrs.LambdaLR(o, lambda step: 1 / (1 + step)),
    "one cycle": lambda o: lrs.OneCycleLR(o, 0.5, total_steps=7),
    "chained": lambda o: lrs.ChainedScheduler([lrs.ConstantLR(o, 0.5, 2), lrs.ExponentialLR(o, 0.9)]),
    "sequential": lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o, total_iters=2), lrs.ExponentialLR(o, 0.9)], [2]),
    "reduce on plateau": lambda o: lrs.ReduceLROnPlateau(o, patience=1),
    "increase on plateau": lambda o: IncreaseLROnPlateau(o, patience=1),
}


def sgd(lr=0.3):
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=lr)


def settings_of(optimizer):
    return [(float(group["lr"]), group["momentum"]) for group in optimizer.param_groups]


def plain_sequence(schedule, steps=6):
    optimizer, used = sgd(), []
    scheduler = schedule(optimizer)
    for _ in range(steps):
        used.append(settings_of(optimizer))
        optimizer.step()
        scheduler.step(*[1.0] * isinstance(scheduler, lrs.ReduceLROnPlateau))
    return used


class Recording(TaskPerEpoch):
    def __init__(self, schedule):
        super().__init__(schedule=schedule)
        self.used = []

    def on_before_optimizer_step(self, optimizer):
        self.used.append(settings_of(optimizer))


def fit_epochs(model, **kwargs):
    reset = SchedulerResetCallback(task_fn=lambda trainer, _: trainer.current_epoch, **kwargs)
    trainer(reset, max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(model)
    return model.used


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_task_gets_the_sequence_of_a_new_scheduler(name):
    assert fit_epochs(Recording(SCHEDULES[name])) == 3 * plain_sequence(SCHEDULES[name])


def test_disabled_lets_the_schedule_run_on():
    assert fit_epochs(Recording(SCHEDULES["step"]), enabled=False) == plain_sequence(SCHEDULES["step"], 18)


def test_a_tensor_lr_is_reset():
    class TensorLR(Recording):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=torch.tensor(0.5))
            return [optimizer], [{"scheduler": lrs.StepLR(optimizer, 2, 0.5), "interval": "step"}]

    assert [groups[0][0] for groups in fit_epochs(TensorLR(None))] == 3 * [0.5, 0.5, 0.25, 0.25, 0.125, 0.125]


def test_a_scheduler_kept_across_trainers_is_reset_by_new_callbacks():
    model = Recording(SCHEDULES["cosine"])
    kept = model.configure_optimizers()
    model.configure_optimizers = lambda: kept
    for index in range(3):
        trainer(SchedulerResetCallback()).fit(model, loader(index))
    assert model.used == 3 * plain_sequence(SCHEDULES["cosine"])


class KeepsItsOptimizer(Recording):
    optimizer = None

    def configure_optimizers(self):
        self.optimizer = self.optimizer or torch.optim.SGD(self.parameters(), lr=0.3)
        return [self.optimizer], [{"scheduler": self.schedule(self.optimizer), "interval": "step", "monitor": "loss"}]


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_new_scheduler_on_a_kept_optimizer_starts_from_the_first_lr(name):
    model = KeepsItsOptimizer(SCHEDULES[name])
    for index in range(3):
        trainer(SchedulerResetCallback()).fit(model, loader(index))
    assert model.used == 3 * plain_sequence(SCHEDULES[name])


def test_the_new_scheduler_may_differ_and_an_lr_that_the_user_sets_is_kept():
    model = KeepsItsOptimizer(None)
    for model.schedule in (SCHEDULES["step"], SCHEDULES["linear"]):
        trainer(SchedulerResetCallback()).fit(model, loader(0))
    assert model.used[6:] == plain_sequence(SCHEDULES["linear"])
    model.schedule, model.optimizer.param_groups[0]["lr"] = SCHEDULES["step"], 0.04
    trainer(SchedulerResetCallback()).fit(model, loader(0))
    assert [groups[0][0] for groups in model.used[12:]] == [0.04, 0.04, 0.02, 0.02, 0.01, 0.01]


def test_an_lr_that_the_user_has_set_is_where_later_schedules_start():
    model = KeepsItsOptimizer(SCHEDULES["step"])
    for index in range(3):
        if index == 1:
            model.optimizer.param_groups[0]["lr"] = 0.04
        trainer(SchedulerResetCallback()).fit(model, loader(index))
    assert [groups[0][0] for groups in model.used[::6]] == [0.3, 0.04, 0.04]


def test_a_scheduler_within_a_scheduler_goes_on_stepping_the_optimizer():
    class Wrapping(lrs.LRScheduler):
        def __init__(self, optimizer):
            self.optimizer, self.inner = optimizer, lrs.StepLR(optimizer, 2, 0.5)

        def step(self):
            self.inner.step()

    assert fit_epochs(Recording(Wrapping)) == 3 * plain_sequence(SCHEDULES["step"])


def test_a_group_added_for_a_new_head_is_reset_too():
    class Growing(Recording):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.trainer.optimizers[0].add_param_group({"params": [torch.zeros(1, requires_grad=True)], "lr": 1})

    used = fit_epochs(Growing(SCHEDULES["step"]))
    assert used[6] == [(0.3, 0), (1, 0)]
    assert used[12:] == used[6:12]


def test_momentum_buffers_survive_and_no_scheduler_is_fine():
    class Momentum(TaskPerEpoch):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
            return [optimizer], [lrs.ConstantLR(optimizer, factor=1)] * self.schedule

    weights = []
    for schedule in (0, 1):
        model = Momentum(schedule=schedule)
        trainer(SchedulerResetCallback(task_fn=lambda t, _: t.current_epoch), max_epochs=2).fit(model)
        weights.append(model.network[0].weight)
    assert torch.equal(*weights)
    assert not torch.equal(weights[0], Net().network[0].weight)


@given(
    st.lists(st.floats(0.5, 1.5), max_size=40),
    st.fixed_dictionaries(
        {
            "mode": st.sampled_from(["min", "max"]),
            "patience": st.integers(0, 3),
            "cooldown": st.integers(0, 2),
            "threshold": st.sampled_from([0, 1e-5, 0.1]),
            "threshold_mode": st.sampled_from(["rel", "abs"]),
        }
    ),
)
def test_increase_fires_exactly_when_torch_would_reduce(values, options):
    up, down = sgd(), sgd(1.0)
    increase = IncreaseLROnPlateau(up, min_lr=1, max_lr=100, factor=2, **options)
    reduce = lrs.ReduceLROnPlateau(down, factor=0.5, eps=0, **options)
    for value in values:
        increase.step(value)
        reduce.step(value)
        assert increase.get_last_lr() == [up.param_groups[0]["lr"]] == [min(1 / down.param_groups[0]["lr"], 100)]


def test_increase_restores_its_lr_from_its_state():
    first = IncreaseLROnPlateau(sgd(), min_lr=0.1, factor=2, patience=0)
    for _ in range(3):
        first.step(1.0)
    second = IncreaseLROnPlateau(sgd())
    second.load_state_dict(first.state_dict())
    second.step(1.0)
    assert second.optimizer.param_groups[0]["lr"] == 0.8
