"""The reading of the probe `sharpness`."""

import re

import pandas as pd

from stabgap_pl.report.explaining import wording
from stabgap_pl.report.explaining.drawing import draw_runs, finish, panels
from stabgap_pl.report.explaining.subject import ProbedRun, Subject, lowest_step
from stabgap_pl.report.explaining.wording import spread, spread_of_any_size
from stabgap_pl.report.figures import Picture
from stabgap_pl.report.plots.style import PALETTE, mark_switches

LIMIT = 2
_PLAIN_SGD = {"model.optimizer.class_path": "torch.optim.SGD", "data.replay": "joint"}
_CHANGES_THE_UPDATE = (
    *("model.optimizer.init_args.momentum", "model.method", "data.replay_ratio", "eval.predict_fn"),
    *("trainer.gradient_clip_val", "trainer.callbacks"),
)


def summary(subject: Subject, probe: str) -> dict[str, list[float]]:
    products = _products(subject, probe)
    return {"LR x sharpness at the switch": [own[0] for own in products] if all(0 in own for own in products) else []}


def picture(subject: Subject, probe: str) -> Picture | None:
    sharpness, products = subject.column(probe, "sharpness", of_task=False), _products(subject, probe)
    if not sharpness:
        return None
    figure, (alone, whole, near) = panels("Sharpness", "LR x sharpness", "The same after this switch")
    for ax, column in ((alone, "sharpness"), (whole, "lr_times_sharpness")):
        tables = (run.tables[probe] for run in subject.runs)  # a switch has two rows, which must stay apart
        curves = [rows[column].set_axis(rows["step"] + 1e-4 * rows["stretch"]).dropna() for rows in tables]
        draw_runs(ax, curves, PALETTE[0], "")
        mark_switches(ax, subject.curves.switches)
        finish(ax, "Top eigenvalue" if ax is alone else "", "Step")
    draw_runs(near, products, PALETTE[0], "LR x sharpness")
    for number, gap in enumerate(subject.gaps):
        near.axvline(gap["time_to_min"], color=PALETTE[1], linewidth=0.8, label="_" * number + "The gap's lowest point")
    is_in_sight = _has_the_limit(subject, probe) or any(own.max() > LIMIT / 2 for own in products)
    for ax in (whole, near) if is_in_sight else ():
        ax.axhline(LIMIT, color="k", linestyle=":", label="Plain SGD's limit")
    for ax in (alone, whole, near):
        ax.set_ylim(bottom=0)
    finish(near, "")

    sentences = _at_the_switch(subject, probe, sharpness)
    sentences += (
        _beside_the_limit(subject, probe, products) if products else ["The loop gave no LR; pass lr= to step()."]
    )
    caption = (
        "Sharpness is the top eigenvalue of the Hessian of the mean loss of the tasks so far, which is what replay "
    )
    caption += (
        f"trains. {wording.loss(subject, probe)} {wording.samples(subject, probe)} Fewer samples give higher values."
    )
    return Picture(probe, "Is a fall the switch, or an LR too large?", caption, figure, " ".join(sentences))


def _products(subject: Subject, probe: str) -> list[pd.Series[float]]:
    """At the switch itself, with the LR of the update that follows."""
    found = []
    for run, rows in zip(subject.runs, subject.rows(probe, of_task=False), strict=False):
        first_lr = _lrs(run, subject.gap.stretch).get(1, rows["lr"].get(1))
        found.append((rows["sharpness"] * rows["lr"].where(rows.index > 0, first_lr).astype(float)).dropna())
    return found if all(map(len, found)) else []


def _lrs(run: ProbedRun, stretch: int) -> pd.Series[float]:
    """By the steps since the switch."""
    curves = run.curves
    lrs = pd.Series(curves.lr, curves.steps - curves.start_of(stretch)).dropna()
    return lrs.loc[1 : curves.end_of(stretch) - curves.start_of(stretch) if stretch <= len(curves.task_ends) else None]


def _at_the_switch(subject: Subject, probe: str, sharpness: list[pd.Series[float]]) -> list[str]:
    before = [run.rows(probe, subject.gap.stretch - 1) for run in subject.runs]
    new = subject.column(probe, "new_task_sharpness", of_task=False)
    text = f"At the switch the sharpness is {spread_of_any_size(own.iloc[0] for own in sharpness)}"
    is_new = all(
        gap["train_task"] not in run.curves.order[: subject.gap.stretch - 1]
        for run, gap in zip(subject.runs, subject.gaps, strict=True)
    )
    if new and is_new and all(len(rows) and pd.notna(rows["sharpness"].iloc[-1]) for rows in before):
        text += f", against {spread_of_any_size(rows['sharpness'].iloc[-1] for rows in before)} without the new task"
    return [text + (f"; the new task's own is {spread_of_any_size(own.iloc[0] for own in new)}." if new else ".")]


def _beside_the_limit(subject: Subject, probe: str, products: list[pd.Series[float]]) -> list[str]:
    sentences = []
    if all(0 in own for own in products):
        sentences.append(f"The first update's LR times the first figure is {spread((own[0] for own in products), 2)}.")
        if _has_the_limit(subject, probe):
            above = (own[0] > LIMIT for own in products)
            sentences.append(
                wording.either(above, "that update is past SGD's limit of 2", "that update is within SGD's limit of 2")
            )
    sentences.append(
        f"The highest product in the task is {spread((own.max() for own in products), 2)}, "
        f"{wording.steps(lowest_step(-own) for own in products)} after the switch."
    )
    if not subject.runs[0].is_averaged:
        sentences.append(_at_the_lowest_point(subject, products))
    if not _has_the_limit(subject, probe):
        sentences.append(
            "The limit of 2 holds only for plain SGD on this very loss, which this run is not known to use."
        )
    return sentences


def _at_the_lowest_point(subject: Subject, products: list[pd.Series[float]]) -> str:
    lowest = [gap["time_to_min"] for gap in subject.gaps]
    lrs, text = [_lrs(run, subject.gap.stretch) for run in subject.runs], ""
    if all(at in own and own.nunique() > 1 for at, own in zip(lowest, lrs, strict=True)):
        shares = (100 * own[at] / own.max() for at, own in zip(lowest, lrs, strict=True))
        text = f", at {spread(shares, 0)}% of the task's highest LR"
    nearest = [min(own.index, key=lambda step: abs(step - at)) for at, own in zip(lowest, products, strict=True)]
    return (
        f"The curve is lowest {wording.steps(lowest)} after the switch{text}. At the nearest probed step, "
        f"{wording.steps(abs(step - at) for step, at in zip(nearest, lowest, strict=True))} away, the product is "
        f"{spread((own[step] for step, own in zip(nearest, products, strict=True)), 2)}."
    )


def _has_the_limit(subject: Subject, probe: str) -> bool:
    """Whether plain SGD trains the measured loss: equal shares of all tasks so far. Only `fit`'s config says."""
    setting, described = subject.runs[0].run.metrics.get("setting") or {}, subject.probes[probe]
    return (
        _PLAIN_SGD.items() <= setting.items()
        and not any(value and key.startswith(_CHANGES_THE_UPDATE) for key, value in setting.items())
        and not re.search("cycle_momentum': True", str(setting))
        and not described["own_loss"]
    )
