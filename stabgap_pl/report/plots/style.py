"""The look that all figures share."""

from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes

from stabgap_pl.metrics.curves import Curves, Measure
from stabgap_pl.storage.escaping import printable

PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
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


def task_name(curves: Curves, task: int) -> str:
    name = curves.task_names[task - 1]
    return f"Task {task}" if name == f"task_{task}" else shortened(name, 22)


def shortened(text: str, length: int) -> str:
    text = printable(text)
    return text if len(text) <= length else f"{text[: length // 2 - 1]}…{text[-(length // 2) :]}"


def score_label(measure: Measure) -> str:
    return measure.name.replace("_", " ").capitalize() + (" (%)" if measure.percent else "")


def mark_switches(ax: Axes, switches: tuple[int, ...]) -> None:
    ax.vlines(switches, 0, 1, transform=ax.get_xaxis_transform(), **SWITCH_LINE)
