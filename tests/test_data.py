import hashlib
import itertools
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import seed_everything
from torchvision.transforms.functional import rotate

from stabgap_pl import TaskStreamDataModule
from stabgap_pl.data.buffers import Buffer
from stabgap_pl.data.mnist import load_mnist
from stabgap_pl.data.sources import Images
from stabgap_pl.data.stream import Plan, Stream, StreamLoader
from stabgap_pl.data.tasks import Tasks


def self_describing_stream(num_tasks, size, steps, batch_size, seed, **options):
    """Each image is one pixel value, its task's number, and each label is the sample's number."""
    images = torch.arange(1, num_tasks + 1, dtype=torch.uint8).expand(size, 1, 1, num_tasks)
    maps = torch.arange(1, num_tasks + 1).unsqueeze(1).expand(-1, num_tasks)
    return Stream(Tasks(Images(images, torch.arange(size)), maps), Plan(steps, batch_size, **options), seed)


def identify(batch):
    images, labels = batch
    return list(zip((255 * images[:, 0, 0, 0]).round().int().tolist(), labels.tolist(), strict=True))


@pytest.mark.parametrize(
    ("split", "images_md5", "labels_md5"),
    [
        ("train", "6bbc9ace898e44ae57da46a324031adb", "a25bea736e30d166cdddb491f175f624"),
        ("test", "2646ac647ad5339dbf082846283269ea", "27ae3e4e09519cfbb04c329615203637"),
    ],
)
def test_mnist_is_the_original(split, images_md5, labels_md5):
    images, labels = load_mnist(split)
    assert (
        hashlib.md5(struct.pack(">4i", 2051, len(images), 28, 28) + images.numpy().tobytes()).hexdigest() == images_md5
    )
    assert (
        hashlib.md5(struct.pack(">2i", 2049, len(labels)) + labels.byte().numpy().tobytes()).hexdigest() == labels_md5
    )


def test_tasks_are_torchvision_rotations_of_pixels_over_255():
    rotations = [0, 80, 160, -33.3, 45]
    images, labels = load_mnist("test")
    for degrees, loader in zip(rotations, TaskStreamDataModule(rotations).test_dataloader(), strict=True):
        batch = next(iter(loader))
        assert len(loader.dataset) == 10_000
        assert torch.equal(batch[0], rotate(images[:500], degrees) / 255)
        assert torch.equal(batch[1], labels[:500])


