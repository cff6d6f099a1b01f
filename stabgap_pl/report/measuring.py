"""Bringing runs to one metric and one rule of measuring, so that they can share a table."""

from collections import Counter

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Measure
from stabgap_pl.metrics.summary import THESIS_SMOOTHING, Window, check_settings, remeasure
from stabgap_pl.report.collect import Collection
from stabgap_pl.report.groups import Run


def choose_metric(found: Collection, name: str | None) -> Measure:
    """Keep the runs that have the metric `name`; by default, the main one of most runs. The others become strays."""
    runs = [run for group in found.groups for run in group.runs if run.metrics]
    main = Counter(run.measure for run in runs if run.status == "finished") or Counter(run.measure for run in runs)
    everywhere = Counter(measure for run in runs for measure in _channels(run))
    wanted = main if name is None else Counter({one: n for one, n in everywhere.items() if one.name == name})
    if not wanted and name is not None:
        raise InputError(
            f"No run has the metric {name!r}; there are {', '.join(sorted({m.name for m in everywhere}))}."
        )
    measure = max(wanted, key=wanted.__getitem__, default=Measure())
    for run in runs:
        if (channel := _channels(run).get(measure)) is None:
            own = run.measure.name
            remedy = "in another unit or direction" if own == measure.name else f"which `--metric {own}` reports"
            run.leave_out("of another metric", f"It measures {own}, {remedy}.")
        elif channel:
            shared = {key: value for key, value in run.metrics.items() if key != "gaps"}
            run.channel, run.metrics = channel, shared | run.metrics["other_metrics"][channel]
            if run.status == "finished" and (reason := run.metrics.get("unfinished_because")):
                run.leave_out("unfinished", reason)
    for group in found.groups:
        found.strays += [run for run in group.runs if run.status == "of another metric"]
        group.runs = [run for run in group.runs if run.status != "of another metric"]
    found.groups = [group for group in found.groups if group.runs]
    return measure


def measure_alike(found: Collection, runs: list[Run], window: Window, smoothing: float | None) -> int | None:
    """Measure anew those whose stored results are missing or follow another rule. Returns the window."""
    check_settings(None if window == "all" else window, 1 if smoothing is None else smoothing)
    windows, weights = ({run.metrics.get(key) for run in runs} for key in ("window", "smoothing"))
    if window is None and len(windows) > 1:
        found.notes.append("The runs were stored with different windows, so all are measured over the whole task.")
    steps = None if window == "all" else window or (windows.pop() if len(windows) == 1 else None)
    common = {"window": steps, "smoothing": (len(weights) == 1 and weights.pop()) or THESIS_SMOOTHING}
    for run in runs:
        if smoothing is not None or "gaps" not in run.metrics or not common.items() <= run.metrics.items():
            try:
                run.metrics |= remeasure(run.curves(), run.status == "finished", common, None, smoothing)[1]
            except InputError as error:
                run.leave_out("unreadable", str(error))
    return steps


def _channels(run: Run) -> dict[Measure, str]:
    others = run.metrics.get("other_metrics", {})
    return {Measure(**results["measure"]): channel for channel, results in others.items()} | {run.measure: ""}
