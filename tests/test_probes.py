"""Probes on cases whose answer is known, and their promise to leave training alone."""

import copy
import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanSquaredError

from stabgap_pl import (
    ClassesProbe,
    GapMonitor,
    GradientsProbe,
    HeadProbe,
    PathProbe,
    PerIterationEvalCallback,
    Probe,
    SharpnessProbe,
)
from stabgap_pl.core.probes.sharpness import top_eigenvalue
from stabgap_pl.errors import InputError
from tests.by_hand import linear
from tests.models import (
    Net,
    Reader,
    TaskPerEpoch,
    accuracy,
    eval_sets,
    fit_tasks,
    learn,
    loader,
    network,
    same_state,
    task,
    trainer,
    watch,
)
from tests.runs import assert_same_run, curves, error_of, fit, probe_files, resume


def table(name, folder="run"):
    return pd.read_csv(Path(folder, "probes", f"{name}.csv"))


def switch_to(model, sets, probe, *changes, **options):
    """The first set counts as learned. Each change is one update of the second task."""
    with GapMonitor(model, sets, pretrained_tasks=1, probes=probe, dirpath="run", **options) as monitor:
        monitor.begin_task()
        for change in changes:
            with torch.no_grad():
                change()
            monitor.step(lr=0.5)


def pairs(inputs, targets):
    return TensorDataset(torch.tensor(inputs), torch.tensor(targets))


def test_classes_of_a_model_whose_new_class_takes_over():
    model = linear([1.0, 0.0], [0.0, 1.0], [0.0, 0.0])
    old = pairs([[2.0, 0.0], [3.0, 1.0], [0.0, 2.0], [1.0, 3.0], [2.0, 1.0]], [0, 0, 1, 1, 1])  # the last is wrong
    sets = [DataLoader(old, 2, sampler=[4, 3, 2, 1]), pairs([[5.0, 5.0]] * 2, [2, 2])]
    switch_to(model, sets, "classes", lambda: model.weight[2].copy_(torch.tensor([0.0, 2.0])), model.weight[2].zero_)
    whole, each = table("classes").query("task == 1"), table("classes.by_class").query("task == 1")
    assert whole[["accuracy", "masked_accuracy"]].values.tolist() == [[75, 75], [25, 75], [75, 75]]
    assert each.query("step == 1")[["label", "accuracy", "samples"]].values.tolist() == [[0, 100, 1], [1, 0, 3]]
    flips = table("classes.flips")[["lowest_step", "sample", "label", "answer"]]
    assert sorted(flips.values.tolist()) == [[1, 2, 1, 2], [1, 3, 1, 2]]


def test_classes_sees_the_lowest_point_whatever_its_cadence():
    summary = watch(network(), probes=ClassesProbe(dense_steps=0, every_n_steps=100), dirpath="run").summary
    for gap in summary["gaps"]:
        rows = table("classes").query(f"task == {gap['task']} and stretch == {gap['stretch']}")
        assert (rows.accuracy.iloc[0], rows.accuracy.min()) == (gap["reference"], gap["minimum"])
    assert len(table("classes").step.unique()) < 19


def test_gradients_worked_out_by_hand():
    """With zero weights, the gradient is (1/2 - is_label) times the input."""
    model = linear([0.0, 0.0], [0.0, 0.0])
    sets = [pairs([[3.0, 4.0]] * 2, [0, 0]), pairs([[2.0, 0.0]] * 2, [1, 1])]
    switch_to(model, sets, "gradients", lambda: model.weight.fill_(1.5), lambda: model.weight[0, 0].add_(4))
    first = table("gradients").iloc[0]
    assert [first.old_norm, first.new_norm, first.cosine] == pytest.approx([5 / 2**0.5, 2**0.5, -0.6])
    assert table("gradients.layers")[["update_norm", "weight_norm"]].values.tolist() == [[3, 0], [4, 3]]


@pytest.mark.parametrize("ending", [nn.Identity(), nn.LogSoftmax(1), nn.Softmax(1)])
def test_gradients_of_given_samples_in_uneven_batches_whatever_the_model_ends_in(ending):
    plain, training = network(), {"b": task(1), "a": task(0)}
    probe = GradientsProbe(samples=training)
    switch_to(nn.Sequential(plain, ending), dict(zip("ab", eval_sets(2), strict=True)), probe, batch_size=20)
    loss = functional.cross_entropy(plain(task(0).tensors[0]), task(0).tensors[1])
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, [*plain.parameters()])]).norm()
    assert table("gradients").old_norm[0] == pytest.approx(expected.item(), rel=1e-5)


