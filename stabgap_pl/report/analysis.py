"""The metrics of loaded curves, with an account of which rows they rest on."""

from typing import Any

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Curves, MissingRowError, default_task_names
from stabgap_pl.metrics.summary import Window, remeasure
from stabgap_pl.report.cells import format_score
from stabgap_pl.storage.escaping import printable
from stabgap_pl.storage.files import RAW
from stabgap_pl.storage.importers.loading import Loaded
from stabgap_pl.storage.importers.saving import digest
from stabgap_pl.storage.runs import describe_run
from stabgap_pl.storage.schemas import Setting

_MOST_REFERENCE_ROWS = 10


def measure(loaded: Loaded, window: Window, smoothing: float | None) -> tuple[Curves, dict[str, Any]]:
    """The curves measured, smoothed if `smoothing` is given, and metrics in the shape of metrics.json."""
    try:
        curves, metrics = remeasure(loaded.curves, loaded.status == "finished", loaded.stored, window, smoothing)
    except MissingRowError as error:
        offset = f" The source's steps were shifted by {loaded.step_offset:+}." if loaded.step_offset else ""
        raise InputError(f"{error}{offset} Check --switches and --step-offset.") from error
    description = describe_run(curves, loaded.stored.get("run_id"), loaded.status)
    is_as_stored = description.items() <= loaded.stored.items() and window is None and smoothing is None
    kept = {key: value for key, value in loaded.stored.items() if is_as_stored or key != "other_metrics"}
    return curves, description | {"environment": None} | kept | description | _how_exact(loaded) | metrics


def to_save(loaded: Loaded, window: Window, setting: Setting | None, seed: int | None) -> dict[str, Any]:
    """The metrics.json of the curves as they were loaded, which are never smoothed."""
    _, metrics = measure(loaded, window, None)
    is_whole_run = loaded.columns == list(default_task_names(len(loaded.stored.get("task_names", ()))))
    if not (is_whole_run and _description(loaded).items() <= loaded.stored.items()):
        metrics["run_id"] = digest(loaded.curves)
    if loaded.stored and loaded.columns[0].startswith(f"{RAW}_"):
        metrics["averaging"] = None
    return metrics | {
        "setting": metrics.get("setting") if setting is None else setting,
        "run_seed": metrics.get("run_seed") if seed is None else seed,
        "other_metrics": {},  # their curves are not saved
    }


def account(loaded: Loaded, metrics: dict[str, Any]) -> list[str]:
    """How the source was read, for the user to check."""
    curves, offset = loaded.curves, loaded.step_offset
    numbering = "its steps count updates" if offset == 0 else f"updates = its step {offset:+}"
    lines = [f"Columns: {', '.join(loaded.columns)} ({numbering}).", *loaded.notes]
    first_tasks = {gap["switch_step"]: gap["task"] for gap in reversed(metrics["gaps"])}
    switches = sorted(first_tasks)
    for switch in switches[:_MOST_REFERENCE_ROWS]:
        value = format_score(curves.at(first_tasks[switch], switch), curves.measure.percent)
        step = loaded.logged_steps.get(switch, switch - offset)
        lines.append(f"Reference for the switch at {switch}: the row of step {step}, with {value} first.")
    if not loaded.stored and (suspect := next((step for step in switches if _falls_into(curves, step)), None)):
        lines.append(
            f"Warning: the curve drops one step before the switch at {suspect}, so the reference may be taken after "
            f"the first update of the new task. If so, pass --step-offset {offset + 1}."
        )
    return [printable(line) for line in lines]


def _how_exact(loaded: Loaded) -> dict[str, Any]:
    """A log does not have the errors that its run measured."""
    if not loaded.curves.is_estimate:
        return {"forward_share": 1.0, "adaptive": None}
    unknown = {"checks": 0, "mean_error": None, "max_error": None}
    return {"forward_share": loaded.forward_share, "adaptive": loaded.stored.get("adaptive") or unknown}


def _description(loaded: Loaded) -> dict[str, Any]:
    return describe_run(loaded.curves, loaded.stored.get("run_id"), loaded.status)


def _falls_into(curves: Curves, switch: int) -> bool:
    """Whether task 1's last step before the switch is a far larger fall than any other just before."""
    steps, values = curves.between(1, switch - 10, switch)
    if len(steps) < 3 or steps[-2] != switch - 1:
        return False
    falls = curves.measure.sign * (values[:-1] - values[1:])
    return bool(falls[-1] > 2 * abs(falls[:-1]).max())
