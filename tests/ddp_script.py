"""Three tasks on as many CPU processes as the first argument says, with the same global batches."""

import sys

import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler

from stabgap_pl import GapMetricsCallback, PerIterationEvalCallback
from tests.models import Net, eval_sets, task, trainer


def run(devices):
    share = PerIterationEvalCallback(eval_sets(), dirpath=f"share_{devices}")
    metric = torchmetrics.F1Score("multiclass", num_classes=3)
    f1 = PerIterationEvalCallback(eval_sets(), metric=metric, dirpath=f"f1_{devices}")
    model, gaps = Net(), GapMetricsCallback(evaluation=share)
    for index in range(3):
        one = trainer(share, f1, gaps, devices=devices, strategy="ddp" if devices > 1 else "auto")
        sampler = DistributedSampler(task(index), devices, one.global_rank, shuffle=False)
        one.fit(model, DataLoader(task(index), 8 // devices, sampler=sampler))
    assert gaps.summary["status"] == "finished"


if __name__ == "__main__":
    run(int(sys.argv[1]))
