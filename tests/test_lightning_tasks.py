"""Which task a Lightning batch belongs to, and which weights are scored for it."""

import copy
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import BatchSizeFinder, EarlyStopping, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from stabgap_pl import GapMetricsCallback, PerIterationEvalCallback, SchedulerResetCallback, WeightAverageCallback
from stabgap_pl.errors import InputError
from tests.models import (
    Crash,
    Net,
    TaskPerEpoch,
    accuracy,
    eval_sets,
    fit_tasks,
    learn,
    loader,
    network,
    same_state,
    task,
    trainer,
)
from tests.runs import curves, metrics, scalars

STREAM = [[*batch, torch.tensor(index)] for index in range(3) for batch in loader(index)]


def pair(sets=None, **options):
    return PerIterationEvalCallback(sets or eval_sets(), **options), GapMetricsCallback()


def schedule(optimizer):
    return StepLR(optimizer, 2, 0.5)


def fit_stream(model, *callbacks):
    trainer(*callbacks).fit(model, DataLoader(STREAM, batch_size=None))


class MarksInBatchStart(Net):
    current_task = -1

    def on_train_batch_start(self, batch, index):
        self.current_task = int(batch[2])


class MarksInStep(Net):
    current_task = -1

    def training_step(self, batch):
        self.current_task = int(batch[2])
        return super().training_step(batch)


class MarksInBatchEnd(Net):
    current_task = 0

    def on_train_batch_end(self, outputs, batch, index):
        self.current_task = (index + 1) // 6


