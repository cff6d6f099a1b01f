"""Three tasks on as many CPU processes as the first argument says, with the same global batches."""

import sys

import numpy as np
import torch
import torchmetrics
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from stabgap_pl import GapMetricsCallback, GapMonitor, PerIterationEvalCallback
from stabgap_pl.core import sharing
from tests.models import Net, eval_sets, learn, loader, network, task, trainer


def run(devices):
    share = PerIterationEvalCallback(eval_sets(), dirpath=f"share_{devices}", batch_size=20)
    metric = torchmetrics.F1Score("multiclass", num_classes=3)
    f1 = PerIterationEvalCallback(eval_sets(), metric=metric, dirpath=f"f1_{devices}", batch_size=20)
    model, gaps = Net(), GapMetricsCallback(evaluation=share)
    for index in range(3):
        one = trainer(share, f1, gaps, devices=devices, strategy="ddp" if devices > 1 else "auto")
        sampler = DistributedSampler(task(index), devices, one.global_rank, shuffle=False)
        one.fit(model, DataLoader(task(index), 8 // devices, sampler=sampler))
    assert gaps.summary["status"] == "finished"


def plain_loop(predict=lambda logits: logits, ranks=(0, 1), **options):
    """The share of the samples that this process scored. In the first, a monitor without DDP must agree."""
    rank, model, counts = distributed.get_rank(), network(nn.BatchNorm1d(16)), []
    wrapped = DistributedDataParallel(model)

    def predict_fn(model, batch, _):
        counts.append(len(batch[1]))
        return predict(model(batch[0])), batch[1]

    sets, options = [task(0, 400)], options | {"predict_fn": predict_fn, "batch_size": 25}
    options = options if "adaptive" in options else options | {"metric": {"loss": "loss", "accuracy": "accuracy"}}
    monitors = [GapMonitor(wrapped, sets, **options)] if rank in ranks else []
    monitors += [GapMonitor(model, sets, **options)] if rank == 0 else []
    for monitor in monitors:
        monitor.begin_task()
    for batch in loader(rank):
        learn(wrapped, [batch])
        own_buffers = [buffer.clone() for buffer in model.buffers()]
        for monitor in monitors[::-1]:
            counts.clear()
            monitor.step()
        assert all(map(torch.equal, own_buffers, model.buffers(), strict=True))
    if rank == 0:
        monitors[0].state_dict()
        np.testing.assert_array_equal(*(monitor.curves.scores for monitor in monitors))
    return sum(counts) / 400


def plain_loops():
    assert plain_loop() == 0.52
    assert plain_loop(lambda logits: logits + torch.randn_like(logits)) == 1
    assert plain_loop(lambda logits: logits * (1 + distributed.get_rank())) == 1
    assert plain_loop(lambda logits: (logits + distributed.get_rank() * torch.eye(3)[0] / 9).round()) == 1
    assert plain_loop(adaptive=True) > 0
    sharing._PATIENCE_SECONDS = 0.2
    assert plain_loop(ranks=[0]) == (distributed.get_rank() == 0)


if __name__ == "__main__":
    run(int(sys.argv[1]))
    plain_loops()
