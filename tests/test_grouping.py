"""Which runs are seeds of one experiment, as a report and `load` see it. No run may vanish."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stabgap_pl import load
from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Measure
from stabgap_pl.report.groups import Group
from stabgap_pl.report.labels import distinguishing_values, label_apart
from stabgap_pl.storage.identity import canonical
from tests.runs import curves, fit, resume
from tests.studies import dipping, records, report, table, write_run, write_seeds, write_sweep

pytestmark = pytest.mark.usefixtures("pictures")


def counts():
    return {name: (int(row["runs"]), row["left out"]) for name, row in table("all_settings").items()}


@pytest.mark.slow
def test_runs_of_fit_are_grouped_by_everything_that_can_change_a_result():
    resume(fit("--trainer.max_steps=5"))
    fit("--trainer.callbacks+=LearningRateMonitor")
    fit("--seed_everything=1", "--trainer.logger=false", "--gap.window=3")
    fit("--trainer.callbacks+=tests.models.Shrinking")
    fit("--model.optimizer.lr=0.1", "--trainer.max_steps=5")
    report("lightning_logs")
    assert counts() == {
        "lr=0.2, callbacks=null": (2, "none"),
        "lr=0.2, callbacks=[Shrinking]": (1, "none"),
        "lr=0.1": (0, "1 unfinished"),
    }
    assert {Path(row["run"]).name: row["status"] for row in records("left_out")} == {
        "version_0": "continued",
        "version_2": "repeated",
        "version_5": "unfinished",
    }


def test_own_runs_are_grouped_by_setting_at_any_depth_and_by_any_path():
    write_seeds("runs/x/y/z/w/v", {"method": "er", "lr": 1}, [1, 2])
    write_seeds("runs/other", {"lr": 1.0, "method": "er"}, [6], first_seed=2)
    for seed in (0, 1):  # as from vars(args)
        write_run(f"runs/ewc{seed}", dipping(7 + seed), setting={"method": "ewc", "lr": 1, "seed": seed})
    Path("link").symlink_to("runs/x")
    report("runs", "runs/other", "link")
    assert counts() == {"method=er": (3, "none"), "method=ewc": (2, "none")}
    assert [float(row["mean_height"]) for row in table("all_settings").values()] == [3, 7.5]
    assert {row["pairs"] for row in records("differences")} == {"2"}


def test_runs_without_a_setting_stand_alone_unless_grouped_by_folder(capsys):
    for method in ("naive", "ewc"):
        for seed in (0, 1):
            write_run(f"exp/{method}/lightning_logs/version_{seed}", dipping(1 + seed))
    report("exp")
    assert [runs for runs, _ in counts().values()] == [1] * 4
    assert "--group-by parent" in capsys.readouterr().out
    report("exp", "--group-by=parent")
    assert counts() == {"ewc": (2, "none"), "naive": (2, "none")}


def test_every_run_is_in_a_mean_or_listed_with_the_reason():
    write_seeds("runs", {"m": 1}, [1, 2, 3, 4])
    shutil.copytree("runs/0", "runs/copy")
    Path("runs/2/metrics.json").write_text("{")
    Path("runs/3/curves.csv").unlink()
    write_run("runs/diverged", dipping(0), "diverged", setting={"m": 1}, run_seed=5)
    write_run("runs/changed", dipping(9), setting={"m": 1}, run_seed=1)
    write_sweep("runs/sweep", {0.1: [dipping(1)]})
    write_run("runs/sweep/runs/old-0", dipping(1))
    report("runs")
    assert counts() == {
        "runs: m=1": (2, "1 diverged"),
        "runs: m=1, repeat=2": (1, "none"),
        "sweep: lr=0.1": (1, "none"),
    }
    left_out = {Path(row["run"]).name: row for row in records("left_out")}
    assert {name: row["status"] for name, row in left_out.items()} == {
        "2": "unreadable",
        "3": "unreadable",
        "copy": "repeated",
        "diverged": "diverged",
        "old-0": "outdated",
    }
    assert all(row["reason"] for row in left_out.values())


def test_a_cut_off_file_and_a_copy_from_a_sweep_are_listed():
    write_seeds("runs", {"m": 1}, [1, 2, 3])
    Path("runs/1/curves.csv").write_text("")
    Path("runs/2/curves.csv").write_bytes(Path("runs/2/curves.csv").read_bytes()[:-15])
    write_sweep("runs/sweep", {0.1: [dipping(1)]})
    shutil.copytree("runs/sweep/runs/0-0", "runs/best")
    report("runs")
    assert [row["status"] for row in records("left_out")] == ["unreadable", "unreadable", "repeated"]


@pytest.mark.parametrize(
    ("first", "again", "expected"),
    [
        ("running", [2], {"m=1": [1, 2, 13]}),
        ("running", [0, 1, 2], {"m=1": [1, 2], "m=1, repeat=2": [11, 12, 13]}),
        ("diverged", [2], {"m=1": [1, 2], "m=1, repeat=2": [13]}),
    ],
)
def test_a_seed_that_is_made_again_stays_with_the_runs_of_its_time(first, again, expected):
    write_seeds("runs/1", {"m": 1}, [1, 2])
    write_run("runs/1/2", dipping(3), first, setting={"m": 1}, run_seed=2)
    for seed in again:
        write_run(f"runs/2/{seed}", dipping(11 + seed), setting={"m": 1}, run_seed=seed)
    assert load("runs").runs.dropna(subset="mean_height").groupby("setting").mean_height.agg(list).to_dict() == expected


@pytest.mark.parametrize("others", [{}, {"m": 1}])
def test_the_seed_in_a_setting_wins_over_one_global_seed(others):
    for seed in range(3):
        write_run(f"runs/{seed}", dipping(seed), setting=others | {"seed": seed}, run_seed=42)
    runs = load("runs").runs
    assert (runs.setting.nunique(), runs.seed.tolist()) == (1, [0, 1, 2])


def test_different_metrics_never_share_a_table():
    write_seeds("runs/a", {"m": 1}, [1, 2])
    write_run("runs/f1", dipping(30, measure=Measure("f1")), setting={"m": 1}, run_seed=2)
    write_run("runs/fraction", dipping(40, measure=Measure(percent=False)), setting={"m": 1}, run_seed=3)
    report("runs")
    assert [float(row["mean_height"]) for row in records("all_settings")] == [1.5]
    assert [row["status"] for row in records("left_out")] == ["of another metric"] * 2
    report("runs", "--metric=f1")
    assert [float(row["mean_height"]) for row in records("all_settings")] == [30]


def test_runs_that_were_evaluated_differently_are_not_seeds_of_each_other():
    for seed, resample in enumerate((False, True)):
        sampling = {"num_samples": 100, "resample": resample, "seed": 0}
        write_run(f"runs/{seed}", dipping(1), setting={"m": 1}, run_seed=seed, sampling=sampling)
    assert load("runs").runs.setting.tolist() == ["m=1, resample=false", "m=1, resample=true"]


def test_two_continuations_of_one_checkpoint_are_two_runs():
    for name, height in (("a", 3), ("b", 8)):
        write_run(f"branches/{name}", dipping(height), run_id="shared", setting={"m": 1})
    assert load("branches").runs.mean_height.tolist() == [3, 8]


VALUES = st.sampled_from([None, 0, 1, True, "1", 0.1, 0.1000001, "a.X", "b.X", [1], "a, b=1"])
KEYS = st.sampled_from(["a", "b", "x.a", "y.a", "x.class_path", "x.init_args.a"])


@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=4), min_size=2, max_size=6, unique_by=canonical))
def test_labels_tell_settings_apart(settings):
    groups = [Group("runs", values, "runs", []) for values in distinguishing_values(settings)]
    label_apart(groups)
    assert len({group.label for group in groups}) == len(settings)


def test_load_gives_tidy_tables():
    write_seeds("runs/er", {"method": "er", "status": "new"}, [2, 4])
    write_sweep("runs/s", {0.1: [dipping(1, 6), None]})
    results = load("runs")
    assert results.runs[["seed", "mean_height"]].to_numpy().tolist() == [[0, 6], [0, 2], [1, 4]]
    assert results.runs.fillna("")[["lr", "method", "setting.status"]].to_numpy().tolist()[:2] == [
        [0.1, "", ""],
        ["", "er", "new"],
    ]
    assert results.gaps[["task", "switch_step", "height", "recovery_100"]].to_numpy().tolist()[0] == [1, 10, 6, 121]
    assert load("runs", window=100).gaps.height.tolist() == [1, 2, 4]
    assert results.left_out.status.tolist() == ["unfinished"]
    dips = results.curves.query("score < 90")
    assert dips[["step", "task", "train_task", "score"]].to_numpy().tolist() == [
        [11, 1, 2, 89],
        [130, 1, 2, 84],
        [11, 1, 2, 88],
        [11, 1, 2, 86],
    ]
    with pytest.raises(InputError, match="holds no run"):
        load("nowhere")


def test_curves_that_a_spreadsheet_has_saved_again_load_the_same():
    run = fit("--eval.seen_only=true", "--eval.metric={accuracy: accuracy, loss: loss}")
    before = [load(run, metric=name).curves for name in ("accuracy", "loss")]
    text = (run / "curves.csv").read_text().replace(",", ";").replace(".", ",")
    (run / "curves.csv").write_text(text, "utf-8-sig", newline="\r\n")
    assert all(load(run, metric=one.metric[0]).curves.equals(one) for one in before)


def test_load_gives_the_curves_of_a_run_and_imports_no_torch():
    run = fit(config="cyclic")
    wide = load(run).curves.pivot_table("score", ["step", "train_task", "lr"], "task").reset_index()
    np.testing.assert_array_equal(wide, curves(run).drop(columns="loss")[1:])
    code = f"import sys, stabgap_pl; stabgap_pl.load({str(run)!r}).curves; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
