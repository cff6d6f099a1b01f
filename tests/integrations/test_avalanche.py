"""The plugin in real strategies, held against their own evaluation."""

import copy

import dill
import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import IncrementalClassifier, MTSimpleMLP, SimpleMLP
from avalanche.training import MER, GDumb, Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from torch import nn
from torch.utils.data import TensorDataset

from stabgap_pl.errors import InputError
from stabgap_pl.integrations.avalanche import GapPlugin
from tests.runs import curves, metrics


def blobs(size, seed):
    centres = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(size) % 6
    dataset = TensorDataset(
        centres[labels] + torch.randn(size, 8, generator=torch.Generator().manual_seed(seed)), labels
    )
    dataset.targets = labels.tolist()
    return dataset


def benchmark(task_labels=False):
    own_labels = {"class_ids_from_zero_in_each_exp": task_labels}
    return nc_benchmark(blobs(120, 1), blobs(303, 2), 3, task_labels=task_labels, shuffle=False, **own_labels)


MODELS = {
    "fixed": lambda: SimpleMLP(6, 8, 16),
    "growing": lambda: nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), IncrementalClassifier(16)),
    "multi_head": lambda: MTSimpleMLP(8, 16),
}


def strategy(*plugins, model="fixed"):
    torch.manual_seed(0)
    network, evaluator = MODELS[model](), EvaluationPlugin(accuracy_metrics(experience=True), loggers=[])
    optimizer = torch.optim.SGD(network.parameters(), lr=0.2)
    return Naive(
        model=network, optimizer=optimizer, train_mb_size=8, eval_mb_size=32, plugins=list(plugins), evaluator=evaluator
    )


def own_accuracies(trained, experiences):
    """On a copy, since Avalanche's evaluation draws random numbers and may grow the model."""
    with torch.random.fork_rng():
        other = strategy()
        other.model = copy.deepcopy(trained.model)
        results = other.eval(experiences)
    return [
        100 * next(v for k, v in results.items() if k.endswith(f"Exp{e.current_experience:03}")) for e in experiences
    ]


@pytest.mark.parametrize("every_n_steps", [1, 4])
@pytest.mark.parametrize("model", MODELS)
def test_task_ends_are_avalanches_own_and_training_is_untouched(model, every_n_steps):
    tasks = benchmark(task_labels=model == "multi_head")
    alone = strategy(ReplayPlugin(12), model=model)
    alone.train(tasks.train_stream)
    gaps = GapPlugin(tasks.test_stream, dirpath="run", every_n_steps=every_n_steps)
    watched = strategy(gaps, ReplayPlugin(12), model=model)
    for seen, experience in enumerate(tasks.train_stream, 1):
        watched.train(experience)
        final = metrics("run")["final_accuracy"][-1][:seen]
        assert final == pytest.approx(own_accuracies(watched, list(tasks.test_stream[:seen])))
    assert (gaps.summary["status"], gaps.summary["task_ends"]) == ("finished", [5, 10, 15])
    assert set(curves("run").lr[1:]) == {0.2}
    assert all(torch.equal(value, alone.model.state_dict()[key]) for key, value in watched.model.state_dict().items())


def test_experiences_in_another_order_and_one_that_returns():
    tasks = benchmark()
    gaps = GapPlugin(tasks.test_stream, num_tasks=4)
    trained = strategy(gaps)
    trained.train([tasks.train_stream[index] for index in (2, 0, 1, 2)])
    assert gaps.summary["task_order"] == [3, 1, 2, 3]
    assert gaps.summary["final_accuracy"][-1] == pytest.approx(own_accuracies(trained, list(tasks.test_stream)))


def test_the_parts_of_an_online_stream_are_one_task():
    tasks = benchmark()
    gaps = GapPlugin(tasks.test_stream)
    strategy(gaps).train(split_online_stream(tasks.train_stream, 8))
    assert (gaps.summary["status"], gaps.summary["task_ends"]) == ("finished", [5, 10, 15])


def test_a_later_plugins_edit_of_the_weights_is_scored():
    class Clipping(SupervisedPlugin):
        def after_training_iteration(self, strategy, **_):
            strategy.model.classifier.weight.data.clamp_(-0.001, 0.001)

    tasks = benchmark()
    gaps = GapPlugin(tasks.test_stream[:1])
    trained = strategy(gaps, Clipping())
    trained.train(tasks.train_stream[0])
    assert gaps.summary["final_accuracy"] == [pytest.approx(own_accuracies(trained, [tasks.test_stream[0]]))]


@pytest.mark.parametrize("kind", [MER, GDumb])
def test_strategies_that_update_in_their_own_way(kind):
    tasks, model = benchmark(), MODELS["fixed"]()
    gaps, optimizer = GapPlugin(tasks.test_stream), torch.optim.SGD(model.parameters(), lr=0.2)
    common = {"criterion": nn.CrossEntropyLoss(), "train_mb_size": 8, "evaluator": EvaluationPlugin(loggers=[])}
    trained = kind(model=model, optimizer=optimizer, plugins=[gaps], **common)
    trained.train(tasks.train_stream)
    assert gaps.summary["task_ends"][-1] == trained.clock.train_iterations
    assert gaps.summary["final_accuracy"][-1] == pytest.approx(own_accuracies(trained, list(tasks.test_stream)))


class Crash(SupervisedPlugin):
    def before_update(self, strategy, **_):
        if strategy.clock.train_exp_iterations == 2:
            raise RuntimeError("crash")


def test_a_pickled_plugin_carries_the_run_on():
    tasks = benchmark()
    strategy(GapPlugin(tasks.test_stream, dirpath="alone")).train(tasks.train_stream)
    first = strategy(gaps := GapPlugin(tasks.test_stream, dirpath="resumed"))
    first.train(tasks.train_stream[0])
    saved = dill.dumps((first.model, gaps, torch.get_rng_state()))
    first.plugins.append(Crash())
    with pytest.raises(RuntimeError, match="crash"):
        first.train(tasks.train_stream[1])
    with pytest.raises(InputError, match="interrupted in task 2"):
        first.train(tasks.train_stream[2])
    model, gaps, random_state = dill.loads(saved)
    second = strategy(gaps)
    second.model, second.optimizer = model, torch.optim.SGD(model.parameters(), lr=0.2)
    torch.set_rng_state(random_state)
    second.train(tasks.train_stream[1:])
    assert curves("resumed").equals(curves("alone"))
