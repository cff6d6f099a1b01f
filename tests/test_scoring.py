"""Which samples are scored, in which batches and by which metrics, and that scoring leaves no trace."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.nn import functional
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)
from torchmetrics import AUROC, Accuracy, F1Score, PearsonCorrCoef
from torchmetrics.classification import MultilabelCoverageError
from torchmetrics.text import Perplexity

from stabgap_pl import GapMonitor, load
from stabgap_pl.errors import InputError
from tests.models import accuracy, eval_sets, learn, loader, network, same_state, watch
from tests.runs import analyze, curves, error_of, scalars

NUMBERED = TensorDataset(torch.arange(10), torch.zeros(10, dtype=torch.long))


class Chosen(SequentialSampler):
    def __iter__(self):
        return iter(self.data_source)


def batches_seen(source, **options):
    seen = []

    def predict(model, batch, task_index):
        seen.append(batch[0].tolist())
        return batch[1], batch[1]

    GapMonitor(network(), [source], predict_fn=predict, **options).begin_task()
    return seen


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"batch_size": 2, "sampler": Chosen([7, 2, 2])}, [[7, 2], [2]]),
        ({"batch_size": 4, "drop_last": True}, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ({"batch_size": 2, "sampler": WeightedRandomSampler([0, 0, 1], 3)}, [[2, 2], [2]]),
        ({"batch_sampler": [[9, 1, 5], [0], [3, 1]]}, [[9, 1, 5], [0], [3, 1]]),
        ({"batch_sampler": BatchSampler([4, 3, 2], 2, drop_last=False)}, [[4, 3], [2]]),
        ({"batch_size": 10, "sampler": DistributedSampler(NUMBERED, 3, 1, shuffle=False)}, [[*range(10)]]),
    ],
)
def test_what_the_loader_picks_and_groups(options, expected):
    assert batches_seen(DataLoader(NUMBERED, **options)) == expected


def test_a_subset_keeps_the_order_and_the_groups_and_a_shuffle_does_not_change_it():
    (subset,) = batches_seen(NUMBERED, num_samples=6)
    (shuffled,) = batches_seen(DataLoader(NUMBERED, 10, shuffle=True), num_samples=6)
    assert sorted(shuffled) == subset != shuffled
    groups = [[9, 7, 5, 3, 1], [0, 2, 4, 6, 8]]
    expected = [[index for index in group if index in subset] for group in groups]
    assert batches_seen(DataLoader(NUMBERED, batch_sampler=groups), num_samples=6) == expected


def test_a_generator_that_training_shares_is_left_alone():
    generator = torch.Generator().manual_seed(1)
    before = generator.get_state()
    batches_seen(DataLoader(NUMBERED, 4, shuffle=True, generator=generator))
    assert torch.equal(generator.get_state(), before)


def test_generators_of_the_dataset_and_the_collation_are_left_alone():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index] + self.rng.normal(), self.tensors[1][index]

    class Masking:
        def __call__(self, samples):
            self.generator = self.generator or torch.Generator().manual_seed(1)
            inputs, targets = torch.utils.data.default_collate(samples)
            return inputs.float() * (torch.rand(inputs.shape, generator=self.generator) > 0.1), targets

    dataset, collate = Noisy(*eval_sets()[0].tensors), Masking()
    dataset.rng, collate.generator = np.random.default_rng(0), None
    watch(network(), [DataLoader(Subset(dataset, range(50)), 10, collate_fn=collate)], [0])
    assert (dataset.rng.random(), collate.generator) == (np.random.default_rng(0).random(), None)


def test_what_predict_fn_sets_on_the_model_is_put_back():
    def predict(model, batch, task_index):
        model.head = task_index
        return model.train()(batch[0]), batch[1]

    model = network(nn.BatchNorm1d(16).eval())
    model.head = "own"
    GapMonitor(model, eval_sets(), predict_fn=predict).begin_task()
    assert (model.head, model.training, model[1].training, model[1].num_batches_tracked) == ("own", True, False, 0)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(1))
        self.calls = 0

    def forward(self, inputs):
        self.last, self.calls = inputs.mean()[None], self.calls + 1
        return inputs


@pytest.mark.filterwarnings("ignore")
def test_attributes_metrics_and_read_only_weights_are_left_as_they_were():
    def predict(model, batch, task_index):
        model[2].own.update(batch[0][:, 0], batch[1] % 2)
        return model(batch[0]), batch[1]

    model = network(Remembering())
    np.save("bias.npy", model[0].bias.detach().numpy())
    model[0].bias = nn.Parameter(torch.from_numpy(np.load("bias.npy", mmap_mode="r")), requires_grad=False)
    model[2].own = AUROC("binary")
    GapMonitor(model, eval_sets(), predict_fn=predict).begin_task()
    assert (model[1].calls, model[1].last.item(), model[1].training, model[2].own.preds) == (0, 0, True, [])


def test_a_model_that_depends_on_its_batch_gets_shuffled_batches():
    model, samples = network(nn.BatchNorm1d(16, track_running_stats=False)), eval_sets()[0]
    by_class = Subset(samples, samples.tensors[1].argsort().tolist())
    learn(model, [*loader(0)] * 20)
    shuffled, ordered = (
        watch(model, [DataLoader(by_class, 34, shuffle=s)], [0]).curves.at(1, 0) for s in (True, False)
    )
    assert ordered + 15 < shuffled


@pytest.mark.parametrize("ignored", [-100, 255])
@pytest.mark.parametrize("metric", ["accuracy", "loss", F1Score("multiclass", num_classes=3, average="macro")])
def test_ignored_targets_do_not_count(metric, ignored):
    inputs, targets = eval_sets()[0].tensors
    masked = TensorDataset(
        inputs, targets.masked_fill(torch.arange(101) < 30, ignored).to(torch.uint8 if ignored > 0 else torch.long)
    )
    options = {"metric": metric, "batch_size": 20} | ({} if ignored == -100 else {"ignore_index": ignored})
    found, kept = (
        watch(network(), [one], [0], **options) for one in (masked, TensorDataset(inputs[30:], targets[30:]))
    )
    np.testing.assert_allclose(found.curves.scores, kept.curves.scores, rtol=1e-6)


def test_ignored_tokens_do_not_count():
    logits, tokens = torch.randn(4, 5, 7), torch.randint(7, (4, 5)).masked_fill(torch.eye(4, 5) > 0, -100)
    monitor = GapMonitor(nn.Identity(), [TensorDataset(logits, tokens)], metric=Perplexity())
    monitor.begin_task()
    assert monitor.curves.at(1, 0) == pytest.approx(functional.cross_entropy(logits.mT, tokens).exp().item())


@pytest.mark.parametrize("metric", ["accuracy", "loss", Accuracy("multiclass", num_classes=3, validate_args=False)])
@pytest.mark.parametrize(
    ("task", "label", "remedy"),
    [
        (0, 3, "label 3, but there are only 3 logits"),
        (0, -1, "ignore_index="),
        (0, -100, "all its"),
        (2, 3, "seen_only"),
    ],
)
def test_labels_that_cannot_be_scored_are_refused(metric, task, label, remedy):
    sets = eval_sets()
    sets[task].tensors[1][:] = label
    with pytest.raises(InputError, match=remedy):
        GapMonitor(network(), sets, metric=metric).begin_task()


def test_a_missing_head_points_to_seen_only():
    heads = [network()]
    with pytest.raises(InputError, match=r"'task_2'.*seen_only=True.*IndexError"):
        GapMonitor(heads[0], eval_sets(), predict_fn=lambda _, b, i: (heads[i](b[0]), b[1])).begin_task()


def test_several_metrics_share_one_forward_pass(plain, capsys):
    model, passes = network(), []
    model.register_forward_hook(lambda module, *_: None if module.training else passes.append(1))
    f1 = F1Score("multiclass", num_classes=3, average="macro")
    monitor = watch(model, metric={"acc": "accuracy", "loss": "loss", "f1": f1}, dirpath="run")
    assert len(passes) == 19 * 3 + 1 + 2  # and the earlier tasks at each switch
    table, summary, (inputs, targets) = curves("run"), monitor.summary, eval_sets()[1].tensors
    np.testing.assert_array_equal(table[["task_1", "task_2", "task_3"]], plain)
    assert table.loss_task_2[18] == pytest.approx(functional.cross_entropy(model(inputs), targets).item())
    assert table.f1_task_2[18] == pytest.approx(100 * f1(model(inputs), targets).item())
    alone = watch(network(), metric="loss").summary
    assert summary["other_metrics"]["loss"].items() <= alone.items()
    assert {"acc/task_1", "f1/task_3", "loss_gap/task_1/height"} <= scalars("run").keys()
    assert analyze(capsys, "run", "--columns", *(f"loss_task_{task}" for task in (1, 2, 3)))["gaps"] == alone["gaps"]
    for options in (["--scale=raw"], ["--switches=7"]):
        assert not analyze(capsys, "run", "--columns=loss_task_1", *options)["measure"]["higher_is_better"]
    assert "--lower-is-better" in error_of(capsys, "analyze", *Path("run").glob("events*"), "--columns=loss/task_1")
    assert load("run", metric="loss").runs.mean_height.item() == alone["mean_height"]


def test_coverage_error_is_not_a_share():
    samples = TensorDataset(torch.tensor([[0.9, 0.5, 0.1]]), torch.tensor([[1, 0, 1]]))
    monitor = GapMonitor(nn.Identity(), [samples], metric=MultilabelCoverageError(3))
    monitor.begin_task()
    assert (monitor.curves.at(1, 0), monitor.curves.measure.percent) == (3, False)


@pytest.mark.filterwarnings("ignore:The variance")
def test_an_undefined_metric_is_no_divergence():
    model = nn.Linear(1, 1)
    samples = TensorDataset(torch.arange(5.0)[:, None], torch.arange(5.0)[:, None])
    monitor = GapMonitor(model, [samples], metric=PearsonCorrCoef(), higher_is_better=True)
    monitor.begin_task()
    model.weight.data.zero_(), model.bias.data.zero_()
    monitor.step()
    with pytest.warns(UserWarning, match="undefined"):
        monitor.close()
    assert (monitor.diverged, monitor.summary["status"]) == (False, "running")


class AlwaysDropping(nn.Module):
    def forward(self, inputs):
        return functional.dropout(inputs, 0.5) * np.random.uniform(0.5, 1.5, 16).astype("f").item(3)


class OwnNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, inputs):
        return inputs + torch.randn(inputs.shape, generator=self.generator)


class RunningScale(nn.Module):
    """Replaces its statistics at every call, and keeps a count that has to match them."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scales", torch.ones(1))
        self.count = 1

    def forward(self, inputs):
        self.scales, self.count = torch.cat([self.scales, inputs.detach().std()[None]]), self.count + 1
        return inputs * self.count / self.scales.sum()