def test_sharpness_of_a_quadratic_loss():
    """The Hessian of the mean squared error is 2 X'X / n."""
    inputs = [torch.randn(40, 30, generator=torch.Generator().manual_seed(seed)) * (1 + seed) for seed in (0, 1)]
    sets = [TensorDataset(one, torch.ones(40, 1)) for one in inputs]
    switch_to(nn.Linear(30, 1, bias=False), sets, SharpnessProbe(functional.mse_loss), int, metric=MeanSquaredError())
    both, new = (np.linalg.eigvalsh((2 * x.T @ x / len(x)).numpy())[-1] for x in (torch.cat(inputs), inputs[1]))
    rows = table("sharpness")
    assert [*rows.sharpness, rows.new_task_sharpness[0]] == pytest.approx([both, both, new], rel=0.01)
    assert rows.lr_times_sharpness[1] == pytest.approx(0.5 * both, rel=0.01)


@given(st.integers(0, 1000), st.integers(1, 300), st.floats(0, 5))
def test_the_top_eigenvalue_beside_larger_negative_ones(seed, size, negative):
    generator = torch.Generator().manual_seed(seed)
    values = torch.cat([torch.rand(size, generator=generator) ** 8, torch.tensor([1.3, -negative])])
    assert top_eigenvalue(values.mul, torch.randn(size + 2, generator=generator)) == pytest.approx(1.3, rel=0.01)


@pytest.mark.parametrize("kind", ["rnn", "attention"])
def test_sharpness_against_the_whole_hessian_of_a_model_with_fused_kernels(kind):
    model = Reader(kind).eval()
    switch_to(model, eval_sets(2), "all")
    inputs, targets = (torch.cat(part) for part in zip(*(one.tensors for one in eval_sets(2)), strict=True))
    weights = dict(model.named_parameters())

    def loss(flat):
        parts = flat.split([one.numel() for one in weights.values()])
        given = {name: part.view_as(one) for (name, one), part in zip(weights.items(), parts, strict=True)}
        return functional.cross_entropy(torch.func.functional_call(model, given, inputs), targets)

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        hessian = torch.autograd.functional.hessian(loss, nn.utils.parameters_to_vector(weights.values()))
    assert table("sharpness").sharpness[0] == pytest.approx(torch.linalg.eigvalsh(hessian)[-1].item(), rel=0.01)


def clusters(labels):
    noise = 0.1 * torch.randn(20 * len(labels), 4, generator=torch.Generator().manual_seed(labels[0]))
    return TensorDataset(torch.eye(4)[labels * 20] + noise, torch.tensor(labels * 20))


@pytest.mark.parametrize("probe", [HeadProbe(), HeadProbe("0")])
def test_head_tells_a_disturbed_head_from_disturbed_features(probe):
    model = nn.Sequential(linear(*torch.eye(4).tolist()), linear(*torch.eye(4).tolist()))
    switch_to(model, [clusters([0, 1]), clusters([2, 3])], probe, model[1].weight.neg_, model[0].weight[:2].zero_)
    rows = table("head").query("task == 1")
    assert rows.head_accuracy[:2].tolist() == [100, 0]
    assert rows.class_mean_accuracy[:2].tolist() == [100, 100]
    assert rows.class_mean_accuracy.iloc[2] < 65
    assert {*rows.features} == {"output of 0" if probe.layer else "input of 1"}


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.heads, self.scale = (
            nn.Linear(6, 4),
            nn.ModuleList(nn.Linear(4, 3) for _ in "ab"),
            nn.PReLU(6, 1),
        )

    def forward(self, inputs):
        return self.scale(torch.cat([head(self.body(inputs)) for head in self.heads], 1)).softmax(1)


@pytest.mark.parametrize(
    ("options", "heads", "knows_task"),
    [
        ({}, [1, 1], 0),
        ({"predict_fn": lambda model, batch, task: (model(batch[0])[:, 3 * task :][:, :3], batch[1])}, [0, 1], 1),
        ({"task_incremental": [[0, 1, 2], [0, 1, 2, 3]]}, [1, 1], 1),
    ],
)
def test_head_finds_the_layer_that_gives_the_logits_and_keeps_it_when_they_are_bent(options, heads, knows_task):
    model = Heads()
    switch_to(model, eval_sets(2), "head", lambda: model.scale.weight.uniform_(-1, 1), **options)
    assert table("head").features.tolist() == [f"input of heads.{head}" for head in heads] * 2
    assert {*table("head").knows_task} == {knows_task}


