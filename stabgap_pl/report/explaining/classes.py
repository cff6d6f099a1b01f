"""The reading of the probe `classes`."""

from collections import Counter
from statistics import fmean
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from stabgap_pl.report.explaining import wording
from stabgap_pl.report.explaining.drawing import draw_runs, finish, panels
from stabgap_pl.report.explaining.subject import Subject, fall, lowest_step
from stabgap_pl.report.explaining.wording import spread
from stabgap_pl.report.figures import Picture
from stabgap_pl.report.plots.style import PALETTE

_MOST_CLASSES, _MOST_FLIPS = 5, 8


def summary(subject: Subject, probe: str) -> dict[str, list[float]]:
    return {"masked height": [*map(fall, subject.column(probe, "masked_accuracy"))]}


def picture(subject: Subject, probe: str) -> Picture | None:
    plain, masked = (subject.column(probe, name) for name in ("accuracy", "masked_accuracy"))
    if not plain:
        return None
    by_class = [rows.pivot(columns="label", values="accuracy") for rows in subject.rows(f"{probe}.by_class")]
    losses: list[Any] = [own.iloc[0] - own.xs(lowest_step(curve)) for own, curve in zip(by_class, plain, strict=True)]
    flips = [run.rows(f"{probe}.flips", subject.gap.stretch, subject.gap.task) for run in subject.runs]
    can_mask = bool(masked) and any((rows["classes"] < rows["logits"]).any() for rows in subject.rows(probe))

    figure, (whole, each, pairs) = panels(subject.task_name, "The classes that lose most", "Flips at the lowest point")
    draw_runs(whole, plain, PALETTE[0], "As scored")
    draw_runs(whole, masked if can_mask else [], PALETTE[1], "Masked to its classes", linestyle="--")
    finish(whole, "Accuracy (%)")
    worst = pd.concat(losses, axis=1).mean(axis=1).nlargest(_MOST_CLASSES).index
    for label, colour in zip(worst, PALETTE, strict=False):
        draw_runs(each, [own[label] for own in by_class if label in own], colour, f"Class {label}")
    finish(each, "Accuracy (%)")
    _draw_flips(pairs, flips)

    sentences = [_who_loses(subject, plain, losses), _where_they_go(flips, by_class)]
    if can_mask:
        sentences += _when_masked(subject, plain, masked)
    elif masked:
        sentences.append("Only the task's own classes compete as it is, so masking the logits changes nothing.")
    caption = (
        f"A sample flips if it is right at the switch and wrong at the lowest point. {wording.samples(subject, probe)}"
    )
    return Picture(probe, "Who suffers?", caption, figure, " ".join(filter(None, sentences)))


def _who_loses(subject: Subject, curves: list[pd.Series[float]], losses: list[pd.Series[float]]) -> str:
    if not any(map(fall, curves)):
        return f"At the probed steps, {subject.task_name} never falls below its accuracy at the switch."
    worst = {own.idxmax() for own in losses}
    who = (
        f"class {worst.pop()} loses most," if len(worst) == 1 else "the worst class, which differs between runs, loses"
    )
    return (
        f"The accuracy of {subject.task_name} falls by {wording.fall_of(subject, map(fall, curves))} points, and is "
        f"lowest {wording.steps(map(lowest_step, curves))} after the switch. There {who} "
        f"{spread(own.max() for own in losses)} points, and the median class {spread(own.median() for own in losses)}."
    )


def _where_they_go(flips: list[pd.DataFrame], by_class: list[pd.DataFrame]) -> str:
    if not all(map(len, flips)):
        return ""
    (label, answer), count = _pairs(flips).most_common(1)[0]
    outside = [100 * (~rows["answer"].isin(own.columns)).mean() for rows, own in zip(flips, by_class, strict=True)]
    leaving = f", and {spread(outside, 0)}% of them go to a class outside the task" if any(outside) else ""
    return (
        f"By then {spread(map(len, flips), 0)} samples have flipped{leaving}. The commonest flip is from {label} to "
        f"{answer}, with {count / sum(map(len, flips)):.0%} of them."
    )


def _when_masked(subject: Subject, plain: list[pd.Series[float]], masked: list[pd.Series[float]]) -> list[str]:
    return [
        f"With the logits masked to the task's classes, the height is {spread(map(fall, masked))} points.",
        wording.verdict(
            subject,
            map(fall, plain),
            (fall(within) < fall(whole) / 2 for within, whole in zip(masked, plain, strict=True)),
            "most of the gap is therefore confusion with other tasks' classes",
            "at least half of the height therefore remains among the task's own classes",
        ),
    ]


def _pairs(flips: list[pd.DataFrame]) -> Counter[tuple[int, int]]:
    return Counter(pair for rows in flips if len(rows) for pair in zip(rows["label"], rows["answer"], strict=True))


def _draw_flips(ax: Axes, flips: list[pd.DataFrame]) -> None:
    commonest, each = [pair for pair, _ in _pairs(flips).most_common(_MOST_FLIPS)], [_pairs([rows]) for rows in flips]
    names = [f"{label} to {answer}" for label, answer in commonest]
    ax.barh(names, [fmean(own[pair] for own in each) for pair in commonest], color=PALETTE[5], height=0.7)
    for own in each if each[1:] else ():
        ax.plot([own[pair] for pair in commonest], names, ".", color="0.2", markersize=3)
    ax.set(xlabel="Samples", ylabel="Label and answer", ylim=(max(len(names), 4) - 0.5, -0.5))
    ax.grid(False)
