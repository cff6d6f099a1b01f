import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from stabgap_pl.metrics.curves import Curves, Measure
from stabgap_pl.metrics.statistics import mean_curve
from stabgap_pl.report.groups import Group, Run, ranked
from stabgap_pl.report.table import Table
from stabgap_pl.storage.sweeps import SweepFolder
from tests.runs import error_of
from tests.studies import dipping, records, report, table, write_run, write_seeds, write_sweep


@pytest.mark.slow
def test_tables_by_hand_and_no_torch():
    write_sweep(
        "s",
        {0.3: [dipping(5)] * 2, 0.1: [dipping(2, 10), dipping(4, 20), None], 0.2: [dipping(1), dipping(1), "diverged"]},
    )
    command = [sys.executable, "-X", "importtime", "-m", "stabgap_pl", "report", "s", "--out=report"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "torch" not in done.stderr.split()
    assert max(map(len, done.stdout.splitlines())) <= 100
    assert [(name, row["runs"], row["left out"]) for name, row in table("overview").items()] == [
        ("lr=0.3", "2", "none"),
        ("lr=0.1", "2", "1 unfinished"),
        ("lr=0.2", "2", "1 diverged"),
    ]
    heights = table("heights")["lr=0.1"]
    columns = ("mean_height_first_100", "mean_height_first_100_sd", "mean_height_whole_task", "mean_lasting_drop")
    assert [float(heights[column]) for column in columns] == pytest.approx([3, 2**0.5, 15, 0])
    assert "15.00 ± 7.07" in Path("report/tables/height.md").read_text("utf-8")
    assert float(table("recovery_98")["lr=0.2"]["recovery_98"]) == 0
    assert float(table("recovery_99")["lr=0.1"]["recovery_99"]) == 121
    figures = {path.name for path in Path("report/figures").iterdir()}
    names = ("switch", "curves", "trade_off", "learning_speed", "trend_1", "curves_1", "curves_2", "curves_3")
    assert figures == {f"{name}.{suffix}" for name in names for suffix in ("png", "pdf")}
    page = Path("report/report.html").read_text("utf-8")
    assert page.count('src="data:image/png') == page.count("src=") == 8
    assert "thesis" not in page
    assert page.index("learning accuracy") < page.index("Against lr=0.3") < page.index("<img")
    latex = Path("report/tables/overview.tex").read_text()
    assert [latex.count(rule) for rule in (r"\toprule", r"\midrule", r"\bottomrule", r"\hline")] == [1, 1, 1, 0]

    report("s/runs/0-0", "--top=1")
    assert not Path("report/figures/trade_off.png").exists()


def test_differences_are_paired_by_seed_or_else_welchs(pictures, capsys):
    write_seeds("runs/a", {"method": "replay"}, [10, 20, 30])
    write_seeds("runs/b", {"method": "mine"}, [5, 14, 23])
    write_seeds("runs/c", {"method": "other"}, [5, 14, 23], first_seed=7)
    report("runs", "--baseline=repl")
    rows = records("differences")
    assert ",".join(rows[0]) == "setting,baseline,metric,difference,low,high,p_holm,pairs"
    heights = {row.pop("setting"): [*row.values()] for row in rows if row["metric"] == "mean_height"}
    assert heights["method=mine"][0] == "method=replay"
    # The differences are -5, -6 and -7, so t = -6 √3. With 2 degrees of freedom, p = 1 - |t| / √(2 + t²).
    reach, p = 4.302653 / 3**0.5, 1 - (108 / 110) ** 0.5
    assert [*map(float, heights["method=mine"][2:])] == pytest.approx([-6, -6 - reach, -6 + reach, 2 * p, 3])
    difference, low, high, p_holm, pairs = map(float, heights["method=other"][2:])
    assert (difference, pairs, low < -20, high > 10, p_holm > 0.4) == (-6, 0, True, True, True)
    printed = " ".join(capsys.readouterr().out.split())
    assert "method=mine: better mean height (-6.00)" in printed
    assert "method=other: no clear difference in final accuracy, mean height" in printed


def test_settings_that_are_not_shown_count_in_the_correction(pictures):
    write_seeds("runs/0", {"n": 0}, [10, 20, 30])
    write_seeds("runs/1", {"n": 1}, [5, 14, 23])
    write_seeds("runs/2", {"n": 2}, [31, 42, 53])
    report("runs", "--baseline=n=0", "--top=1", "--rank-by=mean_height")
    (row,) = (row for row in records("differences") if row["metric"] == "mean_height")
    assert float(row["p_holm"]) == pytest.approx(2 * (1 - (108 / 110) ** 0.5))


def five_tasks(scale):
    """At the switch to task k, task j dips by `scale` (10 j + k) for one step."""
    scores = np.full((101, 5), 90.0)
    for new in range(2, 6):
        scores[20 * (new - 1) + 2, : new - 1] -= scale * (10 * np.arange(1, new) + new)
    return Curves(np.arange(101), scores, (20, 40, 60, 80, 100), tuple(f"task_{task}" for task in range(1, 6)))


def test_every_gap_is_in_the_grid_and_the_figures_draw_the_means(pictures):
    write_sweep("s", {0.1: [five_tasks(0.5), five_tasks(1.5)], 0.2: [five_tasks(0.25), five_tasks(0.25)]})
    report("s", "--task=2", "--switch=3", "--span=10", "--width=3.25", "--label", "0.1", "Replay")
    grid = {(row["task"], row["stretch"]): float(row["height"]) for row in records("height")[:10]}
    assert grid == {(str(old), str(new)): 10 * old + new for new in range(2, 6) for old in range(1, new)}
    assert len(Path("report/tables/height.md").read_text("utf-8").splitlines()) == 2 + 2 * 4
    assert {picture.figure.get_figwidth() for picture in pictures.values()} == {3.25}
    assert "schedules" not in pictures

    figure = pictures["switch"].figure
    (ax,) = figure.axes
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["Replay", "lr=0.2"]
    assert (ax.get_xlim()[1], ax.get_xlabel()) == (10, "Steps since the switch to task 4")
    assert [min(line.get_xydata().tolist(), key=lambda point: point[1]) for line in ax.lines] == [[2, 66], [2, 84]]

    (ax,) = pictures["trade_off"].figure.axes
    mean = np.mean([*grid.values()])
    assert {text.get_text(): text.xy for text in ax.texts} == {"Replay": (mean, 90), "lr=0.2": (mean / 4, 90)}
    ((left, _), (right, _)) = ax.containers[0].lines[2][0].get_segments()[0]
    assert (right - left) / 2 == pytest.approx(mean / 2**0.5)


def test_the_speed_figure_keeps_a_setting_that_never_learns(pictures):
    def learning(height, steps):
        curves = dipping(height)
        curves.scores[: 10 + steps, 1] = 50
        return curves

    runs = {"fast": [learning(20, 4), learning(20, 6)], "slow": [learning(1, 100)] * 2, "never": [learning(2, 999)] * 2}
    write_sweep("s", runs, key="row name")
    report("s")
    (ax,) = pictures["learning_speed"].figure.axes
    places = {text.get_text(): getattr(text, "xy", text.get_position()) for text in ax.texts}
    assert (places["fast"], places["slow"]) == ((20, 5), (1, 100))
    assert places["never"] == (2, places["not reached"][1])
    assert places["never"][1] > 100
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    assert [row["mean_steps_to_90"] for row in table("comparison").values()] == ["100.0", "5.0", ""]


def test_runs_that_switch_at_different_steps_are_aligned_at_their_switch(pictures):
    for seed, switch in enumerate((10, 30)):
        scores = np.full((61, 2), 90.0)
        scores[switch + 3, 0] = 70
        write_run(f"runs/{seed}", Curves(np.arange(61), scores, (switch, 60), ("a", "b")), setting={"m": 1})
    report("runs")
    assert min(pictures["switch"].figure.axes[0].lines[0].get_xydata().tolist(), key=lambda xy: xy[1]) == [3, 70]


def test_windows_and_smoothing_are_recomputed_and_never_mixed(pictures):
    write_sweep("a", {0.1: [dipping(2, 10)]}, window=100)
    write_sweep("b", {0.1: [dipping(2, 10)]})

    def heights(*args):
        report(*args)
        return [float(row["height"]) for row in records("height")]

    assert heights("a", "b") == [10, 10]
    assert heights("a") == [2]
    assert heights("b", "--window=5", "--smoothing=0.5") == [1]


def test_a_height_of_a_sparse_curve_is_marked_as_a_bound(pictures, capsys):
    dense = dipping(2, 10)
    write_sweep("s", {1: [dense], 5: [Curves(dense.steps[::5], dense.scores[::5], dense.task_ends, dense.task_names)]})
    report("s")
    assert [row["max_spacing"] for row in records("height")] == ["1", "5"]
    assert "≥ 10.00" in capsys.readouterr().out
    assert Path("report/tables/height.md").read_text("utf-8").count("≥") == 1


def test_each_height_is_a_bound_by_its_own_window_and_unlike_evaluation_is_pointed_out(pictures, capsys):
    def until(last_dense, height):
        dense, rows = dipping(height), np.r_[:last_dense, 125, 140]
        return Curves(dense.steps[rows], dense.scores[rows], dense.task_ends, dense.task_names)

    write_sweep("s", {"a": [dipping(1), dipping(2)], "b": [until(111, 1), until(111, 3)]}, window=50)
    report("s")
    row = Path("report/tables/heights.md").read_text("utf-8").splitlines()[-1]
    assert ["≥" in cell for cell in row.split("|")[2:4]] == [False, True]
    assert table("overview")["lr=b"]["evaluated on"] == "steps up to 15 apart"
    assert "not evaluated as the baseline was" in " ".join(capsys.readouterr().out.split())


def test_tasks_that_come_in_another_order_for_each_seed_are_named_by_position(pictures):
    write_sweep("s", {1: [dipping(1, names=("easy", "hard")), dipping(2, names=("hard", "easy"))]})
    report("s")
    assert [text.get_text() for text in pictures["curves_1"].figure.legends[0].get_texts()][:2] == ["Task 1", "Task 2"]


def test_a_trend_is_not_bent_by_a_key_that_only_some_values_have(pictures):
    settings = []
    for index, (setting, height) in enumerate([({"lr": 1}, 2), ({"lr": 2}, 8), ({"lr": 2, "decay": 0.9}, 0)]):
        write_run(f"s/runs/{index}", dipping(height))
        settings.append({"values": setting, "stage": "grid", "runs": {str(index): 0}})
    SweepFolder(Path("s")).write_manifest({"rank_by": "objective", "settings": settings})
    report("s")
    assert pictures["trend_1"].figure.axes[1].lines[0].get_xydata().tolist() == [[1, 2], [2, 8]]


def test_a_wide_table_fits_a_terminal_and_keeps_every_cell():
    cells = [f"{number}.00 ± 0.00" for number in range(10, 20)]
    text = Table(["setting", *"abcdefghij"], [["a long name, " * 4, *cells]]).as_text()
    assert max(map(len, text.splitlines())) <= 100
    assert [text.count(cell) for cell in cells] == [1] * 10


def test_names_stay_text():
    names = ["<b>", "50%_a|b", "=1+1", "$\\bad{$"]
    write_sweep("s", {0.1: [dipping(1, names=("<i>$\\x$", "_x"))], **{name: [dipping(1)] for name in names}}, key="run")
    report("s", "--top=2", *(part for name in names for part in ("--label", f"run={name}", name)))
    page, markdown, latex = (
        Path("report", name).read_text("utf-8")
        for name in ("report.html", "tables/all_settings.md", "tables/all_settings.tex")
    )
    assert "<b>" not in page + markdown + latex
    assert "<i>" not in page
    assert "&lt;b&gt;" in page
    assert r"50%\_a\|b" in markdown
    assert r"50\%\_a\textbar{}b" in latex
    assert list(table("all_settings"))[1:] == ["<b>", "50%_a|b", "'=1+1", "$\\bad{$"]


def test_a_sweep_with_nothing_finished_still_reports():
    write_sweep("s", {0.1: [None, "diverged"]})
    report("s")
    assert table("overview")["lr=0.1"]["left out"] == "1 diverged, 1 unfinished"


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["--rank-by=luck"], "objective"),
        (["--baseline=lr"], "fits 3 settings"),
        (["--baseline=ewc"], "'lr=0.1', 'lr=0.15'"),
        (["--baseline=0.2"], "no finished run"),
        (["--label", "0.15", "lr=0.1"], "of its own"),
        (["--metric=f1"], "there are accuracy"),
        (["--task=2"], "no gap"),
        (["--switch=2"], "at switches 1"),
        (["--width=800"], "inches"),
        (["--out=."], "not stabgap's"),
    ],
)
def test_bad_input(args, named, capsys):
    write_sweep("s", {0.1: [dipping(1)], 0.15: [dipping(1)], 0.2: [None]})
    Path("report.html").write_text("mine")
    assert named in error_of(capsys, "report", "s", *args)
    assert not Path("s/report").exists()