def test_no_sample_is_in_the_class_mean_that_scores_it():
    model = network()
    switch_to(model, eval_sets(2), "head")
    features, labels = model[:2](eval_sets()[0].tensors[0]).detach(), eval_sets()[0].tensors[1]
    right = 0
    for sample in range(101):
        means = torch.stack([features[(labels == one) & (torch.arange(101) != sample)].mean(0) for one in range(3)])
        right += int((means - features[sample]).norm(dim=1).argmin() == labels[sample])
    assert table("head").class_mean_accuracy_in_task[0] == pytest.approx(100 * right / 101)


def test_the_path_ends_at_the_last_update_although_the_model_is_changed_before_the_next_task():
    model, states = network(nn.BatchNorm1d(16)), []
    with GapMonitor(model, eval_sets(), probes=PathProbe(5), dirpath="run") as monitor:
        for index in range(3):
            nn.init.normal_(model[3].weight)
            monitor.begin_task()
            start = copy.deepcopy(model.state_dict())
            learn(model, loader(index), monitor)
            states.append((start, copy.deepcopy(model.state_dict())))
    for row in table("path").itertuples():
        start, end = states[row.stretch - 1]
        model.load_state_dict({name: start[name] + row.position * (end[name] - start[name]) for name in end})
        assert row.score == pytest.approx(accuracy(model.eval(), eval_sets()[row.task - 1]))
    assert len(table("path")) == 5 * (2 + 3)


class RecklessProbe(Probe):
    every_n_steps = 1

    def measure(self, now):
        with torch.enable_grad():
            now.loss(now.task).backward()
        now.model.requires_grad_().train()(torch.randn(4, 6))
        for weights in now.model.parameters():
            weights.add_(np.random.rand())
        now.memory["calls"] = now.memory.get("calls", 0) + 1
        now.record(calls=now.memory["calls"], text="=1+1", nothing=torch.tensor([torch.nan]))


@settings(max_examples=8)
@given(
    st.fixed_dictionaries(
        {"every_n_steps": st.sampled_from([1, 4]), "ema_decay": st.sampled_from([None, 0.7])},
        optional={"adaptive": st.just(True), "seen_only": st.just(True), "num_samples": st.just(40)},
    ),
    st.integers(1, 18),
)
@pytest.mark.slow
def test_training_and_its_curves_stay_the_same_and_a_resume_gives_the_same_files(options, stop):
    def run(folder, probes, stop=None):
        shutil.rmtree(folder, ignore_errors=True)
        model, summed = network(nn.BatchNorm1d(16), nn.Dropout(0.3)), []
        model[0].weight.register_hook(lambda gradient: summed.append(gradient.sum().item()))
        model[0].bias.requires_grad = False
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        monitor = GapMonitor(model, eval_sets(), probes=probes, dirpath=folder, **options)
        for step, (inputs, targets) in enumerate(batch for index in range(3) for batch in loader(index)):
            if step % 6 == 0:
                model[4].bias.data.add_(torch.randn(3))
                monitor.begin_task()
            functional.cross_entropy(model(inputs), targets).backward()  # the gradients pile up, so they must stay
            optimizer.step()
            monitor.step(lr=0.2)
            if step + 1 == stop:
                torch.save(monitor.state_dict(), saved := io.BytesIO())
                monitor = GapMonitor(model, eval_sets(), probes=probes, dirpath=folder, **options)
                monitor.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
        monitor.close()
        return model, summed

    probes = ["classes", GradientsProbe(dense_steps=2, every_n_steps=4), "head", PathProbe(3), RecklessProbe()]
    probes.append(SharpnessProbe(dense_steps=0))
    (plain, plain_sums), (probed, sums), _ = run("plain", None), run("run", probes), run("resumed", probes, stop)
    assert same_state(plain, probed)
    assert sums == plain_sums
    assert curves("run").equals(curves("plain"))
    assert probe_files("resumed") == probe_files("run")
    assert table("reckless").calls.tolist() == [*range(1, 22)]
    assert Path("run/probes/reckless.csv").read_text().splitlines()[1] == "0,1,1,1,'=1+1,"


