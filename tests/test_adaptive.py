import io
import shutil
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import F1Score

from stabgap_pl import GapMonitor, PerIterationEvalCallback, load
from stabgap_pl.cli.main import main
from stabgap_pl.core import forecast
from stabgap_pl.errors import InputError
from tests.models import Net, accuracy, eval_sets, learn, loader, network, same_state, task, trainer, watch
from tests.runs import analyze, assert_same_run, curves, fit, metrics, resume, scalars

EXACT_MEASURES = ("reference", "height", "time_to_min", "recovery", "lasting_drop", "boundary_change")


def large_sets():
    return [task(index, 1000, seed=1) for index in range(3)]


@cache
def batches(index):
    """The new task, and a little of the earlier ones."""
    parts = [task(one, 400 if one == index else 200).tensors for one in range(index + 1)]
    inputs, targets = (torch.cat(part) for part in zip(*parts, strict=True))
    return [(inputs[start::16], targets[start::16]) for start in range(16)]


def run(model, sets=None, order=(0, 1, 2), between=lambda model: None, **options):
    with GapMonitor(model, sets or large_sets(), **options) as monitor:
        for index in order:
            monitor.begin_task(f"task_{index + 1}")
            learn(model, batches(index), monitor, lr=0.2)
            between(model)
    return monitor


def decisive(monitor):
    summary = monitor.summary
    gaps = [[gap[name] for name in EXACT_MEASURES] for gap in summary["gaps"]]
    return gaps, summary["final_accuracy"], summary["min_acc"], summary["steps_to_90"]


def shrink(model):
    model[-1].weight.data[0] *= 0.5


def with_ignored():
    return [
        TensorDataset(x, y.masked_fill(torch.arange(1000) % 3 == 0, -100)) for x, y in (s.tensors for s in large_sets())
    ]


def with_a_masked_class(model, batch, _, mask=-torch.inf):
    return nn.functional.pad(model(batch[0]), (0, 1), value=mask), batch[1]


def with_a_likely_stranger(model, batch, _):
    return nn.functional.pad(model(batch[0]), (0, 1), value=25).softmax(1), batch[1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"between": shrink, "order": (0, 1, 0, 2)},
        {"sets": with_ignored(), "seen_only": True, "percent": False},
        {"predict_fn": lambda model, batch, _: (model(batch[0]).softmax(1), batch[1]), "every_n_steps": 3},
        {"predict_fn": partial(with_a_masked_class, mask=-1e7)},
        {"predict_fn": with_a_likely_stranger, "task_incremental": [[0, 1, 2]] * 3},
        {"predict_fn": lambda model, batch, _: (model(batch[0]).squeeze(), batch[1]), "batch_size": 24},
        {"predict_fn": with_a_masked_class, "ema_decay": 0.5, "record_raw": True},
        {"sets": [DataLoader(one, 64, shuffle=True) for one in large_sets()], "pretrained_tasks": 1, "order": (1, 2)},
    ],
    ids=lambda options: "-".join(options),
)
def test_against_an_exact_run(options):
    model, twin = network(), network()
    adaptive, exact = run(model, adaptive=True, **options), run(twin, **options)
    assert same_state(model, twin)
    assert decisive(adaptive) == decisive(exact)
    table, truth, scale = (
        curves(adaptive.directory),
        curves(exact.directory),
        1 if options.get("percent", True) else 100,
    )
    scores, shares, estimates = (table.filter(regex=f"^{name}task").to_numpy() for name in ("", "share_", "estimate_"))
    errors = scale * np.abs(scores - truth.filter(regex="^task").to_numpy())
    assert np.nanmean(errors) < 0.1
    assert (errors[shares >= 1] == 0).all()
    assert np.isnan(estimates[shares < 1]).all()
    assert table.filter(regex="^raw").equals(truth.filter(regex="^raw"))
    summary, checked = adaptive.summary, np.abs(estimates - scores)[~np.isnan(estimates)]
    assert summary["forward_share"] == pytest.approx(np.nanmean(shares))
    assert np.nanquantile(shares, 0.25) < 0.7
    assert [*summary["adaptive"].values()] == pytest.approx(
        [len(checked), np.nanmean(np.abs(estimates - scores)[shares == 1]), checked.max()]
    )
    assert (exact.summary["forward_share"], exact.summary["adaptive"]) == (1, None)


