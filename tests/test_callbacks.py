"""The callbacks in models and training set-ups that are not ours."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from stabgap_pl import GapMetricsCallback, PerIterationEvalCallback, SchedulerResetCallback
from stabgap_pl.core import evaluator
from stabgap_pl.core.eval_sets import Sampling
from stabgap_pl.errors import InputError
from tests.models import Crash, Net, TaskPerEpoch, eval_sets, fit_tasks, loader, task, trainer
from tests.runs import curves, metrics, scalars


def assert_plain(folder, plain):
    np.testing.assert_array_equal(curves(folder).iloc[:, 4:], plain)
    assert curves(folder).train_task.tolist() == [1] * 7 + [2] * 6 + [3] * 6
    assert (metrics(folder)["status"], metrics(folder)["task_ends"]) == ("finished", [6, 12, 18])


def by_epoch(trainer, module):
    return trainer.current_epoch


def scores_of(model, sets, count=3, **kwargs):
    evaluate = PerIterationEvalCallback(sets, **kwargs)
    fit_tasks(model, evaluate, count=count)
    return evaluate.curves.scores


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_a_trainer_for_each_task_in_any_callback_order(order, plain):
    callbacks = [PerIterationEvalCallback(eval_sets()), SchedulerResetCallback(), gaps := GapMetricsCallback()]
    fit_tasks(Net(), *(callbacks[index] for index in order), logger=True)
    assert_plain("lightning_logs/version_0", plain)
    assert gaps.summary == metrics("lightning_logs/version_0")
    assert gaps.summary["gaps"][0]["height"] == plain[6, 0] - plain[6:13, 0].min()
    assert [step for step, _ in scalars("lightning_logs/version_1")["accuracy/task_1"]] == [*range(6, 13)]


def test_one_trainer_fitted_again(plain):
    model, reused = Net(), trainer(PerIterationEvalCallback(eval_sets()), logger=True)
    for index in range(3):
        reused.fit_loop.max_epochs = index + 1
        reused.fit(model, loader(index))
    assert_plain(reused.log_dir, plain)
    assert [step for step, _ in scalars(reused.log_dir)["accuracy/task_1"]] == [*range(19)]
    with pytest.raises(InputError, match=r"fit_loop\.max_epochs"):
        reused.fit(model, loader(0))


@pytest.mark.parametrize("marked_by", ["task_fn", "buffer"])
def test_one_fit_with_a_task_per_epoch(marked_by, plain):
    class Counting(TaskPerEpoch):
        def on_train_epoch_end(self):
            self.current_task += 1

    model = Counting()
    model.register_buffer("current_task", torch.tensor(0))
    gaps = GapMetricsCallback(task_fn=by_epoch if marked_by == "task_fn" else None)
    trainer(PerIterationEvalCallback(eval_sets()), gaps, max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(model)
    assert_plain(".", plain)


def test_a_marker_lets_one_task_span_several_fits():
    model, evaluate = Net(), PerIterationEvalCallback(eval_sets(2))
    for model.current_task in "aab":
        trainer(evaluate).fit(model, loader(0))
    assert metrics(".")["task_ends"] == [12, 18]


def test_unmarked_epochs_get_a_warning():
    with pytest.warns(UserWarning, match="task_fn="):
        trainer(PerIterationEvalCallback(eval_sets()), max_epochs=2).fit(Net(), loader(0))
    assert metrics(".")["status"] == "running"


def test_new_objects_for_each_task_carry_on_from_a_checkpoint(plain):
    def process(index):
        model, evaluate = Net(), PerIterationEvalCallback(eval_sets())
        if index:
            model.load_state_dict(torch.load(f"{index - 1}.ckpt", weights_only=True)["state_dict"])
            evaluate.continue_from(f"{index - 1}.ckpt")
        one = trainer(evaluate, GapMetricsCallback(), logger=True)
        one.fit(model, loader(index))
        one.save_checkpoint(f"{index}.ckpt")
        return evaluate.directory

    assert len({process(index) for index in range(3)}) == 1
    assert process(1).name == "version_3"  # a fork leaves the finished run alone
    assert_plain("lightning_logs/version_0", plain)


@pytest.mark.parametrize("crash_after", [5, 6, 7, 17])
def test_resume_in_a_foreign_model(crash_after, plain):
    class Stream(Net):
        def train_dataloader(self):
            return [*loader(0), *loader(1), *loader(2)][self.global_step :]

    def run(*extra, **kwargs):
        evaluate = PerIterationEvalCallback(eval_sets(), task_fn=lambda t, _: t.global_step // 6, dirpath="out")
        saving = ModelCheckpoint("saved", save_last=True, every_n_train_steps=2, enable_version_counter=False)
        model = Stream()
        model.train_dataloader = lambda: (batch for batch in Stream.train_dataloader(model))
        one = trainer(evaluate, GapMetricsCallback(), saving, *extra, enable_checkpointing=True, logger=True)
        one.fit(model, **kwargs)

    with pytest.raises(RuntimeError, match="crash"):
        run(Crash(crash_after))
    assert metrics("out")["status"] == "running"
    run(ckpt_path="saved/last.ckpt")
    assert_plain("out", plain)
    assert [step for step, _ in scalars("lightning_logs/version_1")["accuracy/task_3"]] == [*range(19)]


def test_a_new_fit_cannot_pass_an_interrupted_task_off_as_complete():
    model, evaluate = Net(), PerIterationEvalCallback(eval_sets(2))
    with pytest.raises(RuntimeError, match="crash"):
        fit_tasks(model, evaluate, Crash(3))
    with pytest.raises(InputError, match="interrupted in task 1"):
        fit_tasks(model, evaluate)
    assert metrics(".")["status"] == "running"


def test_a_resume_with_other_samples_is_refused():
    first = trainer(PerIterationEvalCallback(eval_sets(), num_samples=50))
    first.fit(Net(), loader(0))
    first.save_checkpoint("a.ckpt")
    with pytest.raises(InputError, match="num_samples was 50, is 60"):
        trainer(PerIterationEvalCallback(eval_sets(), num_samples=60)).fit(Net(), loader(0), ckpt_path="a.ckpt")


def test_testing_an_old_checkpoint_between_tasks_does_not_rewind():
    class Tested(Net):
        def test_step(self, batch):
            pass

    model, evaluate = Tested(), PerIterationEvalCallback(eval_sets())
    for index in range(3):
        one = trainer(evaluate, ModelCheckpoint(every_n_train_steps=4), enable_checkpointing=True)
        one.fit(model, loader(index))
        one.test(model, loader(index), ckpt_path="best", verbose=False)
    assert evaluate.curves.task_ends == (6, 12, 18)


class Manual(Net):
    def __init__(self, *middle, raw=False):
        super().__init__(*middle)
        self.automatic_optimization, self.raw = False, raw

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(functional.cross_entropy(self(batch[0]), batch[1]))
        for optimizer in self.optimizers(use_pl_optimizer=not self.raw):
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.network[index].parameters(), lr=0.3) for index in (0, -1)]


@pytest.mark.parametrize("raw", [False, True])
def test_two_manual_optimizers_make_one_step(raw, plain):
    fit_tasks(Manual(raw=raw), PerIterationEvalCallback(eval_sets()))
    assert_plain(".", plain)
    assert set(curves(".").lr[1:]) == {0.3}


def test_accumulated_batches_make_one_step_with_their_mean_loss():
    trainer(PerIterationEvalCallback(eval_sets(1), dirpath="a"), accumulate_grad_batches=4).fit(Net(), loader(0))
    trainer(PerIterationEvalCallback(eval_sets(1), dirpath="b")).fit(Net(), DataLoader(task(0), 32))
    assert curves("a").step.tolist() == [0, 1, 2]
    np.testing.assert_allclose(curves("a").loss, curves("b").loss, rtol=1e-5)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + 0.1 * (torch.rand(6) + random.random() + np.random.rand()), target


class Validated(Net):
    def validation_step(self, batch):
        self.log("val_loss", functional.cross_entropy(self(batch[0]), batch[1]))

    def val_dataloader(self):
        return loader(5, shuffle=True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Net, {}),
        (Net, {"precision": "bf16-mixed"}),
        (Net, {"precision": "bf16-true"}),
        (Net, {"precision": "64-true"}),
        (Net, {"accumulate_grad_batches": 4}),
        (Manual, {}),
        (Validated, {"val_check_interval": 2}),
    ],
)
def test_training_is_bit_identical_with_and_without(kind, options):
    def train(*callbacks):
        random.seed(0)
        np.random.seed(0)
        model = kind(nn.BatchNorm1d(16), nn.BatchNorm1d(16).eval(), nn.Dropout(0.5))
        for index in range(2):
            data = DataLoader(Noisy(*task(index).tensors), 8, shuffle=True)
            trainer(*callbacks, max_epochs=2, **options).fit(model, data)
        return model.state_dict()

    sets = [DataLoader(Noisy(*one.tensors), 32, shuffle=True) for one in eval_sets(2)]
    alone = train()
    with pytest.warns(UserWarning, match="count as one task"):
        watched = train(PerIterationEvalCallback(sets, num_samples=40, resample=True), GapMetricsCallback())
    assert all(torch.equal(alone[key], watched[key]) for key in alone)
    assert watched["network.2.num_batches_tracked"] == 0


def test_evaluation_runs_as_validation_under_the_trainers_precision():
    seen = set()

    def predict(module, batch, task_index):
        logits = module(batch[0])
        seen.add((logits.dtype, logits.requires_grad, module.network[1].training, module.trainer.training))
        return logits, batch[1]

    fit_tasks(Net(nn.Dropout()), PerIterationEvalCallback(eval_sets(), predict_fn=predict), precision="bf16-mixed")
    assert seen == {(torch.bfloat16, False, False, False)}


def test_early_stopping_ends_a_task_and_may_monitor_a_curve():
    model, evaluate = Net(), PerIterationEvalCallback(eval_sets(1))
    for index in range(2):
        stop = EarlyStopping("accuracy/task_1", mode="max", min_delta=100, patience=1)
        trainer(evaluate, stop, max_epochs=9).fit(model, loader(index))
    assert (metrics(".")["status"], metrics(".")["task_ends"]) == ("finished", [12, 24])


class Streamed(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(len(self.dataset)))


def padded(one):
    """The set, followed by as many samples that are always wrong."""
    inputs, targets = one.tensors
    return TensorDataset(inputs.repeat(2, 1), torch.cat([targets, torch.full_like(targets, 7)]))


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        Streamed,
        lambda one: DataLoader(one, 7, shuffle=True, drop_last=True),
        lambda one: DataLoader(Streamed(one), 7),
        lambda one: DataLoader(padded(one), 7, sampler=SubsetRandomSampler(range(101))),
        lambda one: DataLoader(padded(one), batch_sampler=[range(60), range(60, 101)]),
        lambda one: DataLoader(range(101), 9, collate_fn=lambda indices: one[indices]),
    ],
)
def test_kinds_of_evaluation_set(wrap, plain):
    np.testing.assert_array_equal(scores_of(Net(), [wrap(one) for one in eval_sets()]), plain)


def test_a_model_that_edits_its_batch_does_not_spoil_later_steps(plain):
    def predict(module, batch, task_index):
        logits = module(batch["x"].mul_(2) / 2)
        return logits, batch.pop("y")

    sets = {name: [{"x": x, "y": y, "id": "a"} for x, y in one] for name, one in zip("a/ü", eval_sets(), strict=True)}
    fit_tasks(Net(), PerIterationEvalCallback(sets, predict_fn=predict), GapMetricsCallback(), logger=True)
    assert_plain("lightning_logs/version_0", plain)
    assert metrics("lightning_logs/version_0")["task_names"] == ["a", "/", "ü"]


def test_a_datamodules_sets_and_transfer_hooks_are_used_without_augmentation(plain):
    class Data(LightningDataModule):
        current_task = 0

        def train_dataloader(self):
            return loader(self.current_task)

        def test_dataloader(self):
            return [DataLoader(TensorDataset(x / 8, y), 50) for x, y in (one.tensors for one in eval_sets())]

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch if self.trainer.training else (batch[0] * 2, batch[1])

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch if self.trainer.training else (batch[0].mul_(4), batch[1])

    model, data, evaluate = Net(), Data(), PerIterationEvalCallback()
    for data.current_task in range(3):
        trainer(evaluate).fit(model, data)
    assert_plain(".", plain)


@pytest.mark.parametrize("resample", [False, True])
def test_samples_are_the_same_whether_or_not_they_fit_in_memory(resample, monkeypatch):
    options = {"num_samples": 30, "resample": resample, "seed": 1}
    kept = scores_of(Net(), eval_sets(), dirpath="a", **options)
    assert not np.array_equal(kept, scores_of(Net(), eval_sets(), dirpath="b", **options | {"seed": 2}))
    monkeypatch.setattr(evaluator, "KEPT_BYTES", 0)
    np.testing.assert_array_equal(kept, scores_of(Net(), eval_sets(), dirpath="c", **options))


def test_which_samples_are_drawn():
    fixed, fresh = Sampling(2000, False, 0), Sampling(2000, True, 0)
    subset = fixed.positions(10_000, 0, 0)
    assert len(set(subset)) == 2000
    assert 4700 < subset.mean() < 5300
    np.testing.assert_array_equal(subset, fixed.positions(10_000, 2, 9))
    assert len({fresh.positions(10_000, task, step).tobytes() for task in range(3) for step in range(3)}) == 9


def test_sparse_evaluation_keeps_task_ends_and_dense_steps(plain):
    gaps = GapMetricsCallback()
    fit_tasks(Net(), PerIterationEvalCallback(eval_sets(), every_n_steps=5, dense_steps=2), gaps)
    steps = [0, 5, 6, 7, 8, 10, 12, 13, 14, 15, 18]
    assert curves(".").step.tolist() == steps
    np.testing.assert_array_equal(curves(".").iloc[:, 4:], plain[steps])
    assert [gap["max_spacing"] for gap in gaps.summary["gaps"]] == [2, 3, 3]


def test_seen_only_waits_for_each_head(plain):
    model, heads = Net(), []
    evaluate = PerIterationEvalCallback(eval_sets(), seen_only=True, predict_fn=lambda m, b, i: (heads[i](b[0]), b[1]))
    for index in range(3):
        heads.append(model.network)
        trainer(evaluate).fit(model, loader(index))
    expected = plain.copy()
    expected[:6, 1] = expected[:12, 2] = np.nan
    assert_plain(".", expected)


def test_two_metrics_side_by_side(plain):
    def squared_error(module, batch, task_index):
        return module(batch[0]), functional.one_hot(batch[1], 3)

    share = PerIterationEvalCallback(
        eval_sets(), metric=torchmetrics.Accuracy("multiclass", num_classes=3), dirpath="a"
    )
    error = PerIterationEvalCallback(
        eval_sets(), metric=torchmetrics.MeanSquaredError(), predict_fn=squared_error, dirpath="b"
    )
    model = fit_tasks(Net(), share, error, GapMetricsCallback(evaluation=error), logger=CSVLogger("."))
    np.testing.assert_allclose(share.curves.scores, plain, rtol=1e-6)
    errors = curves("b").task_1
    assert errors[18] == pytest.approx(functional.mse_loss(*squared_error(model, eval_sets()[0].tensors, 0)).item())
    assert metrics("b")["gaps"][1]["height"] == errors[12:].max() - errors[12]
    assert metrics("b")["measure"] == {"name": "mean_squared_error", "higher_is_better": False, "percent": False}


def test_another_runs_files_are_never_overwritten(tmp_path):
    evaluate, gaps = PerIterationEvalCallback(eval_sets()), GapMetricsCallback()
    fit_tasks(Net(), evaluate, gaps)
    before = metrics(".")
    with pytest.raises(InputError, match=r"reset\(\)"):
        fit_tasks(Net(), evaluate, gaps)
    with pytest.raises(InputError, match="another run's"):
        fit_tasks(Net(), PerIterationEvalCallback(eval_sets(), dirpath=tmp_path))
    evaluate.reset()
    with pytest.warns(UserWarning, match="run_2"):
        fit_tasks(Net(), evaluate, gaps)
    assert metrics(".") == before
    assert metrics("run_2") == gaps.summary == before | {"run_id": gaps.summary["run_id"]}


def test_a_copied_module_may_continue_when_asked(plain):
    model, evaluate = Net(), PerIterationEvalCallback(eval_sets(), allow_new_module=True)
    for index in range(3):
        model = copy.deepcopy(model)
        trainer(evaluate, logger=TensorBoardLogger(".", version=0)).fit(model, loader(index))
    assert_plain("lightning_logs/version_0", plain)


@pytest.mark.parametrize("step", [9, 18])
def test_weights_that_turn_nan_never_score(step):
    class Exploding(Net):
        steps = 0

        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            self.steps += 1
            if self.steps == step:
                self.network[-1].bias.data[0] = torch.nan

    gaps = GapMetricsCallback()
    with pytest.warns(UserWarning, match=f"diverged at step {step}"):
        fit_tasks(Exploding(), PerIterationEvalCallback(eval_sets()), gaps)
    assert (gaps.summary["status"], gaps.summary["mean_height"]) == ("diverged", None)
    assert (len(gaps.summary["gaps"]), curves(".").step.max()) == (step == 18, step)


def evaluating(sets=None, **kwargs):
    return [PerIterationEvalCallback(eval_sets() if sets is None else sets, **kwargs)]


@pytest.mark.parametrize(
    ("callbacks", "remedy"),
    [
        (lambda: [GapMetricsCallback()], "add one"),
        (lambda: [PerIterationEvalCallback()], "pass eval_sets"),
        (lambda: [*evaluating(), GapMetricsCallback(), GapMetricsCallback(5)], "one metrics.json"),
        (lambda: [*evaluating(task_fn=by_epoch), SchedulerResetCallback(task_fn=lambda *_: 0)], "one of them"),
        (lambda: evaluating(task_fn=lambda *_: object()), "number"),
        (lambda: evaluating([]), "eval_sets"),
        (lambda: evaluating([[]]), "samples in evaluation set 'task_1'"),
        (lambda: evaluating([task(0).tensors]), "Dataset or a DataLoader"),
        (lambda: evaluating([DataLoader(task(0), None)]), "batch size"),
        (lambda: evaluating([[{"x": 1}]]), "predict_fn"),
        (lambda: evaluating(predict_fn=lambda m, b, i: m(b[0])), r"return \(predictions, targets\)"),
        (lambda: evaluating(predict_fn=lambda m, b, i: (m(b[0]), b[1][:, None])), r"\(101, 1\)"),
        (lambda: evaluating(predict_fn=lambda m, b, i: (m(b[0])[:, :1], b[1])), "torchmetrics metric"),
        (lambda: evaluating(metric=torchmetrics.MeanMetric()), "higher_is_better"),
        (lambda: evaluating(metric=torchmetrics.Recall("multiclass", num_classes=3, average=None)), "one number"),
        (lambda: evaluating(dirpath="s3://bucket/run"), "local"),
    ],
)
def test_what_cannot_work_is_refused_before_training(callbacks, remedy):
    model = Net()
    with pytest.raises(InputError, match=remedy):
        fit_tasks(model, *callbacks())
    assert torch.equal(model.network[0].weight, Net().network[0].weight)


def test_lazy_modules_are_refused():
    with pytest.raises(InputError, match="Run one batch"):
        fit_tasks(Net(nn.LazyLinear(16)), *evaluating())