class CountsInStep(Net):
    steps = 0
    current_task = property(lambda self: self.steps // 6)

    def training_step(self, batch):
        self.steps += 1
        return super().training_step(batch)


@pytest.mark.filterwarnings("ignore:The task marker changed during training_step")
@pytest.mark.parametrize("every_n_steps", [1, 4])
@pytest.mark.parametrize("kind", [MarksInBatchStart, MarksInStep, MarksInBatchEnd, CountsInStep])
def test_a_marker_in_any_of_the_modules_hooks(kind, every_n_steps):
    fit_tasks(Net(nn.BatchNorm1d(16), schedule=schedule), *pair(dirpath="fits", every_n_steps=every_n_steps))
    fit_stream(
        kind(nn.BatchNorm1d(16), schedule=schedule),
        *pair(dirpath="stream", every_n_steps=every_n_steps),
        SchedulerResetCallback(),
    )
    assert curves("stream").equals(curves("fits"))
    assert metrics("stream")["gaps"] == metrics("fits")["gaps"]


def test_a_name_that_is_first_set_in_training_step():
    sets = dict(zip((1, 2, 0), [eval_sets()[index] for index in (1, 2, 0)], strict=True))
    fit_stream(MarksInStep(), *pair(sets, seen_only=True))
    assert (metrics(".")["task_order"], metrics(".")["task_ends"], curves(".").train_task[0]) == (
        [3, 1, 2],
        [6, 12, 18],
        3,
    )


class Growing(LightningDataModule):
    def __init__(self):
        super().__init__()
        self.seen, self.batch_size = 1, 8

    def train_dataloader(self):
        return DataLoader(task(self.seen - 1), self.batch_size)

    def test_dataloader(self):
        return [DataLoader(one, 50) for one in eval_sets(self.seen)]


def test_test_loaders_that_grow_also_across_processes():
    fit_tasks(Net(), *pair(seen_only=True, dirpath="known"))
    model, data, evaluate = Net(), Growing(), PerIterationEvalCallback(dirpath="grown")
    for data.seen in (1, 2, 3):
        if data.seen == 3:
            (evaluate := PerIterationEvalCallback(dirpath="grown")).continue_from("last.ckpt")
        (one := trainer(evaluate)).fit(model, data)
        one.save_checkpoint("last.ckpt")
    assert curves("grown").equals(curves("known"))
    assert metrics("grown") | {"run_id": 0} == metrics("known") | {"run_id": 0}


def test_a_marker_that_stands_still_does_not_hide_the_other():
    model, data, (evaluate, gaps) = Net(), Growing(), pair(dict(zip("ABC", eval_sets(), strict=True)))
    data.current_task = 0
    for model.current_task in "CAB":
        trainer(evaluate, gaps).fit(model, data)
    assert gaps.summary["task_order"] == [3, 1, 2]


def test_tasks_that_cannot_be_told_apart_are_pointed_out():
    model, callbacks = Net(), pair(dirpath="constant")
    model.current_task = 0
    with pytest.warns(UserWarning, match="marker has always been 0"):
        fit_tasks(model, *callbacks)
    fit_stream(Net(), *(callbacks := pair(dirpath="none")))
    with pytest.warns(UserWarning, match="Nothing marks the tasks"):
        assert "Only 1 of 3" in callbacks[1].summary["unfinished_because"]
    model.current_task = None
    fit_tasks(model, *pair(dirpath="unset"))
    assert metrics("unset")["task_ends"] == [6, 12, 18]


def test_running_the_loop_twice_is_pointed_out_or_refused():
    model, unbounded, bounded = Net(), pair(dirpath="a"), pair(dirpath="b", num_tasks=3)
    fit_tasks(model, *unbounded)
    with pytest.warns(UserWarning, match="num_tasks"):
        fit_tasks(model, *unbounded)
    fit_tasks(model, *bounded)
    with pytest.raises(InputError, match="num_tasks is 3"):
        fit_tasks(model, *bounded)
    assert (metrics("b")["status"], metrics("b")["task_ends"]) == ("finished", [6, 12, 18])


class Frozen(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        pass


@pytest.mark.parametrize(
    ("kind", "limits"), [(Frozen, {}), (Net, {"max_epochs": 0}), (Net, {"limit_train_batches": 0})]
)
def test_a_fit_without_updates_is_a_task(kind, limits, plain):
    model, (evaluate, gaps) = Net(), pair()
    trainer(evaluate, gaps).fit(model, loader(0))
    (idle := kind()).network = model.network
    trainer(evaluate, gaps, **limits).fit(idle, loader(1))
    trainer(evaluate, gaps).fit(model, loader(2))
    assert (gaps.summary["status"], gaps.summary["task_ends"]) == ("finished", [6, 6, 12])
    assert [gap["reference"] for gap in gaps.summary["gaps"]] == plain[6, :2].tolist()


def test_a_fast_dev_run_is_no_part_of_the_run(plain, tmp_path):
    callbacks = [*pair(record_raw=True), WeightAverageCallback(0), SchedulerResetCallback()]
    trainer(*callbacks, fast_dev_run=True).fit(Net(), loader(0))
    assert list(tmp_path.iterdir()) == []
    fit_tasks(Net(), *callbacks)
    np.testing.assert_array_equal(callbacks[0].curves.scores, plain)


@pytest.mark.parametrize("finder", ["LR callback", "LR tuner", "batch size callback", "batch size tuner"])
def test_the_finders_trials_are_not_seen(finder):
    def train(*callbacks):
        model, data, steps = Net(), Growing(), []
        model.lr = 0.3
        for data.seen in (1, 2, 3):
            finders = {
                "LR callback": [LearningRateFinder(num_training_steps=5, update_attr=False)],
                "batch size callback": [BatchSizeFinder(max_trials=2)],
            }
            one = trainer(*finders.get(finder, ()), *callbacks)
            if finder == "LR tuner":
                Tuner(one).lr_find(model, datamodule=data, num_training=5, update_attr=False)
            if finder == "batch size tuner":
                Tuner(one).scale_batch_size(model, datamodule=data, max_trials=2)
            one.fit(model, data)
            steps.append(one.global_step)
        return model, steps

    (evaluate, gaps), average = pair(record_raw=True), WeightAverageCallback()
    (alone, steps), (model, _) = train(), train(evaluate, gaps, average)
    assert (gaps.summary["status"], gaps.summary["task_ends"]) == ("finished", np.cumsum(steps).tolist())
    assert average.state_dict()["updates"] == sum(steps)
    assert same_state(model, alone)


def shrink(module):
    module.network[-1].weight.data.clamp_(-0.01, 0.01)


class Shrinking(Net):
    def on_train_batch_end(self, *_):
        shrink(self)


class ShrinkingCallback(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        shrink(module)


@pytest.mark.parametrize("every_n_steps", [1, 4])
@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("by_callback", [False, True])
def test_an_update_is_scored_after_every_end_of_batch_hook(by_callback, average, every_n_steps):
    model, evaluate = (Net if by_callback else Shrinking)(), pair(every_n_steps=every_n_steps)[0]
    others = [WeightAverageCallback(0)] * average + [ShrinkingCallback()] * by_callback
    for index in range(3):
        trainer(evaluate, *others).fit(model, loader(index))
        assert evaluate.curves.scores[-1].tolist() == [accuracy(model, one) for one in eval_sets()]


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_end"])
def test_a_skipped_last_step_is_scored_before_the_model_is_changed(hook, plain):
    changing = Callback()
    setattr(changing, hook, lambda trainer, module: shrink(module))
    model, (evaluate, gaps) = Net(), pair(every_n_steps=4)
    fit_tasks(model, changing, evaluate, gaps, count=1)
    start = accuracy(model, eval_sets()[0])
    fit_tasks(model, evaluate, gaps, count=1)
    assert (evaluate.curves.at(1, 6), gaps.summary["gaps"][0]["boundary_change"]) == (plain[6, 0], start - plain[6, 0])


def test_a_checkpoint_at_each_step_monitors_that_steps_score(plain):
    saving = ModelCheckpoint(".", "{step}", monitor="accuracy/task_1", mode="max", every_n_train_steps=1, save_top_k=-1)
    trainer(pair()[0], saving, enable_checkpointing=True).fit(Net(), loader(0))
    assert [score.item() for score in saving.best_k_models.values()] == pytest.approx(plain[1:7, 0])


def test_a_harmless_nan_loss_stops_nothing():
    inputs, targets = task(0).tensors
    data = DataLoader(TensorDataset(inputs, targets.masked_fill(torch.arange(48) // 8 == 2, -100)), 8)
    trainer(*pair(eval_sets(1))).fit(Net(), data)
    assert (metrics(".")["status"], metrics(".")["task_ends"]) == ("finished", [6])
    assert curves(".").loss.isna().tolist() == [True, False, False, True, False, False, False]


def test_a_refusal_before_training_leaves_the_callback_and_its_folder_usable(plain):
    broken = [True]
    evaluate, _ = pair(dirpath="run", predict_fn=lambda m, b, i: m(b[0]) if broken else (m(b[0]), b[1]))
    with pytest.raises(InputError, match="predict_fn must return"):
        fit_tasks(Net(), evaluate)
    broken.clear()
    fit_tasks(Net(), evaluate)
    np.testing.assert_array_equal(curves("run").iloc[:, 4:], plain)


def test_the_other_lightning_package(plain):
    class Module(pytorch_lightning.LightningModule):
        forward, training_step, configure_optimizers = Net.forward, Net.training_step, Net.configure_optimizers

    class Data(pytorch_lightning.LightningDataModule):
        def train_dataloader(self):
            return loader(self.current_task)

        def test_dataloader(self):
            return [DataLoader(TensorDataset(x / 2, y), 50) for x, y in (one.tensors for one in eval_sets())]

        def on_after_batch_transfer(self, batch, index):
            return batch if self.trainer.training else (2 * batch[0], batch[1])

    model, data = Module(), Data()
    model.network, model.schedule = network(), None
    callbacks = [PerIterationEvalCallback(), GapMetricsCallback(), SchedulerResetCallback(), WeightAverageCallback(0)]
    for data.current_task in range(3):
        pytorch_lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=list(callbacks)).fit(model, data)
    np.testing.assert_array_equal(curves("lightning_logs/version_0").iloc[:, 4:], plain)
    assert len(scalars("lightning_logs/version_0/accuracy_task_1")["accuracy"]) == 7


def test_mlflows_file_store_gets_none_of_our_files():
    # As Lightning's logger of that name, it has a save_dir but no folder for the run.
    logger = type("MLFlowLogger", (CSVLogger,), {"__module__": "lightning.pytorch.loggers.mlflow"})("mlruns")
    trainer(*pair(), logger=logger, default_root_dir="root").fit(Net(), loader(0))
    assert [str(path) for path in Path().rglob("curves.csv")] == [str(Path("root/curves.csv"))]


def test_a_stream_that_sets_the_marker_is_read_a_batch_ahead(plain):
    class Stream(LightningDataModule, IterableDataset):
        current_task = 0

        def __iter__(self):
            for self.current_task in range(3):
                yield from loader(self.current_task)

        def train_dataloader(self):
            return DataLoader(self, batch_size=None)

    trainer(*pair()).fit(Net(), Stream())
    assert metrics(".")["task_ends"] == [6, 12, 18]


def test_a_marker_that_validation_or_the_evaluation_moves_begins_no_task():
    class MultiHead(MarksInStep):
        def validation_step(self, batch):
            self.current_task = 1

    def predict(module, batch, task_index):
        module.current_task = task_index
        return module(batch[0]), batch[1]

    fit_tasks(Net(schedule=schedule), *pair(dirpath="fits"))
    one = trainer(*pair(dirpath="stream", predict_fn=predict), SchedulerResetCallback(), val_check_interval=3)
    one.fit(MultiHead(schedule=schedule), DataLoader(STREAM, batch_size=None), loader(0))
    assert curves("stream").equals(curves("fits"))


class MarksInEpochStart(TaskPerEpoch):
    current_task = 0

    def on_train_epoch_start(self):
        self.current_task = self.current_epoch


class ByEpoch(LightningDataModule):
    """Every batch of a task is the same, so that a resume in the middle of an epoch is exact."""

    def train_dataloader(self):
        return DataLoader([next(iter(loader(self.trainer.current_epoch)))] * 6, batch_size=None)

    def test_dataloader(self):
        return [DataLoader(one, 101) for one in eval_sets(min(self.trainer.current_epoch + 1, 3))]


@pytest.mark.parametrize("by_task_fn", [False, True])
@pytest.mark.parametrize("step", [9, 15, None])
def test_a_resume_invents_no_task(step, by_task_fn):
    def run(folder, **resume):
        task_fn = (lambda trainer, _: trainer.current_epoch) if by_task_fn else None
        evaluate = PerIterationEvalCallback(dirpath=folder, num_tasks=3, task_fn=task_fn)
        saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)
        limits = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1, "enable_checkpointing": True}
        one = trainer(evaluate, SchedulerResetCallback(), saving, **limits)
        one.fit(MarksInEpochStart(schedule=schedule), ByEpoch(), **resume)
        one.save_checkpoint(f"{folder}/step=None.ckpt")

    run("alone")
    run("resumed", ckpt_path=f"alone/step={step}.ckpt")
    assert (metrics("resumed")["status"], metrics("resumed")["task_order"]) == ("finished", [1, 2, 3])
    assert curves("resumed").equals(curves("alone"))
    assert metrics("resumed") == metrics("alone")


def test_an_interrupted_task_does_not_pass_for_complete_under_a_marker():
    model, (evaluate, _) = Net(), pair(eval_sets(2))
    model.current_task = 0
    with pytest.raises(RuntimeError, match="crash"):
        fit_tasks(model, evaluate, Crash(2))
    model.current_task = 1
    with pytest.raises(InputError, match="interrupted in task 1"):
        fit_tasks(model, evaluate)
    evaluate.monitor.end_task()
    fit_tasks(model, evaluate, count=1)
    assert metrics(".")["task_ends"] == [2, 8]


def test_an_optimizer_that_lightning_does_not_know_makes_steps(plain):
    class OwnOptimizer(Frozen):
        def training_step(self, batch):
            learn(copy.deepcopy(self.network), [batch])  # an inner loop, which is no step
            learn(self.network, [batch])

    fit_tasks(OwnOptimizer(), *pair())
    np.testing.assert_array_equal(curves(".").iloc[:, 4:], plain)


def test_a_skipped_last_step_is_scored_under_the_datamodule_of_its_time(plain):
    class Masking(Net):
        def forward(self, inputs):
            return super().forward(inputs) * (1 if self.training or self.trainer.datamodule.current_task == 0 else -1)

    class Data(LightningDataModule):
        current_task = 0

        def train_dataloader(self):
            self.current_task = self.trainer.current_epoch
            return loader(self.current_task)

    trainer(*pair(every_n_steps=4), max_epochs=2, reload_dataloaders_every_n_epochs=1).fit(Masking(), Data())
    assert metrics(".")["final_accuracy"][0][0] == plain[6, 0]


def test_a_skipped_last_step_is_scored_in_its_own_epoch_and_forward_may_log(plain):
    class ByItsEpoch(TaskPerEpoch):
        def forward(self, inputs):
            self.log("calls", 1.0)
            return super().forward(inputs) * (1 if self.training or self.current_epoch == 0 else -1)

    callbacks = pair(every_n_steps=4, task_fn=lambda trainer, _: trainer.current_epoch)
    (one := trainer(*callbacks, max_epochs=2, reload_dataloaders_every_n_epochs=1)).fit(ByItsEpoch())
    assert (metrics(".")["final_accuracy"][0][0], one.current_epoch, one.callback_metrics["calls"]) == (
        plain[6, 0],
        2,
        1,
    )


def test_a_checkpoint_between_evaluations_has_its_steps_scores(plain):
    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=3, save_top_k=-1)
    trainer(pair(every_n_steps=99, dirpath="a")[0], saving, enable_checkpointing=True).fit(Net(), loader(0))
    evaluate, gaps = pair(every_n_steps=99, dirpath="b")
    evaluate.continue_from("step=3.ckpt")
    trainer(evaluate, gaps).fit(Net(), loader(1))
    assert gaps.summary["gaps"][0]["boundary_change"] == plain[0, 0] - plain[3, 0]


def test_early_stopping_reads_the_present_score_although_steps_are_skipped():
    stopping = EarlyStopping("accuracy/task_1", mode="max", patience=9)
    trainer(stopping, pair(eval_sets(1), every_n_steps=99)[0], max_epochs=2).fit(model := Net(), loader(0))
    assert stopping.best_score.item() == pytest.approx(accuracy(model, eval_sets()[0]))


def test_branches_from_one_checkpoint_keep_their_own_files():
    (first := trainer(*pair(), default_root_dir="base")).fit(Net(), loader(0))
    first.save_checkpoint("base.ckpt")
    for index in (1, 2):
        (evaluate := pair()[0]).continue_from("base.ckpt")
        trainer(evaluate, default_root_dir=f"branch_{index}").fit(Net(), loader(index))
    assert metrics("base")["task_ends"] == metrics("branch_2")["task_ends"] == [6, 12]
    assert not curves("base").equals(curves("branch_2"))
