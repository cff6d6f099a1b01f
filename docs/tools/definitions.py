"""`python docs/tools/definitions.py RUN` draws docs/definitions.png, from the first gap of a default run."""

import sys
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from stabgap_pl.metrics.noise import NOISE_STEPS
from stabgap_pl.report.plots.style import PALETTE, STYLE, mark_switches
from stabgap_pl.storage.runs import read_curves, read_metrics

_SHOWN_STEPS = 250


def draw(run: Path) -> Figure:
    metrics = read_metrics(run)
    assert metrics is not None
    gap = metrics["gaps"][0]
    switch, reference, recovery = gap["switch_step"], gap["reference"], gap["recovery"]["99"]
    steps, scores = read_curves(run, metrics).between(gap["task"], switch - NOISE_STEPS, switch + _SHOWN_STEPS)
    steps, settled = steps - switch, scores[: NOISE_STEPS + 1]
    trough = int((np.maximum.accumulate(settled) - settled).argmax())

    figure = Figure(figsize=(6.6, 2.9), layout="constrained")
    ax = figure.subplots()
    ax.plot(steps, scores, color="0.35")
    ax.hlines(reference, 0, _SHOWN_STEPS, color="0.35", linestyle=":")
    mark_switches(ax, (0,))
    level, low = reference + 1, gap["minimum"]
    marks = [  # an arrow's two ends, its label, and where that begins
        ((gap["time_to_min"], reference), (gap["time_to_min"], low), f"Height: {gap['height']:.2f}", (8, -2)),
        ((recovery, level), (0, level), f"Recovery to 99%: {recovery} steps", (8, 5)),
        (
            (steps[trough], settled[:trough].max()),
            (steps[trough], settled[trough]),
            f"Noise floor: {gap['noise_floor']:.2f}",
            (-62, -16),
        ),
    ]
    for (start, end, label, offset), colour in zip(marks, (PALETTE[1], PALETTE[0], PALETTE[2]), strict=True):
        ax.annotate(
            "",
            end,
            start,
            arrowprops={"arrowstyle": "<->", "color": colour, "linewidth": 1.6, "shrinkA": 0, "shrinkB": 0},
        )
        ax.annotate(label, end, offset, textcoords="offset points", color=colour, fontweight="bold")
    ax.vlines(recovery, scores[NOISE_STEPS + recovery], level, color=PALETTE[0], linewidth=0.8)
    ax.set(xlabel="Steps since the switch to task 2", ylabel="Accuracy on task 1 (%)", ylim=(low - 0.5, level + 0.8))
    ax.margins(x=0)
    return figure


if __name__ == "__main__":
    with mpl.rc_context(STYLE):
        draw(Path(sys.argv[1])).savefig(Path(__file__).parents[1] / "definitions.png", dpi=200)
