"""Sweeps that compare named rows, and files with several sweeps."""

from pathlib import Path

import pandas as pd
import pytest

from stabgap_pl.cli.main import main
from stabgap_pl.storage.configs import flatten, read_config
from stabgap_pl.sweep.parts import read_parts
from stabgap_pl.sweep.spec import SweepSpec
from tests.runs import CONFIGS, error_of, metrics
from tests.studies import report, table
from tests.sweeps import FAULT, LR, UNRELIABLE, sweep, write

ROWS = {"Plain": {LR: [1e-9, 0.5, 1e-8]}, "Mine": {"model.method": "ER"}}
COMMAND = ["sweep", "--config=sweep.yaml", "--out=out", "--workers=0"]


def settings_of(folder):
    return [metrics(Path(folder, run))["setting"] for run in pd.read_csv(f"{folder}/results.csv").run]


@pytest.mark.slow
def test_each_row_is_tuned_on_held_out_images_and_its_best_runs_on_the_test_set(trained, capsys):
    write(compare=ROWS, seeds=2, rank_by="mean_final_accuracy", tuning={"set": {"eval.every_n_steps": 2}})
    results, trials = sweep(), pd.read_csv("out/.tuning/results.csv")
    assert "held-out training images" in capsys.readouterr().out
    assert trials[["row name", "seed"]].to_numpy().tolist() == [["Plain", 1000]] * 3
    assert trials[LR][trials.mean_final_accuracy.idxmax()] == 0.5
    assert results[["row name", "seed"]].to_numpy().tolist() == [["Plain", 0], ["Plain", 1], ["Mine", 0], ["Mine", 1]]
    assert results[LR][:2].tolist() == [0.5, 0.5]
    for folder, expected in (("out/.tuning", (0.1, 2)), ("out", (0, 1))):
        assert {(one["data.holdout"], one["eval.every_n_steps"]) for one in settings_of(folder)} == {expected}

    report("out", "--baseline=Plain")
    rows = table("comparison")
    assert {name: row["values"] for name, row in rows.items()} == {"Plain": "lr=0.5", "Mine": "method=ER"}
    assert float(rows["Plain"]["mean_height"]) == pytest.approx(results.mean_height[:2].mean())
    assert not Path("report/tables/left_out.csv").exists()

    write(
        compare=ROWS | {"Base": {}}, seeds=2, rank_by="mean_final_accuracy", tuning={"set": {"eval.every_n_steps": 2}}
    )
    assert sweep()["row name"].unique().tolist() == ["Plain", "Mine", "Base"]
    assert len(trained) == 3 + 4 + 2


@pytest.mark.slow
def test_a_row_whose_trials_all_fail_stays_in_the_report():
    Path("raise.now").touch()
    write(set=UNRELIABLE, compare={"Broken": {FAULT: "raise", LR: [0.1, 0.2]}, "Sound": {}})
    assert sweep(code=1)["row name"].tolist() == ["Sound"]
    report("out")
    assert table("comparison")["Broken"]["left out"] == "1 failed"


def test_parts_share_the_files_keys_and_get_a_folder_each(trained):
    parts = {"a": None, "b": {"seeds": 2, "set": {"data": {"batch_size": 8}}, "compare": {"Fast": {LR: 0.5}}}}
    write(compare={"Base": {}}, parts=parts)
    assert main([*COMMAND, "--only-part=b"]) == 0
    assert [path.name for path in Path("out").iterdir()] == ["b"]
    assert main(COMMAND) == 0
    assert len(trained) == 5
    assert pd.read_csv("out/b/results.csv")["row name"].tolist() == ["Base", "Base", "Fast", "Fast"]
    sizes = {
        part: {(one["data.batch_size"], one["data.steps_per_task"]) for one in settings_of(f"out/{part}")}
        for part in parts
    }
    assert sizes == {"a": {(16, 5)}, "b": {(8, 5)}}


def test_a_part_may_drop_a_row_or_replace_a_class():
    sgd, adam = ({"model.optimizer": {"class_path": name}} for name in ("SGD", "Adam"))
    write(set=sgd | {LR: 0.3}, compare=ROWS, parts={10: {"set": adam, "compare": {"Mine": None}}})
    part = read_parts(Path("sweep.yaml"))["10"]
    assert (part["set"], [*part["compare"]]) == ({"model.optimizer.class_path": "Adam"}, ["Plain"])


def test_a_scripts_trials_keep_the_keys_that_tuning_does_not_set():
    content = {"function": "train.main", "set": {"data": {"name": "a", "split": "test"}}, "compare": {"A": {}}}
    spec = SweepSpec(Path("sweep.yaml"), content | {"tuning": {"set": {"data": {"split": "val"}}}}, {}, None)
    assert spec.setting({"row name": "A"}, is_trial=True).for_function() == {"data": {"name": "a", "split": "val"}}


def test_a_dry_run_counts_trials_and_rows(capsys):
    write(compare=ROWS, seeds=2, tuning={"seeds": 2})
    assert main([*COMMAND, "--dry-run"]) == 0
    assert "6 trials + 2 rows x 2 seeds = 10 runs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"compare": ROWS, "grid": {LR: [0.1]}}, "has no grid"),
        ({"compare": ROWS, "rerun": {"best": 1}}, "has no grid"),
        ({"compare": ["ER"]}, "must map names to grids"),
        ({"compare": {"ER": "ER"}}, "must map config keys"),
        ({"tuning": {"seeds": 2}}, "rows of `compare`"),
        ({"compare": ROWS, "tuning": {"seeds": [0]}}, "tuning.seeds must be fresh"),
        ({"compare": ROWS, "tuning": {"set": {"eval.every_n_steps": 0}}}, "every_n_steps"),
        ({"compare": {"A": {LR: [0.1, 0.2]}, "B": {}}}, "A and B have a setting in common"),
        ({"compare": {"AGEM": None}}, "`compare.AGEM` must map"),
        ({"compare": ROWS | {"C": {"base": f"{CONFIGS}/cyclic.yaml", LR: [1, 2]}}}, "no effect in the row C"),
        ({"compare": ROWS | {"P": {"base": f"{CONFIGS}/beyond/permuted.yaml"}}}, "Plain and P differ in `data`"),
        ({"compare": ROWS, "tuning": {"set": {"eval.dense_steps": 2}}}, "no effect in the trials"),
        ({"parts": ["a"]}, "must map names to sweeps"),
        ({"parts": {"../a": {}}}, "cannot be called"),
        ({"parts": {"a": {}, "A": {}}}, "cannot be called 'A'"),
        ({"parts": {"a": {"parts": {}}}}, "parts.a has the unknown key"),
        ({"parts": {"a": {}, "b": {"set": {"data.batch_size": 0}}}}, "In the part b: "),
    ],
)
def test_bad_files_are_refused_before_any_run(trained, capsys, content, cause):
    write(**content)
    assert cause in error_of(capsys, *COMMAND)
    assert not trained


def test_the_comparison_gives_every_row_the_same_stream_and_budget():
    path = CONFIGS / "sweeps/methods.yaml"
    specs = {name: SweepSpec(path, part, {}, None) for name, part in read_parts(path).items()}
    assert [*specs["rotated"].rows.values()] == [*specs["split_mnist"].rows.values()] == [3] * 11
    papers = flatten({"data": read_config(CONFIGS / "papers/delange_split_mnist.yaml")["data"]})
    assert all(papers.items() <= setting.merged().items() for setting in specs["split_mnist"].grid_settings())