def test_probes_see_the_live_weights_of_an_averaged_run():
    watch(network(), probes="all", dirpath="plain")
    watch(network(), probes="all", ema_decay=0.9, record_raw=True, dirpath="run")
    assert probe_files("run") == probe_files("plain")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_callback_leaves_training_alone_and_a_task_may_take_several_fits(precision):
    evaluate = PerIterationEvalCallback(eval_sets(), probes="all", dirpath="run")
    probed = fit_tasks(Net(nn.Dropout(0.3)), evaluate, precision=precision)
    assert same_state(probed, fit_tasks(Net(nn.Dropout(0.3)), precision=precision))

    model, evaluate = Net(nn.Dropout(0.3)), PerIterationEvalCallback(eval_sets(), probes="all", dirpath="halves")
    for model.current_task in range(3):
        for half in (slice(3), slice(3, 6)):
            trainer(evaluate, precision=precision).fit(model, DataLoader([*loader(model.current_task)][half], None))
    assert table("path", "halves").groupby("stretch").size().tolist() == [42, 63]
    assert not table("classes", "halves").duplicated(["step", "stretch", "task"]).any()


def test_lightnings_checkpoint_within_a_step_resumes_the_probes():
    def run(folder, **arguments):
        evaluate = PerIterationEvalCallback(eval_sets(), probes="all", dirpath=folder, task_fn=epoch)
        saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=6, save_top_k=-1)
        settings = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1, "enable_checkpointing": True}
        trainer(evaluate, saving, **settings).fit(TaskPerEpoch(), **arguments)

    def epoch(trainer, module):
        return trainer.current_epoch

    run("run")
    run("resumed", ckpt_path="run/step=12.ckpt")
    assert probe_files("resumed") == probe_files("run")


@pytest.mark.slow
def test_fit_resumes_its_probes_into_the_new_folder():
    sharpness = "{class_path: stabgap_pl.SharpnessProbe, init_args: {dense_steps: 0}}"
    probes = f"--eval.probes=[classes, gradients, head, path, {sharpness}]"
    alone, resumed = fit(probes), resume(fit(probes, "--trainer.max_steps=17"))
    assert_same_run(resumed, alone)
    assert probe_files(resumed) == probe_files(alone)
    assert table("sharpness", alone).step.tolist() == [0, 12, 12, 24, 24, 36]
    assert curves(alone).equals(curves(fit()))


def test_a_resume_with_other_probes_is_refused():
    state = watch(network(), probes="path").state_dict()
    with pytest.raises(InputError, match="probes was"):
        GapMonitor(network(), eval_sets(), probes="head").load_state_dict(state)


@pytest.mark.filterwarnings("ignore:The run diverged")
@pytest.mark.parametrize("every_n_steps", [1, 5])
def test_a_run_that_diverges_keeps_its_rows_and_makes_none_up(every_n_steps):
    model = network()
    changes = [int, *[lambda: model[0].weight.fill_(torch.nan)] * 5]
    switch_to(model, eval_sets(2), "all", *changes, every_n_steps=every_n_steps)
    assert (
        table("classes").step.max()
        == table("head").step.max()
        == table("sharpness").dropna(subset="sharpness").step.max()
        == 1
    )


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.prototypes = nn.Linear(6, 4), nn.Parameter(torch.randn(5, 4))  # fewer features than classes

    def forward(self, inputs):
        return functional.normalize(self.body(inputs)) @ self.prototypes.T


class Keeping(Probe):
    def measure(self, now):
        now.memory["scores"] = [np.zeros(2)]


def labels_only(model, batch, task_index):
    return model(batch[0]).argmax(1), batch[1]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"probes": ["sharp"]}, "'sharp'"),
        ({"probes": [HeadProbe]}, "objects of a Probe class"),
        ({"probes": ["all", "head"]}, "Two probes"),
        ({"probes": Probe(name="mine")}, "would record nothing"),
        ({"probes": HeadProbe(name="../up")}, "small letters"),
        ({"probes": HeadProbe(every_n_steps=0)}, "every_n_steps of the probe head"),
        ({"probes": "head"}, r"no layer is seen to give the logits.*layer="),
        ({"probes": HeadProbe("backbone")}, "no module 'backbone'"),
        ({"probes": GradientsProbe(samples=[task(0)])}, "no set for 'task_2'"),
        ({"probes": "sharpness", "predict_fn": labels_only}, "loss="),
        ({"probes": Keeping()}, "not a ndarray"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(options, named):
    with pytest.raises(InputError, match=named):
        GapMonitor(Cosine(), eval_sets(), dirpath="run", **options).begin_task()
    assert not Path("run").exists()


def test_an_unknown_probe_in_a_config(capsys):
    assert "gradients" in error_of(capsys, "fit", "--eval.probes=[gradient]")
