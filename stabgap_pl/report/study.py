"""The settings of a report, measured by one rule, and the choice of those to show."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, zip_longest

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.registry import DEFAULT_RANKING, RUN_METRICS
from stabgap_pl.metrics.summary import Window
from stabgap_pl.report.collect import Collection
from stabgap_pl.report.grouping import REPEAT_KEY
from stabgap_pl.report.groups import Group, can_rank, full_names, ranked
from stabgap_pl.report.labels import find_by_label
from stabgap_pl.report.mean_curves import MeanCurves
from stabgap_pl.report.measuring import choose_metric, measure_alike
from stabgap_pl.storage.identity import with_setting


@dataclass(frozen=True)
class Choices:
    """The options of `stabgap report`. `labels` has a part of a setting's label, and the label to use instead."""

    rank_by: str | None = None
    window: Window = None
    smoothing: float | None = None
    top: int = 15
    metric: str | None = None
    baseline: str | None = None
    labels: Sequence[Sequence[str]] = ()
    task: int | None = None
    switch: int | None = None
    span: int | None = None
    width: float | None = None


class Study:
    """
    Attributes:
        names: Each setting's label in this report.
        shown: The `top` best settings of each sweep and the baseline, in their sweep's order.
        drawn: At most `top` of those, from all sweeps alike.
    """

    def __init__(self, found: Collection, choices: Choices) -> None:
        self.choices, self.notes = choices, found.notes
        self.measure = choose_metric(found, choices.metric)
        self.groups, self.runs = found.groups, found.runs
        finished = [run for group in self.groups for run in group.finished]
        self.window = measure_alike(found, finished, choices.window, choices.smoothing)
        self.rank_by = self._ranking(choices.rank_by, found.rank_by)
        self.sources: dict[str, list[Group]] = defaultdict(list)
        for group in self.groups:
            self.sources[group.source + group.stage_suffix].append(group)
        self.names = self._first_names = full_names(self.groups)
        self._rename(choices.labels)
        named = [self._find("--baseline", choices.baseline)] if choices.baseline is not None else []
        if named and not named[0].finished:
            raise InputError(f"--baseline {self.names[named[0]]} has no finished run.")
        best = [ranked(members, self.rank_by)[: choices.top] for members in self.sources.values()]
        in_turn = [*named, *(group for place in zip_longest(*best) for group in place if group and group not in named)]
        self.shown = self._in_order(in_turn)
        self.drawn = self._in_order([group for group in in_turn if group.finished][: choices.top])
        # Not the best: a setting chosen for its luck would make the others look worse than they are.
        comparable = [group for group in self.drawn if len(group.finished) > 1] or self.drawn
        self.baseline = next(iter(named or comparable), None)
        self._note_what_differs()

    @cached_property
    def stretches(self) -> list[int]:
        """Those that begin with a switch at which a shown setting has a gap."""
        runs = (run for group in self.shown for run in group.finished)
        return sorted({gap["stretch"] for run in runs for gap in run.metrics["gaps"]})

    @cached_property
    def means(self) -> dict[Group, MeanCurves]:
        """Setting by setting, so that only one's curves are in memory at a time."""
        smoothing, means = self.choices.smoothing, {}
        for group in (group for group in self.shown if group.finished):
            curves = [run.curves().smoothed(smoothing) if smoothing else run.curves() for run in group.finished]
            means[group] = MeanCurves.of(curves, self.choices.task)
        return means

    @cached_property
    def evaluations(self) -> dict[Group, str]:
        """How each shown setting was scored, in the respects in which they differ."""
        found = {group: _evaluation(group, means) for group, means in self.means.items()}
        differs = [len({*alike} - {""}) > 1 for alike in zip(*found.values(), strict=True)]
        return {group: ", ".join(filter(None, compress(found.get(group, ()), differs))) for group in self.shown}

    def _ranking(self, given: str | None, of_sweep: str | None) -> str:
        if given is None:
            usual = (of_sweep or DEFAULT_RANKING, DEFAULT_RANKING)
            return next((name for name in usual if can_rank(self.groups, name)), "mean_final_accuracy")
        if given not in RUN_METRICS:
            raise InputError(f"--rank-by is {given!r}; the metrics are {', '.join(RUN_METRICS)}.")
        if not can_rank(self.groups, given):
            raise InputError(f"--rank-by is {given}, which no setting has in all its runs.")
        return given

    def _rename(self, labels: Sequence[Sequence[str]]) -> None:
        self.names = self.names | {self._find("--label", part): name for part, name in labels}
        for _, name in labels:
            if [*self.names.values()].count(name) != 1:
                raise InputError(f"--label must give each setting a name of its own, which {name!r} is not.")

    def _find(self, option: str, text: str) -> Group:
        return find_by_label(option, text, self.names, self._first_names)

    def _in_order(self, chosen: list[Group]) -> list[Group]:
        wanted = set(chosen)
        return [group for group in self.groups if group in wanted]

    def _note_what_differs(self) -> None:
        plain = (group for group in self.groups if group.stage == "runs")
        if any(REPEAT_KEY in group.values.keys() - group.runs[0].metrics["setting"].keys() for group in plain):
            self.notes.append(
                "Some runs have the setting and seed of an earlier one, but other curves. They are kept apart as "
                "repeats. Give each run its own run_seed, and put what differs into its setting."
            )
        if sum(group.stage == "runs" and not group.runs[0].metrics["setting"] for group in self.groups) > 1 and all(
            len(group.runs) == 1 for group in self.groups
        ):
            self.notes.append("Runs without a setting stand alone. --group-by parent makes a folder's runs its seeds.")
        environments = [run.metrics.get("environment") or {} for group in self.groups for run in group.finished]
        for key in ("device", "processes", "torch"):
            if len(found := sorted({str(one[key]) for one in environments if key in one})) > 1:
                self.notes.append(f"The runs differ in {key} ({', '.join(found)}), and so in rounding.")


def _evaluation(group: Group, means: MeanCurves) -> tuple[str, str, str]:
    tasks, stride = group.finished[0].metrics["tasks_followed"], means.strides[1]
    steps = ("every step" if stride == 1 else f"steps up to {stride} apart") + ", adaptively" * group.is_estimate
    return f"{tasks} task{'s' * (tasks > 1)}", _samples(group), steps if tasks > 1 else ""


def _samples(group: Group) -> str:
    metrics = with_setting(group.finished[0].folder, group.finished[0].metrics)
    setting = metrics.get("setting") or {}
    stored = {key: setting.get(f"eval.{key}") for key in ("num_samples", "resample")}
    sampling = stored if "eval.resample" in setting else metrics.get("sampling")
    if not sampling:
        return ""
    samples = "held-out samples" if setting.get("data.holdout") else "samples"
    if sampling["num_samples"] is None:
        return f"all {samples}"
    return f"up to {sampling['num_samples']} {samples}, {'resampled' if sampling['resample'] else 'fixed'}"
