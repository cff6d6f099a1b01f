"""What each format version stored must open in every later release. Never regenerate these fixtures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from stabgap_pl import GapMonitor, PathProbe, PerIterationEvalCallback, WeightAverageCallback, load
from stabgap_pl.cli.main import main
from stabgap_pl.core.checks import describe_environment
from stabgap_pl.metrics.registry import RUN_METRICS
from tests.models import Net, eval_sets, learn, loader, network, task, trainer
from tests.runs import ROOT, analyze, curves, error_of, fit, metrics

FORMAT_2, FORMAT_3, FORMAT_4, FORMAT_5 = (ROOT / f"tests/fixtures/format_{version}" for version in (2, 3, 4, 5))


@pytest.fixture(autouse=True)
def stored(isolated, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path, dirs_exist_ok=True)


def assert_has_all_of(gaps, stored):
    assert [{key: gap[key] for key in old} for gap, old in zip(gaps, stored, strict=True)] == stored != []


def test_a_run_folder(capsys):
    gaps = [gap | {"stretch": gap["train_task"], "boundary_change": None} for gap in metrics("run")["gaps"]]
    assert_has_all_of(analyze(capsys, "run")["gaps"], gaps)
    assert load("run").gaps.transient_drop.notna().all()


@pytest.mark.filterwarnings("ignore:This run goes on in another environment")
def test_a_checkpoint():
    assert main(["test", "--ckpt_path=run/checkpoints/last.ckpt"]) == 0
    resumed = fit("--ckpt_path=run/checkpoints/last.ckpt", small=False)
    assert (metrics(resumed)["status"], metrics(resumed)["run_id"]) == ("finished", metrics("run")["run_id"])
    assert curves(resumed)[:11].equals(curves("run"))


@pytest.mark.slow
def test_a_sweep(capsys):
    assert main(["report", "sweep", "--top=1"]) == 0
    assert "2 settings and 2 runs. Left out of every mean: none." in capsys.readouterr().out


def test_a_sweep_goes_on_without_training_its_runs_again(pictures):
    for path in Path("sweep/runs").glob("*/metrics.json"):  # as if they had been made on this machine
        here = describe_environment(torch.device("cpu"), processes=1) | {"threads": 1}
        path.write_text(json.dumps(metrics(path.parent) | {"environment": here}))
    fixed = {"data.steps_per_task": 4, "eval.num_samples": 50, "model.network.hidden_sizes": [8]}
    fixed["trainer.accelerator"] = "cpu"
    Path("more.yaml").write_text(json.dumps({"set": fixed, "grid": {"model.optimizer.init_args.lr": [0.1, 0.2, 0.3]}}))
    before = pd.read_csv("sweep/results.csv")
    assert main(["sweep", "--config=more.yaml", "--out=sweep", "--workers=0"]) == 0
    after, redefined = pd.read_csv("sweep/results.csv"), ["wf10", "wf100", "wp10", "wp100"]
    assert after[before.columns][:2].drop(columns=redefined).equals(before.drop(columns=redefined))
    assert after.learning_accuracy.notna().all()
    assert sorted(metrics(run)["format_version"] for run in Path("sweep/runs").iterdir()) == [1, 1, 4]
    assert main(["report", "sweep", "--top=1"]) == 0


@pytest.mark.filterwarnings("ignore:This run goes on in another environment")
def test_the_callbacks_state_in_another_model():
    def callbacks(folder):
        evaluate = PerIterationEvalCallback(eval_sets(), dirpath=folder, every_n_steps=4, record_raw=True)
        return evaluate, WeightAverageCallback(0.8)

    model, alone = Net(), callbacks("alone")
    for model.current_task, index in zip("abbc", (0, 1, 1, 2), strict=True):
        trainer(*alone).fit(model, loader(index))
    model, continued = Net(), callbacks("continued")
    model.load_state_dict(torch.load("own_model.ckpt", weights_only=True)["state_dict"])
    for callback in continued:
        callback.continue_from("own_model.ckpt")
    for model.current_task, index in zip("bc", (1, 2), strict=True):
        trainer(*continued).fit(model, loader(index))
    np.testing.assert_allclose(curves("continued"), curves("alone"), rtol=1e-5)
    assert metrics("continued")["task_ends"] == [6, 18, 24]


@pytest.mark.parametrize(("change", "named"), [({"format_version": 99}, "version 99"), ({"status": "done"}, "status")])
def test_a_later_version_or_an_edit_is_refused(change, named, capsys):
    Path("run/metrics.json").write_text(json.dumps(metrics("run") | change))
    assert named in error_of(capsys, "analyze", "run")


@pytest.mark.filterwarnings("ignore:This run goes on in another environment")
def test_version_2_with_another_order_two_metrics_and_a_changed_head(capsys):
    stored = metrics(FORMAT_2 / "run")
    assert_has_all_of(analyze(capsys, FORMAT_2 / "run")["gaps"], stored["gaps"])
    losses = analyze(capsys, FORMAT_2 / "run", "--columns", *(f"loss_task_{task}" for task in (1, 2, 3)))
    assert_has_all_of(losses["gaps"], stored["other_metrics"]["loss"]["gaps"])
    assert load(FORMAT_2 / "run", metric="loss").gaps.height.tolist() == [gap["height"] for gap in losses["gaps"]]

    model, sets = Net(), dict(zip("ABC", eval_sets(), strict=True))
    model.network[2], model.current_task = torch.nn.Linear(16, 4), "B"
    model.load_state_dict(torch.load(FORMAT_2 / "own_model.ckpt", weights_only=True)["state_dict"])
    both = {"accuracy": "accuracy", "loss": "loss"}
    callbacks = PerIterationEvalCallback(sets, dirpath="continued", metric=both), WeightAverageCallback(0.8)
    for callback in callbacks:
        callback.continue_from(FORMAT_2 / "own_model.ckpt")
    trainer(*callbacks).fit(model, loader(1))
    summary = metrics("continued")
    assert (summary["status"], summary["task_order"], summary["setting"]) == ("finished", [3, 1, 2], {"method": "sgd"})
    assert_has_all_of(summary["gaps"][:1], stored["gaps"])
    assert [gap["boundary_change"] for gap in summary["gaps"][1:]] == [0, 0]


def test_version_3_of_runs_in_version_2_of_a_sweep():
    stored = pd.read_csv(FORMAT_3 / "sweep/results.csv")
    for window in (None, 1000):  # as they were stored, and measured anew
        runs = load(FORMAT_3 / "sweep", window=window).runs
        np.testing.assert_allclose(runs[["seed", *RUN_METRICS]], stored[["seed", *RUN_METRICS]])


@pytest.mark.filterwarnings("ignore:This run goes on in another environment")
@pytest.mark.parametrize("checkpoint", sorted(FORMAT_3.glob("*.ckpt")), ids=lambda path: path.stem)
def test_a_checkpoint_with_a_baselines_state(checkpoint):
    resumed = fit(f"--ckpt_path={checkpoint}", "--checkpoint.allow_edits=true", small=False)
    left_alone = json.loads((FORMAT_3 / "losses.json").read_text())[checkpoint.stem]
    assert curves(resumed).loss[1:].tolist() == pytest.approx(left_alone, rel=1e-4)


@pytest.mark.filterwarnings("ignore:This run goes on in another environment")
def test_version_4_of_an_adaptive_run_with_version_3_of_its_monitor(capsys):
    stored = metrics(FORMAT_4 / "run")
    found = analyze(capsys, FORMAT_4 / "run")
    assert [found[key] for key in ("gaps", "forward_share", "adaptive")] == [
        stored["gaps"],
        stored["forward_share"],
        stored["adaptive"],
    ]

    model, (weights, state) = network(), torch.load(FORMAT_4 / "own_loop.pt", weights_only=True)
    model.load_state_dict(weights)
    with GapMonitor(model, [task(index, 400, seed=1) for index in range(2)], adaptive=True, dirpath="on") as monitor:
        monitor.load_state_dict(state)
        learn(model, list(loader(1))[3:], monitor, lr=0.05)
    assert curves("on")[:10].equals(curves(FORMAT_4 / "run")[:10])
    assert curves("on").share_task_2[10] < 1
    np.testing.assert_allclose(
        curves("on")[["task_1", "task_2"]], curves(FORMAT_4 / "run")[["task_1", "task_2"]], atol=0.5
    )


@pytest.mark.filterwarnings("ignore:This run goes on in another environment")
def test_version_1_of_the_probes_with_version_4_of_their_monitor(pictures):
    assert main(["explain", str(FORMAT_5 / "run"), "--out=page"]) == 0
    assert len(pictures) == 5

    model, (weights, state) = network(), torch.load(FORMAT_5 / "own_loop.pt", weights_only=True)
    model.load_state_dict(weights)
    probes = ["classes", "gradients", "head", PathProbe(3), "sharpness"]
    with GapMonitor(model, eval_sets(2), probes=probes, dirpath="on") as monitor:
        monitor.load_state_dict(state)
        learn(model, list(loader(1))[3:], monitor)
    for path in (FORMAT_5 / "run/probes").glob("*.csv"):
        stored = pd.read_csv(path)
        pd.testing.assert_frame_equal(pd.read_csv(f"on/probes/{path.name}")[stored.columns], stored, rtol=0.02)
