"""What format version 1 stored must open in every later release. Never regenerate these fixtures."""

import json
import shutil

import pytest

from stabgap_pl.cli.main import main
from tests.runs import ROOT, curves, fit, metrics


@pytest.fixture(autouse=True)
def stored(isolated, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path, dirs_exist_ok=True)


def test_a_run_folder(capsys):
    assert main(["analyze", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["gaps"] == metrics("run")["gaps"] != []


@pytest.mark.filterwarnings("ignore:This run goes on in another environment")
def test_a_checkpoint():
    assert main(["test", "--ckpt_path=run/checkpoints/last.ckpt"]) == 0
    resumed = fit("--ckpt_path=run/checkpoints/last.ckpt", small=False)
    assert (metrics(resumed)["status"], metrics(resumed)["run_id"]) == ("finished", metrics("run")["run_id"])
    assert curves(resumed)[:11].equals(curves("run"))


def test_a_sweep(capsys):
    assert main(["report", "sweep", "--top=1"]) == 0
    assert "2 settings and 2 runs. Left out of every mean: none." in capsys.readouterr().out
