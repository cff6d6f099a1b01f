import pytest

from tests.runs import CONFIGS, SMALL, error_of

PLATEAU = f"--config={CONFIGS}/plateau.yaml"
ONE_CYCLE = "{class_path: OneCycleLR, init_args: {max_lr: 1, total_steps: 5, cycle_momentum: false}}"


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["--data.rotation=[0]"], "Did you mean data.rotations?"),
        (["--data.rotations=[]"], "data.rotations"),
        (["--data.rotations=0,80"], "a list"),
        (["--data.rotations=[.nan]"], "angles"),
        ([f"--data.rotations={list(range(201))}"], "limit is 200"),
        (["--data.steps_per_task=0"], "data.steps_per_task"),
        (["--data.steps_per_task=999999999999"], "limit"),
        (["--data.batch_size=60001"], "data.batch_size"),
        (["--data.batch_size=many"], "data.batch_size"),
        (["--data.replay_ratio=0"], "data.replay_ratio"),
        (["--data.replay_ratio=0.001"], "data.replay_ratio"),
        (["--data.epochs_per_task=1e9"], "limit"),
        (["--data.replay=buffer", "--data.buffer_type=class_balanced", "--data.buffer_size=9"], "at least 10"),
        (["--eval.num_samples=0"], "num_samples"),
        (["--eval.every_n_steps=0"], "every_n_steps"),
        (["--gap.window=-1"], "window"),
        (["--seed_everything=-1"], "seed_everything"),
        (["--model.network=no.Such"], "no.Such"),
        (["--model.network.hidden_sizes=[99999,99999]"], "limit"),
        (["--model.network.input_size=5"], "cannot take images"),
        (["--model.network.num_classes=5"], "10 logits"),
        (["--model.optimizer=torch.optim.Nope"], "Nope"),
        (["--model.optimizer.lr=-1"], "learning rate"),
        (["--model.optimizer.init_args.lrr=1"], "lrr"),
        (["--model.lr_scheduler=CyclicLR"], "base_lr"),
        ([f"--model.lr_scheduler={ONE_CYCLE}"], "ends after 5 steps"),
        ([PLATEAU, "--model.lr_scheduler.factor=0.5"], "factor"),
        ([PLATEAU, "--model.lr_scheduler.min_lr=2"], "min_lr"),
        ([PLATEAU, "--model.monitor=acc"], "accuracy/current_task"),
        ([PLATEAU, "--model.monitor=accuracy/task_1"], "must be max"),
        (["--optimizer=Adam"], "optimizer"),
        (["--trainer.max_epochs=5"], "trainer.max_epochs"),
        (["--trainer.max_time=00:00:00:00"], "no time to train"),
        (["--trainer.accelerator=abacus"], "abacus"),
        (["--trainer.accumulate_grad_batches=5"], "multiple of 5"),
        (["--trainer.strategy=ddp_spawn"], 'strategy="ddp"'),
        (["--trainer.default_root_dir=/dev/null/runs"], "Cannot write to /dev/null/runs"),
        (["--config=missing.yaml"], "missing.yaml"),
        (["--ckpt_path=missing.ckpt"], "missing.ckpt"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(args, named, capsys, tmp_path):
    assert named in error_of(capsys, "fit", *SMALL, *args)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "no `key: value`"),
        (b"config: [common.yaml]", "--config twice"),
        (b"- 1\n", "no `key: value`"),
        (b"data:\n\tbatch_size: 3\n", "line 2"),
        (b"Data:\n  batch_size: 3\n", "Did you mean data"),
        (b"data:\n  Batch_Size: 3\n", "Did you mean data.batch_size?"),
        (b"data:\n  batch_size: 3\ndata:\n  steps_per_task: 4\n", "'data' is given twice"),
        (b"model:\n  optimizer:\n    init_args:\n      lr: 0,2\n", "0,2"),
        (b"\xff\xfe\x00", "UTF-8"),
        pytest.param(b"#" * 1_000_001, "limit", id="huge"),
    ],
)
def test_a_bad_config_file_is_named(content, named, capsys, tmp_path):
    (tmp_path / "bad.yaml").write_bytes(content)
    assert named in error_of(capsys, "fit", "--config=bad.yaml")


@pytest.mark.parametrize(
    ("args", "named"), [(["train"], "fit, test"), (["board", "nowhere"], "nowhere"), (["configs"], "dir")]
)
def test_other_commands(args, named, capsys):
    assert named in error_of(capsys, *args)
