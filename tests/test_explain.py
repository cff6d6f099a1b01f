"""`stabgap explain`: what its page says and draws, and the runs that it leaves as they are."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from stabgap_pl import GapMonitor, Probe, load
from stabgap_pl.cli.main import main
from tests import sweeps
from tests.models import eval_sets, learn, loader, network, watch
from tests.runs import curves, error_of, fit, metrics

FIVE = ["classes", "gradients", "head", "path", "sharpness"]


@pytest.fixture
def explain(capsys):
    def printed(*args):
        capsys.readouterr()
        assert main(["explain", *map(str, args)]) == 0
        return " ".join(capsys.readouterr().out.split())

    return printed


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def confused(folder, taken, **options):
    """For one step, the new task's class takes `taken` of the 20 old samples. The features stay as they are."""
    model = nn.Sequential(nn.Identity(), nn.Linear(3, 3, bias=False))
    model[1].weight.data = torch.eye(3)
    old = torch.eye(3)[[0, 1] * 10] * 4
    old[: 2 * taken : 2, 2] = 1
    sets = [TensorDataset(old, torch.tensor([0, 1] * 10)), TensorDataset(torch.eye(3)[[2] * 4], torch.full((4,), 2))]
    with GapMonitor(model, sets, pretrained_tasks=1, probes="all", dirpath=folder, **options) as monitor:
        monitor.begin_task()
        for weight in (1.0, 9.0, 1.0):
            model[1].weight.data[2, 2] = weight
            monitor.step(lr=0.1)


def test_the_readings_and_figures_of_a_gap_whose_cause_is_known(explain, pictures):
    confused("run", taken=8)
    text = explain("run")
    for sentence in (
        "Task 1 falls by 40.0 points, and is lowest 2 steps after the switch. There class 0 loses most, 80.0 points",
        "8 samples have flipped, and 100% of them go to a class outside the task. The commonest flip is from 0 to 2",
        "the height is 0.0 points. Most of the gap is therefore confusion with other tasks' classes.",
        "but the head no longer fits them",
        "Task 1 is at worst 0.0 points worse than at the switch",
        "In training those figures are 40.0 points and 40.0 points. A route to the same weights therefore exists",
        "which this run is not known to use",
    ):
        assert sentence in text
    assert [*pictures] == FIVE
    whole, each, flips = pictures["classes"].figure.axes
    assert [line.get_ydata().tolist() for line in whole.lines] == [[100, 100, 60, 100], [100] * 4]
    assert (each.lines[0].get_label(), each.lines[0].get_ydata().min()) == ("Class 0", 20)
    assert [bar.get_width() for bar in flips.patches] == [8]


def test_several_seeds_show_their_spread(explain, pictures):
    for seed, taken in enumerate((2, 4, 6)):
        confused(f"runs/{seed}", taken, setting={"method": "mine"}, run_seed=seed)
    assert "falls by 20.0 ± 10.0 points" in explain("runs")
    band = pictures["classes"].figure.axes[0].collections[0].get_paths()[0].vertices
    assert sorted({*band[band[:, 0] == 2, 1]}) == [70, 90]
    rows = pd.read_csv("runs/explain/probes/classes.csv").query("task == 1 and step == 2")
    assert rows[["run_seed", "accuracy"]].values.tolist() == [[0, 90], [1, 80], [2, 70]]
    assert pd.read_csv("runs/explain/tables/probed_gaps.csv")[["height", "masked_height"]].values.tolist() == [[20, 0]]


def test_no_conclusion_is_drawn_about_no_gap(explain, pictures):
    confused("run", taken=0)
    text = explain("run")
    assert "never falls" in text
    assert not re.search("confusion|no longer fits|route", text)


@pytest.mark.slow
def test_a_fit_run_is_repeated_once_and_left_as_it_is(explain):
    run = fit()
    before, text = files_in(run), explain(run)
    assert "a repeat of the run, with the same curves" in text
    assert f"is {max(gap['height'] for gap in metrics(run)['gaps']):.1f} points" in text
    assert "SGD's limit of 2" in text
    assert files_in(run).items() > before.items()
    assert all("explain" in path.parts for path in files_in(run).keys() - before.keys())
    assert Path(run, "explain/explain.html").read_text().count("<img") == 5
    assert all(Path(run, f"explain/probes/{name}.csv").is_file() for name in FIVE)
    assert len(load("lightning_logs").runs) == 1
    assert main(["report", str(run), f"--out={run}/explain", "--top=1"]) == 0
    assert Path(run, "explain/figures/classes.pdf").is_file()


@pytest.mark.slow
def test_it_says_when_the_curves_do_not_repeat(explain, pictures):
    run = fit("--model.optimizer.momentum=0.5")
    config = Path(run, "config.yaml")
    config.write_text(config.read_text().replace("lr: 0.2", "lr: 0.9"))
    text = explain(run, "--out=page")
    assert "The curves did not repeat" in text
    assert "SGD's limit of 2" not in text
    assert "Repeating" not in explain(run, "--out=page", "--task=2")


@pytest.mark.parametrize("other_update", ["--data.replay=none", "--trainer.gradient_clip_val=0.01"])
def test_sgds_limit_is_not_held_against_another_update(explain, pictures, other_update):
    assert "not known to use" in explain(fit(other_update, "--eval.probes=sharpness"))


