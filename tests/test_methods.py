"""Each baseline against its paper's equation, on values worked out by hand."""

import math
from dataclasses import replace
from math import exp, log

import pytest
import torch
from torch import nn

from stabgap_pl import Method
from stabgap_pl.methods import AGEM, ER, ERACE, EWC, Anchoring, DERpp, LwF
from tests.by_hand import LOG_3, batch, linear, task
from tests.runs import curves, fit


def test_er_weighs_the_means_of_the_new_and_the_old():
    # The network passes its inputs on as logits, so the true classes have the probabilities 1/2, 3/4 and 1/4.
    three = batch([[0, 0], [LOG_3, 0], [LOG_3, 0]], [0, 0, 1], [0, 1, 1])
    assert ER(0.3).loss(nn.Identity(), three) == pytest.approx(0.3 * log(2) + 0.7 * (log(4 / 3) + log(4)) / 2)
    assert ER().loss(nn.Identity(), three) == pytest.approx((log(2) + log(4 / 3) + log(4)) / 3)
    assert ER(0.3).loss(nn.Identity(), three.new) == pytest.approx(0.3 * log(2))


@pytest.mark.parametrize(
    ("old_label", "strength", "expected"), [(1, 1, [-0.25, 0.25]), (1, 0.5, [-0.375, 0.125]), (0, 1, [-0.5, 0])]
)
def test_agem_removes_the_part_of_the_gradient_that_opposes_the_old(old_label, strength, expected):
    # With zero weights, the first row's gradient is (1/2 - [label is 0]) x, and the second is its negative.
    # So g = (-1/2, 0), and for label 1 r = (1/2, 1/2), which gives g·r / r·r = -1/2.
    network, method = linear([0, 0], [0, 0]), AGEM(strength)
    two = batch([[1.0, 0], [1, 1]], [0, old_label], [0, 1])
    method.loss(network, two).backward()
    method.after_backward(network, two)
    assert network.weight.grad.tolist() == [expected, [-value for value in expected]]


def test_agem_takes_a_part_of_one_sample_through_batch_norm():
    network, three = nn.Sequential(nn.BatchNorm1d(1), linear([1], [0])), batch([[0.0], [1], [2]], [0, 0, 0], [1, 0, 1])
    assert AGEM().loss(network, three).item() == pytest.approx(log(2))


def test_derpp_matches_stored_logits_on_one_half_and_labels_on_the_other():
    method = DERpp(alpha=0.5, beta=2)
    method.on_task_start(None, task(ids=[0, 1, 2, 3]))
    method.loss(nn.Identity(), batch([[9.0, 9], [1, 2], [5, 5]], [0, 0, 0], [0, 0, 0]))
    method.on_task_start(None, task(ids=[4], replayed=[1, 2, 3]))
    # Sample 1 has moved by (2, -2). Sample 3 was never trained on, so it has no stored logits.
    inputs = [[0, 0], [3, 0], [LOG_3, 0], [7, 7]]
    loss = method.loss(nn.Identity(), batch(inputs, [0, 0, 1, 0], [0, 1, 1, 1], ids=[4, 1, 2, 3]))
    assert loss == pytest.approx(log(2) + 0.5 * 4 + 2 * log(4))


def test_derpp_keeps_each_visit_of_a_sample_equally_often():
    method = DERpp()
    method.on_task_start(None, task(ids=range(3000)))
    for visit in range(3):
        method.loss(nn.Identity(), batch([[float(visit), 0]] * 3000, [0] * 3000, [0] * 3000))
    assert method.logits[:, 0].long().bincount().tolist() == pytest.approx([1000] * 3, abs=80)


def test_er_ace_masks_all_but_the_present_classes_for_new_samples_and_the_unseen_for_old():
    method = ERACE()
    for classes in ((0, 1), (2, 3, 4)):
        method.on_task_start(None, task(classes))
    logits = [[9, 9, LOG_3, 0, 9, 9], [9, 9, 0, 0, 9, 9], [0, 0, 0, 0, 0, 9]]
    loss = method.loss(nn.Identity(), batch(logits, [2, 3, 0], [0, 0, 1]))
    assert loss == pytest.approx((log(4 / 3) + log(2)) / 2 + log(5))