def test_the_share_counts_the_forward_passes_of_its_row():
    model, counts = network(), []
    model.register_forward_hook(lambda module, inputs, _: counts.append(0 if module.training else len(inputs[0])))
    with GapMonitor(model, large_sets(), adaptive=True) as monitor:
        monitor.begin_task()
        learn(model, batches(0)[:3], monitor)
        counts.clear()
        learn(model, batches(0)[3:9], monitor)
        assert (
            0 < sum(counts) == round(1000 * curves(monitor.directory)[4:].filter(regex="^share").sum().sum()) < 12_000
        )


@settings(max_examples=25)
@given(st.integers(0, 99), st.sampled_from([2, 5, 60]), st.sampled_from([0, 0.01, 0.3, 30]))
def test_any_change_of_the_logits_is_followed_closely(seed, classes, noise):
    """A linear change needs few samples, and one that no map explains gets all that are in doubt."""
    random = np.random.default_rng(seed)
    before = random.normal(size=(classes, 4)) @ random.normal(size=(4, 800))
    after = (np.eye(classes) + random.normal(size=(classes, classes)) / classes) @ before + random.normal(
        size=(classes, 1)
    )
    after, targets = (after + noise * random.normal(size=after.shape)).astype("f4"), before.argmax(0)
    rule = forecast.estimate(before.astype("f4"), targets, np.arange(30), lambda correct: False)
    with pytest.raises(StopIteration) as end:  # noqa: PT012
        chosen = next(rule)
        while True:
            chosen = rule.send(after[:, chosen])
    found = end.value.value
    assert abs(found.correct - (after.argmax(0) == targets).sum()) <= 4
    assert found.scored < 250 or noise > 0.01


def test_a_run_without_a_gap_is_seldom_scored_in_full():
    model = network()
    with GapMonitor(model, large_sets()[:1] * 2, adaptive=True) as monitor:
        monitor.begin_task()
        learn(model, batches(0) * 2)
        monitor.step()
        monitor.begin_task()
        learn(model, batches(0) * 3, monitor, lr=0.001)
    assert monitor.summary["mean_height"] <= 0.3
    assert (curves(monitor.directory).share_task_1[2:] >= 1).mean() < 0.25


@pytest.mark.parametrize("stop", [7, 16, 17])
def test_a_plain_loop_resumes_exactly(stop):
    steps = [(index, batch) for index in range(2) for batch in batches(index)]

    def go(monitor, model, part):
        for index, batch in part:
            monitor.begin_task(f"task_{index + 1}")
            learn(model, [batch], monitor)

    model = network()
    with GapMonitor(model, large_sets()[:2], adaptive=True, dirpath="alone") as monitor:
        go(monitor, model, steps[:stop])
        torch.save([monitor.state_dict(), model.state_dict()], saved := io.BytesIO())
        go(monitor, model, steps[stop:])
    state, weights = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    model.load_state_dict(weights)
    with pytest.raises(InputError, match="adaptive was True, is False"):
        GapMonitor(model, large_sets()[:2]).load_state_dict(state)
    with GapMonitor(model, large_sets()[:2], adaptive=True, dirpath="resumed") as monitor:
        monitor.load_state_dict(state)
        go(monitor, model, steps[stop:])
    assert_same_run(Path("resumed"), Path("alone"))
    assert scalars("alone")["accuracy/task_1"] == [*enumerate(curves("alone").task_1.astype("f4"))]


def test_a_checkpoint_between_the_halves_of_a_step_resumes_exactly():
    def fit_from(folder, checkpoint=None, *others):
        evaluate = PerIterationEvalCallback(large_sets()[:1], adaptive=True, dirpath=folder)
        trainer(evaluate, *others, max_epochs=3, enable_checkpointing=bool(others)).fit(
            Net(), loader(0), ckpt_path=checkpoint
        )
        return Path(folder, "curves.csv").read_text()

    saving = ModelCheckpoint("saved", "{step}", every_n_train_steps=6, save_top_k=-1)
    alone = fit_from("alone")
    assert fit_from("saving", None, saving) == alone
    assert fit_from("resumed", "saved/step=6.ckpt") == alone


