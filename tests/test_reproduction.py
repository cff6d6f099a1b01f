import os
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_ind

from reproduction.__main__ import PAGES, main, with_tables
from reproduction.cells import DATA, Cell, Comparison, Sample, compare, pool, sample_of, welch
from reproduction.runs import table_1_rows
from reproduction.tables import make_tables
from stabgap_pl.cli.main import main as stabgap
from stabgap_pl.sweep import driver, executors
from tests.runs import CONFIGS, ROOT, curves, metrics
from tests.sweeps import LR, SMALL

SAMPLES = st.lists(st.integers(0, 1000), min_size=2, max_size=20, unique=True)


def cell(thesis, values, table=6):
    return Cell(table, "constant", 0.2, "height", (1, 2), thesis and Sample(*thesis, 20), values)


@given(SAMPLES, SAMPLES)
def test_welchs_interval_is_scipys(first, second):
    expected = ttest_ind(first, second, equal_var=False).confidence_interval()
    assert welch(sample_of(first), sample_of(second))[1:] == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("thesis", "values", "table", "agrees"),
    [
        ((6.1, 1.2), [8.64], 6, True),  # 6.15 + 2 x 1.25 = 8.65
        ((6.1, 1.2), [8.66], 6, False),
        ((6.1, 1.2), [3.54], 6, False),
        ((0.01, 0.0), [0.024], 10, True),  # 0.015 + 2 x 0.005
        ((0.01, 0.0), [0.026], 10, False),
        (None, [5] * 8 + [None] * 2, 7, True),
        (None, [5] * 9 + [None], 7, False),
        ((5, 1), [5] * 8 + [None] * 2, 7, False),
        ((5, 1), [5] * 9 + [None], 7, True),
    ],
)
def test_agreement_allows_for_rounding_and_dashes(thesis, values, table, agrees):
    assert cell(thesis, values, table).agrees is agrees


def test_a_cell_can_agree_and_still_differ():
    one = cell((10, 1), [10, 12] * 10)
    # The standard error is sqrt(1.0526 / 20 + 1 / 20) = 0.3204, t(38) is 2.0244, and rounding adds 0.05.
    assert one.difference == pytest.approx((1, 0.3014, 1.6986), abs=1e-3)
    assert one.agrees
    assert one.differs


def test_pooling_takes_one_value_from_each_seed_that_has_every_lr():
    rows = [(0.2, 0, 1), (0.2, 1, 3), (0.2, 2, 100), (0.3, 0, 5), (0.3, 1, 7), (0.4, 0, 100)]
    runs = pd.DataFrame(rows, columns=["constant_lr", "seed", "height"]).assign(status="finished")
    pooled = pool([cell((10, 3), []), replace(cell((20, 4), []), lr=0.3)], runs, "height")
    assert (pooled.values, pooled.thesis) == ([3, 5], Sample(15, 2.5, 20))


@pytest.mark.parametrize(
    ("setting", "runs"), [("FULL=", [60, 120, 9, 5, 45, 45, 40]), ("FULL=1", [60, 240, 60, 20, 1220, 3220, 40])]
)
def test_what_make_reproduce_asks_for(setting, runs, monkeypatch):
    asked = []
    monkeypatch.setattr(executors, "local_workers", lambda *_: Mock())
    monkeypatch.setattr(driver, "run_sweep", lambda spec, *_: asked.append(spec.runs) or 0)
    monkeypatch.chdir(ROOT)
    script = subprocess.check_output(["make", "-n", "reproduce", setting], text=True, env={"PATH": os.environ["PATH"]})
    for line in script.splitlines():
        if "stabgap sweep" in line:
            stabgap(shlex.split(line)[1:])
    assert asked == runs


@pytest.mark.slow
def test_a_real_study_is_exported_and_compared():
    base = f"{CONFIGS}/constant.yaml"
    parts = {
        "comparison": {"grid": {"base": [base, f"{CONFIGS}/cyclic.yaml"]}, "seeds": 2},
        "constant_500": {"base": base, "grid": {LR: [0.2, 1e30]}, "seeds": 3},
    }
    for name, content in parts.items():
        Path("sweep.yaml").write_text(yaml.safe_dump(content | {"set": SMALL}))
        assert stabgap(["sweep", "-c", "sweep.yaml", f"--out=study/{name}", "--workers=0"]) == 0
    assert main(["compare", "study"]) == 0

    folders = [Path("study/constant_500", run) for run in pd.read_csv("study/constant_500/results.csv").run]
    cells = {(one.setting, one.metric, one.gap): one.values for one in compare(pd.read_csv("study/runs.csv"))}
    # Seeds 0 and 1 of this LR are in both parts.
    heights = [metrics(folder)["gaps"][1]["height"] for folder in folders]
    assert cells["LR 0.2", "height", (1, 3)] == pytest.approx(heights)
    assert cells["LR 0.2", "final_accuracy", (1, 2)] == pytest.approx([curves(folder).task_1[10] for folder in folders])
    assert len(cells["cyclic", "mean_height_first_100", None]) == 2
    assert "| 1e+30 | 0, and 3 diverged | - |" in Path("study/comparison.md").read_text("utf-8")
    assert len(list(Path("study/results").glob("*.png"))) == 4


def test_the_results_page_shows_the_committed_runs():
    runs, page = pd.read_csv(DATA / "runs.csv"), "".join(one.read_text("utf-8") for one in PAGES)
    comparison = Comparison(runs)
    cells, tables = comparison.cells, make_tables(comparison)
    assert len(cells) == len(pd.read_csv(DATA / "thesis.csv")) == 286
    assert all(table in page for table in tables.values()), "Run `make results`."
    assert with_tables(page, tables) == page


def test_the_readme_repeats_the_results():
    runs, readme = pd.read_csv(DATA / "runs.csv"), (ROOT / "README.md").read_text("utf-8")
    columns = ["mean_final_accuracy", "mean_height_first_100", "mean_height"]
    means = {key: [f"{mean:.2f}" for mean in own[columns].mean()] for key, (_, own) in table_1_rows(runs).items()}
    for key in ("constant", "cyclic", "plateau"):
        assert f"| {' | '.join(means[key])} |" in re.sub(r" \([\d.]+\)", "", readme)
    constant = [one for one in Comparison(runs).cells if one.table != 1]
    assert f"{len(constant)} table cells for constant LRs, {sum(one.agrees for one in constant)} " in " ".join(
        readme.split()
    )
