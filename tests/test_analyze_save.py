"""`analyze --save`."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml

from stabgap_pl.cli.main import main
from tests.runs import ROOT, analyze, curves, error_of, metrics
from tests.tables import ERROR_A, ERROR_B, A, B, C, write

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.mark.parametrize(
    ("columns", "args"),
    [
        ({"acc_1": [a / 100 for a in A], "acc_2": ["", "", *(b / 100 for b in B[2:])]}, [2]),
        ({"acc_1": A, "acc_2": B, "acc_3": C}, [0, 2]),
        ({"acc_1": A, "acc_2": B, "acc_3": C}, [2, "--window", 1]),
        ({"acc_1": A, "acc_2": [*B[:-1], ""]}, [2]),
        ({"acc": A}, [2, 5]),
        ({"err_1": ERROR_A, "err_2": ERROR_B}, [2, "--lower-is-better"]),
        ({"acc": A, "loss": [*[1] * 8, "nan"]}, [2, 5]),
    ],
)
def test_a_saved_run_has_the_sources_numbers(columns, args, capsys):
    direct = analyze(capsys, write(columns), "--switches", *args)
    printed = analyze(capsys, "c.csv", "--switches", *args, "--save", "runs/a")
    assert printed == metrics("runs/a") == analyze(capsys, "runs/a")
    assert direct["gaps"]
    assert (direct | {"run_id": printed["run_id"]}).items() <= printed.items()


def test_report_groups_saved_runs_by_setting_and_pairs_them_by_seed(pictures, capsys):
    heights = {"er": {0: 9, 1: 20, 2: 31}, "lwf": {2: 34, 0: 10, 1: 22}}
    for method, own in heights.items():
        for place, (seed, height) in enumerate(own.items()):
            path = write({"acc_1": [*A[:4], 90 - height, *A[5:]], "acc_2": B})
            described = ["--seed", seed, "--setting", f"m={method}", "lr=1e-1"]
            saved = analyze(capsys, path, "--switches=2", f"--save=runs/{place}_{method}", *described)
            assert (saved["setting"], saved["run_seed"]) == ({"m": method, "lr": 0.1}, seed)
    assert curves("runs/1_er").train_task.tolist() == [1] * 3 + [2] * 6
    assert main(["report", "runs", "--baseline", "er", "--out", "report"]) == 0
    row = pd.read_csv("report/tables/differences.csv").set_index("metric").loc["mean_height"]
    half_width = 4.303 / 3**0.5  # t for 2 degrees of freedom, since the pairs differ by 1, 2 and 3
    assert (row.difference, row.high, row.pairs) == pytest.approx((2, 2 + half_width, 3), abs=1e-3)


def test_the_run_id_is_of_the_numbers_and_no_other_run_is_overwritten(capsys):
    def save(path, folder, switch=2):
        return analyze(capsys, path, "--switches", switch, "--save", folder)["run_id"]

    first = save(write({"acc": A}), "a")
    assert save("c.csv", "a") == save(write({"val_acc": A}, "d.csv"), "b") == first
    assert len({first, save("c.csv", "c", switch=3), save(write({"acc": B}), "d")}) == 3
    before = {file: file.read_bytes() for file in Path("a").iterdir()}
    assert "--save another" in error_of(capsys, "analyze", "c.csv", "--switches=2", "--save=a")
    assert {file: file.read_bytes() for file in Path("a").iterdir()} == before


def test_smoothing_is_printed_but_not_saved(capsys):
    printed = analyze(capsys, write({"acc": A}), "--switches=2", "--smoothing=0.5", "--save=a")
    assert (printed["gaps"][0]["reference"], metrics("a")["gaps"][0]["reference"]) == (65, 90)
    assert curves("a").task_1.tolist() == A
    assert analyze(capsys, "a") == metrics("a")


def test_a_copy_of_a_run_keeps_its_id_and_another_metric_does_not(capsys):
    run = shutil.copytree(FIXTURES / "format_2" / "run", "run")
    assert analyze(capsys, run, "--save=copy")["run_id"] == metrics(run)["run_id"]
    loss = analyze(capsys, run, "--save=loss", "--columns", "loss_task_1", "loss_task_2", "loss_task_3")
    assert loss["run_id"] != metrics(run)["run_id"]
    assert loss == analyze(capsys, "loss")
    assert not loss["measure"]["higher_is_better"]


def test_an_earlier_format_gives_all_of_todays_results(capsys):
    run = FIXTURES / "format_2" / "run"
    found = analyze(capsys, run)["other_metrics"]["loss"]
    direct = analyze(capsys, run, "--columns", "loss_task_1", "loss_task_2", "loss_task_3")
    assert found.items() <= direct.items()
    assert "forgetting" in found
    stored = metrics(run)["other_metrics"]["loss"]["gaps"]
    assert [gap["height"] for gap in found["gaps"]] == pytest.approx([gap["height"] for gap in stored])


def test_a_copy_keeps_the_setting_and_seed_that_only_a_config_had(capsys):
    run = FIXTURES / "format_1" / "run"
    config, saved = yaml.safe_load((run / "config.yaml").read_text()), analyze(capsys, run, "--save=copy")
    assert saved["run_seed"] == config["seed_everything"]
    assert saved["setting"]["data.batch_size"] == config["data"]["batch_size"]


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["--seed=1"], "--save"),
        (["--save=a", "--setting", "er"], "KEY=VALUE"),
        (["--save=a", "--setting", "m=1", "m=2"], "once"),
        (["--save=c.csv"], "Cannot write"),
        (["--save=a", "--window=0"], "window"),
    ],
)
def test_nothing_is_saved_after_an_error(args, named, capsys):
    assert named in error_of(capsys, "analyze", write({"acc": A}), "--switches=2", *args)
    assert not Path("a").exists()