def test_lwf_distils_each_earlier_tasks_classes_at_a_temperature():
    network, method = linear([2 * LOG_3], [0], [0], [0], [0]), LwF(strength=0.5, temperature=2)
    for classes in ((0, 1), (0, 1), (2, 3)):
        method.on_task_end(network, task(classes))
    network.weight.data = torch.tensor([[0], [2 * LOG_3], [0], [0], [0]])
    # For classes 0 and 1, the teacher has (3/4, 1/4) and the network (1/4, 3/4). For 2 and 3, both have (1/2, 1/2).
    distilled = 0.75 * log(4) + 0.25 * log(4 / 3) + log(2)
    assert method.loss(network, batch([[1.0]], [4], [0])).item() == pytest.approx(log(13) + 0.5 * distilled)


def test_ewc_adds_a_quadratic_for_each_task():
    # For two classes of equal probability, each weight's squared gradient is x² / 4, whichever label is drawn.
    network, method = linear([0], [0]), EWC(strength=10)
    method.on_task_end(network, task(ids=[0, 1], inputs=[[2.0], [4.0]]))  # F = (1 + 4) / 2
    network.weight.data += 1
    method.on_task_end(network, task(inputs=[[2.0]]))  # F = 1
    network.weight.data = torch.tensor([[3.0], [-1]])
    penalty = 2.5 * (3**2 + 1**2) + 1 * (2**2 + 2**2)
    assert method.loss(network, batch([[0.0]], [0], [0])).item() == pytest.approx(log(2) + 10 / 2 * penalty)


def test_ewc_takes_the_fisher_information_under_the_networks_own_labels():
    fisher = EWC(samples=2000).fisher(linear([2], [0]), task(ids=range(2000), inputs=[[1.0]] * 2000))
    p = 1 / (1 + exp(-2))
    assert [*fisher.values()][0].flatten().tolist() == pytest.approx([p * (1 - p)] * 2, abs=0.015)  # noqa: RUF015


def method_argument(name, **arguments):
    return f"--model.method={{class_path: {name}, init_args: {arguments}}}"


@pytest.mark.parametrize(
    ("name", "arguments", "replay"),
    [
        ("Method", {}, "buffer"),
        ("ER", {"new_weight": 1}, "none"),
        ("AGEM", {"strength": 0}, "none"),
        ("DERpp", {"alpha": 0, "beta": 0}, "none"),
        ("ERACE", {"strength": 0}, "buffer"),
        ("LwF", {"strength": 0}, "buffer"),
        ("EWC", {"strength": 0, "samples": 5}, "buffer"),
        ("Anchoring", {"strength": 0}, "buffer"),
    ],
)
def test_at_strength_0_each_is_plain_training(name, arguments, replay):
    """`replay` is that of the plain run: the first three baselines then learn from the new samples alone."""
    found = curves(fit(method_argument(name, **arguments), "--data.replay=buffer"))
    torch.testing.assert_close(
        found.to_numpy(), curves(fit(f"--data.replay={replay}")).to_numpy(), equal_nan=True, rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("kind", [ER, AGEM, DERpp, ERACE, LwF, EWC, Anchoring])
@pytest.mark.parametrize("old", [0, 1])
def test_a_batch_of_only_new_or_only_old_samples_gives_finite_gradients(kind, old):
    network, method = linear([1], [2]), kind(0.5)
    method.on_task_start(network, replace(task(ids=[0, 1]), number=2))
    only = batch([[1.0], [2]], [0, 1], [old, old])
    (loss := method.loss(network, only)).backward()
    method.after_backward(network, only)
    assert isinstance(method, Method)
    assert math.isfinite(loss.item() + network.weight.grad.sum().item())
