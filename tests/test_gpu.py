"""The main promises on a CUDA device. Without one, these tests are skipped."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from stabgap_pl import GapMonitor, PerIterationEvalCallback
from stabgap_pl.cli.main import main
from stabgap_pl.errors import InputError
from tests import sweeps
from tests.models import Net, Reader, accuracy, eval_sets, fit_tasks, learn, loader, network, same_state
from tests.runs import assert_same_run, curves, fit, metrics, probe_files, resume

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICE = "cuda"
ON_GPU = f"--trainer.accelerator={DEVICE}"
BUFFER = "--data.replay=buffer"


def batches(index):
    return [(inputs.to(DEVICE), targets.to(DEVICE)) for inputs, targets in loader(index)]


def noisy_network():
    return network(nn.BatchNorm1d(16), nn.Dropout(0.3)).to(DEVICE)


def by_hand(model):
    sets = [TensorDataset(*(part.to(DEVICE) for part in one.tensors)) for one in eval_sets()]
    row = [accuracy(model.eval(), one) for one in sets]
    model.train()
    return row


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 16},
        {"adaptive": True},
        {"metric": MulticlassAccuracy(3, average="micro")},
        {"metric": {"accuracy": "accuracy", "loss": "loss"}},
        {"task_incremental": [[0, 1, 2]] * 3},
    ],
)
def test_the_monitor_gives_a_plain_loops_curves_and_leaves_training_alone(options):
    plain = noisy_network()
    expected = [by_hand(plain)]
    for batch in (batch for index in range(3) for batch in batches(index)):
        learn(plain, [batch])
        expected.append(by_hand(plain))
    model = noisy_network()
    with GapMonitor(model, eval_sets(), **options) as monitor:
        for index in range(3):
            monitor.begin_task()
            learn(model, batches(index), monitor)
    assert same_state(model, plain)
    rows = slice(None, None, 6 if options.get("adaptive") else 1)  # between the ends of tasks, it estimates
    np.testing.assert_allclose(monitor.curves.scores[rows], expected[rows], atol=1e-4)


@pytest.mark.parametrize("metric", ["accuracy", "loss", MulticlassAccuracy(3)])
def test_a_label_out_of_range_is_named_and_the_device_stays_usable(metric):
    beyond = TensorDataset(torch.ones(4, 6), torch.tensor([0, 1, 2, 7]))
    with pytest.raises(InputError, match="label 7"):
        GapMonitor(noisy_network(), [beyond], metric=metric).begin_task()
    assert torch.ones(2, device=DEVICE).sum().item() == 2


def test_an_exact_step_waits_for_the_device_once():
    model = noisy_network()
    with GapMonitor(model, eval_sets()) as monitor:
        monitor.begin_task()
        learn(model, batches(0), monitor)
        on_device = batches(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            learn(model, on_device, monitor)
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{one.filename}:{one.lineno}" for one in caught if "called a synchronizing" in str(one.message)]
    assert len(waits) == len(on_device), waits


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "64-true"])
def test_the_callback_leaves_training_alone(precision):
    plain = fit_tasks(Net(nn.Dropout(0.3)), accelerator=DEVICE, precision=precision)
    evaluation = PerIterationEvalCallback(eval_sets())
    model = fit_tasks(Net(nn.Dropout(0.3)), evaluation, accelerator=DEVICE, precision=precision)
    assert same_state(model, plain)
    expected = by_hand(model.float().to(DEVICE))
    np.testing.assert_allclose(evaluation.monitor.curves.scores[-1], expected, atol=2 if "16" in precision else 1e-4)


@pytest.mark.parametrize(
    ("config", "args"),
    [
        *((config, []) for config in ("constant", "cyclic", "plateau", "ema", "no_gap")),
        *((None, [f"--model.method={name}", BUFFER]) for name in ("ER", "AGEM", "DERpp", "ERACE", "LwF", "EWC")),
        *((None, [f"--model.network={name}"]) for name in ("stabgap_pl.SmallCNN", "stabgap_pl.SlimResNet18")),
        (None, ["--model.network=tests.models.DropoutNetwork"]),
        (None, ["--eval.adaptive=true"]),
        (None, ["--eval.resample=true"]),
        (None, ["--trainer.precision=16-mixed"]),
    ],
)
def test_fit_resumes_exactly(config, args):
    alone = fit(ON_GPU, *args, config=config)
    assert metrics(alone)["status"] == "finished"
    assert_same_run(
        resume(fit(ON_GPU, *args, "--trainer.max_steps=17", config=config), "--trainer.max_steps=-1"), alone
    )


def test_fit_gives_the_curves_of_the_cpu_within_rounding_and_its_checkpoint_goes_on_there():
    on_cpu, on_gpu = fit(), fit(ON_GPU)
    np.testing.assert_allclose(curves(on_gpu), curves(on_cpu), atol=1.01)
    stopped = fit(ON_GPU, "--trainer.max_steps=17")
    moved = resume(stopped, "--trainer.max_steps=-1", "--trainer.accelerator=cpu")
    np.testing.assert_allclose(curves(moved), curves(on_cpu), atol=1.01)
    assert main(["test", f"--ckpt_path={on_gpu}/checkpoints/last.ckpt"]) == 0


@pytest.mark.parametrize("resample", [False, True])
def test_the_stacked_engine_gives_the_single_runs(resample):
    fixed = sweeps.SMALL | {"trainer.accelerator": DEVICE, "eval.resample": resample}
    sweeps.write(seeds=2, grid={sweeps.LR: [0.05, 0.2]}, set=fixed)
    single, stacked = sweeps.sweep(out="single"), sweeps.sweep("--engine=stacked", out="stacked", where="--workers=2")
    assert list(stacked["engine"]) == ["stacked"] * 4
    for one, other in zip(single["run"], stacked["run"], strict=True):
        np.testing.assert_allclose(curves(Path("stacked", other)), curves(Path("single", one)), atol=1e-4)


@pytest.mark.parametrize("args", [[], ["--model.network=stabgap_pl.SlimResNet18"], ["--trainer.precision=16-mixed"]])
def test_probes_leave_the_curves_alone_and_resume(args):
    alone = fit(ON_GPU, *args, "--eval.probes=all")
    assert curves(alone).equals(curves(fit(ON_GPU, *args)))
    assert probe_files(resume(fit(ON_GPU, *args, "--eval.probes=all", "--trainer.max_steps=17"))) == probe_files(alone)


@pytest.mark.parametrize("kind", ["rnn", "attention"])
def test_probes_give_the_numbers_of_the_cpu(kind):
    for folder, device in (("cpu", "cpu"), ("gpu", DEVICE)):
        with GapMonitor(
            Reader(kind).to(device), eval_sets(2), pretrained_tasks=1, probes="all", dirpath=folder
        ) as monitor:
            monitor.begin_task()
            monitor.step()
    for path in Path("cpu/probes").glob("*.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(Path("gpu/probes", path.name)), pd.read_csv(path), rtol=0.02)
