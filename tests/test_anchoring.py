"""Anchoring by hand, in a plain loop, and in the shipped recipe."""

from copy import deepcopy
from math import log

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import Callback
from pytorch_optimizer import SOAP
from torch import nn
from torch.nn import functional

from stabgap_pl.errors import InputError
from stabgap_pl.methods import Anchoring
from tests.by_hand import LOG_3, batch, linear
from tests.runs import assert_same_run, curves, error_of, fit, resume

ONES = torch.ones(2, 1)


def test_only_old_samples_are_held_and_the_weight_falls_linearly():
    network, method = linear([1], [-1]), Anchoring(strength=2, steps=4)
    method.freeze(network)
    network.weight.data.zero_()
    # The old samples had the logits (1, -1) and (3, -3), so the mean squared difference is 5.
    losses = [method.loss(network, batch([[1.0], [3], [9]], [0, 0, 1], [1, 1, 0], step=step)) for step in range(6)]
    assert [loss.item() - log(2) for loss in losses] == pytest.approx([10, 7.5, 5, 2.5, 0, 0], abs=1e-5)


def test_labels_are_smoothed():
    loss = Anchoring(label_smoothing=0.2).loss(nn.Identity(), batch([[LOG_3, 0]], [0], [0]))
    assert loss == pytest.approx(0.9 * log(4 / 3) + 0.1 * log(4))


@settings(derandomize=True, max_examples=25, deadline=None)
@given(start=st.integers(0, 10**6), later=st.integers(0, 30), steps=st.integers(1, 20))
def test_steps_may_be_counted_from_any_point(start, later, steps):
    network, method = linear([0]), Anchoring(steps=steps)
    for first in (start, 0):
        method.freeze(network)
        weights = [method.penalty(ONES, ONES, step=step).item() for step in (first, first, first + later)]
        assert weights == pytest.approx([1, 1, max(0, 1 - later / steps)])


def test_the_copy_leaves_the_network_and_the_random_numbers_alone():
    network, method = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(), nn.Linear(1, 1)), Anchoring()
    before, state = deepcopy(network.state_dict()), torch.get_rng_state()
    method.freeze(network)
    method.penalty(ONES, ONES, step=0)
    assert network.training
    assert all(weights.requires_grad for weights in network.parameters())
    assert torch.equal(state, torch.get_rng_state())
    for one in (network, method.anchor):
        torch.testing.assert_close(one.state_dict(), before)


def test_a_module_that_holds_its_anchoring_and_a_loss_is_copied_once():
    network = linear([1])
    network.anchoring, network.losses = Anchoring(), [network(ONES).sum()]
    for _ in range(2):
        network.anchoring.freeze(network)
    assert network.anchoring.anchor.anchoring.anchor is None


def test_the_copy_follows_a_cast_of_the_network():
    network, method = linear([1]), Anchoring()
    method.freeze(network)
    assert method.penalty(network.double()(ONES.double()) + 2, ONES.double(), step=0) == 4


@pytest.mark.parametrize("mask", [-torch.inf, -1e9, -1e3])
def test_masked_logits_do_not_count(mask):
    method, logits = Anchoring(), torch.tensor([[3.0, 1, mask]], requires_grad=True)
    method.freeze(nn.Identity())
    (penalty := method.penalty(logits, torch.tensor([[0, mask, mask]]), step=0)).backward()
    assert (penalty.item(), logits.grad.tolist()) == (3, [[2, 0, 0]])


def test_its_state_goes_through_a_checkpoint_of_weights_only():
    method, resumed = Anchoring(steps=4), Anchoring(steps=4)
    method.freeze(linear([3]))
    method.penalty(ONES, ONES, step=10)
    torch.save(method.state_dict(), "state.pt")
    resumed.load_state_dict(torch.load("state.pt", weights_only=True), linear([0]))
    assert resumed.penalty(ONES, ONES, step=11) == 0.75 * 4


def test_mistakes_in_a_loop_of_ones_own_are_refused():
    method = Anchoring()
    assert method.penalty(ONES[:0], ONES[:0], step=7) == 0
    with pytest.raises(InputError, match="Call freeze"):
        method.penalty(ONES, ONES, step=0)
    method.freeze(linear([1]))
    with pytest.raises(InputError, match=r"\(2, 3\), but the frozen copy gives shape \(2, 1\)"):
        method.penalty(torch.ones(2, 3), ONES, step=5)
    with pytest.raises(InputError, match="went back from 5 to 0"):
        method.penalty(ONES, ONES, step=0)


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--data.replay=none", "needs old samples"),
        ("--model.method.steps=0", "steps"),
        ("--model.method.strength=-1", "strength"),
        ("--model.method.label_smoothing=2", "label_smoothing"),
        ("--trainer.accumulate_grad_batches=2", "only a part"),
    ],
)
def test_what_cannot_work_is_refused(capsys, argument, cause):
    assert cause in error_of(capsys, "fit", "--model.method=Anchoring", argument)


class Watcher(Callback):
    def on_train_start(self, trainer, module):
        Watcher.first, Watcher.last, Watcher.batches = deepcopy(module.network), module.network, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        Watcher.batches.append(deepcopy(batch))


SHORT = [
    *("--data.steps_per_task=6", "--data.batch_size=16", "--model.network.hidden_sizes=[8]"),
    *("--model.method.steps=4", "--model.optimizer.max_precondition_dim=10", "--model.optimizer.lr=0.01"),
    *("--model.optimizer.precondition_frequency=4", "--model.lr_scheduler=torch.optim.lr_scheduler.LinearLR"),
]


@pytest.mark.filterwarnings("ignore:.*Changing class_path")
def test_the_recipe_equals_a_plain_loop():
    arguments = ["--model.method.strength=2", "--model.method.label_smoothing=0.1", "--model.optimizer.betas=[0.8,0.9]"]
    run = fit(*SHORT, *arguments, f"--trainer.callbacks+={__name__}.Watcher", config="no_gap")
    network = Watcher.first
    optimizer = SOAP(network.parameters(), 0, (0.8, 0.9), None, 0.1, 4, 10)
    for (inputs, targets), lr, one in zip(Watcher.batches, curves(run).lr[1:], Watcher.batches, strict=True):
        if one.step == 0:
            frozen = deepcopy(network)
        optimizer.param_groups[0]["lr"] = lr
        loss = functional.cross_entropy(logits := network(inputs), targets, label_smoothing=0.1)
        if one.task > 1:
            moved = logits[one.is_old] - frozen(inputs[one.is_old]).detach()
            loss = loss + 2 * max(0, 1 - one.step / 4) * moved.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.testing.assert_close(network.state_dict(), Watcher.last.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore:.*Changing class_path")
def test_the_recipe_resumes_exactly():
    run = fit(*SHORT, "--trainer.max_steps=1", config="no_gap")
    for stop in (6, 7, 14):
        run = resume(run, f"--trainer.max_steps={stop}")
    assert_same_run(resume(run), fit(*SHORT, config="no_gap"))
