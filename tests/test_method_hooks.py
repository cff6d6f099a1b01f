"""Methods within `fit`: when their hooks run, what is refused, and resuming."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from stabgap_pl.cli.main import main
from tests import own_methods
from tests.runs import SMALL, assert_same_run, curves, error_of, fit, metrics, resume

SPLIT = ["--data.task_type=class_split", "--data.steps_per_task=3", "--data.replay=buffer", "--data.buffer_size=40"]
QUIET = ["--trainer.logger=false", "--trainer.enable_progress_bar=false"]


def faulty(fault):
    return "--model.method=tests.own_methods.Faulty", f"--model.method.fault={fault}"


@pytest.mark.parametrize("parts", [1, 2])
def test_the_order_of_the_hooks(parts):
    own_methods.calls.clear()
    two_by_two = ["--data.num_tasks=2", "--data.steps_per_task=2", f"--trainer.accumulate_grad_batches={parts}"]
    fit("--model.method=tests.own_methods.Recording", *SPLIT, *two_by_two)
    expected = ["setup"]
    for task, classes in ((1, [0, 1, 2, 3, 4]), (2, [5, 6, 7, 8, 9])):
        steps = [call for step in (0, 1) for call in (*[f"loss {task}.{step}"] * parts, "backward", "update")]
        expected += [f"start {task}: {classes}", *steps, f"end {task}"]
    assert own_methods.calls == expected


def test_a_change_at_a_tasks_end_is_in_that_tasks_score():
    table = curves(fit("--model.method=tests.own_methods.Erasing"))
    assert table.task_1[12] == table.task_1[24] == table.task_1[36] < 20 < table.task_1[11]


@pytest.mark.parametrize(
    "method",
    [
        "{class_path: ER, init_args: {new_weight: 0.3}}",
        "AGEM",
        "DERpp",
        "ERACE",
        "LwF",
        "{class_path: EWC, init_args: {samples: 5}}",
        "tests.own_methods.Hoarding",
        "tests.own_methods.Hooking",
    ],
)
def test_a_method_resumes_from_every_step_to_identical_curves(method):
    every_step = {"every_n_train_steps": 1, "save_top_k": -1, "dirpath": "all", "filename": "{step}"}
    saving = f"--trainer.callbacks+={{class_path: {ModelCheckpoint.__name__}, init_args: {every_step}}}"
    alone = fit(f"--model.method={method}", *SPLIT, "--data.steps_per_task=2", *QUIET, saving)
    for step in range(1, 6):
        checkpoint = f"all/step={step}.ckpt"
        assert torch.load(checkpoint, weights_only=True)["global_step"] == step
        assert_same_run(fit(f"--ckpt_path={checkpoint}", "--trainer.callbacks=null", small=False), alone)


@pytest.mark.parametrize(("method", "precision"), [("Hoarding", "32-true"), ("Hooking", "64-true")])
def test_a_method_that_adds_to_the_network_can_be_tested_and_resumed_twice(method, precision):
    arguments = [f"--model.method=tests.own_methods.{method}", f"--trainer.precision={precision}", *SPLIT]
    run = resume(resume(fit(*arguments, "--trainer.max_steps=3"), "--trainer.max_steps=5"))
    assert_same_run(run, fit(*arguments))
    assert main(["test", f"--ckpt_path={run}/checkpoints/last.ckpt"]) == 0


@pytest.mark.parametrize(
    ("args", "named"),
    [
        *(
            ([f"--model.method={name}", "--data.replay=none"], "data.replay")
            for name in ("ER", "AGEM", "DERpp", "ERACE")
        ),
        (["--model.method=AGEM", "--trainer.accumulate_grad_batches=2"], "only a part of each batch"),
        (["--model.method=ER", "--model.method.new_weight=2"], "new_weight must be from 0 to 1"),
        (["--model.method=EWC", "--model.method.strength=-1"], "strength must be at least 0"),
        (["--model.method=torch.nn.Linear"], "Method"),
    ],
)
def test_what_cannot_work_is_refused_before_training(args, named, capsys, tmp_path):
    assert named in error_of(capsys, "fit", *SMALL, *args)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("fault", "shown"),
    [
        ("constructor", "self.weight = 1 / 0"),
        ("file", 'np.load("missing.npy")'),
        ("none", "Faulty.loss must return a tensor"),
        ("head", "In Faulty.head, weights get gradients but are not trained"),
        ("new_head", "In the network, weights get gradients but are not trained"),
    ],
)
def test_a_fault_in_a_method_is_pointed_at(fault, shown, capsys):
    assert main(["fit", *SMALL, *faulty(fault)]) == 2
    assert shown in capsys.readouterr().err


def test_state_that_cannot_be_saved_never_resumes_inexactly(capsys):
    with pytest.warns(UserWarning, match="not be able to resume"):
        run = fit(*faulty("generator"), "--trainer.max_steps=3")
    assert metrics(run)["status"] == "running"
    assert main(["fit", f"--ckpt_path={run}/checkpoints/last.ckpt"]) == 2
    assert "Faulty.steps cannot be pickled" in capsys.readouterr().err


def test_a_checkpoint_is_tested_on_the_classes_of_its_own_seed(capsys):
    checkpoint = f"--ckpt_path={fit(*SPLIT, '--data.shuffle_classes=true')}/checkpoints/last.ckpt"
    assert "seed_everything" in error_of(capsys, "test", checkpoint, "--seed_everything=1")
