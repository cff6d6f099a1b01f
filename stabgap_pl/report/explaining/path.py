"""The reading of the probe `path`."""

import pandas as pd

from stabgap_pl.report.explaining import wording
from stabgap_pl.report.explaining.drawing import draw_runs, finish, panels
from stabgap_pl.report.explaining.subject import ProbedRun, Subject, fall
from stabgap_pl.report.explaining.wording import amount
from stabgap_pl.report.figures import Picture
from stabgap_pl.report.plots.style import PALETTE, score_label


def summary(subject: Subject, probe: str) -> dict[str, list[float]]:
    return {"height on the line": [fall(subject.curves.measure.sign * line) for line in _lines(subject, probe)]}


def picture(subject: Subject, probe: str) -> Picture | None:
    if not (lines := _lines(subject, probe)):
        return None
    measure, is_averaged = subject.curves.measure, subject.runs[0].is_averaged
    figure, (old, new) = panels(subject.task_name, "The new task")
    for ax, is_new in ((old, False), (new, True)):
        tasks = [gap["train_task" if is_new else "task"] for gap in subject.gaps]
        if max(tasks) <= len(subject.curves.task_names):
            trained = [
                _in_training(run, task, subject.gap.stretch) for run, task in zip(subject.runs, tasks, strict=True)
            ]
            draw_runs(ax, [] if is_averaged else trained, "0.55", "Training, by its steps", linewidth=0.7)
            draw_runs(ax, _lines(subject, probe, tasks), PALETTE[is_new], "The straight line", linewidth=1.6)
        finish(ax, score_label(measure), "From the switch (0) to the task's end (1)")

    good = [measure.sign * line for line in lines]
    dips = [float(min(own.iloc[0], own.iloc[-1]) - own.min()) for own in good]
    sentences = [
        f"Along the line, {subject.task_name} is at worst {amount(map(fall, good), measure)} worse than at the switch, "
        f"and {amount(dips, measure)} worse than at the worse of the two ends."
    ]
    if not is_averaged:
        transient, bound = [gap["transient_drop"] for gap in subject.gaps], "at least " * subject.skips_steps
        avoids = [dip < real / 2 for dip, real in zip(dips, transient, strict=True)]
        heights = amount((gap["height"] for gap in subject.gaps), measure)
        sentences.append(f"In training those figures are {bound}{heights} and {bound}{amount(transient, measure)}.")
        otherwise = (
            "the straight line therefore keeps at least half of the passing dip, although another route might not"
        )
        sentences.append(
            wording.verdict(
                subject,
                transient,
                avoids,
                "a route to the same weights therefore exists that avoids most of the passing dip",
                "the skipped steps leave open whether the line does better" if subject.skips_steps else otherwise,
            )
        )
    caption = f"The line has {len(lines[0])} points, and is known only once the task has ended. "
    return Picture(
        probe,
        "Was the dip avoidable?",
        caption + wording.samples(subject, probe),
        figure,
        " ".join(filter(None, sentences)),
    )


def _lines(subject: Subject, probe: str, tasks: list[int] | None = None) -> list[pd.Series[float]]:
    """Empty unless each run has a line with a score at every point."""
    tasks = tasks or [subject.gap.task] * len(subject.runs)
    found = [run.rows(probe, subject.gap.stretch, task) for run, task in zip(subject.runs, tasks, strict=True)]
    is_whole = all(len(rows) and rows["score"].notna().all() for rows in found)
    return [rows.set_index("position")["score"] for rows in found] if is_whole else []


def _in_training(run: ProbedRun, task: int, stretch: int) -> pd.Series[float]:
    start, end = run.curves.start_of(stretch), run.curves.end_of(stretch)
    steps, scores = run.curves.between(task, start, end)
    return pd.Series(scores, (steps - start) / (end - start))
