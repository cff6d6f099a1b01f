import math
import os
import subprocess
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import yaml

from stabgap_pl.cli.main import main
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.experiment.schedules import Variant
from stabgap_pl.storage.configs import flatten, read_config
from stabgap_pl.sweep import jobs, stacked, worker
from stabgap_pl.sweep.spec import SweepSpec
from tests.runs import CONFIGS, ROOT, curves, error_of, fit, metrics
from tests.sweeps import FAULT, LR, SMALL, UNRELIABLE, sweep, write


def load(name):
    return spec_of(CONFIGS / f"sweeps/{name}.yaml")


def spec_of(path, **changes):
    return SweepSpec(path, read_config(path) | changes, {}, None)


@pytest.mark.parametrize(("name", "count"), [("constant", 15), ("cyclic", 1200), ("plateau", 3200), ("comparison", 3)])
def test_the_thesiss_sweeps(name, count):
    settings = load(name).grid_settings()
    assert len({str(setting.values) for setting in settings}) == count
    assert all(setting.merged()["eval.resample"] for setting in settings)


@pytest.mark.parametrize("path", sorted((CONFIGS / "sweeps").iterdir()), ids=lambda path: path.stem)
@pytest.mark.slow
def test_every_shipped_sweep_runs(path):
    content = yaml.safe_load(path.read_text().replace("../", f"{CONFIGS}/").replace("[2500]", "[5]"))
    if content.keys() & {"parts", "compare"}:
        pytest.skip("`make test-docs` runs it")
    content.pop("rerun", None)
    if "search" in content:
        content["search"]["trials"] = 1
    write(
        **content | {"set": content.get("set", {}) | SMALL, "seeds": 1} | ({} if "search" in content else {"sample": 1})
    )
    assert len(sweep()) == 1


def test_one_grid_alone_counts_towards_the_whole_sweep(trained, capsys):
    write(grid=[{LR: [0.1]}, {LR: [0.2, 0.3]}])
    assert sweep("--only-grid=2")[LR].tolist() == [0.2, 0.3]
    assert sorted(sweep("--only-grid=1")[LR]) == sweep()[LR].tolist() == [0.1, 0.2, 0.3]
    assert len(trained) == 3
    for number in (0, 3):
        assert "of the 2 grids" in error_of(capsys, "sweep", "-c", "sweep.yaml", "--out=out", f"--only-grid={number}")


@pytest.mark.slow
def test_a_run_is_what_fit_gives_and_is_not_trained_twice(trained, capsys):
    write(seeds=2, grid=[{LR: [0.1, 0.3]}, {LR: [0.3]}])
    results = sweep()
    assert results[[LR, "seed"]].to_numpy().tolist() == [[0.1, 0], [0.1, 1], [0.3, 0], [0.3, 1]]
    printed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("lr=")]
    assert printed == [f"lr={lr}" for lr in results.groupby(LR).smoothed_objective.mean().sort_values().index[::-1]]
    run = Path("out", results.run[3])
    assert (fit(f"--config={run}/config.yaml", small=False) / "curves.csv").read_text() == (
        run / "curves.csv"
    ).read_text()
    by_hand = fit(
        *(f"--{k}={v}" for k, v in SMALL.items()), f"--{LR}=0.3", "--seed_everything=1", "--threads=1", small=False
    )
    assert metrics(by_hand)["gaps"] == metrics(run)["gaps"]
    assert results.objective[3] == metrics(by_hand)["objective"]

    assert sweep().equals(results)
    assert len(trained) == 4
    write(seeds=3, grid={LR: [0.1, 0.2, 0.3]})
    assert len(sweep()) == len(trained) == 9


@pytest.mark.slow
def test_the_best_run_again_on_fresh_seeds_and_divergence_ranks_last(capsys):
    write(seeds=2, grid={LR: [1e30, 0.001, 0.3]}, rerun={"best": 1, "seeds": 3})
    results = sweep()
    best = results[results.stage == "grid"].groupby(LR).smoothed_objective.mean().idxmax()
    assert results[results.stage == "rerun"][[LR, "seed"]].to_numpy().tolist() == [
        [best, 1000],
        [best, 1001],
        [best, 1002],
    ]
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("lr=")]
    assert rows[2].startswith("lr=1e+30")
    assert rows[2].endswith("2 diverged")


def test_a_failed_run_is_recorded_and_retried(capsys):
    Path("raise.now").touch()
    write(set=UNRELIABLE, grid={FAULT: ["raise", "=1+1"]})
    assert sweep(code=1)[FAULT].tolist() == ["'=1+1"]
    assert "1 failed" in capsys.readouterr().out
    assert "RuntimeError: unreliable" in next(Path("out/failed").iterdir()).read_text()
    Path("raise.now").unlink()
    assert len(sweep()) == 2
    assert not list(Path("out/failed").iterdir())


