"""A run's metrics as text for the terminal."""

import textwrap
from typing import Any

from stabgap_pl.metrics.curves import Measure
from stabgap_pl.metrics.gaps import RECOVERY_PERCENTS
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.report.cells import format_height, format_score
from stabgap_pl.report.table import TERMINAL_WIDTH, Table
from stabgap_pl.storage.escaping import printable

_HEADLINES = (
    ("mean_final_accuracy", "mean_height", "objective", "min_acc"),
    ("mean_lasting_drop", "mean_transient_drop", "mean_sustained_height"),
    ("learning_accuracy", "forgetting", "backward_transfer"),
)


def summary_text(metrics: dict[str, Any], most_gaps: int | None = None) -> str:
    """The gaps (the `most_gaps` highest) and the headline figures of a `metrics.json`."""
    gaps = metrics["gaps"]
    shown = sorted(gaps, key=lambda gap: -gap["height"])[:most_gaps]
    shown.sort(key=lambda gap: (gap["stretch"], gap["task"]))
    lines = []
    if len(shown) < len(gaps):
        lines.append(f"These are the {len(shown)} highest of {len(gaps)} gaps; metrics.json has all.")
    if any(gap["max_spacing"] > 1 for gap in gaps):
        lines.append("A height after >= is a lower bound: some steps were not evaluated.")
    if metrics["adaptive"]:
        lines.append(_estimate_note(metrics))
    if changed := sorted({gap["switch_step"] for gap in gaps if gap["boundary_change"]}):
        steps = ", ".join(map(str, changed[:5])) + ", ..." * bool(changed[5:])
        lines.append(f"The model was changed between tasks (step {steps}); the heights include that boundary_change.")
    if metrics["window"] is not None:
        lines.append(f"Heights cover the first {metrics['window']} steps after each switch.")
    if metrics["tasks_followed"] < metrics["tasks_trained"]:
        lines.append(f"Means are over the {metrics['tasks_followed']} of {metrics['tasks_trained']} tasks followed.")
    tables = [_gap_table(shown, metrics), "", _parts_table(shown, metrics), ""] if gaps else []
    return "\n".join([*tables, *(textwrap.fill(line, TERMINAL_WIDTH) for line in (*lines, *_headlines(metrics)))])


def _estimate_note(metrics: dict[str, Any]) -> str:
    errors, percent = metrics["adaptive"], metrics["measure"]["percent"]
    note = f"The curves are adaptive estimates, from {metrics['forward_share']:.0%} of the forward passes."
    if not errors["checks"]:
        return note
    mean, largest = (format_score(errors[name], percent) for name in ("mean_error", "max_error"))
    return f"{note} In {errors['checks']} checks, they were off by {mean} on average and {largest} at most."


def _gap_table(gaps: list[dict[str, Any]], metrics: dict[str, Any]) -> str:
    percent = metrics["measure"]["percent"]
    extreme = "minimum" if metrics["measure"]["higher_is_better"] else "maximum"
    levels = "/".join(map(str, RECOVERY_PERCENTS))
    headers = ["\nreference", f"\n{extreme}", "\nheight", f"steps to\n{extreme}", f"steps to recover\n{levels}%"]
    rows = [
        [
            format_score(gap["reference"], percent),
            format_score(gap["minimum"], percent),
            format_height(gap, percent),
            str(gap["time_to_min"]),
            "/".join("-" if steps is None else str(steps) for steps in gap["recovery"].values()),
        ]
        for gap in gaps
    ]
    return _by_gap(gaps, metrics, headers, rows)


def _parts_table(gaps: list[dict[str, Any]], metrics: dict[str, Any]) -> str:
    percent = metrics["measure"]["percent"]
    headers = ["lasting\ndrop", "transient\ndrop", "sustained\nheight", "noise\nfloor", "within\nnoise"]
    rows = [
        [
            format_score(gap["lasting_drop"], percent),
            format_height(gap, percent, "transient_drop"),
            format_score(gap["sustained_height"], percent),
            format_score(gap["noise_floor"], percent),
            {True: "yes", False: "no", None: "-"}[gap["within_noise"]],
        ]
        for gap in gaps
    ]
    return _by_gap(gaps, metrics, headers, rows)


def _by_gap(gaps: list[dict[str, Any]], metrics: dict[str, Any], headers: list[str], rows: list[list[str]]) -> str:
    named = [
        [metrics["task_names"][gap["task"] - 1], str(gap["switch_step"]), *row]
        for gap, row in zip(gaps, rows, strict=True)
    ]
    return Table(["\ntask", "switch\nat step", *headers], named).as_text()


def _headlines(metrics: dict[str, Any]) -> list[str]:
    if metrics["status"] != "finished":
        state = "diverged" if metrics["status"] == "diverged" else "is unfinished"
        reason = printable(metrics.get("unfinished_because") or "")
        return [f"The run {state}, so it has no overall scores; only tasks that ended have gaps. {reason}".strip()]
    measure = Measure(**metrics["measure"])
    final, parts, learning = (
        ", ".join(
            f"{RUN_METRICS[name].title(measure)} {format_score(metrics[name], measure.percent)}" for name in names
        )
        for names in _HEADLINES
    )
    return [printable(line) for line in (f"Mean {final}", f"Mean {parts}", f"L{learning[1:]}")]
