"""The reading of the probe `gradients`."""

import pandas as pd

from stabgap_pl.report.explaining import wording
from stabgap_pl.report.explaining.drawing import draw_runs, finish, panels
from stabgap_pl.report.explaining.subject import Subject
from stabgap_pl.report.explaining.wording import spread, spread_of_any_size
from stabgap_pl.report.figures import Picture
from stabgap_pl.report.plots.style import PALETTE

_MOST_LAYERS = 5


def summary(subject: Subject, probe: str) -> dict[str, list[float]]:
    rows = _at_the_switch(subject, probe)
    return {
        "new over old gradient": [row["new_norm"] / row["old_norm"] for row in rows],
        "cosine": [row["cosine"] for row in rows],
    }


def picture(subject: Subject, probe: str) -> Picture | None:
    old, new, cosine = (subject.column(probe, name, of_task=False) for name in ("old_norm", "new_norm", "cosine"))
    if not old:
        return None
    sizes = [_relative_updates(rows) for rows in subject.rows(f"{probe}.layers", of_task=False)]
    sizes = sizes if all(len(own) for own in sizes) else []

    figure, (norms, angle, updates) = panels("The size of the gradients", "Their cosine", "The layers that move most")
    draw_runs(norms, old, PALETTE[0], "Old tasks")
    draw_runs(norms, new, PALETTE[1], "New task")
    norms.set_ylim(bottom=0)
    finish(norms, "Norm")
    draw_runs(angle, cosine, PALETTE[6], "Cosine")
    angle.set_ylim(-1, 1)
    finish(angle, "Cosine")
    peaks = pd.concat([own.max() for own in sizes], axis=1).mean(axis=1) if sizes else pd.Series(dtype=float)
    for layer, colour in zip(peaks.nlargest(_MOST_LAYERS).index, PALETTE[2:], strict=False):
        draw_runs(updates, [own[layer] for own in sizes if layer in own], colour, f" {layer}")
    updates.set_ylim(bottom=0)
    finish(updates, "Update (% of the layer's norm)")

    sentences = [*_balance(subject, probe), *_first_update(sizes)]
    caption = (
        f"{wording.loss(subject, probe)} {wording.samples(subject, probe)} On replayed samples that the model has "
    )
    caption += "learned by heart, the old gradient may be smaller."
    return Picture(probe, "Does the old loss push back at the switch?", caption, figure, " ".join(sentences))


def _at_the_switch(subject: Subject, probe: str) -> list[pd.Series[float]]:
    rows = [own.iloc[0] for own in subject.rows(probe, of_task=False)]
    return rows if all(row.name == 0 and pd.notna(row["cosine"]) for row in rows) else []


def _balance(subject: Subject, probe: str) -> list[str]:
    if not (first := _at_the_switch(subject, probe)):
        return ["The two gradients cannot be compared at the switch, since one of them is zero or unknown."]
    rows = subject.rows(probe, of_task=False)
    caught_up = [own.index[own["old_norm"] >= own["new_norm"] / 2] for own in rows]
    sentences = [
        f"At the switch, the new task's gradient is {spread(row['new_norm'] / row['old_norm'] for row in first)} times "
        f"as large as the old tasks', and their cosine is {spread((row['cosine'] for row in first), 2)}.",
        wording.either(
            (row["old_norm"] < row["new_norm"] / 2 for row in first),
            "at first, the old loss could therefore push back with less than half of the new one's force",
            "the old gradient is therefore at least half as large as the new one from the start",
        ),
    ]
    if all(len(found) and found[0] for found in caught_up):
        sentences.append(
            f"The old gradient has caught up to half after {wording.steps(found[0] for found in caught_up)}."
        )
    return [*sentences, f"The lowest cosine is {spread((own['cosine'].min() for own in rows), 2)}."]


def _relative_updates(rows: pd.DataFrame) -> pd.DataFrame:
    sized = rows[rows["weight_norm"] > 0].astype({"layer": str})
    return sized.assign(share=100 * sized["update_norm"] / sized["weight_norm"]).pivot(columns="layer", values="share")


def _first_update(sizes: list[pd.DataFrame]) -> list[str]:
    if not sizes or any(own.index[0] != 1 or not own.iloc[0].any() for own in sizes):
        return []
    layers = {own.iloc[0].idxmax() for own in sizes}
    layer = f"the layer {layers.pop()}" if len(layers) == 1 else "the layer that moves most"
    share = spread_of_any_size(own.iloc[0].max() for own in sizes)
    return [f"The first update moves {layer} by {share}% of its norm, and no other layer by more."]
