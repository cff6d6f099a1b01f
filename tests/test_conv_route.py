import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import F1Score, MeanSquaredError

from stabgap_pl import GapMonitor
from stabgap_pl.core import conv_engine
from stabgap_pl.core.readout import in_one_transfer
from tests.models import eval_sets, learn, network, same_state


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(conv_engine, "_ACTIVATION_BYTES", 16 * 4 * 8 * 8 * 4)  # 16 samples of CNN's first layer


def images(seed, count=60):
    inputs = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs.mean((2, 3)).argmax(1), torch.arange(count) // 40)


class CNN(nn.Module):
    def __init__(self, middle=None, flatten=lambda features: features.flatten(1)):
        super().__init__()
        torch.manual_seed(0)
        self.convolution, self.norm, self.head = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Linear(64, 3)
        self.middle, self.flatten, self.seen = middle or nn.Identity(), flatten, []

    def forward(self, inputs):
        if not self.training:
            self.seen.append((len(inputs), not inputs.is_contiguous()))
        return self.head(self.flatten(nn.functional.max_pool2d(self.middle(self.norm(self.convolution(inputs))), 2)))


def edit_through_a_view(features):
    features.view(len(features), -1)[:, :30] = 0
    return features.flatten(1)


class LateGate(nn.Module):
    """It starts as the identity, and then learns to look at the batch."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, features):
        return features + self.gate * features.roll(1, 0)


def loss_by_hand(model, samples, predict):
    model.eval()
    with torch.no_grad():
        torch.manual_seed(0)
        logits = torch.cat([predict(model, batch, 0)[0] for batch in DataLoader(samples, 40)])
    model.train()
    return nn.functional.cross_entropy(logits, samples.tensors[1]).item()


def usual(model, batch, _):
    return model(batch[0]), batch[1]


def by_first_sample(model, batch, _):
    return model(batch[0]) + nn.functional.one_hot(batch[2][0], 3), batch[1]


@pytest.mark.parametrize(
    ("make", "predict", "options", "route"),
    [
        (CNN, None, {}, (16, True)),
        (CNN, usual, {}, (16, True)),
        (CNN, None, {"batch_size": 40}, (40, True)),
        (lambda: CNN(flatten=lambda features: features.view(-1, 64)), None, {}, (16, True)),
        (lambda: CNN(flatten=edit_through_a_view), None, {}, (16, False)),
        (lambda: CNN(flatten=lambda one: one.as_strided((len(one), 64), (64, 1))), None, {}, (16, False)),
        (lambda: CNN(nn.BatchNorm2d(4, track_running_stats=False)), None, {}, (40, False)),
        (lambda: CNN(flatten=lambda features: (features - features.mean(0)).flatten(1)), None, {}, (40, False)),
        (lambda: CNN(LateGate()), None, {}, (40, False)),
        (CNN, by_first_sample, {}, (40, False)),
    ],
)
def test_every_route_gives_the_plain_numbers_and_leaves_training_alone(make, predict, options, route):
    model, alone, samples, expected = make(), make(), images(0), []
    with GapMonitor(model, [DataLoader(samples, 40)], metric="loss", predict_fn=predict, **options) as monitor:
        monitor.begin_task()
        for seed in range(1, 5):
            expected.append(loss_by_hand(alone, samples, predict or usual))
            model.seen.clear()
            learn(model, [images(seed).tensors[:2]], monitor)
            learn(alone, [images(seed).tensors[:2]])
    np.testing.assert_allclose(monitor.curves.scores[:-1, 0], expected, rtol=1e-5)
    assert max(model.seen) == route
    assert sum(count for count, _ in model.seen) == len(samples)
    assert same_state(model, alone)
    assert model.convolution.weight.is_contiguous()


def test_a_model_that_can_no_longer_take_the_layout_is_scored_plainly():
    model, samples = CNN(), images(0)
    with GapMonitor(model, [samples], metric="loss") as monitor:
        monitor.begin_task()
        monitor.step()
        model.flatten = lambda features: features.view(-1, 64)
        monitor.step()
    assert monitor.curves.at(1, 2) == pytest.approx(loss_by_hand(model, samples, usual))


def test_a_model_that_edits_its_inputs_sees_fresh_ones_at_each_step():
    def predict(model, batch, _):
        return model(batch[0].mul_(2)), batch[1]

    model, samples = CNN(), images(0)
    with GapMonitor(model, [samples], metric="loss", predict_fn=predict) as monitor:
        monitor.begin_task()
        for _ in range(3):
            monitor.step()
    np.testing.assert_allclose(monitor.curves.scores[:, 0], loss_by_hand(model, samples, predict), rtol=1e-5)


def test_no_value_is_read_before_all_tasks_have_been_predicted():
    """On a GPU each read would wait for the device. They come last, when one transfer has brought all to the host."""
    calls = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    metric = {"accuracy": "accuracy", "loss": "loss", "f1": F1Score("multiclass", num_classes=3)}
    with GapMonitor(network(), eval_sets(), metric=metric, task_incremental=[[0, 1, 2]] * 3) as monitor:
        monitor.begin_task()
        with Watch():
            monitor.step(loss=torch.ones(()))
    last_pass = len(calls) - calls[::-1].index("addmm")
    assert calls.count("addmm") == 6
    assert {"_local_scalar_dense", "nonzero", "index", "equal"}.isdisjoint(calls[:last_pass])


def test_one_transfer_keeps_every_value():
    tensors = [
        torch.tensor([True]),
        torch.randn(3, 2).T.bfloat16(),
        torch.empty(0, 4),
        torch.arange(9)[::9],
        torch.ones(()),
    ]
    for copy, tensor in zip(in_one_transfer(tensors), tensors, strict=True):
        torch.testing.assert_close(copy, tensor, rtol=0, atol=0)


def test_labels_cannot_show_that_a_model_ignores_its_batch():
    model = CNN()
    with GapMonitor(
        model, [images(0)], predict_fn=lambda model, batch, _: (model(batch[0]).argmax(1), batch[1])
    ) as one:
        one.begin_task()
    assert model.seen[-1] == (60, False)


def test_a_metric_of_images_gets_them_in_the_usual_layout():
    model, (inputs, *_) = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)).eval(), images(0).tensors
    with GapMonitor(model, [TensorDataset(inputs, inputs)], metric=MeanSquaredError()) as monitor:
        monitor.begin_task()
    assert monitor.curves.at(1, 0) == pytest.approx((model(inputs) - inputs).square().mean().item())