def test_a_worker_lets_go_of_its_finished_runs(monkeypatch):
    monkeypatch.setattr(jobs, "_collector", type(jobs._collector)())
    monkeypatch.setattr(jobs, "_SHARE_OF_TIME_FOR_COLLECTING", math.inf)
    trainers, train = weakref.WeakSet(), worker.train
    monkeypatch.setattr(worker, "train", lambda experiment: (trainers.add(experiment.trainer), train(experiment)))
    write(seeds=3)
    assert len(sweep()) == 3
    assert len(trainers) <= 1  # the latest may still be referred to


def test_samples_are_seeded_and_nested():
    write(grid={f"key{index}": list(range(100)) for index in range(8)})
    few, more = ([s.values for s in spec_of(Path("sweep.yaml"), sample=n).grid_settings()] for n in (5, 9))
    assert len(more) == 9
    assert all(values in more for values in few)


def test_a_dry_run_writes_nothing(capsys):
    write(seeds=3, grid={LR: [0.1, 0.2]})
    assert main(["sweep", "--config=sweep.yaml", "--out=out", "--workers=0", "--dry-run"]) == 0
    assert "= 6 runs" in capsys.readouterr().out
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ({"grid": {LR: [0.1, -1]}}, "With lr=-1"),
        ({"grid": {LR: [0.1, "fast"]}}, "With lr=fast"),
        ({"grid": {"data.rotation": [[0]]}}, "Did you mean data.rotations"),
        ({"grid": {LR: []}}, LR),
        ({"grid": {"seed_everything": [1]}}, "`seeds`"),
        ({"grid": {"trainer.devices": [2]}}, "one device"),
        ({"grid": {"trainer.max_steps": [2]}}, "unfinished"),
        ({"grid": {f"key{index}": list(range(100)) for index in range(8)}}, "limit is 100,000"),
        ({"base": f"{CONFIGS}/plateau.yaml", "grid": {"model.lr_scheduler.min_lr": [0.1, 5]}}, "min_lr=5"),
        ({"base": f"{CONFIGS}/cyclic.yaml", "grid": {LR: [0.1, 0.2]}}, "lr has no effect"),
        ({"base": f"{CONFIGS}/plateau.yaml", "set": SMALL | {LR: 0.1}}, "lr has no effect"),
        ({"grid": {"data.buffer_size": [10, 20]}}, "data.replay is not buffer"),
        ({"grid": {"trainer.log_every_n_steps": [1, 2]}}, "changes no result"),
        ({"set": SMALL | {"data.rotations": [0]}}, "No run of one task has smoothed_objective"),
        ({"Grid": {}}, "unknown key 'Grid'"),
        ({"base": "missing.yaml"}, "missing.yaml"),
        ({"seeds": 0}, "seeds"),
        ({"seeds": [1], "rerun": {"seeds": [1]}}, "fresh"),
        ({"rank_by": ["objective"]}, "smoothed_objective"),
        ({"rank_by": "luck"}, "smoothed_objective"),
        ({"search": {"trials": 2, "ranges": {LR: {"low": 0, "high": 1, "log": True}}}}, "above 0"),
        ({"search": {"trials": 2, "ranges": {LR: {"low": -1.0, "high": 1.0}}}}, "With lr=-1"),
    ],
)
def test_everything_is_checked_before_the_first_run(content, named, capsys, trained):
    write(**content)
    assert named in error_of(capsys, "sweep", "--config=sweep.yaml", "--out=out", "--workers=0")
    assert not trained


def test_a_key_counts_only_in_the_settings_that_use_it(trained):
    write(grid={"data.replay": ["joint", "buffer"], "data.buffer_size": [10, 20]})
    assert sweep().fillna(0)[["data.replay", "data.buffer_size"]].to_numpy().tolist() == [
        ["joint", 0],
        ["buffer", 10],
        ["buffer", 20],
    ]
    assert len(trained) == 3


def test_a_key_wins_over_the_section_or_class_that_it_is_in():
    Path("data.yaml").write_text("batch_size: 8")
    optimizers = ["torch.optim.Adam", {"class_path": "torch.optim.AdamW", "init_args": {"lr": 0.5}}]
    fixed = {LR: 0.01, "model.optimizer.init_args.betas": [0.5, 0.6], "trainer.callbacks": ["LearningRateMonitor"]}
    write(set=SMALL | fixed, grid={"data.batch_size": [32], "data": ["data.yaml"], "model.optimizer": optimizers})
    settings = [metrics(Path("out", run))["setting"] for run in sweep().run]
    assert [[one[key] for key in ("data.batch_size", *[*fixed][:2])] for one in settings] == [
        [32, 0.01, [0.5, 0.6]],
        [32, 0.5, [0.5, 0.6]],
    ]


