"""The reading of the probe `head`."""

import pandas as pd

from stabgap_pl.report.explaining import wording
from stabgap_pl.report.explaining.drawing import draw_runs, finish, panels
from stabgap_pl.report.explaining.subject import Subject, fall, lowest_step
from stabgap_pl.report.explaining.wording import spread
from stabgap_pl.report.figures import Picture
from stabgap_pl.report.plots.style import PALETTE

_COLUMNS = ("head_accuracy", "class_mean_accuracy", "class_mean_accuracy_in_task")


def summary(subject: Subject, probe: str) -> dict[str, list[float]]:
    return {"height by class means": [*map(fall, _rivals(subject, probe))]}


def picture(subject: Subject, probe: str) -> Picture | None:
    head, means, in_task = (subject.column(probe, name) for name in _COLUMNS)
    if not head:
        return None
    figure, (levels, changes) = panels(subject.task_name, "Its change since the switch")
    names = ("The head", "Class means", "Its own class means only")
    for curves, name, colour, dashes in zip((head, means, in_task), names, PALETTE, ("-", "--", ":"), strict=False):
        draw_runs(levels, curves, colour, name, linestyle=dashes)
        draw_runs(changes, [curve - curve.iloc[0] for curve in curves], colour, "", linestyle=dashes)
    finish(levels, "Accuracy (%)")
    finish(changes, "Points")

    rivals = _rivals(subject, probe)
    at_lowest = [other[lowest_step(own)] for own, other in zip(head, rivals, strict=True)]
    is_the_head = (
        fall(other) < fall(own) / 2 < there - own.min()
        for own, other, there in zip(head, rivals, at_lowest, strict=True)
    )
    sentences = [
        "The model is told its task, so only that task's class means compete." * _knows_task(subject, probe),
        f"The head starts at {spread(own.iloc[0] for own in head)}% and falls by "
        f"{wording.fall_of(subject, map(fall, head))} points. The class means start at "
        f"{spread(own.iloc[0] for own in rivals)}% and fall by {spread(map(fall, rivals))}. Where the head is "
        f"lowest, at {spread(own.min() for own in head)}%, they score {spread(at_lowest)}%.",
        wording.verdict(
            subject,
            map(fall, head),
            is_the_head,
            "the features therefore still hold more than half of what was lost, but the head no longer fits them",
            "this does not show that a better head would avoid most of the fall",
        ),
    ]
    caption = (
        f"The features are the {subject.rows(probe)[0]['features'].iloc[0]}. Each task so far has a mean for each "
        f"of its classes, made anew at every step from the other samples. So a poor fit does not say which has "
        f"moved: the head, or the features, as BatchNorm's statistics make them. {wording.samples(subject, probe)}"
    )
    return Picture(probe, "Is it the head or the features?", caption, figure, " ".join(filter(None, sentences)))


def _knows_task(subject: Subject, probe: str) -> bool:
    return any("knows_task" in rows and rows["knows_task"].any() for rows in subject.rows(probe))


def _rivals(subject: Subject, probe: str) -> list[pd.Series[float]]:
    """The class means that know as much as the head does."""
    return subject.column(probe, _COLUMNS[2] if _knows_task(subject, probe) else _COLUMNS[1])