class LargeQueue(nn.Module):
    def __init__(self):
        super().__init__()
        self.queue = torch.zeros(10_000, 16)

    def forward(self, inputs):
        self.queue.data.lerp_(inputs.detach().mean(0), 0.5)
        return inputs - self.queue[0].clone()


class Renormalising(nn.Embedding):
    def __init__(self):
        super().__init__(200, 16, max_norm=1)

    def forward(self, inputs):
        return inputs + super().forward((inputs[:, 0].detach().abs() * 99).long() % 200)


@pytest.mark.parametrize("layer", [FakeQuantize, AlwaysDropping, OwnNoise, RunningScale, LargeQueue, Renormalising])
def test_a_forward_pass_that_has_effects_changes_neither_training_nor_later_scores(layer):
    def build():
        torch.manual_seed(0), np.random.seed(0)
        return network(layer())

    alone = build()
    for index in range(3):
        learn(alone, loader(index))
    monitor = watch(model := build(), every_n_steps=4)
    assert same_state(model, alone)
    assert {gap["boundary_change"] for gap in monitor.summary["gaps"]} == {0}
    with GapMonitor(model, eval_sets(1)) as still:
        still.begin_task()
        for _ in range(5):
            torch.rand(3), still.step()
    assert len(set(still.curves.scores[:, 0])) == 1