@pytest.mark.slow
def test_fit_resumes_exactly_and_is_never_taken_for_exact(capsys, pictures):
    arguments = ["--eval.adaptive=true", "--eval.num_samples=500"]
    alone, exact = fit(*arguments), fit(arguments[1])
    assert "adaptive estimates" in capsys.readouterr().out
    assert_same_run(resume(fit(*arguments, "--trainer.max_steps=17"), "--trainer.max_steps=-1"), alone)
    assert metrics(alone)["mean_height"] == metrics(exact)["mean_height"]

    Path("log").mkdir()
    for events in alone.glob("events.*"):
        shutil.copy(events, "log")
    for source in (alone, "log", shutil.copy(alone / "curves.csv", "table.csv")):
        found = analyze(capsys, source)
        assert found["adaptive"] is not None
        assert found["forward_share"] == pytest.approx(metrics(alone)["forward_share"])
    assert main(["report", str(alone), str(exact), "--out=report"]) == 0
    rows = [
        line
        for line in Path("report/tables/overview.md").read_text().splitlines()
        if "eval.adaptive=" in line or "adaptive=" in line
    ]
    assert sorted("≈" in row for row in rows) == [False, True]
    assert load(alone, exact).runs.forward_share.max() == 1


def test_own_runs_are_not_pooled_with_exact_ones():
    for seed, adaptive in enumerate((False, True)):
        watch(network(), adaptive=adaptive, setting={"method": "sgd"}, run_seed=seed, dirpath=f"runs/{seed}")
    assert load("runs").runs.setting.nunique() == 2


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"metric": "loss"}, "the metric is loss"),
        ({"metric": F1Score("multiclass", num_classes=3)}, "f1"),
        ({"metric": {"accuracy": "accuracy", "loss": "loss"}}, "alone"),
        ({"resample": True}, "resample"),
        ({"predict_fn": lambda model, batch, _: (model(batch[0]).argmax(1), batch[1])}, "one row of logits"),
        ({"predict_fn": lambda model, batch, _: (model(batch[0]).repeat(2, 1), batch[1].repeat(2))}, "one row"),
    ],
)
def test_what_it_cannot_serve_is_refused_before_training(options, named):
    with pytest.raises(InputError, match=named):
        GapMonitor(network(), eval_sets(), adaptive=True, **options).begin_task()


def test_a_model_that_depends_on_its_batch_is_scored_in_full():
    def make():
        return network(nn.BatchNorm1d(16, track_running_stats=False))

    with pytest.warns(UserWarning, match="depend on the batch"):
        adaptive = watch(make(), adaptive=True)
    np.testing.assert_array_equal(adaptive.curves.scores, watch(make()).curves.scores)
    assert adaptive.summary["forward_share"] == 1


def test_a_head_that_grows_or_fails_within_a_task():
    model, (samples, *_) = network(), large_sets()
    with GapMonitor(model, [samples], adaptive=True) as monitor:
        monitor.begin_task()
        learn(model, batches(0)[:4], monitor)
        model[-1] = nn.Linear(16, 5)
        monitor.step()
        assert monitor.curves.at(1, 5) == accuracy(model, samples)
        model[-1].weight.data[0, 0] = torch.nan
        with pytest.warns(UserWarning, match="diverged at step 6"):
            monitor.step()


class Calibration:
    def __init__(self):
        self.values = {"bias": torch.zeros(3)}


@pytest.mark.filterwarnings("error")
def test_a_correction_after_a_task_is_never_taken_for_its_last_update():
    def corrected(holder, **options):
        model = network()
        model.held = holder

        def bias():
            return (holder if isinstance(holder, dict) else holder.values)["bias"]

        model.register_forward_hook(lambda module, inputs, logits: logits + module.bias())
        model.bias = bias
        return run(model, between=lambda _: bias()[0].sub_(2), **options)

    exact = corrected(Calibration())
    assert decisive(corrected(Calibration().values, adaptive=True)) == decisive(exact)
    with pytest.warns(UserWarning, match="stay estimates"):
        adaptive = corrected(Calibration(), adaptive=True)
    np.testing.assert_allclose(adaptive.curves.scores, exact.curves.scores, atol=1)
    assert [step for step, _ in scalars(adaptive.directory)["accuracy/task_1"]] == [*range(49)]


def test_the_logs_of_a_run_that_crashed_have_its_last_row():
    model = network()
    with suppress(KeyboardInterrupt), GapMonitor(model, large_sets(), adaptive=True, dirpath="run") as monitor:
        monitor.begin_task()
        learn(model, batches(0)[:5], monitor)
        raise KeyboardInterrupt
    assert [step for step, _ in scalars("run")["accuracy/task_1"]] == [*range(6)]


def test_a_tiny_set_is_scored_once_and_exactly():
    sets = [task(index, 20) for index in range(3)]
    adaptive = watch(network(), sets, adaptive=True)
    np.testing.assert_array_equal(adaptive.curves.scores, watch(network(), sets).curves.scores)
    assert adaptive.summary["forward_share"] == 1