def test_a_whole_label_wins_over_a_part_of_another(pictures, capsys):
    assert "holds no run" in error_of(capsys, "report", ".")
    write_sweep("s", {0.15: [dipping(1)], 0.1: [dipping(1)]})
    report("s", "--baseline=lr=0.1")
    assert records("differences")[0]["baseline"] == "lr=0.1"


def test_the_band_is_the_sample_deviation():
    steps, mean, deviation = mean_curve([dipping(2), dipping(6)], 1)
    assert (steps[11], mean[11], deviation[11], deviation[12]) == pytest.approx((11, 86, 8**0.5, 0))


def test_ranking_follows_each_metrics_direction():
    def group(value, higher_is_better):
        measure = vars(Measure(higher_is_better=higher_is_better))
        metrics = {"objective": value, "mean_height": value, "measure": measure}
        return Group("s", {"v": value}, "grid", [Run(Path(), 0, "finished", metrics)])

    for by, higher_is_better, best in (("objective", True, 2), ("objective", False, 1), ("mean_height", True, 1)):
        assert ranked([group(value, higher_is_better) for value in (1, 2)], by)[0].values == {"v": best}


def test_a_height_is_a_bound_if_only_the_old_task_skips_steps(pictures):
    curves = dipping(5, 9)
    curves.scores[curves.steps % 10 > 0, 0] = np.nan
    write_run("run", curves)
    report("run")
    assert Path("report/tables/heights.md").read_text("utf-8").count("≥ 9.00") >= 1
    assert "≥ 0.00" in Path("report/tables/heights.md").read_text("utf-8")
