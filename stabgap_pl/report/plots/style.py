"""The look that all figures share."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stabgap_pl.metrics.curves import Curves, Measure
from stabgap_pl.storage.escaping import printable

PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
TEXT_WIDTH = 5.5  # inches, as in many single-column papers
_CHARACTERS_PER_INCH = 14
_DASHES = ("-", (0, (5, 1.5)), (0, (1.2, 1.2)), (0, (5, 1.2, 1.2, 1.2)))
SWITCH_LINE: dict[str, Any] = {"color": "0.5", "linestyle": "--", "linewidth": 0.7}
RAW_LINE: dict[str, Any] = {"linewidth": 0.5, "alpha": 0.45}
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "0.92",
    "lines.linewidth": 1.0,
    "pdf.fonttype": 42,
    "text.parse_math": False,  # names are the user's text
    "text.usetex": False,
}


def task_colour(curves: Curves, task: int) -> Any:
    count = len(curves.task_names)
    return PALETTE[task - 1] if count <= len(PALETTE) else mpl.colormaps["viridis"](0.9 * (task - 1) / count)


def setting_colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def setting_line(index: int) -> dict[str, Any]:
    """Dashes as well as colours, which print in grey may not tell apart."""
    return {"color": setting_colour(index), "linestyle": _DASHES[index % len(_DASHES)]}


def task_name(curves: Curves, task: int) -> str:
    name = curves.task_names[task - 1]
    return f"Task {task}" if name == f"task_{task}" else shortened(name, 22)


def shortened(text: str, length: int) -> str:
    text = printable(text)
    return text if len(text) <= length else f"{text[: length // 2 - 1]}…{text[-(length // 2) :]}"


def wrapped(text: str, inches: float) -> str:
    length = int(inches * _CHARACTERS_PER_INCH)
    return textwrap.fill(shortened(text, 4 * length), length)


def score_label(measure: Measure, task: str = "") -> str:
    return measure.name.replace("_", " ").capitalize() + (f" on {task}" if task else "") + " (%)" * measure.percent


def add_legend(figure: Figure, handles: Sequence[Artist], names: Sequence[str]) -> None:
    """Below the axes, in as many columns as fit. The figure grows by the room that it takes."""
    width = figure.get_figwidth()
    labels = [wrapped(name, width - 0.6) for name in names]
    longest = max(len(line) for label in labels for line in label.split("\n"))
    rows = math.ceil(len(labels) / max(1, int(width / (longest / _CHARACTERS_PER_INCH + 0.45))))
    columns = math.ceil(len(labels) / rows)
    figure.set_figheight(figure.get_figheight() + 0.17 * (rows + sum(label.count("\n") for label in labels)))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=8)


def mark_switches(ax: Axes, switches: tuple[int, ...]) -> None:
    ax.vlines(switches, 0, 1, transform=ax.get_xaxis_transform(), **SWITCH_LINE)