def test_the_users_autocast_does_not_reach_the_evaluation():
    model, dtypes = network(), set()
    model.register_forward_hook(lambda module, inputs, logits: dtypes.add(logits.dtype))
    monitor = GapMonitor(model, eval_sets(1))
    monitor.begin_task()
    with torch.autocast("cpu"), torch.inference_mode():
        monitor.step()
    assert (dtypes, monitor.curves.at(1, 1)) == ({torch.float32}, accuracy(model, eval_sets()[0]))


@pytest.mark.parametrize("ending", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_the_loss_is_the_same_whatever_the_model_ends_in(ending):
    model, (inputs, targets) = network(), eval_sets()[0].tensors
    monitor = GapMonitor(nn.Sequential(model, ending), eval_sets(), metric="loss")
    monitor.begin_task()
    assert monitor.curves.at(1, 0) == pytest.approx(nn.functional.cross_entropy(model(inputs), targets).item())


@pytest.mark.parametrize(("classes", "named"), [([0, 1], "label 2, which is not among"), ([0, 1, 2, 5], "class 5")])
def test_task_incremental_classes_must_fit_the_labels_and_the_logits(classes, named):
    with pytest.raises(InputError, match=named):
        GapMonitor(network(), eval_sets(1), task_incremental=[classes]).begin_task()
