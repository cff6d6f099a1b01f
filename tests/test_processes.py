"""Real servers and real processes, all on loopback."""

import json
import os
import re
import subprocess
import sys
import time
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

from stabgap_pl.cli.main import main
from tests import ddp_script
from tests.runs import CONFIGS, ROOT, SMALL, curves, fit, latest_run, metrics

PRINT_CONFIG = """
import json
from stabgap_pl.experiment.cli import Experiment
settings = Experiment("fit", ["--config=mine/run.yaml"]).settings
print(json.dumps([settings["data"]["root"], settings["eval"]["num_samples"]]))
"""


def run_python(*args):
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | loopback | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        [sys.executable, *args], env=environment, check=True, timeout=200, stdout=subprocess.PIPE, text=True
    )


@pytest.mark.slow
def test_a_config_is_utf8_in_any_locale(tmp_path, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/run.yaml").write_text("# 80°\ndata: {root: zdjęcia}\neval: eval.yaml", "utf-8-sig")
    (tmp_path / "mine/eval.yaml").write_text("num_samples: 7")
    printed = run_python("-c", PRINT_CONFIG).stdout
    assert json.loads(printed) == ["zdjęcia", 7]


@pytest.mark.slow
def test_two_processes_give_the_curves_of_one(tmp_path):
    ddp_script.run(1)
    run_python(ddp_script.__file__, "2")
    for name in ("share", "f1"):
        np.testing.assert_allclose(curves(f"{name}_2"), curves(f"{name}_1"), rtol=1e-5)
    assert len(list(tmp_path.rglob("curves.csv"))) == 4 + 12  # the second process writes none


@pytest.mark.slow
def test_fit_on_two_processes_splits_each_batch(tmp_path):
    arguments = [f"--config={CONFIGS}/plateau.yaml", *SMALL, "--model.lr_scheduler.patience=0"]
    printed = run_python("-m", "stabgap_pl", "fit", *arguments, "--trainer.devices=2").stdout
    assert printed.count("Mean final accuracy") == len([*tmp_path.glob("lightning_logs/*")]) == 1
    two = latest_run()
    assert metrics(two)["environment"]["processes"] == 2
    np.testing.assert_allclose(curves(two), curves(fit(*arguments, small=False)), rtol=1e-4)


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_examples_show_a_gap(example, tmp_path):
    run_python(str(example))
    (found,) = tmp_path.rglob("metrics.json")
    summary = metrics(found.parent)
    assert summary["status"] == "finished"
    assert summary["mean_final_accuracy"] > 70
    assert summary["mean_height"] > 0


def test_board_says_when_there_is_nothing_to_show_and_stops_on_ctrl_c(monkeypatch, capsys):
    def interrupt(_):  # on Windows, only a sleep is ended by Ctrl-C
        raise KeyboardInterrupt

    monkeypatch.setattr("stabgap_pl.cli.board._launch", lambda *_: "http://127.0.0.1/")
    monkeypatch.setattr(time, "sleep", interrupt)
    assert main(["board", "."]) == 130
    assert "no TensorBoard events" in capsys.readouterr().out


def test_board_serves_every_point_on_loopback():
    with SummaryWriter("logs/run") as writer:
        for step in range(1501):
            writer.add_scalar("accuracy", step, step)
    board = subprocess.Popen(
        [sys.executable, "-m", "stabgap_pl", "board", "logs", "--port=0"], stdout=subprocess.PIPE, text=True
    )
    try:
        url = re.search(r"http://127\.0\.0\.1:\d+", board.stdout.readline())[0]
        points, deadline = [], time.monotonic() + 30
        while len(points) < 1501 and time.monotonic() < deadline:
            time.sleep(0.3)
            try:
                points = json.load(
                    build_opener(ProxyHandler({})).open(f"{url}/data/plugin/scalars/scalars?run=run&tag=accuracy")
                )
            except HTTPError:
                continue
        assert [step for _, step, _ in points] == [*range(1501)]
    finally:
        board.terminate()
        board.communicate()
