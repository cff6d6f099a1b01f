"""The configs that go past the thesis, on stand-in files in each data set's real format."""

import pickle
import struct
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from pytorch_optimizer import SOAP, Lookahead
from torch.optim import lr_scheduler as lrs

from stabgap_pl import SchedulerResetCallback
from stabgap_pl.cli.main import main
from stabgap_pl.core.optimizer_reset import remember_optimizer, restart_optimizer
from stabgap_pl.data.sources import load_images
from stabgap_pl.errors import InputError
from tests.models import TaskPerEpoch, trainer
from tests.runs import CONFIGS, assert_same_run, curves, error_of, fit, metrics, resume

SHORT = [
    "--data.steps_per_task=4",
    "--data.batch_size=8",
    "--eval.num_samples=40",
    "--data.root=data",
    "--trainer.accelerator=cpu",
]


def write_images(folder, classes=("cat", "dog", "eel"), count=12):
    for label, name in enumerate(classes):
        Path(folder, name).mkdir(parents=True)
        for index in range(count):
            Image.new("RGB", (9 + index, 14), (80 * label, index, 0)).save(f"{folder}/{name}/{index}.PNG")


@pytest.fixture
def stand_in_data(monkeypatch):
    draw, labels = np.random.default_rng(0), np.arange(100, dtype=np.uint8) % 10
    raw, cifar = Path("data/FashionMNIST/raw"), Path("data/cifar-10-batches-py")
    raw.mkdir(parents=True)
    cifar.mkdir()
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 100, 28, 28) + draw.bytes(78_400))
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 100) + labels.tobytes())
    batch = {"data": draw.integers(256, size=(100, 3072), dtype=np.uint8), "labels": labels.tolist(), "label_names": []}
    for name in ("test_batch", "batches.meta", *(f"data_batch_{number}" for number in range(1, 6))):
        (cifar / name).write_bytes(pickle.dumps(batch))
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    write_images("images", count=15)


@pytest.mark.usefixtures("stand_in_data")
@pytest.mark.parametrize("name", sorted(path.stem for path in (CONFIGS / "beyond").iterdir()))
def test_each_config_runs_and_resumes(name):
    short = [*SHORT, *["--model.network.base_channels=2"] * name.startswith("resnet")]
    alone = fit(*short, config=f"beyond/{name}", small=False)
    assert metrics(alone)["status"] == "finished"
    assert_same_run(resume(fit(*short, "--trainer.max_steps=6", config=f"beyond/{name}", small=False)), alone)


@pytest.mark.usefixtures("stand_in_data")
@pytest.mark.slow
def test_task_type_data_set_and_replay_combine_in_a_sweep_and_its_report(pictures):
    Path("sweep.yaml").write_text(
        "set: {data: {steps_per_task: 2, batch_size: 4, root: data}, model.network.hidden_sizes: [8]}\n"
        "grid: {data: {task_type: [permuted, class_split], dataset: [CIFAR-10, images], replay: [buffer, none]}}"
    )
    assert main(["sweep", "--config=sweep.yaml", "--out=out", "--workers=0"]) == main(["report", "out", "--top=1"]) == 0
    assert Path("out/results.csv").read_text().count("\n") == 9


def test_warm_up_then_decay_is_torchs_sequence_in_every_task():
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], lr=0.4), []
    scheduler = lrs.SequentialLR(
        optimizer, [lrs.LinearLR(optimizer, 0.02, total_iters=50), lrs.CosineAnnealingLR(optimizer, 450)], [50]
    )
    for _ in range(55):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    run = fit("--data.steps_per_task=55", "--data.num_tasks=2", config="beyond/warmup_cosine")
    assert curves(run).lr[1:].tolist() == 2 * expected


class Counting(torch.optim.SGD):
    """It keeps state in its groups from the start, as Prodigy and schedule-free optimizers do."""

    def __init__(self, parameters, lr):
        super().__init__([{"params": [*parameters], "k": 0}], lr)

    def step(self, closure):
        (group,) = self.param_groups
        group["k"] += 1
        super().step(closure)
        group["params"][0].data += 0.01 / group["k"]


@pytest.mark.parametrize("kind", [SOAP, Counting])
def test_resetting_a_schedule_leaves_what_the_optimizer_counts_in_its_groups(kind):
    class Model(TaskPerEpoch):
        def configure_optimizers(self):
            optimizer = kind(self.parameters(), lr=0.05)
            return [optimizer], [torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1.0)]

    reset, left_alone = Model(), Model()
    trainer(SchedulerResetCallback(task_fn=lambda trainer, _: trainer.current_epoch), max_epochs=2).fit(reset)
    trainer(max_epochs=2).fit(left_alone)
    assert torch.equal(reset.network[0].weight, left_alone.network[0].weight)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad, SOAP, Counting])
