from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stabgap_pl.errors import InputError
from stabgap_pl.metrics import gaps
from stabgap_pl.metrics.curves import Curves, Measure, default_task_names, largest_fall
from stabgap_pl.metrics.gaps import measure_gap
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.metrics.summary import Summarizer, summarize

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
            "wp10": (80 + 30 + 21) / 3,
            "wp100": (80 + 30 + 21) / 3,
            "anytime_accuracy": (50 + 90 + 65 + 80 + 62 + 82) / 6,
            "mean_steps_to_90": None,
            "mean_lasting_drop": 10 / 3,
            "mean_transient_drop": (10 + 20 + 4) / 3,
            "mean_sustained_height": None,
            "learning_accuracy": (90 + 80 + 71) / 3,
            "forgetting": (5 - 10) / 2,
            "backward_transfer": (-5 + 10) / 2,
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


def test_another_order_and_a_return_by_hand():
    columns = [[0, 0, 30, 90, 95, 60, 80], [10, 50, 80, 70, 75, 85, 92], [9] * 7]
    summary = summarize(replace(make(columns, (2, 4, 6)), task_order=(2, 1, 2)))
    assert summary["final_accuracy"] == [[None, 80, None], [95, 75, None], [80, 92, None]]
    assert [(g["task"], g["train_task"], g["stretch"], g["height"]) for g in summary["gaps"]] == [
        (2, 1, 2, 10),
        (1, 2, 3, 35),
    ]
    assert [summary[key] for key in ("tasks_trained", "min_acc", "wc_acc", "steps_to_90")] == [2, 60, 76, [1, None]]
    assert summary["anytime_accuracy"] == pytest.approx((50 + 80 + 80 + 85 + 72.5 + 86) / 6)


def test_a_task_without_updates_has_no_gap():
    summary = summarize(make([[10, 90, 70, 80], [0, 20, 20, 30], [0, 0, 50, 60]], (1, 1, 3)))
    assert summary["final_accuracy"] == [[90, None, None], [90, 20, None], [80, 30, 60]]
    assert [(gap["task"], gap["train_task"], gap["height"]) for gap in summary["gaps"]] == [(1, 3, 20), (2, 3, 0)]


@pytest.mark.parametrize(
    ("start", "sign", "expected"),
    [
        (95, 1, (5, 95, 80, 15, 1)),
        (85, 1, (-5, 90, 80, 10, 1)),
        (50, 1, (-40, 90, 50, 40, 0)),
        (95, -1, (5, 90, 95, 5, 0)),
        (70, -1, (-20, 70, 88, 18, 2)),
    ],
)
def test_a_change_between_tasks_never_understates_the_height(start, sign, expected):
    result = gap([90, 80, 88], start=start, sign=sign)
    assert (
        tuple(result[key] for key in ("boundary_change", "reference", "minimum", "height", "time_to_min")) == expected
    )


@given(st.lists(st.tuples(st.integers(1, 4), st.sampled_from([0, 1, 3, 70])), min_size=1, max_size=7), st.booleans())
def test_summing_up_stretch_by_stretch_equals_all_at_once(stretches, higher_is_better):
    order, ends = (1, *(task for task, _ in stretches)), tuple(np.cumsum([2, *(n for _, n in stretches)]).tolist())
    draw = np.random.default_rng(len(ends))
    whole = make(draw.uniform(1, 99, (3, ends[-1] + 1)), ends, higher_is_better=higher_is_better)
    whole, growing = replace(whole, task_order=order, start_scores=draw.uniform(1, 99, (len(ends), 3))), Summarizer(2)
    for count in range(1, len(ends) + 1):
        so_far = replace(whole, task_ends=ends[:count])
        assert growing.summarize(so_far) == summarize(so_far, window=2)
    worst = []
    for task in whole.seen_by(99):
        first = whole.first_stretch_of(task)
        skipped = first > 1 and whole.end_of(first) > whole.start_of(first)
        worst.append(largest_fall(whole.measure.sign * whole.scores[whole.start_of(first) + skipped :, task - 1], 100))
    assert growing.summarize(whole)["wf100"] == pytest.approx(np.mean(worst))


