"""Every `stabgap` command in the manual's code blocks, in the order of its page."""

import json
import re
import runpy
import shlex
import shutil
from itertools import product
from pathlib import Path

import pandas as pd
import pytest

from stabgap_pl import load
from stabgap_pl.cli.main import main
from stabgap_pl.data import datamodule
from stabgap_pl.data.stream import Plan
from tests.models import network, watch
from tests.pages import PAGES, blocks
from tests.runs import CONFIGS, ROOT, fit

NUMBER = r"(?<![\w.=/])-?\d+(?:\.\d+)?"


def commands(code):
    words = (shlex.split(line, comments=True) for line in code.splitlines())
    return [command for command in words if command[0] in ("stabgap", "python")]


def page_commands(page):
    return [command for _, code in blocks(page, "bash") for command in commands(code)]


def test_the_tutorial_prints_what_it_shows(capsys, monkeypatch):
    printed = ""
    for language, code in blocks(ROOT / "docs/tutorial.md"):
        if language in ("py", "yaml"):
            Path("train.py" if language == "py" else "sweep.yaml").write_text(code)
        elif language == "bash":
            for program, *args in commands(code):
                if program == "python":
                    runpy.run_path(args[0], run_name="__main__")
                else:
                    assert main(args) == 0
            printed = " ".join(capsys.readouterr().out.split())
        for paragraph in code.split("\n\n") if language == "text" else ():
            assert_is_in(" ".join(paragraph.split()), printed)
    assert Path("paper/figures/switch.pdf").is_file()


def assert_is_in(shown, printed):
    """Word for word. Another processor rounds differently, and so may move a number a little."""
    shown, printed = (re.sub(r"-{2,}", "--", text) for text in (shown, printed))
    found = re.search(r"(-?\d+(?:\.\d+)?)".join(map(re.escape, re.split(NUMBER, shown))), printed)
    assert found, f"{shown}\nis not in\n{printed}"
    assert [*map(float, found.groups())] == pytest.approx([*map(float, re.findall(NUMBER, shown))], rel=0.03, abs=0.3)


@pytest.fixture
def short_tasks(monkeypatch):
    """Two steps each, and MNIST in place of any data set that would be downloaded."""
    real = datamodule.load_images
    monkeypatch.setattr(Plan, "task_ends", lambda _, sizes: [*range(2, 2 * len(sizes) + 1, 2)])
    monkeypatch.setattr(datamodule, "load_images", lambda _, *others: real("mnist", *others))


@pytest.fixture
def users_files(page):
    """What a page takes the reader to have."""
    shutil.copytree(CONFIGS, "configs")
    if page.stem == "methods":
        shutil.copytree(ROOT / "examples/own_method", ".", dirs_exist_ok=True)
    if page.stem == "reports":
        for method, seed in product(("replay", "mine"), range(2)):
            watch(network(), setting={"method": method}, run_seed=seed, dirpath=f"runs/{method}/{seed}")


STUDIES = [page for page in PAGES if page_commands(page) and page.stem not in ("tutorial", "analyze")]


@pytest.mark.parametrize("page", STUDIES, ids=lambda page: page.stem)
@pytest.mark.usefixtures("short_tasks", "users_files", "pictures")
def test_a_pages_commands_finish_their_runs(page):
    for _, *args in page_commands(page):
        assert main([*args, "--seeds=1", "--workers=0"] if args[0] == "sweep" else args) == 0, args
    results = load(".")
    assert {*results.runs.status} == {"finished"}
    lowest = results.curves.merge(results.gaps, on=["run", "task"]).query(
        "train_task_x == train_task_y or step == switch_step"
    )
    heights = lowest.groupby(["run", "task", "stretch"]).apply(
        lambda rows: rows.score.iloc[0] - rows.score.min() - rows.height.iloc[0]
    )
    assert heights.abs().max() < 1e-9


def test_the_commands_for_other_tools_logs(capsys):
    """In each of these logs, the first task falls from 90 to 70 after the switch at step 500."""
    steps = range(0, 1501, 10)
    old = [70.0 if step == 510 else 90.0 for step in steps]
    wide = pd.DataFrame({"step": steps, "task_1": old, "task_2": 80.0, "task_3": 60.0})
    wide.to_csv("their_metrics.csv", index=False)
    two = wide.query("step <= 1000").drop(columns="task_3")
    for name in ("er_0.csv", "lwf_0.csv"):
        two.to_csv(name, index=False)
    for task, (first, last) in enumerate(((0, 500), (510, 1000))):
        rows = two.query(f"{first} <= step <= {last}").values.tolist()
        log = [{"step": step - 500 * task, "eval_old_accuracy": a, "eval_new_accuracy": b} for step, a, b in rows]
        Path(f"task_{task}").mkdir()
        Path(f"task_{task}/trainer_state.json").write_text(json.dumps({"log_history": log}))
    fit("--data.steps_per_task=2")
    for _, *args in page_commands(ROOT / "docs/analyze.md"):
        long = wide.melt("step", var_name="task", value_name="accuracy")
        if "dataset" in args:
            long = two.rename(columns={"task_1": "mnist", "task_2": "svhn"}).melt(
                "step", var_name="dataset", value_name="accuracy"
            )
        long.to_csv("results.csv", index=False)
        capsys.readouterr()
        assert main([str(path) for arg in args for path in (sorted(Path().glob(arg)) if "*" in arg else [arg])]) == 0, (
            args
        )
        if "lightning_logs/version_0" not in args:
            assert re.search(r'\b20\.00\b|"height": 20\.0', capsys.readouterr().out), args
