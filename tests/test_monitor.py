"""`GapMonitor` in plain loops: its tasks, its files and its state."""

import copy
import subprocess
import sys
from collections import defaultdict
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization, remove_parametrizations
from torchmetrics import AUROC

from stabgap_pl import GapMonitor
from stabgap_pl.cli.main import main
from stabgap_pl.errors import InputError
from tests.models import accuracy, eval_sets, learn, loader, network, plain_curves, same_state, watch
from tests.runs import analyze, curves, metrics, scalars

Letter = Enum("Letter", "A B C")


def named(names="ABC"):
    return dict(zip(names, eval_sets(), strict=False))


def run_marked(sets, markers, order, **options):
    model = network()
    with GapMonitor(model, sets, dirpath="run", **options) as monitor:
        for marker, index in zip(markers, order, strict=True):
            monitor.begin_task(marker)
            learn(model, loader(index), monitor)
    return monitor.summary


@pytest.mark.filterwarnings("error")
def test_a_plain_loop_gives_the_curves_the_files_and_the_logs(plain):
    monitor = watch(network(), setting={"method": "er", "lr": np.float32(0.5), "sizes": (1, 2)}, run_seed=np.int64(3))
    summary, table = monitor.summary, curves("lightning_logs/version_0")
    np.testing.assert_array_equal(table.iloc[:, 4:], plain)
    assert (table.train_task.tolist(), set(table.lr[1:])) == ([1] * 7 + [2] * 6 + [3] * 6, {0.3})
    assert summary == metrics(monitor.directory)
    assert (summary["status"], summary["task_ends"]) == ("finished", [6, 12, 18])
    assert (summary["setting"], summary["run_seed"]) == ({"method": "er", "lr": 0.5, "sizes": [1, 2]}, 3)
    assert summary["gaps"][1]["height"] == plain[12, 0] - plain[12:, 0].min()
    logged = scalars(monitor.directory)
    assert logged["accuracy/task_2"] == [(step, pytest.approx(score)) for step, score in enumerate(plain[:, 1])]
    assert logged["accuracy_summary/mean_height"][-1] == (18, pytest.approx(summary["mean_height"]))
    assert watch(network()).directory.name == "version_1"