@pytest.mark.slow
def test_epochs_and_steps_in_one_grid():
    write(grid={"data.epochs_per_task": [0.002, None], "data.steps_per_task": [2, 3]})
    results = sweep()
    assert [metrics(Path("out", run))["task_ends"][0] for run in results.run] == [8, 2, 3]
    assert results["data.steps_per_task"].isna().tolist() == [True, False, False]


@pytest.mark.slow
def test_a_method_does_not_inherit_anothers_arguments():
    Path("base.yaml").write_text("model: {method: {class_path: EWC, init_args: {strength: 50, samples: 2}}}")
    write(base="base.yaml", grid={"model.method": ["stabgap_pl.methods.EWC", "LwF", {"class_path": "AGEM"}]})
    settings = [metrics(Path("out", run))["setting"] for run in sweep().run]
    assert [one["model.method.init_args.strength"] for one in settings] == [50, 1, 1]


@pytest.mark.slow
def test_a_damaged_run_is_made_again():
    write(seeds=2)
    results = sweep()
    Path("out", results.run[0], "curves.csv").unlink()
    assert sweep().equals(results)
    assert len([*Path("out/runs").glob("damaged_*/metrics.json")]) == 1


def test_no_setting_is_best_by_a_metric_that_none_has(capsys, trained):
    write(rank_by="mean_steps_to_90", rerun={"best": 1})
    assert main(["sweep", "--config=sweep.yaml", "--out=out", "--workers=0"]) == 2
    assert "No setting has mean_steps_to_90" in capsys.readouterr().err
    assert len(sweep("--rank-by=objective", "--rerun-best=0")) == len(trained) == 1


def test_heights_of_sparse_runs_are_marked_as_bounds(capsys):
    write(grid={"eval.every_n_steps": [1, 5]})
    assert sweep().max_spacing.tolist() == [1, 5]
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("every_n_steps=")]
    assert {row.split()[0]: "≥" in row for row in rows} == {"every_n_steps=1": False, "every_n_steps=5": True}


@pytest.mark.parametrize(("in_base", "in_file", "expected"), [(0, None, 0.1), (0.3, None, 0.3), (0.3, 0, 0)])
def test_only_the_sweep_file_can_make_a_search_use_the_test_set(in_base, in_file, expected):
    Path("base.yaml").write_text(f"data: {{holdout: {in_base}}}")
    fixed = {} if in_file is None else {"data.holdout": in_file}
    write(base="base.yaml", set=fixed, search={"trials": 1, "ranges": {LR: [0.1]}})
    assert spec_of(Path("sweep.yaml")).setting({LR: 0.1}, is_trial=True).merged()["data.holdout"] == expected


@pytest.mark.slow
def test_two_search_seeds_share_no_point():
    points = []
    for seed in (0, 1):
        write(search={"trials": 3, "seed": seed, "ranges": {LR: {"low": 0.01, "high": 1.0}}})
        points += sweep(out=f"seed_{seed}")[LR].tolist()
    assert len({*points}) == 6


@pytest.mark.slow
def test_a_search_resumes_and_scores_on_held_out_images(trained):
    ranges = {LR: {"low": 0.01, "high": 1.0, "log": True}, "data.rotations": [[0, 10], [0, 90]]}
    write(search={"trials": 2, "ranges": ranges})
    first = sweep()
    write(search={"trials": 4, "ranges": ranges}, rerun={"best": 1, "seeds": 1})
    results = sweep()
    assert results[:2].equals(first)
    assert (len(trained), results[LR].nunique(), results[LR].between(0.01, 1).all()) == (5, 4, True)
    holdouts = [yaml.safe_load(Path("out", run, "config.yaml").read_text())["data"]["holdout"] for run in results.run]
    assert holdouts == [0.1, 0.1, 0.1, 0.1, 0]


