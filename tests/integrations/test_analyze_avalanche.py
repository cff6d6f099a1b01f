"""`analyze` on what Avalanche's loggers write, held against the plugin in the same training."""

import numpy as np
import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.evaluation.metrics import accuracy_metrics, class_accuracy_metrics, forgetting_metrics, loss_metrics
from avalanche.logging import CSVLogger, TensorboardLogger
from avalanche.models import MTSimpleMLP, SimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch.utils.data import TensorDataset

from stabgap_pl.integrations.avalanche import GapPlugin
from tests.runs import analyze, curves, error_of


def six_classes(size):
    labels = torch.arange(size) % 6
    dataset = TensorDataset(2 * torch.eye(8)[labels] + torch.randn(size, 8), labels)
    dataset.targets = labels.tolist()
    return dataset


def train(model="fixed", evaluates=True, has_epochs=True, streams=("test_stream",), lr=0.3, **options):
    torch.manual_seed(0)
    heads = dict.fromkeys(("task_labels", "class_ids_from_zero_in_each_exp"), model == "multi_head")
    tasks = nc_benchmark(six_classes(120), six_classes(300), 3, shuffle=False, **heads)
    network = MTSimpleMLP(8, 16) if model == "multi_head" else SimpleMLP(6, 8, 16)
    gaps, board, table = GapPlugin(tasks.test_stream, dirpath="run"), TensorboardLogger("events"), CSVLogger("table")
    evaluator = EvaluationPlugin(
        accuracy_metrics(epoch=has_epochs, experience=True, stream=True, trained_experience=True),
        loss_metrics(experience=True),
        forgetting_metrics(experience=True),
        class_accuracy_metrics(experience=True),
        loggers=[board, table],
    )
    optimizer = torch.optim.SGD(network.parameters(), lr=lr)
    sizes = {"train_mb_size": 10, "eval_mb_size": 200}
    strategy = Naive(model=network, optimizer=optimizer, plugins=[gaps], evaluator=evaluator, **sizes, **options)
    for count, experience in enumerate(tasks.train_stream, 1):
        seen = [getattr(tasks, stream)[: 3 if model == "fixed" else count] for stream in streams]
        if evaluates and count == 1:
            strategy.eval(seen[0])
        strategy.train(experience, eval_streams=seen)
        if evaluates:
            strategy.eval(seen[0])
    board.writer.close()
    table.close()
    return gaps.summary


@pytest.mark.parametrize("model", ["fixed", "multi_head"])
@pytest.mark.parametrize("evaluates", [False, True])
@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"eval_every": 1, "peval_mode": "iteration"}, list(range(13))),
        ({"eval_every": 1, "peval_mode": "iteration", "has_epochs": False}, list(range(13))),
        ({"eval_every": 2, "peval_mode": "iteration"}, [0, 1, 3, 4, 5, 7, 8, 9, 11, 12]),
        ({"eval_every": 1, "train_epochs": 2}, list(range(0, 25, 4))),
        ({"eval_every": 0}, [0, 4, 8, 12]),
    ],
)
def test_each_point_of_the_events_is_the_plugins(model, evaluates, options, steps, capsys):
    summary = train(model, evaluates, **options)
    result = analyze(capsys, "events", "--switches", *summary["task_ends"][:2], "--save", "saved")
    saved, own = curves("saved").set_index("step"), curves("run").set_index("step")
    assert (saved.index.tolist(), result["task_ends"]) == (steps, summary["task_ends"])
    for task, start in enumerate([0, *summary["task_ends"][:2]], 1):
        later = [step for step in steps if step > start]
        np.testing.assert_allclose(saved[f"task_{task}"][later], own[f"task_{task}"][later], atol=1e-4)
    assert [gap["reference"] for gap in result["gaps"]] == pytest.approx([gap["reference"] for gap in summary["gaps"]])


def test_a_mode_that_the_events_do_not_show_is_asked_for(capsys):
    # Only each experience's first update is evaluated, and it is too small to change a score.
    summary = train("multi_head", lr=1e-9, eval_every=9, peval_mode="iteration")
    assert "peval_mode" in error_of(capsys, "analyze", "events", "--switches", 4, 8)
    result = analyze(capsys, "events", "--switches", 4, 8, "--step-offset", 1, "--save", "saved")
    assert curves("saved").step.tolist() == [0, 1, 4, 5, 8, 9, 12]
    assert result["final_accuracy"][-1] == pytest.approx(summary["final_accuracy"][-1])


@pytest.mark.parametrize("args", [["table"], ["events", "--switches", 4, 8]])
def test_evaluations_between_experiences_only(args, capsys):
    expected = np.array(train()["final_accuracy"], float)
    np.testing.assert_allclose(np.array(analyze(capsys, *args)["final_accuracy"], float), expected, atol=0.01)


def test_the_loss_is_read_when_asked_for_and_the_training_stream_never(capsys):
    train(eval_every=0, streams=("test_stream", "train_stream"))
    names = analyze(capsys, "events", "--switches", 4, 8, "--lower-is-better")["task_names"]
    assert names == [f"Loss_Exp/eval_phase/test_stream/Task000/Exp00{number}" for number in range(3)]
    assert "--switches" in error_of(capsys, "analyze", "events")


def test_first_updates_that_change_a_score_show_the_mode(capsys):
    train("multi_head", eval_every=9, peval_mode="iteration")
    analyze(capsys, "events", "--switches", 4, 8, "--save", "saved")
    saved, own = curves("saved").set_index("step"), curves("run").set_index("step")
    assert saved.index.tolist() == [0, 1, 4, 5, 8, 9, 12]
    np.testing.assert_allclose(saved.task_1[1:], own.task_1[saved.index[1:]], atol=1e-4)