def test_resetting_the_optimizers_state_equals_a_new_optimizer(kind):
    class Model(TaskPerEpoch):
        def configure_optimizers(self):
            return kind(self.parameters(), lr=0.05)

    reset, renewed = Model(), Model()
    callback = SchedulerResetCallback(optimizer_state=True, task_fn=lambda trainer, _: trainer.current_epoch)
    trainer(callback, max_epochs=2).fit(reset)
    for _ in range(2):
        trainer().fit(renewed)
    assert torch.equal(reset.network[0].weight, renewed.network[0].weight)


def test_a_group_that_was_added_later_is_reset_too():
    first, later = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    remember_optimizer(optimizer := SOAP([{"params": [first], "name": "body"}]))
    optimizer.add_param_group({"params": [later], "name": "head"})
    (first + later).sum().backward()
    optimizer.step()
    restart_optimizer(optimizer)
    assert [(group["name"], group.get("step")) for group in optimizer.param_groups] == [("body", None), ("head", None)]


def test_an_optimizer_that_wraps_another_cannot_be_reset():
    with pytest.raises(InputError, match="cannot reset Lookahead"):
        remember_optimizer(Lookahead(torch.optim.SGD([torch.ones(2, requires_grad=True)])))


def test_a_network_in_the_working_folder_gets_its_sizes_from_the_data():
    write_images("photos/Train")
    write_images("photos/test")
    Path("photos/Train/.ipynb_checkpoints").mkdir()
    Path("photos/Train/cat/._0.png").write_text("not an image")
    Path("my_network.py").write_text(
        "from torch import nn\n"
        "class Linear(nn.Sequential):\n"
        "    def __init__(self, input_size: int | None = None, num_classes: int | None = None):\n"
        "        super().__init__(nn.Flatten(), nn.Linear(input_size, num_classes))\n"
    )
    run = fit(*SHORT, "--data.dataset=photos", "--data.image_size=5", "--model.network=my_network.Linear", small=False)
    assert torch.load(run / "checkpoints/last.ckpt", weights_only=True)["state_dict"]["network.1.weight"].shape == (
        3,
        75,
    )


@pytest.mark.parametrize(
    ("train", "test", "other"),
    [
        ("Training", "Testing", None),
        ("seg_train", "seg_test", "seg_pred"),
        ("train", "valid", None),
        ("train", "test", "val"),
    ],
)
def test_split_names_are_never_taken_for_classes(train, test, other):
    for name, count in ((train, 3), (test, 2), *[(other, 1)] * bool(other)):
        write_images(f"photos/{name}", count=count)
    splits = load_images("photos", Path(), 4, Path.cwd())
    assert (splits["train"].labels.tolist(), splits["test"].labels.tolist()) == (
        [0, 0, 0, 1, 1, 1, 2, 2, 2],
        [0, 0, 1, 1, 2, 2],
    )


def test_an_image_folder_is_known_by_its_images_wherever_it_is():
    write_images("here/photos")
    run = fit(*SHORT, "--data.dataset=here/photos", "--trainer.max_steps=3", small=False)
    alone = fit(*SHORT, "--data.dataset=here/photos/", small=False)
    Path("here").rename("there")
    write_images("there/photos/cat/.ipynb_checkpoints")
    Path("there/photos/Thumbs.db").touch()
    assert_same_run(resume(run, f"--data.dataset={Path('there/photos').absolute()}"), alone)


def test_a_class_may_be_called_train_but_unknown_splits_are_refused(capsys):
    write_images("vehicles", ("bus", "car", "train"))
    assert load_images("vehicles", Path(), 4, Path.cwd())["test"].labels.unique().tolist() == [0, 1, 2]
    for name in ("fold_a", "fold_b"):
        write_images(f"folds/{name}")
    assert "either may be classes" in error_of(capsys, "fit", "--data.dataset=folds")
    write_images("half/train")
    assert "no test or val folder" in error_of(capsys, "fit", "--data.dataset=half")


def test_bad_data_is_named(capsys, monkeypatch):
    offline = Mock(side_effect=RuntimeError("no network"))
    monkeypatch.setattr(torchvision.datasets.FashionMNIST, "download", offline)
    assert "data/FashionMNIST/raw" in error_of(capsys, "fit", *SHORT, "--data.dataset=Fashion-MNIST")
    assert "cifar10" in error_of(capsys, "fit", "--data.dataset=nowhere")
    assert "limit is 10" in error_of(capsys, "fit", "--data.task_type=class_split", "--data.num_tasks=11")
    write_images("uneven/train")
    write_images("uneven/test", ("cat", "eel"))
    assert "'dog'" in error_of(capsys, "fit", "--data.dataset=uneven")
    assert "only 30 training images" in error_of(capsys, "fit", "--data.dataset=uneven/train")
    Path("uneven/test/cat/0.PNG").write_text("broken")
    assert "0.PNG is not a readable image" in error_of(capsys, "fit", "--data.dataset=uneven/test")