@pytest.mark.slow
def test_it_needs_no_lightning():
    code = """
import sys, torch
from stabgap_pl import GapMonitor
with GapMonitor(torch.nn.Linear(1, 2), [[(torch.ones(1), 0)]]) as monitor:
    monitor.begin_task(), monitor.step()
print(monitor.summary["status"], {"lightning", "pytorch_lightning"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "finished set()\n"


def test_the_run_seed_is_the_global_one_or_none(monkeypatch):
    assert watch(network()).summary["run_seed"] is None
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    summary = watch(network()).summary
    assert (summary["run_seed"], summary["sampling"]["seed"]) == (7, 7)


@pytest.mark.parametrize(
    ("keys", "markers", "expected"),
    [
        ("ABC", "CAB", [3, 1, 2]),
        ("ABC", [7, 8, 9], [1, 2, 3]),
        ("ABC", ["B", None, None], [2, 1, 3]),
        ("ABC", [None, None, "A", "C"], [1, 2, 1, 3]),
        ("ABC", [0, 1, 0, 2], [1, 2, 1, 3]),
        (range(3), torch.tensor([2, 0, 1]), [3, 1, 2]),
        (range(1, 4), [0, 1, 2], [1, 2, 3]),
        (Letter, [Letter.B, Letter.C, Letter.A], [2, 3, 1]),
        ([(0, 1), (2, 3), (4, 5)], [[4, 5], (0, 1), np.array([2, 3])], [3, 1, 2]),
    ],
)
def test_which_task_a_marker_means(keys, markers, expected, capsys):
    order = [task - 1 for task in expected]
    summary, scores = run_marked(named(keys), markers, order), plain_curves(order)
    assert (summary["status"], summary["task_order"]) == ("finished", expected)
    heights = [
        scores[6 * stretch, task] - scores[6 * stretch : 6 * stretch + 7, task].min()
        for stretch, trained in enumerate(order)
        for task in sorted(set(order[:stretch]) - {trained})
    ]
    assert [gap["height"] for gap in summary["gaps"]] == heights
    assert analyze(capsys, "run", "--plot=run.png") == summary
    assert analyze(capsys, Path("run/curves.csv").rename("alone.csv"))["mean_height"] == summary["mean_height"]


def test_a_report_tells_the_stretches_of_one_task_apart(pictures):
    summary = run_marked(named("AB"), "ABAB", [0, 1, 0, 1])
    assert main(["report", "run", "--window=6"]) == 0
    header, _, row, _ = Path("run/report/tables/height.md").read_text("utf-8").splitlines()
    heights = dict(zip(*([cell.strip() for cell in line.split("|")] for line in (header, row)), strict=True))
    assert heights["during B"] == f"{summary['gaps'][0]['height']:.2f}"
    assert heights["during B (stretch 4)"] == f"{summary['gaps'][2]['height']:.2f}"


def test_a_name_that_another_marker_has_taken_is_refused():
    with pytest.raises(InputError, match="'warm-up'"):
        run_marked(named(), ["warm-up", "A"], [0, 0])


@pytest.mark.parametrize("markers", ["ABA", "AAA"])
def test_a_run_that_lacks_tasks_says_so(markers):
    with pytest.warns(UserWarning, match=f"Only {len(set(markers))} of 3 tasks"):
        summary = run_marked(named(), markers, [0, 1, 0])
    assert (summary["status"], summary["mean_height"]) == ("running", None)
    assert "of 3 tasks" in summary["unfinished_because"]


def test_num_tasks_decides_when_a_run_is_finished():
    with pytest.warns(UserWarning, match="Task 2 has no evaluation set"):
        assert watch(network(), eval_sets(1)).summary["status"] == "finished"
    with pytest.warns(UserWarning, match="3 of num_tasks=4"):
        assert watch(network(), num_tasks=4).summary["status"] == "running"
    monitor = watch(network(), order=(0, 1), num_tasks=2)
    with pytest.raises(InputError, match="num_tasks is 2"):
        monitor.begin_task()
    assert metrics(monitor.directory)["status"] == "finished"


@pytest.mark.parametrize("seen_only", [False, True])
@pytest.mark.parametrize("count", [1, 2])
def test_pretrained_tasks_are_referred_to_step_0(count, seen_only, plain, capsys):
    model = network()
    for index in range(count):
        learn(model, loader(index))
    summary = watch(model, order=range(count, 3), pretrained_tasks=count, seen_only=seen_only, dirpath="run").summary
    ordinary = [gap for gap in watch(network()).summary["gaps"] if gap["train_task"] > count]
    for gap in ordinary:
        gap["switch_step"] -= 6 * count
        gap["sustained_height"] = gap["sustained_height"] if gap["switch_step"] else None  # it looks back
    assert summary["gaps"] == ordinary
    assert summary["final_accuracy"][0] == [plain[6 * count, 0], None, None]
    assert analyze(capsys, Path("run/curves.csv").rename("alone.csv"))["mean_height"] == summary["mean_height"]


def test_a_task_without_updates_is_scored_as_it_leaves_the_model(plain):
    model = network()
    monitor = GapMonitor(model, eval_sets())
    monitor.begin_task()
    learn(model, loader(0), monitor)
    monitor.begin_task()
    monitor.begin_task()
    learn(model, loader(2))  # as a method without an optimizer would
    with pytest.warns(UserWarning, match="no update was seen"):
        monitor.close()
    summary = monitor.summary
    assert (summary["status"], summary["task_ends"], summary["gaps"]) == ("finished", [6, 6, 6], [])
    assert summary["final_accuracy"][1:] == [[*plain[6, :2], None], [accuracy(model, one) for one in eval_sets()]]


@pytest.mark.parametrize("kind", [list, dict])
def test_sets_may_arrive_with_their_tasks(kind, plain):
    model, sets = network(), eval_sets(1) if kind is list else named("A")
    with GapMonitor(model, sets, dirpath="run") as monitor:
        for index in range(3):
            sets.extend(eval_sets()[len(sets) : index + 1]) if kind is list else sets.update(named("ABC"[: index + 1]))
            monitor.begin_task()
            learn(model, loader(index), monitor)
    seen_only = watch(network(), seen_only=True)
    assert curves("run").equals(curves(seen_only.directory))
    assert monitor.summary["final_accuracy"] == seen_only.summary["final_accuracy"]


def test_a_set_that_is_added_before_the_others_are_trained():
    monitor = GapMonitor(network(), sets := {})
    sets |= named("AB")
    monitor.begin_task("A")
    sets |= named("ABC")
    monitor.begin_task("C")
    assert monitor.summary["task_order"] == [1, 3]


def test_a_list_that_grows_at_its_front_is_refused():
    monitor = GapMonitor(network(), sets := eval_sets(1))
    monitor.begin_task()
    sets.insert(0, eval_sets()[1])
    with pytest.raises(InputError, match="have moved"):
        monitor.begin_task()


def scramble(model):
    model[-1].weight.data.neg_()


def replace_head(model):
    model[-1] = nn.Linear(16, 3)


def add_hook(model):
    model.register_forward_hook(lambda module, inputs, logits: -logits)


def improve(model):
    learn(model, [*loader(0)] * 9)


@pytest.mark.parametrize("every_n_steps", [1, 4])
@pytest.mark.parametrize("change", [scramble, replace_head, add_hook, improve])
def test_a_change_between_tasks_shows_as_such(change, every_n_steps, plain, capsys):
    model = network()
    with GapMonitor(model, eval_sets(2), every_n_steps=every_n_steps, dirpath="run") as monitor:
        monitor.begin_task()
        learn(model, loader(0), monitor)
        change(model)
        changed, start = copy.deepcopy(model), accuracy(model, eval_sets()[0])
        monitor.begin_task()
        assert same_state(model, changed)
        learn(model, loader(1), monitor, lr=0)
    (gap,), end = monitor.summary["gaps"], plain[6, 0]
    assert monitor.summary["final_accuracy"][0][0] == end != start
    assert (gap["boundary_change"], gap["reference"], gap["height"]) == (
        start - end,
        max(start, end),
        max(end - start, 0),
    )
    assert analyze(capsys, "run", "--window=99", "--switches=6", "--step-offset=0")["gaps"] == [gap]
    assert analyze(capsys, *Path("run").glob("events*"))["mean_height"] == pytest.approx(gap["height"], abs=1e-4)


def test_a_skipped_last_step_is_scored_with_the_variables_of_its_time(plain):
    model, signs, scale = network(), [1], 1

    def predict(model, batch, task_index):
        return model(batch[0]) * signs[-1] * scale, batch[1]

    with GapMonitor(model, eval_sets(), predict_fn=predict, every_n_steps=5) as monitor:
        for index in range(3):
            signs += [-1] * (index == 1)
            scale = -1 if index == 2 else 1
            monitor.begin_task()
            learn(model, loader(index), monitor)
    assert (signs, scale) == ([1, -1], -1)
    assert monitor.curves.at(1, 6) == plain[6, 0]
    assert monitor.curves.at(1, 12) < plain[12, 0] == monitor.summary["start_scores"][2][0]


SIGN = 1


@torch.no_grad()
def decorated(model, batch, task_index):
    return model(batch[0]) * SIGN, batch[1]


class Predictor:
    def __call__(self, model, batch, task_index):
        return model(batch[0]) * SIGN, batch[1]


class Signed(nn.Module):
    def __init__(self):
        super().__init__()
        self.array, self.tensors, self.config = np.ones(1), [torch.ones(1)], SimpleNamespace(sign=1)
        self.table, self.metric = defaultdict(lambda: 1), AUROC("binary")

    def forward(self, inputs):
        return inputs * self.array.item() * self.tensors[0] * self.config.sign * self.table["sign"]


CHANGES = {
    "global": lambda model: globals().update(SIGN=-1),
    "array": lambda model: model[1].array.fill(-1),
    "tensors": lambda model: model[1].tensors[0].neg_(),
    "config": lambda model: setattr(model[1].config, "sign", -1),
    "table": lambda model: model[1].table.update(sign=-1),
    "merged": lambda model: remove_parametrizations(model[0], "weight").weight.data.neg_(),
}


@pytest.mark.parametrize(
    ("change", "predict_fn"),
    [*((name, decorated) for name in CHANGES), ("global", Predictor()), ("global", Predictor().__call__)],
)
def test_whatever_changes_a_skipped_last_step_is_scored_as_it_was(change, predict_fn, plain, monkeypatch):
    monkeypatch.setitem(globals(), "SIGN", 1)
    model = network(Signed())
    register_parametrization(model[0], "weight", nn.Identity())
    monitor = GapMonitor(model, eval_sets(), predict_fn=predict_fn, every_n_steps=5)
    monitor.begin_task()
    learn(model, loader(0), monitor)
    CHANGES[change](model)
    monitor.begin_task()
    assert monitor.curves.at(1, 6) == plain[6, 0] != monitor.summary["start_scores"][1][0]


def test_branches_from_one_state_are_all_reported(capsys, pictures):
    (trunk := GapMonitor(network(), eval_sets(2), dirpath="runs/trunk")).begin_task()
    trunk.step()
    for lr in (0.1, 1):
        with GapMonitor(model := network(), eval_sets(2), dirpath=f"runs/{lr}") as monitor:
            monitor.load_state_dict(trunk.state_dict())
            monitor.begin_task()
            learn(model, loader(1), monitor, lr=lr)
    assert main(["report", "runs", "--top=1"]) == 0
    assert "2 settings and 3 runs. Left out of every mean: 1 continued" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*holds another run's files")
def test_branches_that_run_side_by_side_do_not_share_a_folder():
    (trunk := GapMonitor(network(), eval_sets(2), dirpath="run")).begin_task()
    trunk.step()
    models = {lr: network() for lr in (0.1, 1)}
    branches = {lr: GapMonitor(model, eval_sets(2), dirpath="run") for lr, model in models.items()}
    for monitor in branches.values():
        monitor.load_state_dict(trunk.state_dict())
        monitor.step()
    for batch in loader(1):
        for lr, monitor in branches.items():
            learn(models[lr], [batch], monitor, lr=lr)
    for lr, monitor in branches.items():
        monitor.close()
        assert curves(monitor.directory).lr[3:].tolist() == [lr] * 6


def test_events_lose_the_steps_that_a_resume_takes_back(capsys):
    (first := GapMonitor(model := network(), eval_sets(1), dirpath="run")).begin_task()
    learn(model, loader(0), first)
    state = first.state_dict()
    learn(model, loader(0), first)
    first.output.close()
    with GapMonitor(model, eval_sets(1), dirpath="run") as second:
        second.load_state_dict(state)
        second.step()
    Path("run/curves.csv").unlink(), Path("run/metrics.json").unlink()
    assert analyze(capsys, "run")["task_ends"] == [7]


@pytest.mark.parametrize("options", [{}, {"every_n_steps": 4, "seen_only": True}, {"ema_decay": 0.5, "resample": True}])
@pytest.mark.parametrize("stop", [0, 5, 6, 7, 18])
def test_a_resume_at_any_step_equals_a_run_left_alone(stop, options):
    batches = [(name, batch) for index, name in enumerate("ABC") for batch in loader(index)]

    def train(model, monitor, steps):
        for step in steps:
            if step == 6:
                scramble(model)
            monitor.begin_task(batches[step][0])
            learn(model, [batches[step][1]], monitor)

    def open_run(model, folder, **more):
        return GapMonitor(model, named(), dirpath=folder, num_samples=50, **options, **more)

    with open_run(model := network(), "alone", seed=5) as alone:
        train(model, alone, range(18))
    first = open_run(model := network(), "resumed", seed=5)
    train(model, first, range(stop))
    torch.save([model.state_dict(), first.state_dict()], "saved.pt")
    train(model, first, range(stop, min(stop + 3, 18)) if stop else ())  # lost in a crash
    weights, state = torch.load("saved.pt", weights_only=True)
    with open_run(model := network(), "resumed") as resumed:
        model.load_state_dict(weights)
        resumed.load_state_dict(state)
        train(model, resumed, range(stop, 18))
    assert Path("resumed/curves.csv").read_text() == Path("alone/curves.csv").read_text()
    assert metrics("resumed") == metrics("alone") | {"run_id": first.summary["run_id"]}


def test_an_exception_leaves_the_run_unfinished():
    def crash():
        with GapMonitor(network(), eval_sets(1), dirpath="run") as monitor:
            monitor.begin_task(), monitor.step(), monitor.end_task()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        crash()
    assert (metrics("run")["status"], metrics("run")["task_ends"]) == ("running", [1])


@pytest.mark.parametrize("every_n_steps", [1, 50])
def test_only_weights_or_predictions_that_are_not_finite_are_divergence(every_n_steps, capsys):
    model = network()
    monitor = GapMonitor(model, eval_sets(), every_n_steps=every_n_steps)
    monitor.begin_task()
    monitor.step(loss=float("nan"))
    assert not monitor.diverged
    model[0].bias.data[0] = torch.nan
    with pytest.warns(UserWarning, match="diverged at step 2"):
        monitor.step(loss=float("nan"))
    monitor.begin_task(), monitor.step(), monitor.close()
    assert (metrics(monitor.directory)["status"], curves(monitor.directory).step.max()) == ("diverged", 2)
    assert analyze(capsys, *monitor.directory.glob("events*"))["status"] == "diverged"


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"pretrained_tasks": 4}, "There are 3 eval_sets"),
        ({"pretrained_tasks": 2, "num_tasks": 2}, "num_tasks"),
        ({"setting": "er"}, "mapping"),
        ({"setting": {"optimizer": {"lr": 1}}}, "'optimizer'"),
        ({"setting": {"lr": float("nan")}}, "finite"),
        ({"run_seed": 1.5}, "run_seed"),
        ({"metric": "f1"}, "torchmetrics"),
        ({"metric": {}}, "at least one"),
        ({"metric": {"a/b": "loss"}}, "letters"),
        ({"metric": {"loss": "loss", "raw": "accuracy"}}, "raw"),
        ({"metric": {"loss": "loss"}, "percent": {"los": True}}, "'los'"),
        ({"record_raw": True}, "ema_decay"),
        ({"window": 0}, "window"),
        ({"predict_fn": lambda model, batch, index: (model(batch[0]) * torch.nan, batch[1])}, "before any training"),
    ],
)
def test_what_cannot_work_is_refused_and_takes_no_folder(options, remedy, tmp_path):
    with pytest.raises(InputError, match=remedy):
        GapMonitor(network(), eval_sets(), dirpath="run", **options).begin_task()
    assert list(tmp_path.iterdir()) == []


def test_a_step_outside_a_task_and_a_taken_folder_are_refused():
    with pytest.raises(InputError, match=r"begin_task\(\)"):
        GapMonitor(network(), eval_sets()).step()
    before = watch(network(), dirpath="run").summary
    with pytest.raises(InputError, match="another run's"):
        watch(network(), dirpath="run")
    assert metrics("run") == before


def test_shuffled_numbers_as_markers_of_a_list_are_pointed_out():
    monitor = GapMonitor(network(), eval_sets())
    monitor.begin_task(2)
    with pytest.warns(UserWarning, match="means the next set, which is number 2"):
        monitor.begin_task(0)
