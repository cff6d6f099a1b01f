"""Drawn training set-ups, in which the callbacks, `GapMonitor` and a hand-written evaluation must agree."""

from dataclasses import dataclass
from itertools import accumulate
from tempfile import mkdtemp

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from stabgap_pl import GapMetricsCallback, GapMonitor, PerIterationEvalCallback
from tests.models import Net, eval_sets, loader, network, same_state, trainer
from tests.runs import curves

SAMPLERS = {
    "in order": {"batch_size": 40},
    "dropping": {"batch_size": 40, "drop_last": True},
    "picking": {"batch_size": 16, "sampler": [*range(99, 20, -2), 3, 3, 3]},
    "grouping": {"batch_sampler": [range(50, 101, 2), range(7), range(30, 5, -1)]},
}


@dataclass
class SetUp:
    shape: str
    marker: str
    order: list[int]
    accumulated: int
    stride: int
    sampler: str
    seen_only: bool
    edits_after_batch: bool
    edits_between_tasks: bool

    def sets(self):
        return {name: DataLoader(one, **SAMPLERS[self.sampler]) for name, one in zip("ABC", eval_sets(), strict=True)}

    def options(self):
        return {"every_n_steps": self.stride, "seen_only": self.seen_only, "num_tasks": len(self.order)}

    def middle(self):
        """The first depends on its batch, and the second has buffers."""
        return nn.BatchNorm1d(16, track_running_stats=False), nn.BatchNorm1d(16)

    def after_batch(self, model):
        if self.edits_after_batch:
            model[-1].weight.data.clamp_(-0.15, 0.15)

    def between_tasks(self, model):
        if self.edits_between_tasks:
            model[-1].bias.data.add_(torch.tensor([0.5, 0, -0.5]))


@st.composite
def set_ups(draw):
    shape = draw(st.sampled_from(["a fit each", "an epoch each", "one stream"]))
    marker = draw(st.sampled_from(["attribute", "task_fn", *["none"] * (shape == "a fit each")]))
    turns = draw(st.lists(st.integers(1, 2), min_size=1, max_size=3))
    order = [index % 3 for index in accumulate(turns, initial=draw(st.integers(0, 2)))]
    return SetUp(
        shape,
        marker,
        [0, 1, 2] if marker == "none" else order,
        draw(st.sampled_from([1, 2, 3])),
        draw(st.sampled_from([1, 2, 5])),
        draw(st.sampled_from(list(SAMPLERS))),
        *(draw(st.booleans()) for _ in range(3)),
    )


def plain_loop(set_up, at_start, after_update):
    model = network(*set_up.middle())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    hooks = at_start(model), after_update(model)
    for stretch, index in enumerate(set_up.order):
        if stretch:
            set_up.between_tasks(model)
        hooks[0]("ABC"[index])
        for number, (inputs, targets) in enumerate(loader(index), 1):
            (functional.cross_entropy(model(inputs), targets) / set_up.accumulated).backward()
            if is_update := number % set_up.accumulated == 0:
                optimizer.step(), optimizer.zero_grad()
            set_up.after_batch(model)
            if is_update:
                hooks[1]()
    return model


def by_hand(set_up):
    starts, rows, sets = [], [], set_up.sets()

    @torch.no_grad()
    def scores(model):
        model.eval()
        hits = [torch.cat([model(x).argmax(1) == y for x, y in one]) for one in sets.values()]
        model.train()
        return [100 * one.sum().item() / len(one) for one in hits]

    model = plain_loop(set_up, lambda m: lambda _: starts.append(scores(m)), lambda m: lambda: rows.append(scores(m)))
    return model, np.array([starts[0], *rows]), starts


def with_monitor(set_up):
    monitors = []

    def at_start(model):
        monitors.append(GapMonitor(model, set_up.sets(), dirpath=mkdtemp(dir="."), **set_up.options()))
        return monitors[0].begin_task

    model = plain_loop(set_up, at_start, lambda _: monitors[0].step)
    monitors[0].close()
    return model, monitors[0].summary, monitors[0].directory


def with_callbacks(set_up):
    stretches = [[[*batch, stretch] for batch in loader(index)] for stretch, index in enumerate(set_up.order)]

    class Module(Net):
        stretch = 0

        def train_dataloader(self):
            return DataLoader(stretches[self.current_epoch], batch_size=None)

        def on_train_batch_start(self, batch, index):
            if batch[2] != self.stretch:
                set_up.between_tasks(self.network)
            self.stretch = batch[2]
            if set_up.marker == "attribute":
                self.current_task = "ABC"[set_up.order[self.stretch]]

    class Editing(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            set_up.after_batch(module.network)

    task_fn = (lambda _, module: "ABC"[set_up.order[module.stretch]]) if set_up.marker == "task_fn" else None
    evaluate = PerIterationEvalCallback(set_up.sets(), dirpath=mkdtemp(dir="."), task_fn=task_fn, **set_up.options())
    module, callbacks = Module(*set_up.middle()), (evaluate, gaps := GapMetricsCallback(), Editing())
    accumulation = {"accumulate_grad_batches": set_up.accumulated}
    if set_up.shape == "an epoch each":
        trainer(*callbacks, max_epochs=len(stretches), reload_dataloaders_every_n_epochs=1, **accumulation).fit(module)
    else:
        for batches in stretches if set_up.shape == "a fit each" else [[batch for one in stretches for batch in one]]:
            trainer(*callbacks, **accumulation).fit(module, DataLoader(batches, batch_size=None))
    return module.network, gaps.summary, evaluate.directory


@pytest.mark.filterwarnings("ignore")
@given(set_ups())
@pytest.mark.slow
def test_every_interface_agrees_with_a_hand_written_evaluation(set_up):
    alone, scores, starts = by_hand(set_up)
    length, order = 6 // set_up.accumulated, set_up.order
    steps = [step for step in range(len(scores)) if step % set_up.stride == 0 or step % length == 0]
    expected_gaps = []
    for stretch, trained in enumerate(order):
        switch = stretch * length
        for index in sorted(set(order[:stretch]) - {trained}):
            at_switch, start = scores[switch, index], starts[stretch][index]
            least = min(start, *(scores[step, index] for step in steps if switch < step <= switch + length))
            expected_gaps.append((index + 1, trained + 1, start - at_switch, max(at_switch, start) - least))
    expected = scores[steps]
    for index in range(3) if set_up.seen_only else ():
        expected[np.array(steps) < (length * order.index(index) if index in order else np.inf), index] = np.nan
        if index in order[1:] and index != order[0]:  # first scored with the weights that its task starts from
            expected[steps.index(length * order.index(index)), index] = starts[order.index(index)][index]

    for model, summary, folder in (with_monitor(set_up), with_callbacks(set_up)):
        assert same_state(model, alone)
        assert (summary["status"], curves(folder).step.tolist()) == ("finished", steps)
        np.testing.assert_allclose(curves(folder).iloc[:, 4:], expected, rtol=1e-12)
        gaps = [(gap["task"], gap["train_task"], gap["boundary_change"], gap["height"]) for gap in summary["gaps"]]
        assert gaps == expected_gaps
