"""Avalanche's replay strategy on three pairs of digits, with an output layer that grows."""

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import IncrementalClassifier
from avalanche.training import Replay
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.utils.data import TensorDataset

from stabgap_pl.data.mnist import load_mnist
from stabgap_pl.integrations.avalanche import GapPlugin


def digits(split, count):
    images, labels = load_mnist(split)
    chosen = (labels < 6).nonzero()[:count, 0]
    dataset = TensorDataset(images[chosen] / 255, labels[chosen])
    dataset.targets = labels[chosen].tolist()
    return dataset


torch.manual_seed(0)
benchmark = nc_benchmark(digits("train", 12_000), digits("test", 1500), 3, task_labels=False, shuffle=False)
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), IncrementalClassifier(128))

gaps = GapPlugin(benchmark.test_stream, setting={"method": "replay"}, run_seed=0)
strategy = Replay(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9),
    criterion=nn.CrossEntropyLoss(),
    mem_size=500,
    train_mb_size=32,
    plugins=[gaps],
    evaluator=EvaluationPlugin(loggers=[]),
)
for experience in benchmark.train_stream:
    strategy.train(experience)

print(f"Mean height {gaps.summary['mean_height']:.1f}. Draw it: stabgap analyze {gaps.directory} --plot gap.png")