def test_skipped_steps_give_bounds_and_no_verdict_against_the_line(explain, pictures):
    model, (inputs, labels) = network(), eval_sets()[0].tensors
    learn(model, [(inputs, labels)] * 50)
    with GapMonitor(model, eval_sets(2), pretrained_tasks=1, probes="all", every_n_steps=2, dirpath="run") as monitor:
        monitor.begin_task()
        for shift in (9, -7.5, -1.5, 0):  # the deepest dip is skipped
            model[2].bias.data[0] += shift
            monitor.step()
        # Hidden units that swap places give the same function, but a dip on the line.
        for weights, dimension in ((model[0].weight, 0), (model[0].bias, 0), (model[2].weight, 1)):
            weights.data = weights.data.roll(1, dimension)
        monitor.step()
    text = explain("run")
    assert "falls by at least" in text
    assert "The skipped steps leave open" in text


@pytest.mark.slow
def test_a_repeat_follows_the_live_weights_and_says_that_it_went_further(explain, pictures):
    run = fit("--ema.decay=0.9", "--trainer.max_steps=17")
    config = Path(run, "config.yaml")  # as if the run had been killed
    config.write_text(config.read_text().replace("max_steps: 17", "max_steps: -1"))
    text = explain(run)
    assert "The run stopped at step 17, but this page has the repeat's 36 steps." in text
    assert f"falls by {max(gap['height'] for gap in metrics(fit())['gaps']):.1f} points" in text


def test_a_probe_that_refuses_the_model_leaves_the_others(explain, pictures):
    assert "The probe head cannot measure" in explain(fit(f"--model.network={__name__}.Prototypes"))
    assert [*pictures] == [name for name in FIVE if name != "head"]


class Prototypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.prototypes = nn.Linear(784, 8), nn.Parameter(torch.randn(8, 10))

    def forward(self, images):
        return self.body(images.flatten(1)) @ self.prototypes


def test_one_setting_of_a_sweep(explain, pictures, capsys):
    sweeps.write(seeds=2, grid={sweeps.LR: [0.1, 0.15]}, set=sweeps.SMALL | {"eval.probes": ["classes"]})
    sweeps.sweep("--engine=stacked")
    assert "--setting" in error_of(capsys, "explain", "out")
    assert "of 2 runs" in explain("out", "--setting=lr=0.1")
    assert [*pictures] == ["classes"]


def test_switches_and_rows_are_numbered_as_elsewhere_after_pretrained_tasks(explain, pictures):
    watch(network(), order=[2], pretrained_tasks=2, probes="classes", dirpath="run")
    assert "after switch 1," in explain("run", "--switch=1")
    assert load("run").curves.query("task == 1").train_task.tolist() == curves("run").train_task.tolist()


def test_a_scripts_probes_come_along_from_a_subfolder(explain, pictures):
    Path("script.py").write_text(
        "from tests.models import network, watch\n"
        "def main(setting, seed, dirpath):\n"
        "    watch(network(), probes='path', dirpath=dirpath / 'inner')\n"
    )
    Path("sweep.yaml").write_text("function: script.main\nseeds: 1")
    sweeps.sweep()
    assert "Along the line" in explain("out")


class BiasProbe(Probe):
    def measure(self, now):
        now.record(**{"<b>bias</b>": now.steps_in_task + 1, "=text": "a"})


def test_an_own_probe_in_a_run_that_was_cut_short_with_text_that_stays_text(explain):
    model, sets = network(), dict(zip(("<i>", "b"), eval_sets(2), strict=True))
    with pytest.raises(KeyError), GapMonitor(model, sets, probes=[BiasProbe(), "path"], dirpath="run") as monitor:  # noqa: PT012
        for index in range(2):
            monitor.begin_task()
            learn(model, loader(index), monitor)
        raise KeyError
    text, page = explain("run"), Path("run/explain/explain.html").read_text()
    assert "<b>bias</b> goes from 1 to 7" in text
    assert "The run is unfinished" in text
    assert "The probe path has nothing to draw" in text
    assert not re.search("<b>|<i>", page)
    assert "'=text" in Path("run/explain/probes/bias.csv").read_text()


def test_what_cannot_be_explained_is_refused(capsys):
    watch(network(), dirpath="plain")
    watch(network(), dirpath="run", probes="classes")
    watch(network(), eval_sets(1), order=[0], dirpath="one_task", probes="classes")
    shutil.copytree("run", "cut")
    Path("cut/probes/classes.csv").write_text("".join(Path("run/probes/classes.csv").read_text().splitlines(True)[:5]))
    shutil.copytree("run", "edited")
    listing = json.loads(Path("run/probes/probes.json").read_text())
    Path("edited/probes/probes.json").write_text(json.dumps(listing | {"rows": {"../curves": 1}}))
    before = files_in(".")
    for args, named in (
        (["plain"], 'probes="all"'),
        (["one_task"], "no gap"),
        (["run", "--task=3"], "--task 2 --switch 2"),
        (["run", "--out=run"], "--out"),
        (["cut"], "cut short"),
        (["edited"], "not as stabgap wrote it"),
        (["nowhere"], "holds no run"),
    ):
        assert named in error_of(capsys, "explain", *args)
    assert files_in(".") == before
