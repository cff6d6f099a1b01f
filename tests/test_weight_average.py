import copy
import itertools

import numpy as np
import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader

from stabgap_pl import MLP, GapMetricsCallback, PerIterationEvalCallback, TaskStreamDataModule, WeightAverageCallback
from stabgap_pl.cli.main import main
from stabgap_pl.errors import InputError
from tests.models import Net, accuracy, eval_sets, fit_tasks, loader, trainer, watch
from tests.runs import assert_same_run, curves, fit, metrics, resume, scalars


def plain_loop():
    network = Net().network
    average, optimizer = copy.deepcopy(network), torch.optim.SGD(network.parameters(), lr=0.3)
    rows = [[accuracy(network, one) for one in eval_sets()] * 2]
    for step, (inputs, targets) in enumerate(itertools.chain(*map(loader, range(3)))):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(inputs), targets).backward()
        optimizer.step()
        for mean, live in zip(average.parameters(), network.parameters(), strict=True):
            mean.data = 0.8 * mean.data + 0.2 * live.data if step else live.data.clone()
        rows.append([accuracy(weights, one) for weights in (average, network) for one in eval_sets()])
    return network, average, rows


@pytest.mark.parametrize("order", [1, -1])
def test_the_average_is_evaluated_across_fits_and_training_is_untouched(order):
    average = WeightAverageCallback(0.8)
    model = fit_tasks(Net(), *[average, PerIterationEvalCallback(eval_sets(), record_raw=True)][::order])
    network, averaged, rows = plain_loop()
    assert list(curves("."))[4:] == ["task_1", "task_2", "task_3", "raw_task_1", "raw_task_2", "raw_task_3"]
    np.testing.assert_array_equal(curves(".").iloc[:, 4:], rows)
    assert all(torch.equal(*pair) for pair in zip(model.parameters(), network.parameters(), strict=True))
    torch.testing.assert_close([*average.averaged_state_dict(model).values()], [*averaged.state_dict().values()])

    inputs = eval_sets()[0].tensors[0]
    torch.testing.assert_close(trainer(average).predict(model, DataLoader(inputs, 101))[0], averaged(inputs).detach())
    assert torch.equal(model.network[0].weight, network[0].weight)
    trainer(average).fit(model, loader(0))  # nothing made under inference mode is left to break training


def test_a_plain_loop_and_a_new_callback_for_each_trainer_keep_one_average():
    *_, rows = plain_loop()
    monitor = watch(Net().network, ema_decay=0.8, record_raw=True, dirpath="plain")
    model, evaluate = Net(), PerIterationEvalCallback(eval_sets(), record_raw=True, dirpath="inline")
    for index in range(3):
        trainer(WeightAverageCallback(0.8), evaluate).fit(model, loader(index))
    for folder in ("plain", "inline"):
        np.testing.assert_array_equal(curves(folder).iloc[:, 4:], rows)
    assert monitor.summary["averaging"] == metrics("inline")["averaging"] == {"by": "stabgap", "decay": 0.8}


@pytest.mark.parametrize("later", [[], [WeightAverageCallback(0.5)]])
def test_the_averaging_cannot_change_within_a_run(later):
    model, evaluate = Net(), PerIterationEvalCallback(eval_sets())
    fit_tasks(model, WeightAverageCallback(0.8), evaluate, count=1)
    with pytest.raises(InputError, match="lasts for the whole run"):
        fit_tasks(model, evaluate, *later)


def test_a_new_process_must_hand_the_average_on():
    model = Net()
    first = trainer(WeightAverageCallback(0.8), PerIterationEvalCallback(eval_sets(), dirpath="run"))
    first.fit(model, loader(0))
    first.save_checkpoint("a.ckpt")
    average, evaluate = WeightAverageCallback(0.8), PerIterationEvalCallback(eval_sets(), dirpath="run")
    evaluate.continue_from("a.ckpt")
    with pytest.raises(InputError, match="continue_from"):
        trainer(average, evaluate).fit(model, loader(1))
    average.continue_from("a.ckpt")
    trainer(average, evaluate).fit(model, loader(1))
    np.testing.assert_array_equal(evaluate.curves.scores, np.array(plain_loop()[2])[:13, :3])


def test_other_weights_are_never_given_the_average():
    model, average, inputs = Net(), WeightAverageCallback(0.8), eval_sets()[0].tensors[0]
    (other := trainer()).fit(Net(), loader(2))
    other.save_checkpoint("other.ckpt")
    fit_tasks(model, average, count=1)

    def predicted(module, **options):
        return trainer(average).predict(module, DataLoader(inputs, 101), **options)[0]

    assert torch.equal(predicted(Net()), Net()(inputs))
    assert torch.equal(predicted(copy.deepcopy(model)), predicted(model))
    assert not torch.equal(predicted(model), model(inputs))
    with pytest.raises(InputError, match="another module"):
        average.averaged_state_dict(Net())
    assert torch.equal(predicted(model, ckpt_path="other.ckpt"), other.lightning_module(inputs))


