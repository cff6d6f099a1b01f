"""What the figure of a run draws, and the figures of a report that `test_report.py` does not read."""

from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

from stabgap_pl.metrics.summary import summarize
from stabgap_pl.report.plots.run import save_run_figure
from tests.studies import dipping, report, write_run, write_sweep


@pytest.fixture
def axes_of(monkeypatch):
    def draw(curves):
        drawn = []
        monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
        save_run_figure(curves, summarize(curves)["gaps"], "unused.png")
        return drawn[0].axes

    return draw


def test_a_runs_figure_marks_the_height_from_the_reference_to_the_minimum(axes_of):
    curves = dipping(7, 12, lr=np.linspace(0, 0.5, 141))
    close_up, whole, lr = axes_of(curves)
    (arrow,) = close_up.texts
    assert (arrow.xyann, arrow.xy) == ((130, 90), (130, 78))
    assert [text.get_text() for text in close_up.get_legend().get_texts()] == ["Task 1: height 12.00"]
    assert whole.collections[0].get_offsets().tolist() == [[130, 78]]
    _, first, before_arrival, second = whole.lines
    assert first.get_ydata().tolist() == curves.scores[:, 0].tolist()
    assert (before_arrival.get_xdata()[-1], before_arrival.get_alpha(), second.get_xdata()[0]) == (10, 0.3, 10)
    assert lr.lines[0].get_ydata().tolist() == curves.lr.tolist()


def test_a_runs_figure_says_what_is_a_bound_an_estimate_or_raw(axes_of):
    sparse = dipping(7, 12, is_estimate=True)
    sparse = replace(sparse, steps=sparse.steps[::10], scores=sparse.scores[::10], raw_scores=sparse.scores[::10] - 5)
    close_up, whole = axes_of(sparse)
    assert close_up.get_legend().get_texts()[0].get_text() == "Task 1: height ≥ 12.00"
    assert whole.get_ylabel() == "Accuracy (%), estimated"
    assert [line.get_ydata().min() for line in close_up.lines] == [73, 78]


def test_a_settings_curves_are_the_mean_of_its_runs_with_their_deviation(pictures):
    write_sweep("s", {0.1: [dipping(2), dipping(6)], 0.2: [dipping(20)] * 2})
    report("s")
    panels = pictures["curves"].figure.axes
    assert sorted(ax.lines[0].get_ydata().min() for ax in panels) == [70, 86]
    band = next(ax for ax in panels if "0.1" in ax.get_title()).collections[0].get_paths()[0].vertices
    assert [band[:, 1].min(), band[band[:, 0] == 11, 1].max()] == pytest.approx([86 - 8**0.5, 86 + 8**0.5])


def test_the_schedules_are_drawn_only_for_the_settings_whose_lr_changes(pictures):
    for name, lr in (("constant", np.full(141, 0.1)), ("rising", np.linspace(0.1, 0.5, 141))):
        write_run(f"runs/{name}", dipping(2, lr=lr), setting={"schedule": name})
    report("runs")
    (panel,) = pictures["schedules"].figure.axes
    assert "rising" in panel.get_title()
    assert panel.lines[0].get_ydata() == pytest.approx(np.linspace(0.1, 0.5, 141))
