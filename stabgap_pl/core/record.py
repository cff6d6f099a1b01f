"""What has been measured so far in one run, by channel, step and task."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from stabgap_pl.metrics.curves import Curves, Measure, Values
from stabgap_pl.storage.files import ESTIMATE, LEADING_COLUMNS, RAW, SHARE, column_name
from stabgap_pl.storage.packing import pack, unpack
from stabgap_pl.storage.schemas import RecordState

ByTask = Mapping[str, Mapping[int, float]]


class _Rows:
    """A table that grows, with NaN wherever nothing has been put."""

    def __init__(self, values: Values) -> None:
        self._memory, self._count = values, len(values)

    @property
    def values(self) -> Values:
        return self._memory[: self._count]

    def append(self) -> None:
        if self._count == len(self._memory):
            self._memory = np.pad(self._memory, ((0, self._count + 64), (0, 0)))
        self._memory[self._count] = np.nan
        self._count += 1

    def drop_last(self) -> None:
        self._count -= 1

    def widen(self, columns: int) -> None:
        self._memory = np.pad(self._memory, ((0, 0), (0, columns - self._memory.shape[1])), constant_values=np.nan)

    def put_in_last(self, by_task: Mapping[int, float]) -> None:
        for task, value in by_task.items():
            self._memory[self._count - 1, task - 1] = value if math.isfinite(value) else math.nan


class Record:
    """The rows of `curves.csv`, and the stretches of training that they belong to.

    Attributes:
        measures: What each channel holds. The main metric's channel is "".
        step: Updates done.
        lr: That of the last update, which may not have a row yet. Likewise `loss`.
        task_order: The task of each stretch that has begun.
        task_ends: The last step of each that has ended.
    """

    def __init__(self, measures: dict[str, Measure], task_names: Sequence[str], is_adaptive: bool = False) -> None:
        self.measures, self.is_adaptive = measures, is_adaptive
        self.task_names = tuple(task_names)
        self.step = 0
        self.lr = self.loss = math.nan
        self.task_order: list[int] = []
        self.task_ends: list[int] = []
        self._leading = {name: list[float]() for name in LEADING_COLUMNS}
        channels = (*measures, *((SHARE, ESTIMATE) if is_adaptive else ()))
        self._scores = {channel: _Rows(np.empty((0, len(task_names)))) for channel in channels}
        self._start_scores = {channel: _Rows(np.empty((0, len(task_names)))) for channel in measures}

    def __len__(self) -> int:
        return len(self._leading["step"])

    @property
    def task(self) -> int:
        """The task in training, from 1; 0 before the first."""
        return self.task_order[-1] if self.task_order else 0

    @property
    def task_is_open(self) -> bool:
        return len(self.task_ends) < len(self.task_order)

    @property
    def task_start(self) -> int:
        return self.task_ends[len(self.task_order) - 2] if len(self.task_order) > 1 else 0

    @property
    def seen(self) -> list[int]:
        """The followed tasks that have arrived."""
        return sorted({task for task in self.task_order if task <= len(self.task_names)})

    @property
    def has_row_for_step(self) -> bool:
        return self._leading["step"][-1:] == [self.step]

    @property
    def columns(self) -> list[str]:
        tasks = range(1, len(self.task_names) + 1)
        return [*LEADING_COLUMNS, *(column_name(channel, task) for channel in self._scores for task in tasks)]

    def leading(self, row: int = -1) -> dict[str, float]:
        """A row's step, task, LR and loss."""
        return {name: values[row] for name, values in self._leading.items()}

    def scores(self, channel: str = "", row: int = -1) -> list[float]:
        scores: list[float] = self._scores[channel].values[row].tolist()
        return scores

    def last_row_by_task(self) -> dict[str, dict[int, float]]:
        return {channel: dict(enumerate(self.scores(channel), 1)) for channel in self.measures}

    def channel(self, name: str) -> Values:
        return self._scores[name].values

    def start_scores(self) -> list[float]:
        """The main metric's, for the weights that the last stretch started from."""
        scores: list[float] = self._start_scores[""].values[-1].tolist()
        return scores

    def scores_in_stretch(self, task: int) -> list[float]:
        """From the row of the last switch on."""
        first = bisect_left(self._leading["step"], self.task_start)
        scores: list[float] = self._scores[""].values[first:, task - 1].tolist()
        return scores

    def estimated_tasks(self, row: int = -1) -> list[int]:
        shares = self.scores(SHARE, row) if self.is_adaptive else []
        return [task for task, share in enumerate(shares, 1) if share < 1]

    def row(self, row: int = -1) -> list[float]:
        """In the order of `columns`."""
        return [*self.leading(row).values(), *(s for channel in self._scores for s in self.scores(channel, row))]

    def rows(self) -> Iterator[list[float]]:
        return map(self.row, range(len(self)))

    def curves(self, channel: str = "") -> Curves:
        return Curves(
            np.array(self._leading["step"], np.int64),
            self._scores[channel].values,
            tuple(self.task_ends),
            self.task_names,
            self.measures[channel],
            np.array(self._leading["lr"]),
            self._scores[RAW].values if RAW in self._scores and not channel else None,
            tuple(self.task_order),
            self._start_scores[channel].values,
            self.is_adaptive and channel != RAW,
        )

    def follow(self, task_names: Sequence[str]) -> None:
        """Make room for tasks that were not known before."""
        self.task_names = tuple(task_names)
        for rows in (*self._scores.values(), *self._start_scores.values()):
            rows.widen(len(task_names))

    def begin_stretch(self, task: int) -> None:
        if len(self) and not self.task_order:  # step 0 belongs to a first task that was withdrawn
            self._leading["train_task"][0] = task
        self.task_order.append(task)
        for rows in self._start_scores.values():
            rows.append()

    def withdraw_stretch(self) -> None:
        self.task_order.pop()
        for rows in self._start_scores.values():
            rows.drop_last()

    def add_row(self) -> None:
        for name, value in zip(LEADING_COLUMNS, (self.step, self.task, self.lr, self.loss), strict=True):
            self._leading[name].append(value)
        for rows in self._scores.values():
            rows.append()

    def put_scores(self, scores: ByTask) -> None:
        """Scores that come without their share are exact."""
        shares = {SHARE: dict.fromkeys(scores.get("", ()), 1.0)} if self.is_adaptive else {}
        for channel, by_task in {**shares, **scores}.items():
            self._scores[channel].put_in_last(by_task)

    def replace_estimates(self, exact: Mapping[int, float]) -> None:
        """In the last row. They stay as what the estimates would have been."""
        estimates, shares = self.scores(), self.scores(SHARE)
        for task in exact.keys() & self.estimated_tasks():
            cell = {"": exact[task], SHARE: shares[task - 1] + 1, ESTIMATE: estimates[task - 1]}
            self.put_scores({channel: {task: value} for channel, value in cell.items()})

    def put_start_scores(self, scores: ByTask) -> None:
        for channel, by_task in scores.items():
            self._start_scores[channel].put_in_last(by_task)

    def state_dict(self) -> RecordState:
        values = [*self._leading.values(), *(column for rows in self._scores.values() for column in rows.values.T)]
        return {
            "task_names": list(self.task_names),
            "task_order": list(self.task_order),
            "task_ends": list(self.task_ends),
            "step": self.step,
            "lr": self.lr,
            "loss": self.loss,
            "columns": {name: pack(column) for name, column in zip(self.columns, values, strict=True)},
            "start_scores": {channel: pack(rows.values) for channel, rows in self._start_scores.items()},
        }

    def load_state_dict(self, state: RecordState) -> None:
        self.task_names = tuple(state["task_names"])
        self.task_order, self.task_ends = list(state["task_order"]), list(state["task_ends"])
        self.step, self.lr, self.loss = state["step"], state["lr"], state["loss"]
        self._leading = {name: unpack(state["columns"][name]).tolist() for name in LEADING_COLUMNS}
        shape = (len(self.task_order), len(self.task_names))
        for channel in self._scores:
            columns = [unpack(state["columns"][column_name(channel, task + 1)]) for task in range(shape[1])]
            self._scores[channel] = _Rows(np.column_stack(columns))
        for channel in self._start_scores:
            starts = state["start_scores"].get(channel)
            self._start_scores[channel] = _Rows(
                np.full(shape, np.nan) if starts is None else unpack(starts).reshape(shape)
            )
