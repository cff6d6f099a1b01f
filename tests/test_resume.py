import datetime
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

from stabgap_pl.cli.main import main
from tests.runs import (
    CONFIGS,
    ROOT,
    SMALL,
    assert_same_run,
    curves,
    error_of,
    fit,
    latest_run,
    metrics,
    resume,
)

HARD = [
    *(arg for arg in SMALL if "network" not in arg),
    "--model.network=tests.models.DropoutNetwork",
    "--eval.resample=true",
]
SCHEDULES = {
    "constant": ["--eval.every_n_steps=5", "--eval.seen_only=true"],
    "cyclic": ["--model.lr_scheduler.step_size_up=4", "--model.optimizer.momentum=0.5"],
    "plateau": ["--model.lr_scheduler.patience=0"],
}
pytestmark = pytest.mark.filterwarnings("ignore:.*Changing class_path")


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.slow
def test_a_run_stopped_again_and_again_equals_one_left_alone(schedule):
    arguments = [*HARD, *SCHEDULES[schedule]]
    alone = fit(*arguments, config=schedule, small=False)
    first = run = fit(*arguments, "--trainer.max_steps=7", config=schedule, small=False)
    for stop in (12, 13, 35):  # at a boundary, just after it, and just before the end
        run = resume(run, f"--trainer.max_steps={stop}")
        assert (metrics(run)["status"], metrics(run)["mean_height"]) == ("running", None)
    finished = resume(run)
    assert_same_run(finished, alone)
    assert metrics(finished)["run_id"] == metrics(first)["run_id"] != metrics(alone)["run_id"]
    assert_same_run(resume(finished), alone)


@pytest.mark.slow
def test_real_signals_in_runs_started_together(tmp_path):
    arguments = [f"--config={CONFIGS}/plateau.yaml", *HARD, *SCHEDULES["plateau"], "--checkpoint.every_n_steps=5"]
    command = [sys.executable, "-m", "stabgap_pl", "fit", *arguments, "--trainer.callbacks+=tests.signals.SignalOnce"]
    exit_codes = {signal.SIGKILL: -signal.SIGKILL, signal.SIGTERM: 143, signal.SIGINT: 130}
    processes = [
        subprocess.Popen(
            command,
            env=os.environ | {"PYTHONPATH": str(ROOT), "TEST_SIGNAL": str(int(number))},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
        )
        for number in exit_codes
    ]
    assert [process.wait(120) for process in processes] == list(exit_codes.values())
    interrupted = list((tmp_path / "lightning_logs").iterdir())
    assert len(interrupted) == 3
    alone = fit(*arguments, "--trainer.callbacks+=tests.signals.SignalOnce", small=False)
    for run in interrupted:
        assert metrics(run)["status"] == "running"
        assert curves(run).step.max() >= 17
        assert torch.load(run / "checkpoints/last.ckpt", weights_only=True)["global_step"] >= 15
        assert_same_run(resume(run), alone)


class NumpySchedule(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        return [lr * np.cos(self.last_epoch / 20) for lr in self.base_lrs]


class HoldsAnObject(Callback):
    def state_dict(self):
        return {"date": datetime.date(2025, 1, 1)}


def test_numpy_numbers_in_a_checkpoint_resume_and_other_objects_are_named_at_once(capsys):
    schedule = f"--model.lr_scheduler={__name__}.NumpySchedule"
    assert_same_run(resume(fit(schedule, "--trainer.max_steps=5")), fit(schedule))
    with pytest.warns(UserWarning, match="not be able to resume"):
        run = fit(f"--trainer.callbacks+={__name__}.HoldsAnObject", "--trainer.max_steps=1")
    assert "datetime.date" in error_of(capsys, "fit", f"--ckpt_path={run}/checkpoints/last.ckpt")


def test_a_crash_while_saving_keeps_the_last_checkpoint(monkeypatch):
    real_save = torch.save

    def fail_later(checkpoint, file, *args, **kwargs):
        if checkpoint["global_step"] == 10:
            raise OSError("disk full")
        real_save(checkpoint, file, *args, **kwargs)

    monkeypatch.setattr(torch, "save", fail_later)
    assert main(["fit", *SMALL, "--checkpoint.every_n_steps=5"]) == 2
    assert torch.load(latest_run() / "checkpoints/last.ckpt", weights_only=True)["global_step"] == 5


def test_flags_are_honoured_or_refused(capsys, tmp_path):
    run = fit("--trainer.max_steps=20", "--model.optimizer.lr=0.3")
    checkpoint = run / "checkpoints/last.ckpt"
    for flag in (
        "model.optimizer.init_args.lr=0.2",
        "data.steps_per_task=13",
        "seed_everything=1",
        "eval.resample=true",
    ):
        assert flag.split("=")[0] in error_of(capsys, "fit", f"--ckpt_path={checkpoint}", f"--{flag}")
    assert "more keys differ" in error_of(capsys, "fit", f"--ckpt_path={checkpoint}", f"--config={CONFIGS}/cyclic.yaml")
    assert "max_steps" in error_of(capsys, "fit", f"--ckpt_path={checkpoint}", f"--config={run}/config.yaml")
    assert "hidden_sizes" in error_of(capsys, "test", f"--ckpt_path={checkpoint}", "--model.network.hidden_sizes=[9]")
    assert metrics(resume(run, "--gap.window=3"))["window"] == 3

    (tmp_path / "cut.ckpt").write_bytes(checkpoint.read_bytes()[:5000])
    assert "truncated" in error_of(capsys, "fit", "--ckpt_path=cut.ckpt")
    torch.save({"state_dict": {}}, "other.ckpt")
    assert "not a checkpoint of" in error_of(capsys, "fit", "--ckpt_path=other.ckpt")