@pytest.mark.parametrize(
    ("base", "grid", "seeds", "options"),
    [
        ("constant", {LR: [0.1, 1e30, 0.3]}, 2, {}),
        ("cyclic", {"model.lr_scheduler.step_size_up": [1, 2]}, 1, {"eval.resample": True, "eval.seen_only": False}),
        ("plateau", {"model.lr_scheduler.patience": [0, 1]}, 2, {"data.replay": "buffer"}),
        ("constant", {LR: [0.1, 0.3]}, 1, {"eval.every_n_steps": 4, "eval.dense_steps": 1, "gap.window": 2}),
    ],
)
@pytest.mark.slow
def test_stacked_runs_match_separate_runs(base, grid, seeds, options):
    write(base=f"{CONFIGS}/{base}.yaml", grid=grid, seeds=seeds, set=SMALL | options)
    separate, together = sweep(out="a"), sweep("--engine=stacked", out="b")
    assert (set(separate.engine), set(together.engine)) == ({"single"}, {"stacked"})
    assert len(together) == 2 * seeds
    for one, other in zip(separate.run, together.run, strict=True):
        np.testing.assert_allclose(curves(f"b/{other}"), curves(f"a/{one}"), rtol=1e-4)
        unique = {"run_id": None, "engine": None}
        assert metrics(f"a/{one}") | unique == metrics(f"b/{other}") | unique
        assert Path("a", one, "config.yaml").read_text() == Path("b", other, "config.yaml").read_text()
    assert sorted(metrics(run)["status"] for run in Path("a/runs").iterdir()) == sorted(
        metrics(run)["status"] for run in Path("b/runs").iterdir()
    )


def test_what_cannot_be_stacked_runs_singly():
    write(grid={"model.optimizer.momentum": [0, 0.5]})
    assert sweep("--engine=stacked").engine.tolist() == ["stacked", "single"]


@pytest.mark.parametrize("key", ["eval.new_option", "data.new_option", "trainer.gradient_clip_val", "ema.decay"])
def test_a_setting_that_the_stacked_engine_does_not_know_is_not_ignored(key):
    experiment = Experiment("fit", ["--trainer.accelerator=cpu"], headless=True)
    defaults = flatten(experiment.settings) | {"eval.new_option": 0, "data.new_option": 0}
    for settings, expected in ((defaults, True), (defaults | {key: 0.5}, False)):
        member = stacked.Member(0, Variant(experiment.model, settings, {}), Path())
        assert stacked.can_stack(member, defaults) == expected


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
def test_a_killed_sweep_loses_nothing_and_a_second_copy_is_refused(capsys, trained):
    write(seeds=12)
    process = subprocess.Popen(
        [sys.executable, "-m", "stabgap_pl", "sweep", "--config=sweep.yaml", "--out=out", "--workers=2"]
    )
    try:
        wait_for(lambda: Path("out/sweep.json").exists())
        assert "Another sweep" in error_of(capsys, "sweep", "--config=sweep.yaml", "--out=out", "--workers=0")
        wait_for(lambda: len(list(Path("out").glob("runs/*"))) >= 2)
    finally:
        process.kill()
        process.wait()
    done = len(list(Path("out").glob("runs/*")))
    assert sweep().seed.tolist() == [*range(12)]
    assert len(trained) == 12 - done


@pytest.mark.slow
def test_a_worker_that_dies_costs_nothing_but_a_setting_that_kills_it_when_checked(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    Path("die_once.now").touch()
    write(set=UNRELIABLE, grid={FAULT: ["too_large", "die_once", "none"]})
    assert sweep(where="--workers=1", code=1)[FAULT].tolist() == ["die_once", "none"]
    assert not Path("die_once.now").exists()
    assert "worker died" in next(Path("out/failed").iterdir()).read_text()


@pytest.mark.slow
def test_a_dask_cluster_with_no_shared_folder_survives_a_killed_worker(tmp_path):
    from distributed import Client

    def start(name, *args):
        (tmp_path / name).mkdir()
        command = [
            sys.executable,
            "-m",
            "dask",
            *args,
            "--host=127.0.0.1",
            "--no-dashboard",
            "--dashboard-address=127.0.0.1:0",
        ]
        return subprocess.Popen(
            [*command, f"--scheduler-file={tmp_path}/dask.json"], cwd=name, env=os.environ | {"PYTHONPATH": str(ROOT)}
        )

    processes = [
        start("scheduler", "scheduler", "--port=0"),
        *(start(name, "worker", "--no-nanny", "--nthreads=2") for name in "ab"),
    ]
    try:
        Path("a/die.now").touch()
        with Client(scheduler_file="dask.json", set_as_default=False, timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
            address = client.scheduler.address
        write(set=UNRELIABLE | {FAULT: "die"}, seeds=6)
        on_cluster = sweep(where=f"--scheduler={address}")
        assert [process.poll() for process in processes] == [None, -9, None]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert len(on_cluster) == 6
    assert on_cluster.equals(sweep(out="local"))
