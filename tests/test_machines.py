"""Devices, Slurm and Windows, each as far as it can be mocked."""

import os
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.utilities import rank_zero_only

from stabgap_pl import load
from stabgap_pl.cli.main import main
from stabgap_pl.data import sources
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.storage.escaping import for_shell
from stabgap_pl.sweep import executors
from tests.runs import SMALL, curves, fit, latest_run, metrics, resume


class SlurmsWarning(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 15:
            signal.raise_signal(signal.SIGUSR1)


def under_slurm(monkeypatch, rank=0, tasks=1):
    job = {"NTASKS": tasks, "NTASKS_PER_NODE": tasks, "PROCID": rank, "LOCALID": rank, "NODEID": 0, "JOB_NAME": "job"}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in job.items()})
    monkeypatch.setattr(rank_zero_only, "rank", rank)  # as Lightning does on import


def test_under_slurm_a_run_resumes_only_what_it_is_given(monkeypatch):
    under_slurm(monkeypatch)
    assert main(["fit", *SMALL, f"--trainer.callbacks+={__name__}.SlurmsWarning"]) == 143
    stopped = latest_run()
    assert not [*Path().glob("*.ckpt")]
    shutil.copy(stopped / "checkpoints/last.ckpt", "hpc_ckpt_1.ckpt")
    assert curves(fit("--model.optimizer.lr=0.001")).lr[1:].tolist() == [0.001] * 36
    assert curves(resume(stopped)).equals(curves(fit()))


def test_independent_runs_under_srun_each_get_their_folder(monkeypatch):
    for rank in (1, 2):
        under_slurm(monkeypatch, rank, tasks=3)
        summary = metrics(fit(f"--seed_everything={rank}"))
        assert (summary["run_seed"], summary["status"], summary["environment"]["processes"]) == (rank, "finished", 1)
    assert len([*Path().glob("lightning_logs/*/config.yaml")]) == 2


def test_auto_is_never_apples_gpu_and_kernels_are_deterministic(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert Experiment("fit", [], headless=True).trainer.strategy.root_device.type == "cpu"
    assert torch.are_deterministic_algorithms_enabled()
    Experiment("fit", ["--trainer.deterministic=false"], headless=True)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("platform", "accelerator", "size"), [("linux", "cpu", 100), ("linux", "auto", 2), ("win32", "cpu", 61)]
)
def test_the_number_of_workers(platform, accelerator, size, monkeypatch):
    monkeypatch.setattr(executors, "_gpus", lambda: ["0", "1"])
    monkeypatch.setattr(executors, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(os, "process_cpu_count", lambda: 100)
    assert executors.local_workers(None, 1, 500, {accelerator}).size == size  # none starts before it has work


def test_first_downloads_take_turns(monkeypatch, tmp_path):
    busy = threading.Lock()

    def download(*_, **__):
        assert busy.acquire(blocking=False)
        time.sleep(0.05)
        busy.release()
        return SimpleNamespace(data=torch.zeros(2, 3, 3), targets=[0, 1])

    monkeypatch.setitem(sources._TORCHVISION, "kmnist", (download, ""))
    with ThreadPoolExecutor(3) as pool:
        assert len([*pool.map(lambda size: sources.load_images("kmnist", tmp_path, size, tmp_path), range(3))]) == 3


@pytest.mark.parametrize(
    ("platform", "path", "word"),
    [("linux", "my runs", "'my runs'"), ("win32", "my runs", '"my runs"'), ("win32", r"runs\a", r"runs\a")],
)
def test_hints_are_quoted_for_the_platforms_shell(platform, path, word, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        assert for_shell(Path(path)) == word


def test_files_that_a_spreadsheet_holds_open_cost_nothing(monkeypatch):
    alone, real_open, real_replace = fit(), Path.open, Path.replace

    def refuse_if_held(path):
        if path.name in ("curves.csv", "metrics.json") and path.exists() and len(path.read_bytes()) > 300:
            raise PermissionError(13, "The file is being used by another process")

    def open_file(path, mode="r", *args, **kwargs):
        if "r" not in mode:
            refuse_if_held(path)
        return real_open(path, mode, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_file)
        patch.setattr(Path, "replace", lambda path, target: refuse_if_held(target) or real_replace(path, target))
        with pytest.warns(UserWarning, match="is in use"):
            held = fit()
    assert (held / "curves.new.csv").read_bytes() == (alone / "curves.csv").read_bytes()
    assert load(held).gaps.height.tolist() == [gap["height"] for gap in metrics(alone)["gaps"]]
