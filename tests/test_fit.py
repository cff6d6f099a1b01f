import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import seed_everything
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn
from torchvision.transforms.functional import rotate

from stabgap_pl import IncreaseLROnPlateau, TaskStreamDataModule
from stabgap_pl.cli.main import main
from stabgap_pl.core.eval_sets import Sampling
from stabgap_pl.data.mnist import load_mnist
from stabgap_pl.metrics.registry import RUN_METRICS
from tests.runs import CONFIGS, SMALL, curves, error_of, fit, metrics, scalars

TASKS = ["task_1", "task_2", "task_3"]
PLAIN_SCHEDULES = {
    "constant": lambda optimizer: None,
    "cyclic": lambda o: torch.optim.lr_scheduler.CyclicLR(o, 0.05, 0.8, 250, mode="triangular2", cycle_momentum=False),
    "plateau": lambda optimizer: IncreaseLROnPlateau(optimizer, 0.05, 0.9, 1.5, 0, 1e-5),
}


def plain_loop(schedule, resample):
    seed_everything(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 24), nn.ReLU(), nn.Linear(24, 10))
    images, labels = load_mnist("test")

    def accuracies(step):
        for index, degrees in enumerate([0, 80, 160]):
            chosen = Sampling(100, resample, 0).positions(10_000, index, step)
            yield (network(rotate(images[chosen], degrees) / 255).argmax(1) == labels[chosen]).sum().item()

    rows = [[0, 1, np.nan, np.nan, *accuracies(0)]]
    for step, (inputs, targets) in enumerate(TaskStreamDataModule([0, 80, 160], 12, 32).train_dataloader()):
        if step % 12 == 0:
            optimizer = torch.optim.SGD(network.parameters(), lr=0.2)
            scheduler = PLAIN_SCHEDULES[schedule](optimizer)
        loss = nn.functional.cross_entropy(network(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        rows.append([step + 1, step // 12 + 1, optimizer.param_groups[0]["lr"], loss.item(), *accuracies(step + 1)])
        if scheduler:
            scheduler.step(*[loss.item()] * (schedule == "plateau"))
    return network, np.array(rows)


def saved_weights(run):
    return list(torch.load(run / "checkpoints/last.ckpt", weights_only=True)["state_dict"].values())


@pytest.mark.parametrize(("schedule", "resample"), [("constant", False), ("cyclic", True), ("plateau", False)])
def test_fit_equals_a_plain_pytorch_loop(schedule, resample):
    run = fit(
        f"--eval.resample={resample}", *["--model.lr_scheduler.patience=0"] * (schedule == "plateau"), config=schedule
    )
    network, rows = plain_loop(schedule, resample)
    assert list(curves(run)) == ["step", "train_task", "lr", "loss", *TASKS]
    np.testing.assert_array_equal(curves(run), rows)
    assert all(torch.equal(*pair) for pair in zip(saved_weights(run), network.parameters(), strict=True))
    assert (len(set(rows[1:, 2])) > 1) == (schedule != "constant")


@pytest.mark.parametrize(("later", "ends"), [([], [23, 46]), (["--data.steps_per_task=2"], [2, 4])])
def test_of_epochs_and_steps_the_later_wins(later, ends):
    arguments = ["--data.epochs_per_task=0.0125", "--data.num_tasks=2", "--eval.every_n_steps=50"]
    assert metrics(fit(*arguments, *later))["task_ends"] == ends


def test_task_incremental_scores_let_only_the_tasks_classes_compete(capsys):
    split = ["--data.task_type=class_split", "--data.num_tasks=2", "--data.replay=none", "--eval.num_samples=null"]
    run = fit(*split, "--eval.task_incremental=true", "--eval.every_n_steps=12")
    first, first_bias, second, second_bias = saved_weights(run)
    images, labels = load_mnist("test")
    logits = (images.flatten(1) / 255 @ first.T + first_bias).relu() @ second.T + second_bias
    expected = 100 * (logits[labels < 5, :5].argmax(1) == labels[labels < 5]).double().mean().item()
    assert metrics(run)["final_accuracy"][-1][0] == pytest.approx(expected, abs=0.05)
    assert expected > 30
    assert main(["test", f"--ckpt_path={run}/checkpoints/last.ckpt"]) == 0
    assert f"{expected:.2f}" in capsys.readouterr().out.split("whole test set")[1]


def test_the_seed_alone_decides_the_curves():
    first, again, other = ((fit(f"--seed_everything={seed}") / "curves.csv").read_bytes() for seed in (3, 3, 4))
    assert first == again != other


def test_a_run_leaves_its_files_and_prints_its_gaps_without_a_warning(capsys):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        warnings.simplefilter("ignore", DeprecationWarning)  # hidden from users by Python
        run = fit(draws=True)
    assert [str(warning.message) for warning in caught] == []
    summary, table, logged, output = metrics(run), curves(run), scalars(run), capsys.readouterr()
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert (summary["status"], summary["environment"]["threads"]) == ("finished", torch.get_num_threads())
    assert summary["gaps"][0]["height"] == table.task_1[12] - table.task_1[12:25].min()
    assert f"mean height {summary['mean_height']:.2f}" in output.out
    assert "task 3/3  lr 0.2" in output.err
    assert output.out.startswith("Device: cpu")
    assert f"lasting drop {summary['mean_lasting_drop']:.2f}" in output.out
    assert max(map(len, output.out.splitlines())) <= 100
    for task in TASKS:
        assert (
            logged[f"accuracy/{task}"] == scalars(run / f"accuracy_{task}")["accuracy"] == list(enumerate(table[task]))
        )
    assert [step for step, _ in logged["stabgap/lr"]] == [step for step, _ in logged["stabgap/loss"]] == [*range(1, 37)]
    assert logged["accuracy_gap/task_1/height"] == [
        (24, summary["gaps"][0]["height"]),
        (36, summary["gaps"][1]["height"]),
    ]
    assert "hp_metric" not in logged
    for name in set(RUN_METRICS) - {"mean_steps_to_90"}:
        assert logged[f"accuracy_summary/{name}"][-1] == (36, pytest.approx(summary[name]))
        assert logged[f"hparams/{name}"] == [(36, pytest.approx(summary[name]))]
    assert (fit(f"--config={run}/config.yaml", small=False) / "curves.csv").read_text() == (
        run / "curves.csv"
    ).read_text()


def printed_config(capsys, *args):
    with pytest.raises(SystemExit):
        main(["fit", *args, "--print_config"])
    return yaml.safe_load(capsys.readouterr().out)


def test_help_explains_the_experiments_keys_first(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    text = capsys.readouterr().out
    assert text.index("--data.rotations") < text.index("--eval.resample") < text.index("--trainer.devices")
    assert "torch.nn.Identity" not in text


def test_no_config_is_the_shipped_baseline(capsys):
    assert printed_config(capsys) == printed_config(capsys, f"--config={CONFIGS}/constant.yaml")


def test_another_optimizer_does_not_inherit_the_baseline_lr(capsys, tmp_path):
    (tmp_path / "adam.yaml").write_text("model:\n  optimizer:\n    class_path: torch.optim.Adam\n")
    for argument in ("--config=adam.yaml", "--model.optimizer=Adam"):
        assert printed_config(capsys, argument)["model"]["optimizer"]["init_args"]["lr"] == 0.001
    for name in ("SGD", "torch.optim.SGD"):
        config = printed_config(capsys, f"--model.optimizer={name}", "--model.optimizer.momentum=0.5")
        assert config["model"]["optimizer"]["init_args"]["lr"] == 0.2


@pytest.mark.parametrize(
    "path", sorted([*CONFIGS.glob("*.yaml"), *CONFIGS.glob("papers/*")]), ids=lambda path: path.stem
)
def test_every_shipped_config_runs(path):
    assert metrics(fit(config=path.relative_to(CONFIGS).with_suffix(""), draws=True))["status"] == "finished"


def test_accumulation_splits_the_batch_and_keeps_the_steps():
    arguments = ["--model.lr_scheduler.patience=0"]
    whole, split = (curves(fit(*arguments, f"--trainer.accumulate_grad_batches={n}", config="plateau")) for n in (1, 4))
    np.testing.assert_allclose(split[["step", "train_task", "lr", "loss"]], whole.iloc[:, :4], rtol=1e-4)


def test_plateau_can_watch_accuracy():
    options = [
        "--model.monitor=accuracy/current_task",
        "--model.lr_scheduler.mode=max",
        "--model.lr_scheduler.patience=0",
    ]
    table = curves(fit(*options, config="plateau"))
    for task, rows in table[1:].groupby("train_task"):
        scheduler = IncreaseLROnPlateau(torch.optim.SGD([torch.zeros(1)]), patience=0, mode="max")
        for lr, accuracy in zip(rows.lr, rows[f"task_{task:.0f}"], strict=True):
            assert [lr] == scheduler.get_last_lr()
            scheduler.step(accuracy)


def test_cyclic_momentum_is_pointed_out():
    with pytest.warns(UserWarning, match="adds momentum"):
        fit("--model.lr_scheduler.cycle_momentum=true", config="cyclic")


def test_runs_without_a_logger_follow_the_root_and_get_their_own_folders(tmp_path):
    for _ in range(2):
        assert (
            main(["fit", *SMALL, "--trainer.logger=false", "--trainer.default_root_dir=out", "--data.rotations=[9]"])
            == 0
        )
    first, second = (metrics(run) for run in (tmp_path / "out/lightning_logs").iterdir())
    assert first["run_id"] != second["run_id"]
    assert (first["status"], first["mean_height"]) == ("finished", None)


def test_a_fast_dev_run_goes_through(capsys):
    fit("--trainer.fast_dev_run=true")
    assert "records nothing" in capsys.readouterr().out


def test_a_checkpoint_holds_no_float64_tensor():
    run, dtypes = fit("--ema.decay=0.9", "--eval.every_n_steps=5", config="plateau"), set()
    checkpoint = torch.load(run / "checkpoints/last.ckpt", weights_only=True)
    apply_to_collection(checkpoint, torch.Tensor, lambda tensor: dtypes.add(tensor.dtype))
    assert dtypes == {torch.float32, torch.uint8}


def test_a_diverged_run_stops_and_scores_nothing(capsys):
    with pytest.warns(UserWarning, match="diverged"):
        run = fit("--model.optimizer.lr=1e30", draws=True)
    assert metrics(run)["status"] == "diverged"
    assert {metrics(run)[name] for name in RUN_METRICS} == {None}
    assert 1 < len(curves(run)) < 12
    assert "nan" not in (run / "curves.csv").read_text()
    assert "diverged" in capsys.readouterr().out


@pytest.mark.slow
def test_test_scores_the_whole_test_sets(capsys, tmp_path):
    run = fit("--eval.num_samples=null", "--eval.every_n_steps=100")
    capsys.readouterr()
    assert main(["test", f"--config={run}/config.yaml", f"--ckpt_path={run}/checkpoints/last.ckpt"]) == 0
    printed = [line.split()[-1] for line in capsys.readouterr().out.splitlines() if line.startswith("task_")]
    assert printed == [f"{accuracy:.2f}" for accuracy in metrics(run)["final_accuracy"][-1]]
    assert len([*run.parent.iterdir()]) == 1
    assert "--ckpt_path" in error_of(capsys, "test")


def test_configs_are_copied_but_never_over_edits(capsys, tmp_path):
    assert main(["configs", "mine"]) == main(["configs", "mine"]) == 0
    assert (tmp_path / "mine/cyclic.yaml").read_text() == (CONFIGS / "cyclic.yaml").read_text()
    (tmp_path / "mine/cyclic.yaml").write_text("edited")
    assert "cyclic.yaml" in error_of(capsys, "configs", "mine")
    assert (tmp_path / "mine/cyclic.yaml").read_text() == "edited"


@pytest.mark.parametrize("args", [["--help"], ["configs", "out"], ["analyze", "c.csv", "--switches=1", "--plot=c.png"]])
def test_light_commands_import_no_torch(args, tmp_path):
    (tmp_path / "c.csv").write_text("step,acc\n0,10\n1,90\n2,80\n")
    command = [sys.executable, "-X", "importtime", "-m", "stabgap_pl", *args]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "stabgap_pl.errors" in imported
    assert "torch" not in imported