def test_each_gap_is_measured_once_as_a_run_grows(monkeypatch):
    calls, growing = [], Summarizer()
    monkeypatch.setattr(gaps, "measure_gap", lambda *args: calls.append(1) or measure_gap(*args))
    for count in [*range(1, 21), 19, 20]:  # the last task is taken up again
        growing.summarize(make(np.ones((20, 41)), tuple(range(2, 2 * count + 1, 2))))
    assert len(calls) == 190 + 19


@pytest.mark.parametrize(("values", "lasting"), [([90, 70, 85], 5), ([90, 70, 95], 0), ([90, 80, 70], 20)])
def test_a_height_is_a_lasting_and_a_transient_part(values, lasting):
    for result in (gap(values), gap([-value for value in values], sign=-1)):
        assert (result["lasting_drop"], result["transient_drop"]) == (lasting, 20 - lasting)
    assert gap([90, 88, 50], window=1)["lasting_drop"] == 2


@pytest.mark.parametrize("sign", [1, -1])
def test_one_bad_step_is_no_sustained_height_and_may_be_noise(sign):
    def measured(after, window=None):
        before = [*[95] * 5, *[0] * 5, 91, 92, 89, 90, 90, 90, 93, 91, 90, 92, 90]  # only the second half counts
        curves = make([[sign * value for value in before + after]], (20, 20 + len(after)), higher_is_better=sign > 0)
        (found,) = summarize(curves, window=window)["gaps"]
        return [found[key] for key in ("height", "sustained_height", "noise_floor", "within_noise")]

    assert measured([91, 85.5, 91, 91, 91, 92]) == [4.5, 0, 3, True]
    assert measured([91, 70, 91, 91, 91, 92]) == [20, 0, 3, False]
    assert measured([91, 91, 91, 80, 70, 82, 84, 91]) == [20, 9, 3, False]
    assert measured([91, 91, 91, 80, 70, 82, 84, 91], window=6) == [20, 9, 3, False]
    assert measured([91, 91, 91, 80, 70, 82, 84, 91], window=5) == [20, 0, 3, False]
    assert measured([70, 70, 70, 70]) == [20, None, 3, False]


def test_the_noise_floor_looks_back_100_steps_and_needs_10_evaluations():
    values = np.full(502, 90.0)
    values[[398, 420]] = 99, 92
    assert summarize(make([values], (500, 501)))["gaps"][0]["noise_floor"] == 2
    (sparse,) = summarize(make([values[:27]], (500, 520), steps=range(0, 540, 20)))["gaps"]
    assert (sparse["noise_floor"], sparse["within_noise"]) == (None, None)


def test_a_sustained_height_reads_no_score_from_before_its_task_arrived():
    found = summarize(make([[50] * 16, [99] * 8 + [50] * 8], (8, 10, 15)))["gaps"]
    assert [gap["sustained_height"] for gap in found] == [None, 0, None]


def test_forgetting_starts_from_the_best_task_end_and_transfer_from_the_tasks_own():
    columns = [[0, 60, 80, 70], [0, 99, 50, 55], [0, 0, 99, 40]]
    for sign in (1, -1):
        summary = summarize(make(sign * np.array(columns), (1, 2, 3), higher_is_better=sign > 0))
        assert [summary[key] for key in ("learning_accuracy", "forgetting", "backward_transfer")] == [
            sign * 50,
            2.5,
            7.5,
        ]


@given(st.integers(1, 30), st.floats(0.01, 1))
def test_smoothing_goes_by_steps_however_few_are_evaluated(stride, weight):
    dense = make([[10] + [90] * 3 * stride], (3 * stride,))
    sparse = make([[10, 90, 90, 90]], (3 * stride,), steps=range(0, 3 * stride + 1, stride))
    np.testing.assert_allclose(sparse.smoothed(weight).scores, dense.smoothed(weight).scores[::stride])