def test_each_task_trains_on_a_growing_batch_of_the_rotations_so_far():
    images, labels = load_mnist("train")
    origin = {}
    for task, degrees in enumerate([0, 80, 160], 1):
        rotated = torch.cat([rotate(chunk, degrees) for chunk in images.split(5000)]).numpy()
        origin |= {hash(image.tobytes()): (task, label) for image, label in zip(rotated, labels.tolist(), strict=True)}
    batches = list(TaskStreamDataModule(steps_per_task=2).train_dataloader())
    assert [len(batch[1]) for batch in batches] == [128, 128, 256, 256, 384, 384]
    for step, (inputs, targets) in enumerate(batches):
        found = [origin[hash(image.tobytes())] for image in (255 * inputs).round().byte().numpy()]
        assert {task for task, _ in found} == set(range(1, step // 2 + 2))
        assert [label for _, label in found] == targets.tolist()


@given(st.integers(1, 4), st.integers(12, 30), st.integers(1, 12), st.integers(0, 99))
def test_a_pass_repeats_no_sample_and_drops_only_the_remainder(num_tasks, size, batch_size, seed):
    per_pass = size // batch_size
    stream = self_describing_stream(num_tasks, size, 2 * per_pass, batch_size, seed)
    for task in range(1, num_tasks + 1):
        start = (task - 1) * 2 * per_pass
        first, second = (
            [sample for step in range(begin, begin + per_pass) for sample in identify(stream.batch(step))]
            for begin in (start, start + per_pass)
        )
        assert len(set(first)) == len(set(second)) == len(first) == per_pass * batch_size * task
        assert max(first + second)[0] <= task
        assert first != second


@given(st.integers(0, 14), st.sampled_from([1, 2]), st.sampled_from([1, 3]), st.integers(0, 99))
def test_resumed_and_split_streams_hold_the_same_batches(done, world_size, accumulated, seed):
    whole = [identify(batch) for batch in StreamLoader(self_describing_stream(3, 20, 5, 6, seed))]
    counters = [itertools.chain([done], itertools.count(done)).__next__ for _ in range(world_size)]  # as a Trainer's
    ranks = [
        list(StreamLoader(self_describing_stream(3, 20, 5, 6, seed), counters[rank], rank, world_size, accumulated))
        for rank in range(world_size)
    ]
    joined = [sample for parts in zip(*ranks, strict=True) for part in parts for sample in identify(part)]
    assert joined == [sample for batch in whole[done:] for sample in batch]


@given(st.integers(2, 5), st.integers(4, 40), st.booleans(), st.integers(0, 99))
def test_a_buffer_is_bounded_balanced_and_never_regains_a_sample(num_tasks, buffer_size, grow, seed):
    stream = self_describing_stream(
        num_tasks, 30, 40, 10, seed, replay="buffer", buffer_size=buffer_size, grow_batch=grow
    )
    replayed = []
    for task in range(2, num_tasks + 1):
        batches = [identify(stream.batch(step)) for step in range(40 * (task - 1), 40 * task)]
        size = 10 * task if grow else 10
        assert {(len(batch), sum(own == task for own, _ in batch)) for batch in batches} == {(size, size // task)}
        replayed.append({sample for batch in batches for sample in batch if sample[0] < task})
        counts = [sum(own == earlier for own, _ in replayed[-1]) for earlier in range(1, task)]
        assert counts == [min(30, buffer_size // (task - 1))] * (task - 1)
    for earlier, later in itertools.pairwise(replayed):
        assert {sample for sample in later if sample[0] == 1} <= earlier


@given(
    st.sampled_from(["joint", "buffer"]),
    st.sampled_from(["per_task", "class_balanced", "reservoir"]),
    st.sampled_from([0.3, 1, 2.5]),
    st.integers(0, 99),
)
def test_a_batch_says_which_samples_are_old(replay, buffer_type, ratio, seed):
    options = {"replay": replay, "buffer_size": 30, "buffer_type": buffer_type, "replay_ratio": ratio}
    stream = self_describing_stream(3, 30, 4, 10, seed, **options)
    for step in range(12):
        batch, task = stream.batch(step), step // 4 + 1
        found = identify(batch)
        assert (batch.task, batch.step) == (task, step % 4)
        assert batch.sample_tasks.tolist() == [own for own, _ in found]
        assert batch.is_old.tolist() == [own < task for own, _ in found]
        assert batch.ids.tolist() == [30 * (own - 1) + number for own, number in found]
        assert (len(batch.new.targets), len(batch.old.targets)) == (10, round(10 * ratio) * (task > 1))
        assert {*batch.old.ids.tolist()} <= {*stream.task(task).replayed_ids.tolist()}


def uneven_tasks():
    """Classes of 10, 50, 100 and 200 images, two to a task, and a last task."""
    labels = torch.arange(5).repeat_interleave(torch.tensor([10, 50, 100, 200, 10]))
    images = Images(torch.zeros(370, 1, 1, 1, dtype=torch.uint8), labels)
    return Tasks(images, torch.ones(3, 1).long(), [[0, 1], [2, 3], [4]])


def test_a_class_balanced_buffer_gives_each_class_its_share():
    buffer = Buffer(tasks := uneven_tasks(), "class_balanced", 40, seed=0)
    first, second = buffer.after(1), buffer.after(2)
    assert [np.bincount(tasks.labels_of(ids)).tolist() for ids in (first, second)] == [[10, 20], [10] * 4]
    assert {*second[second < 60]} <= {*first} == {*buffer.after(1)}


def test_a_reservoir_holds_every_earlier_sample_equally_often():
    tasks = uneven_tasks()
    held = [Buffer(tasks, "reservoir", 36, seed).after(2) for seed in range(400)]
    assert {len({*ids}) for ids in held} == {36}
    assert np.bincount(tasks.labels_of(np.concatenate(held))) / 400 == pytest.approx([1, 5, 10, 20], abs=0.4)


@pytest.mark.parametrize(("replay", "passes"), [("buffer", [49, 47, 43, 47, 46]), ("joint", [49, 48, 46, 47, 46])])
def test_epochs_follow_each_tasks_size(replay, passes):
    # The pairs of digits have 12,665, 12,089, 11,263, 12,183 and 11,800 training images.
    data = TaskStreamDataModule(task_type="class_split", num_tasks=5, batch_size=256, epochs_per_task=2, replay=replay)
    assert data.planned_task_ends == (2 * np.cumsum(passes)).tolist()
    stream = data.train_dataloader().stream
    assert [stream.batch(step).task for step in (97, 98, len(stream) - 1)] == [1, 2, 5]


def test_the_seed_decides_the_order_of_the_classes():
    orders = []
    for seed in (0, 1, 0):
        seed_everything(seed, verbose=False)
        data = TaskStreamDataModule(task_type="class_split", num_tasks=5, steps_per_task=1, shuffle_classes=True)
        orders.append([batch.new.targets.unique().tolist() for batch in data.train_dataloader()])
        assert orders[-1] == [next(iter(one))[1].unique().tolist() for one in data.test_dataloader()]
    assert orders[0] == orders[2] != orders[1]
    assert sorted(itertools.chain(*orders[1])) == [*range(10)]


def test_inputs_are_normalised_by_the_training_images():
    inputs, _ = next(iter(TaskStreamDataModule([45], normalize=True).test_dataloader()[0]))
    expected = (rotate(load_mnist("test")[0][:500], 45) / 255 - 0.1307) / 0.3081  # MNIST's well-known figures
    torch.testing.assert_close(inputs, expected, atol=1e-3, rtol=0)


def test_no_replay_and_a_constant_batch():
    alone = self_describing_stream(3, 30, 1, 20, 0, replay="none")
    assert [[task for task, _ in identify(alone.batch(step))] for step in range(3)] == [[1] * 20, [2] * 20, [3] * 20]
    joint = identify(self_describing_stream(3, 30, 1, 20, 0, grow_batch=False).batch(2))
    assert (len(joint), {task for task, _ in joint}) == (20, {1, 2, 3})


def test_permuted_tasks_move_every_images_pixels_alike():
    original, first, second = (
        next(iter(one))[0].flatten(1) for one in TaskStreamDataModule(task_type="permuted").test_dataloader()
    )
    assert torch.equal(original, load_mnist("test")[0][:500].flatten(1) / 255)
    assert sorted(first.T.tolist()) == sorted(second.T.tolist()) == sorted(original.T.tolist())
    assert len({images.numpy().tobytes() for images in (original, first, second)}) == 3


def test_class_split_tasks_hold_their_classes():
    data = TaskStreamDataModule(task_type="class_split", num_tasks=5, steps_per_task=1)
    assert [set(labels.tolist()) for _, labels in data.train_dataloader()] == [set(range(2 * k)) for k in range(1, 6)]
    assert [set(next(iter(one))[1].tolist()) for one in data.test_dataloader()] == [{k, k + 1} for k in range(0, 10, 2)]
    assert sum(len(one.dataset) for one in data.test_dataloader()) == 10_000


def test_num_tasks_spreads_the_rotations():
    assert TaskStreamDataModule(num_tasks=5).rotations == [0, 40, 80, 120, 160]


def test_held_out_images_are_neither_trained_on_nor_from_the_test_set():
    data = TaskStreamDataModule([0], holdout=0.1)
    train, held_out, test = (
        {image.tobytes() for image in tasks.take(torch.arange(tasks.sizes[0]))[0].numpy()}
        for tasks in map(data.tasks, ("train", "eval", "test"))
    )
    assert (len(train) + len(held_out), len(held_out), len(test)) == (60_000, pytest.approx(6000, abs=5), 10_000)
    assert held_out.isdisjoint(train | test)
    assert len(data.eval_dataloader()[0].dataset) == len(held_out)
