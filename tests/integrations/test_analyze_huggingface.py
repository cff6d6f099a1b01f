"""`analyze` on what the Trainer writes, held against the callback in the same training."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from stabgap_pl.integrations.huggingface import GapCallback
from tests.runs import analyze, error_of

MEASURES = ("task", "switch_step", "reference", "minimum", "time_to_min")
ARGUMENTS = {
    **{"eval_strategy": "steps", "eval_steps": 1, "report_to": "tensorboard", "save_strategy": "no"},
    **{"per_device_train_batch_size": 24, "per_device_eval_batch_size": 24, "num_train_epochs": 4},
    **{"learning_rate": 0.02, "lr_scheduler_type": "constant", "disable_tqdm": True, "use_cpu": True},
}


def accuracy(predicted):
    return {"accuracy": float((predicted.predictions.argmax(1) == predicted.label_ids).mean())}


def train(names=("old", "new"), shifts=(0, 1), metric="accuracy", pretrained_tasks=0, **options):
    """A Trainer for each task, each with its own folder."""
    torch.manual_seed(0)
    data = [[{"input_ids": [n % 12] * 3, "label": (n + shift) % 3} for n in range(24)] for shift in (0, 1)]
    sets = dict(zip(names, data, strict=True))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=12, num_labels=3, **sizes))
    gaps = GapCallback(sets, metric=metric, pretrained_tasks=pretrained_tasks, dirpath="run")
    for shift in shifts:
        arguments = TrainingArguments(f"task_{shift + 1}", **ARGUMENTS | options)
        given = {"train_dataset": data[shift], "eval_dataset": sets, "compute_metrics": accuracy, "callbacks": [gaps]}
        one = Trainer(model, arguments, **given)
        one.train()
        one.evaluate()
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