@pytest.mark.parametrize("order", [1, -1])
def test_lightnings_own_average_is_scored_as_its_validation_would(order):
    validated = []

    class Validated(Net):
        def validation_step(self, batch):
            validated.append(100 * (self(batch[0]).argmax(1) == batch[1]).sum().item() / 101)

    model, evaluate, gaps = Validated(nn.BatchNorm1d(16)), PerIterationEvalCallback(eval_sets(2)), GapMetricsCallback()
    for index in range(2):
        pair = [callbacks.EMAWeightAveraging(decay=0.7), evaluate][::order]
        one = trainer(*pair, gaps, val_check_interval=1, num_sanity_val_steps=0)
        one.fit(model, loader(index), DataLoader(eval_sets()[0], 101))
    assert evaluate.curves.scores[1:, 0].tolist() == validated
    assert gaps.summary["gaps"][0]["boundary_change"] == 0


def test_pretrained_weights_are_where_the_average_starts():
    model, average = Net(), WeightAverageCallback(0.8)
    pretrained = model.network[0].weight.detach().clone()
    trainer(average, PerIterationEvalCallback(eval_sets(), pretrained_tasks=1), max_steps=1).fit(model, loader(1))
    expected = 0.8 * pretrained + 0.2 * model.network[0].weight
    torch.testing.assert_close(average.averaged_state_dict(model)["network.0.weight"], expected)


def test_a_renamed_parameter_keeps_its_average():
    model, average = Net(), WeightAverageCallback(0.8)
    fit_tasks(model, average, count=1)
    before = average.averaged_state_dict(model)
    model.old_head, model.network[2] = model.network[2], nn.Linear(16, 3)
    prune.identity(model.network[0], "weight")
    after = average.averaged_state_dict(model)
    assert torch.equal(after["network.0.weight_orig"], before["network.0.weight"])
    assert torch.equal(after["old_head.weight"], before["network.2.weight"])
    assert torch.equal(after["network.2.weight"], model.network[2].weight)


def test_a_checkpoint_of_weights_alone_is_not_passed_off_as_averaged():
    (one := trainer(WeightAverageCallback(0.8))).fit(model := Net(), loader(0))
    one.save_checkpoint("weights.ckpt", weights_only=True)
    with pytest.raises(InputError, match="has no average"):
        one.predict(model, DataLoader(torch.ones(1, 6)), ckpt_path="weights.ckpt")


def test_accumulated_batches_are_one_update():
    average = WeightAverageCallback()
    fit_tasks(Net(), average, accumulate_grad_batches=3)
    assert average.state_dict()["updates"] == 6


def test_a_widened_head_keeps_the_average_of_its_old_rows():
    model, average = Net(), WeightAverageCallback(0.8)
    fit_tasks(model, average, count=1)
    before = average.averaged_state_dict(model)
    model.network[2] = nn.Linear(16, 5)
    after = average.averaged_state_dict(model)
    assert torch.equal(after["network.0.weight"], before["network.0.weight"])
    assert torch.equal(after["network.2.weight"], torch.cat([before["network.2.weight"], model.network[2].weight[3:]]))


def test_another_module_and_raw_curves_without_an_average_are_refused():
    average = WeightAverageCallback()
    fit_tasks(Net(), average, count=1)
    with pytest.raises(InputError, match=r"reset\(\)"):
        fit_tasks(Net(), average)
    with pytest.raises(InputError, match="WeightAverageCallback"):
        fit_tasks(Net(), PerIterationEvalCallback(eval_sets(), record_raw=True))


@pytest.mark.slow
def test_the_average_is_resumed_tested_and_saved(capsys):
    options = ["--ema.decay=0.9", "--eval.record_raw=true", "--eval.num_samples=null", "--eval.seen_only=true"]
    alone = fit(*options)
    run = resume(fit(*options, "--trainer.max_steps=12"))
    assert_same_run(run, alone)
    assert len(scalars(run)["accuracy/raw_task_2"]) == 25
    final = metrics(run)["final_accuracy"][-1]
    assert final[0] != curves(run).raw_task_1.iloc[-1]

    capsys.readouterr()
    assert main(["test", f"--ckpt_path={run}/checkpoints/last.ckpt"]) == 0
    printed = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("task_")]
    assert printed == pytest.approx(final, abs=0.011)

    network = MLP(hidden_sizes=[24])
    network.load_state_dict(torch.load(run / "averaged_network.pt", weights_only=True))
    images, labels = TaskStreamDataModule().tasks("test").take(torch.arange(10_000))
    assert (network(images).argmax(1) == labels).sum().item() / 100 == pytest.approx(final[0], abs=0.011)

    assert main(["analyze", str(run), "--columns", "raw_task_1", "--plot", "raw.png"]) == 0
    assert f"{curves(run).raw_task_1[12]:.2f}" in capsys.readouterr().out
