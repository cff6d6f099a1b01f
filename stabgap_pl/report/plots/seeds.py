"""Drawing across seeds and settings."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from stabgap_pl.metrics.curves import Steps, Values

_FARTHEST_WITHOUT_A_LINE = 8  # points
# Where a point's name may stand, in order of preference: points to the right, and points up.
_PLACES = [
    (side * across, up * rise) for across, rise in ((4, 4), (4, 14), (14, 24)) for up, side in product((1, -1), (1, -1))
]


def draw_band(ax: Axes, steps: Steps, mean: Values, deviation: Values, colour: Any, **line: Any) -> None:
    ax.plot(steps, mean, color=colour, **line)
    if deviation.any():
        ax.fill_between(steps, mean - deviation, mean + deviation, color=colour, alpha=0.18, linewidth=0)


def draw_trend(ax: Axes, x: Values, mean: Values, deviation: Values, colour: Any, label: str) -> None:
    """Points with error bars, and a line through them. NaN leaves a point out."""
    ax.errorbar(x, mean, deviation, fmt="o-", color=colour, markersize=3, elinewidth=0.6, label=label)


def name_points(ax: Axes, points: Values, names: Sequence[str], colours: Sequence[Any]) -> None:
    """Put each name at the nearest place where it covers no other name or point, and stays within the axes."""
    figure = ax.figure
    assert isinstance(figure, Figure)
    renderer = FigureCanvasAgg(figure).get_renderer()  # type: ignore[no-untyped-call]
    figure.draw_without_rendering()
    taken = [Bbox([point, point]).padded(4) for point in ax.transData.transform(points)]
    for point, name, colour in zip(points, names, colours, strict=True):
        text = ax.annotate(name, tuple(point), (0, 0), textcoords="offset points", color=colour, fontsize=8)
        text.set_in_layout(False)

        def clashes(place: tuple[int, int], text: Any = text) -> int:
            text.set(position=place, ha="left" if place[0] > 0 else "right", va="bottom" if place[1] > 0 else "top")
            box = text.get_window_extent(renderer)
            is_outside = not (ax.bbox.contains(*box.p0) and ax.bbox.contains(*box.p1))
            return int(box.count_overlaps(taken)) + 2 * is_outside

        clashes(next((place for place in _PLACES if not clashes(place)), None) or min(_PLACES, key=clashes))
        taken.append(text.get_window_extent(renderer))
        if max(map(abs, place := text.get_position())) > _FARTHEST_WITHOUT_A_LINE:
            line = {"arrowstyle": "-", "color": colour, "linewidth": 0.4, "shrinkA": 0}
            ax.annotate("", tuple(point), place, textcoords="offset points", arrowprops=line).set_in_layout(False)
