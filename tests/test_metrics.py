import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Curves, Measure, default_task_names
from stabgap_pl.metrics.gaps import measure_gap
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.metrics.stability import largest_fall
from stabgap_pl.metrics.summary import summarize

# Three tasks of two steps each. The 99s come before their task arrives, and must never be read.
THREE_TASKS = [[10, 50, 90, 70, 80, 60, 85], [99, 0, 20, 60, 80, 76, 90], [99, 0, 99, 0, 30, 50, 71]]
scores = st.lists(st.integers(1, 2000).map(lambda correct: correct / 20), min_size=2, max_size=30)


def make(columns, task_ends, steps=None, **measure):
    steps = np.arange(len(columns[0])) if steps is None else np.array(steps)
    return Curves(steps, np.array(columns, float).T, task_ends, default_task_names(len(columns)), Measure(**measure))


def gap(values, steps=None, **kwargs):
    return measure_gap(np.arange(len(values)) if steps is None else np.array(steps), np.array(values, float), **kwargs)


def test_three_tasks_by_hand():
    summary = summarize(make(THREE_TASKS, (2, 4, 6)), smoothing=0.5)
    assert summary["final_accuracy"] == [[90, None, None], [80, 80, None], [85, 90, 71]]
    assert [(g["task"], g["train_task"], g["switch_step"], g["height"]) for g in summary["gaps"]] == [
        (1, 2, 2, 20),
        (1, 3, 4, 20),
        (2, 3, 4, 4),
    ]
    # Smoothed: task 1 is 10 30 60 65 72.5 66.25 75.625, task 2 is 20 40 60 68 79, task 3 is 30 40 55.5.
    assert {name: summary[name] for name in RUN_METRICS} == pytest.approx(
        {
            "mean_final_accuracy": 82,
            "mean_height": 44 / 3,
            "objective": 82 - 44 / 3,
            "smoothed_objective": (75.625 + 79 + 55.5) / 3 - 6.25 / 3,
            "min_acc": 68,
            "wc_acc": 71 / 3 + 68 * 2 / 3,
            "wf10": 34 / 3,
            "wf100": 34 / 3,
            "wp10": (80 + 70 + 41) / 3,
            "wp100": (80 + 70 + 41) / 3,
            "anytime_accuracy": (50 + 90 + 65 + 80 + 62 + 82) / 6,
            "mean_steps_to_90": None,
        }
    )


def test_steps_to_90_count_from_each_tasks_arrival():
    summary = summarize(
        make([[0, 90, 95, 95, 95, 95, 95], [99, 99, 10, 20, 90, 9, 9], [0, 0, 0, 0, 0, 91, 9]], (2, 4, 6))
    )
    assert (summary["steps_to_90"], summary["mean_steps_to_90"]) == ([1, 2, 1], 1.5)


def test_window_limits_the_minimum_but_not_recovery_or_area():
    whole, windowed = gap([90, 85, 88, 60, 90]), gap([90, 85, 88, 60, 90], window=2)
    assert (whole["height"], windowed["height"]) == (30, 5)
    assert windowed["recovery"] == {"100": 4, "99": 4, "98": 4, "97": 2}
    assert windowed["auc_loss"] == whole["auc_loss"]
    assert gap([90, 85, 88, 60, 90], window=3)["height"] == 30


def test_skipped_steps_keep_times_in_steps():
    result = gap([80, 60, 70, 80], steps=[100, 101, 105, 110])
    assert (result["recovery"]["100"], result["max_spacing"]) == (10, 5)
    assert result["auc_loss"] == pytest.approx(1 - (60 + 4 * 70 + 5 * 80) / 10 / 80)
    assert gap([80, 60], steps=[100, 110], window=3)["max_spacing"] == 10


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("percent", [99, 98, 97])
def test_equality_counts_as_recovered_whatever_the_rounding(percent, dtype):
    for reference in range(100, 10_001, 100):
        level = reference * percent // 100
        values = 100 * (np.array([reference, 0, level - 1, level], dtype) / 10_000).astype(float)
        assert gap(values)["recovery"][str(percent)] == 3


def test_a_curve_that_only_rises():
    result = gap([50, 60, 70])
    assert (result["height"], result["time_to_min"], result["drop_slope"]) == (0, 0, 0)
    assert set(result["recovery"].values()) == {0}
    assert result["auc_loss"] == pytest.approx(-0.3)


def test_a_reference_of_zero():
    result = gap([0, 5, 0])
    assert result["height"] == 0
    assert {result["auc_loss"], result["relative_height"], *result["recovery"].values()} == {None}


def test_lower_is_better():
    summary = summarize(make([[3, 1, 1.5, 1.025, 1.01]], (1, 4), higher_is_better=False))
    (rise,) = summary["gaps"]
    assert (rise["minimum"], rise["height"], rise["drop_slope"]) == (1.5, 0.5, 0.5)
    assert rise["recovery"] == {"100": None, "99": 3, "98": 3, "97": 2}
    assert rise["auc_loss"] == pytest.approx(3.535 / 3 - 1)
    assert [summary[key] for key in ("objective", "min_acc", "wf10", "wp10")] == pytest.approx([1.51, 1.5, 0.5, 2])


def test_one_task_has_no_gap_metrics():
    summary = summarize(make([[10, 90]], (1,)))
    assert (summary["gaps"], summary["mean_final_accuracy"]) == ([], 90)
    assert {summary[key] for key in ("mean_height", "objective", "min_acc", "wc_acc")} == {None}


def test_fewer_sets_than_tasks():
    summary = summarize(make(THREE_TASKS[:1], (2, 4, 6)))
    assert [summary[key] for key in ("tasks_followed", "mean_height", "min_acc", "wc_acc")] == [1, 20, 60, None]


def test_an_unfinished_run_keeps_gaps_and_has_no_summary():
    summary = summarize(make(THREE_TASKS, (2, 4)), finished=False)
    assert [g["height"] for g in summary["gaps"]] == [20]
    assert {summary[name] for name in RUN_METRICS} == {None}


def test_a_missing_row_at_the_switch_is_refused():
    with pytest.raises(InputError, match=r"step 5.*4 and 6"):
        summarize(make([[1, 2, 3, 4]], (5, 8), steps=[0, 4, 6, 8]))


@given(scores)
def test_gap_agrees_with_the_definitions(values):
    result, worst = gap(values), values.index(min(values))
    assert (result["height"], result["time_to_min"]) == (values[0] - min(values), worst)
    assert result["auc_loss"] == pytest.approx(1 - np.mean(values[1:]) / values[0], abs=1e-9)
    if worst:
        assert result["drop_slope"] == pytest.approx(np.polyfit(range(worst + 1), values[: worst + 1], 1)[0], abs=1e-9)
    correct = [round(20 * value) for value in values]
    for percent, steps in result["recovery"].items():
        back = [n for n in range(worst, len(values)) if 100 * correct[n] >= int(percent) * correct[0]]
        assert steps == (0 if worst in back else min(back, default=None))


@given(scores, st.integers(1, 12))
def test_largest_fall_agrees_with_trying_every_pair(values, window):
    expected = max(value - later for i, value in enumerate(values) for later in values[i : i + window])
    assert largest_fall(np.array(values), window) == expected


@given(st.lists(st.floats(0, 100), min_size=4, max_size=4))
def test_scores_before_a_task_arrives_change_nothing(early):
    changed = [*THREE_TASKS[:2], early + THREE_TASKS[2][4:]]
    assert summarize(make(changed, (2, 4, 6))) == summarize(make(THREE_TASKS, (2, 4, 6)))
