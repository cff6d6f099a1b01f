"""`analyze` on what the Trainer writes, held against the callback in the same training."""

import json
from pathlib import Path

import pandas as pd
import pytest

from stabgap_pl.integrations.huggingface import GapCallback
from tests.integrations.test_huggingface import classifier, labelled, trainer
from tests.runs import analyze, error_of

MEASURES = ("task", "switch_step", "reference", "minimum", "time_to_min")


def accuracy(predicted):
    return {"accuracy": float((predicted.predictions.argmax(1) == predicted.label_ids).mean())}


def train(names=("old", "new"), shifts=(0, 1), metric="accuracy", pretrained_tasks=0, **options):
    """A Trainer for each task, each with its own folder."""
    sets = {name: labelled(shift) for shift, name in enumerate(names)}
    model, gaps = classifier(), GapCallback(sets, metric=metric, pretrained_tasks=pretrained_tasks, dirpath="run")
    given = {"eval_strategy": "steps", "eval_steps": 1, "report_to": "tensorboard", "num_train_epochs": 4}
    given |= {"per_device_train_batch_size": 24, "per_device_eval_batch_size": 24, "lr_scheduler_type": "constant"}
    for shift in shifts:
        one = trainer(model, labelled(shift), gaps, evaluated=sets, compute_metrics=accuracy, **given | options)
        one.args.output_dir = f"task_{shift + 1}"
        one.train()
        one.evaluate()
        Path(one.args.output_dir).mkdir(exist_ok=True)
        one.save_state()
    return gaps.summary


def logs(kind):
    folders = sorted(Path().glob("task_*"))
    return [folder / "trainer_state.json" for folder in folders] if kind == "state" else folders


def assert_same_gaps(result, summary):
    assert result["task_ends"] == summary["task_ends"]
    assert result["mean_final_accuracy"] == pytest.approx(summary["mean_final_accuracy"], abs=1e-4)
    found, expected = ([[gap[key] for key in MEASURES] for gap in one["gaps"]] for one in (result, summary))
    assert found == [pytest.approx(gap, abs=1e-4) for gap in expected]
    assert summary["mean_height"] > 0


@pytest.mark.parametrize("kind", ["state", "events"])
@pytest.mark.parametrize("eval_on_start", [False, True])
def test_a_trainer_for_each_task(kind, eval_on_start, capsys):
    summary = train(eval_on_start=eval_on_start)
    args = [*logs(kind), "--switches", 4]
    assert "--columns" in error_of(capsys, "analyze", *args)
    assert_same_gaps(analyze(capsys, *args, "--columns", "eval_old_accuracy", "eval_new_accuracy"), summary)


@pytest.mark.parametrize("kind", ["state", "events"])
def test_numbered_sets_and_a_loss(kind, capsys):
    summary = train(names=("task1", "task2"), metric="loss")
    assert_same_gaps(analyze(capsys, *logs(kind), "--switches", 4, "--lower-is-better"), summary)


@pytest.mark.parametrize("kind", ["state", "events"])
def test_a_pretrained_task(kind, capsys):
    summary = train(names=("task1", "task2"), shifts=[1], pretrained_tasks=1, eval_on_start=True)
    assert_same_gaps(analyze(capsys, *logs(kind), "--switches", 0), summary)


@pytest.mark.parametrize("kind", ["state", "events"])
def test_one_evaluation_for_each_trainer(kind, capsys):
    summary = train(names=("task1", "task2"), eval_steps=4)
    result = analyze(capsys, *logs(kind), "--switches", 4)
    assert (result["task_ends"], result["final_accuracy"][1]) == ([4, 8], pytest.approx(summary["final_accuracy"][1]))


def test_a_log_history_saved_as_a_table(capsys):
    summary = train(names=("task1", "task2"), logging_steps=1)
    for task, state in enumerate(logs("state"), 1):
        pd.DataFrame(json.loads(state.read_text())["log_history"]).to_csv(f"{task}.csv")
    assert_same_gaps(analyze(capsys, "1.csv", "2.csv", "--switches", 4), summary)
