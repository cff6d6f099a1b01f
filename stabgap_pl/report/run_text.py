"""A run's metrics as text for the terminal."""

from typing import Any

from stabgap_pl.metrics.gaps import RECOVERY_PERCENTS
from stabgap_pl.report.cells import format_height, format_score
from stabgap_pl.report.table import Table
from stabgap_pl.storage.escaping import printable


def summary_text(metrics: dict[str, Any], most_gaps: int | None = None) -> str:
    """The gaps (the `most_gaps` highest) and the headline figures of a `metrics.json`."""
    gaps = metrics["gaps"]
    shown = sorted(gaps, key=lambda gap: -gap["height"])[:most_gaps]
    shown.sort(key=lambda gap: (gap["stretch"], gap["task"]))
    lines = [_gap_table(shown, metrics), ""] if gaps else []
    if len(shown) < len(gaps):
        lines.append(f"These are the {len(shown)} highest of {len(gaps)} gaps; metrics.json has all.")
    if any(gap["max_spacing"] > 1 for gap in gaps):
        lines.append("A height after >= is a lower bound: some steps were not evaluated.")
    if changed := sorted({gap["switch_step"] for gap in gaps if gap["boundary_change"]}):
        steps = ", ".join(map(str, changed[:5])) + ", ..." * bool(changed[5:])
        lines.append(f"The model was changed between tasks (step {steps}); the heights include that boundary_change.")
    if metrics["window"] is not None:
        lines.append(f"Heights cover the first {metrics['window']} steps after each switch.")
    if metrics["tasks_followed"] < metrics["tasks_trained"]:
        lines.append(f"Means are over the {metrics['tasks_followed']} of {metrics['tasks_trained']} tasks followed.")
    return "\n".join([*lines, _headline(metrics)])


def _gap_table(gaps: list[dict[str, Any]], metrics: dict[str, Any]) -> str:
    percent = metrics["measure"]["percent"]
    extreme = "minimum" if metrics["measure"]["higher_is_better"] else "maximum"
    levels = "/".join(map(str, RECOVERY_PERCENTS))
    headers = ["\ntask", "switch\nat step", "\nreference", f"\n{extreme}", "\nheight", f"steps to\n{extreme}"]
    rows = [
        [
            metrics["task_names"][gap["task"] - 1],
            str(gap["switch_step"]),
            format_score(gap["reference"], percent),
            format_score(gap["minimum"], percent),
            format_height(gap, percent),
            str(gap["time_to_min"]),
            "/".join("-" if steps is None else str(steps) for steps in gap["recovery"].values()),
        ]
        for gap in gaps
    ]
    return Table([*headers, f"steps to recover\n{levels}%"], rows).as_text()


def _headline(metrics: dict[str, Any]) -> str:
    if metrics["status"] != "finished":
        state = "diverged" if metrics["status"] == "diverged" else "is unfinished"
        reason = printable(metrics.get("unfinished_because") or "")
        return f"The run {state}, so it has no overall scores; only tasks that ended have gaps. {reason}".strip()
    labels = {
        "mean_final_accuracy": f"Mean final {printable(metrics['measure']['name'])}",
        "mean_height": "mean height",
        "objective": "objective",
        "min_acc": "min_acc",
    }
    percent = metrics["measure"]["percent"]
    return ", ".join(f"{label} {format_score(metrics[key], percent)}" for key, label in labels.items())
