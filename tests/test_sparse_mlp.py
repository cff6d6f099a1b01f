import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.data import TensorDataset

from stabgap_pl import MLP, Classifier, GapMonitor, PerIterationEvalCallback, TaskStreamDataModule
from stabgap_pl.core import sparse_mlp
from stabgap_pl.core.eval_sets import Sampling
from stabgap_pl.core.sparse_mlp import SparseForward, SparseRows
from stabgap_pl.errors import InputError
from stabgap_pl.integrations.lightning.internals import after_batch_end
from tests.models import accuracy, trainer


@pytest.fixture
def sparse_calls(monkeypatch):
    calls, real = [], SparseForward.__call__
    monkeypatch.setattr(SparseForward, "__call__", lambda self, rows: calls.append(real(self, rows)) or calls[-1])
    return calls


@given(st.integers(0, 99), st.lists(st.integers(0, 29), min_size=1), st.sampled_from([7, 400]), st.booleans())
def test_any_rows_give_the_plain_logits(seed, rows, block, onednn):
    torch.manual_seed(seed)
    network, inputs = MLP(50, [20, 9], 4), torch.randn(30, 2, 25) * (torch.rand(30, 2, 25) < 0.2)
    inputs[3] = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparse_mlp, "_COLUMNS_AT_ONCE", block)
        patch.setattr(sparse_mlp, "_FEWEST_ROWS_FOR_ONEDNN", 0 if onednn else 99999)
        logits = SparseForward.of(network.relu_layers)(SparseRows.of(inputs).select(np.array(rows)))
    torch.testing.assert_close(logits, network(inputs[rows]))


@pytest.mark.parametrize(("resample", "steps"), [(False, 100), (True, 30)])
@pytest.mark.slow
def test_a_whole_run_predicts_as_the_plain_pass_except_at_ties(resample, steps, sparse_calls):
    data = TaskStreamDataModule(steps_per_task=steps)
    tasks, compared = data.tasks("test"), []

    class Compare(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            after_batch_end(trainer, lambda: self.compare(trainer, module))

        @torch.no_grad()
        def compare(self, trainer, module):
            for index, fast in enumerate(sparse_calls[-3:]):
                chosen = Sampling(100, resample, 0).positions(10_000, index, trainer.global_step)
                plain = module(tasks.take(torch.from_numpy(chosen) + tasks.starts[index])[0])
                shortfall = plain.amax(1) - plain.gather(1, fast.argmax(1, keepdim=True))[:, 0]
                compared.append(shortfall.max().item())
            sparse_calls.clear()

    torch.manual_seed(0)
    trainer(PerIterationEvalCallback(num_samples=100, resample=resample), Compare()).fit(Classifier(MLP()), data)
    assert len(compared) == 9 * steps
    assert max(compared) < 1e-5


class OwnForward(MLP):
    def forward(self, inputs):
        return -super().forward(inputs)


class OwnModule(Classifier):
    def forward(self, images):
        return -super().forward(images)


class OwnCall(MLP):
    def __call__(self, inputs):
        return -super().__call__(inputs)


def hooked(find):
    module = Classifier(MLP(hidden_sizes=[8]))
    find(module).register_forward_hook(lambda *args: -args[2])
    return module


@pytest.mark.parametrize(
    ("module", "options", "is_fast"),
    [
        (lambda: Classifier(MLP(hidden_sizes=[8])), {}, True),
        (lambda: Classifier(OwnForward(hidden_sizes=[8])), {}, False),
        (lambda: Classifier(OwnCall(hidden_sizes=[8])), {}, False),
        (lambda: OwnModule(MLP(hidden_sizes=[8])), {}, False),
        (lambda: hooked(lambda module: module), {}, False),
        (lambda: hooked(lambda module: module.network), {}, False),
        (lambda: hooked(lambda module: module.network.layers[0]), {}, False),
        (lambda: Classifier(MLP(hidden_sizes=[8])), {"precision": "bf16-mixed"}, False),
    ],
)
def test_the_fast_path_is_taken_only_where_it_applies(module, options, is_fast, sparse_calls):
    trainer(PerIterationEvalCallback(num_samples=20), **options).fit(module(), TaskStreamDataModule([0], 1))
    assert bool(sparse_calls) == is_fast


def test_dense_inputs_take_the_ordinary_path():
    assert SparseRows.of(torch.rand(10, 50)) is None


def first_score(network, inputs):
    """On inputs whose last 40 values are always zero."""
    samples = TensorDataset(torch.nn.functional.pad(inputs, (0, 40)), torch.arange(len(inputs)) % 3)
    with GapMonitor(network, [samples]) as monitor:
        monitor.begin_task()
    return monitor.curves.at(1, 0), accuracy(network, samples)


def test_a_global_hook_is_not_skipped(sparse_calls):
    torch.manual_seed(0)
    network, inputs = MLP(46, [9], 3), torch.randn(90, 6)
    fast, plain = first_score(network, inputs)
    assert (fast, bool(sparse_calls)) == (plain, True)
    with register_module_forward_hook(lambda module, _, output: -output if module is network.layers[1] else None):
        found, expected = first_score(network, inputs)
    assert found == expected != plain


@pytest.mark.parametrize("fault", ["unused weight", "hidden bias", "input", "overflow"])
def test_what_is_not_finite_in_the_plain_pass_is_not_hidden(fault):
    network, inputs = MLP(46, [9, 9], 3), torch.randn(90, 6)
    first, second, _ = network.layers
    if fault == "overflow":
        first.weight.data *= 1e25
        second.weight.data *= 1e25
    else:
        {"unused weight": first.weight.data[0], "hidden bias": second.bias.data, "input": inputs[0]}[fault][-1] = (
            torch.nan
        )
    with pytest.raises(InputError, match="not finite"):
        first_score(network, inputs)


def test_inputs_of_another_width_fail_as_in_the_plain_pass():
    with pytest.raises(RuntimeError, match="shapes"):
        first_score(MLP(50, [9], 3), torch.randn(90, 6))
