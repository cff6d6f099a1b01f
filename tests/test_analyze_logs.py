"""`analyze` on the logs that Lightning writes, and on stored ones of Avalanche and Hugging Face."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from stabgap_pl.cli.main import main
from tests.models import trainer
from tests.runs import ROOT, analyze, curves, error_of

LOGS = ROOT / "tests" / "fixtures" / "logs"


class Counting(LightningModule):
    """Its score on every task is 10 more than its number of updates, so each row shows its true step."""

    def __init__(self):
        super().__init__()
        self.weight, self.updates, self.evaluated = torch.nn.Parameter(torch.ones(1)), 0, set()

    def training_step(self, *_):
        self.updates += 1
        self.log("train_loss", 1.0)
        return self.weight.sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.evaluated.add(self.updates)
        self.log("val_acc", 10.0 + self.updates)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("trainers", ["one", "a new one", "a new one and logger"])
@pytest.mark.parametrize(
    ("interval", "validate", "epochs"),
    [
        (1, "", 1),
        (1, "before after", 1),
        (3, "before after", 2),
        (2, "after", 1),
        (1.0, "before", 2),
        (None, "after", 1),
    ],
)
def test_every_row_of_lightnings_logs_gets_its_true_step(trainers, interval, validate, epochs, capsys):
    model, ends, one = Counting(), [], None
    for task, size in enumerate([5, 7, 8], 1):
        if one is None or "logger" in trainers:
            loggers = [CSVLogger(".", "csv"), TensorBoardLogger(".", "tb")]
        if one is None or "new" in trainers:
            one = trainer(logger=loggers, val_check_interval=interval, log_every_n_steps=4, num_sanity_val_steps=0)
        one.fit_loop.max_epochs = one.current_epoch + epochs
        seen = [DataLoader([0])] * task  # so the first task's name has no number at first
        if "before" in validate:
            one.validate(model, seen, verbose=False)
        one.fit(model, DataLoader(range(size)), seen if interval else None)
        if "after" in validate:
            one.validate(model, seen, verbose=False)
        ends.append(model.updates)
    for logger in ("csv", "tb"):
        result = analyze(capsys, *sorted(Path(logger).iterdir()), "--switches", *ends[:2], "--save", f"{logger}_run")
        saved = curves(f"{logger}_run")
        assert (result["task_ends"], len(result["task_names"])) == (ends, 3)
        assert saved.step.tolist() == (saved.task_1 - 10).tolist() == sorted(model.evaluated)


def lightning_log(*points):
    """From `epoch step accuracy` triples."""
    Path("version_0").mkdir(exist_ok=True)
    Path("version_0/metrics.csv").write_text("epoch,step,val_acc\n" + "\n".join(points).replace(" ", ","))
    return "version_0"


def test_a_different_score_between_tasks_needs_to_be_explained(capsys):
    log = lightning_log("0 0 60", "0 1 80", "0 2 90", "1 3 95", "1 3 50", "1 4 70", "1 5 85", "2 6 88")
    assert "--between-tasks" in error_of(capsys, "analyze", log, "--switches", 3)
    for meaning, expected in {"changed": (45, 5), "ignore": (40, None)}.items():
        result = analyze(capsys, log, "--switches", 3, "--between-tasks", meaning)
        assert [(gap["height"], gap["boundary_change"]) for gap in result["gaps"]] == [expected]
        assert (result["task_ends"], result["mean_final_accuracy"]) == ([3, 6], 85)


def test_an_evaluation_of_the_first_update_can_be_told_from_validate(capsys):
    log = lightning_log("0 9 90", "1 10 50", "1 19 70", "1 29 85", "1 39 88")
    assert "--between-tasks" in error_of(capsys, "analyze", log, "--switches", 10)
    (gap,) = analyze(capsys, log, "--switches", 10, "--between-tasks", "none")["gaps"]
    assert (gap["height"], gap["time_to_min"]) == (40, 1)


def test_steps_that_go_back_are_tasks_only_if_the_switches_say_so(capsys):
    log = lightning_log("0 0 60", "0 1 80", "0 2 90", "0 0 50", "0 1 70", "0 2 85", "0 3 86")
    assert main(["analyze", log, "--switches", "3"]) == 0
    assert "the row of step 2, with 90.00" in capsys.readouterr().out
    for switches in ([], ["--switches", 1], ["--switches", 3, 5]):
        assert "2 times, up to 2, 3" in error_of(capsys, "analyze", log, *switches)
    resumed = lightning_log("0 0 60", "0 1 70", "0 2 80", "0 3 90", "0 2 81", "0 3 91", "1 4 50", "1 5 60")
    assert "different values" in error_of(capsys, "analyze", resumed, "--switches", 4)


def test_a_plain_tables_steps_may_restart_too(capsys):
    Path("c.csv").write_text("step,acc\n1,60\n2,90\n1,50\n2,85\n")
    assert analyze(capsys, "c.csv", "--switches", 2)["mean_height"] == 40
    Path("c.csv").write_text("step,acc\n0,60\n1,90\n0,50\n1,85\n")  # its step 0 is not the state before training
    assert "--switches" in error_of(capsys, "analyze", "c.csv", "--switches", 2)
    assert analyze(capsys, "c.csv", "--switches", 2, "--step-offset", 1)["mean_height"] == 40


def test_two_runs_are_not_two_tasks(capsys):
    log = lightning_log("0 0 60", "0 1 90", "1 2 50", "1 3 85")
    assert "two runs" in error_of(capsys, "analyze", log, shutil.copytree(log, "other/version_1"), "--switches", 2)
    assert "version_1" in error_of(capsys, "analyze", "other", "--switches", 2)


def gaps_of(result):
    return [
        [gap[key] for key in ("task", "switch_step", "reference", "height", "time_to_min")] for gap in result["gaps"]
    ]


@pytest.mark.parametrize(
    ("library", "paths", "args"),
    [
        ("avalanche", ["events"], ["--switches", 4, 8]),
        ("huggingface", ["task_1", "task_2"], ["--switches", 4, "--columns", "eval_old_accuracy", "eval_new_accuracy"]),
    ],
)
def test_stored_logs_give_what_the_adapter_measured_in_the_same_training(library, paths, args, capsys):
    expected = gaps_of({"gaps": json.loads((LOGS / library / "adapter_gaps.json").read_text())})
    found = gaps_of(analyze(capsys, *(LOGS / library / path for path in paths), *args))
    assert found == [pytest.approx(gap, abs=1e-4) for gap in expected]
    assert max(gap[3] for gap in found) > 0


def test_avalanches_table_has_a_step_for_each_experience(capsys):
    gaps = json.loads((LOGS / "avalanche" / "adapter_gaps.json").read_text())
    result = analyze(capsys, LOGS / "avalanche" / "table")
    assert result["task_ends"] == [1, 2, 3]
    assert [gap["reference"] for gap in result["gaps"]] == pytest.approx([gap["reference"] for gap in gaps], abs=0.01)


def test_a_trainers_state_that_is_unclear_or_none(capsys):
    error = error_of(capsys, "analyze", LOGS / "huggingface" / "task_2", "--switches", 0)
    assert "'eval_old_accuracy'; or 'eval_new_accuracy'" in error
    for text in ("[1]", "{", '{"log_history": [{"eval_accuracy": 1}]}'):
        Path("state.json").write_text(text)
        assert "log_history" in error_of(capsys, "analyze", "state.json", "--switches", 1)


def test_a_trainers_folder_is_read_by_its_events_since_its_state_has_only_the_last_task(capsys):
    shutil.copytree(LOGS / "huggingface" / "task_2", "out")
    with SummaryWriter("out/runs/first") as writer:
        for step, value in [(1, 0.5), (2, 0.75), (1, 0.25), (2, 0.5), (3, 0.5), (4, 0.5)]:
            writer.add_scalar("eval/old_accuracy", value, step)
    result = analyze(capsys, "out", "--switches", 2, "--columns", "eval_old_accuracy")
    assert (result["task_ends"], result["mean_height"]) == ([2, 6], 50)
