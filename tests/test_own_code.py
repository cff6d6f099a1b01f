"""The user's own module, datamodule or script, through `fit`, `sweep` and `report`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from lightning.pytorch import seed_everything

from stabgap_pl import PerIterationEvalCallback, load
from stabgap_pl.cli.main import main
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.sweep import jobs
from stabgap_pl.sweep.settings import Function, Setting
from tests import own_classes
from tests.models import trainer
from tests.runs import ROOT, curves, error_of, fit, metrics, resume
from tests.studies import records, report
from tests.sweeps import TINY, sweep, write

MODULE = ["--model=tests.own_classes.Module", "--trainer.accelerator=cpu"]
OWN = [*MODULE, "--data=tests.own_classes.Data", "--trainer.reload_dataloaders_every_n_epochs=1"]
ON_STREAM = [*MODULE, *(f"--{key}={value}" for key, value in TINY.items())]
SCRIPT = """
import argparse
from pathlib import Path
from stabgap_pl import GapMonitor, PerIterationEvalCallback
from tests.models import Net, eval_sets, fit_tasks, learn, loader
import torch
from helper import LR

MODEL = torch.nn.Linear(6, 3)  # made on import

def loop(setting, seed, dirpath, tasks=3):
    with GapMonitor(MODEL, eval_sets(), num_samples=50, dirpath=dirpath) as monitor:
        for index in range(tasks):
            monitor.begin_task()
            learn(MODEL, loader(index), monitor, lr=LR * setting.get("factor", 1))
    (dirpath / "notes").mkdir()
    seen = [setting, seed, monitor.summary["setting"], monitor.summary["run_seed"]]
    (dirpath / "notes/seen.txt").write_text(repr(seen))

def lightning(setting, seed, dirpath):
    fit_tasks(Net(), PerIterationEvalCallback(eval_sets()))

def nested(setting, seed, dirpath):
    fit_tasks(Net(), PerIterationEvalCallback(eval_sets(), dirpath=dirpath / "a/b", setting={"mine": 1}))
    (dirpath / "metrics.json").write_text(repr(argparse.ArgumentParser().parse_args()))

def early(setting, seed, dirpath):
    loop(setting, seed, dirpath, tasks=2)

def silent(setting, seed, dirpath):
    pass

def broken(setting, seed, dirpath):
    return setting["missing"]

def short(setting):
    pass
"""


def script_sweep(function, folder=".", **content):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "train.py").write_text(SCRIPT)
    Path(folder, "helper.py").write_text("LR = 0.3")
    Path(folder, "sweep.yaml").write_text(yaml.safe_dump({"function": f"train.{function}"} | content))


@pytest.mark.parametrize(
    ("example", "shorter", "baseline"),
    [
        ("own_method", TINY | {"data.rotations": [0, 80]}, "method=ER"),
        ("own_module", {"data.init_args.images": 300, "trainer.accelerator": "cpu"}, "replayed=0"),
        ("own_script", {"images": 300}, "momentum=0"),
    ],
)
def test_each_example_goes_to_a_paired_comparison_in_two_commands(example, shorter, baseline, pictures):
    shutil.copytree(ROOT / "examples" / example, ".", dirs_exist_ok=True)
    content = yaml.safe_load(Path("sweep.yaml").read_text())
    Path("sweep.yaml").write_text(yaml.safe_dump(content | {"set": content.get("set", {}) | shorter}))
    results = sweep("--seeds=2")
    report("out", f"--baseline={baseline}")
    (row,) = (row for row in records("differences") if row["metric"] == "anytime_accuracy")
    assert (row["baseline"], row["pairs"]) == (baseline, "2")
    assert float(row["difference"]) == pytest.approx(
        np.diff(results.anytime_accuracy.to_numpy().reshape(2, 2).mean(1))[0]
    )
    assert float(row["difference"]) != 0


def test_own_classes_train_as_under_the_users_own_trainer():
    run = fit(*OWN, "--trainer.max_epochs=3", "--model.lr=0.1", "--seed_everything=4", small=False, draws=True)
    seed_everything(4)
    alone = trainer(PerIterationEvalCallback(dirpath="alone"), max_epochs=3, reload_dataloaders_every_n_epochs=1)
    alone.fit(own_classes.Module(lr=0.1), own_classes.Data())
    assert curves(run).equals(curves("alone"))
    assert (metrics(run)["status"], metrics(run)["task_ends"]) == ("finished", [6, 12, 18])
    assert curves(fit(f"--config={run}/config.yaml", small=False)).equals(curves(run))


def test_own_data_resumes_from_the_last_epochs_end_only(capsys):
    plateau = [*OWN, "--trainer.max_epochs=3", "--model=tests.own_classes.Plateau", "--model.interval=epoch"]
    plateau += ["--scheduler_reset.enabled=false"]
    saving = "--trainer.callbacks+={class_path: ModelCheckpoint, init_args: {save_last: true, every_n_train_steps: 7}}"
    Path("crash").touch()
    with pytest.raises(RuntimeError, match="crash"):
        fit(*plateau, saving, small=False)
    Path("crash").unlink()
    alone = curves(fit(*plateau, small=False))
    assert alone.lr.dropna().unique().tolist() == [0.3, 0.15]
    assert curves(resumed := resume("lightning_logs/version_0")).equals(alone)  # it has no shuffle
    (other,) = Path("lightning_logs/version_0/checkpoints").glob("epoch*")
    assert "middle of an epoch" in error_of(capsys, "fit", f"--ckpt_path={other}")
    assert "test_step" in error_of(capsys, "test", f"--ckpt_path={resumed}/checkpoints/last.ckpt")


def test_with_own_data_the_length_tells_runs_apart():
    for steps in (-1, 15):
        fit(*OWN, "--trainer.max_epochs=3", f"--trainer.max_steps={steps}", small=False)
    assert load("lightning_logs").runs.setting.tolist() == ["max_steps=-1", "max_steps=15"]


def test_a_metric_and_a_predict_fn_in_the_config():
    f1 = {
        "class_path": "torchmetrics.F1Score",
        "init_args": {"task": "multiclass", "num_classes": 3, "average": "macro"},
    }
    options = {"metric": {"f1": f1, "loss": "loss"}, "predict_fn": "tests.own_classes.negated"}
    Path("eval.yaml").write_text(yaml.safe_dump({"eval": options}))
    run = fit(*OWN, "--trainer.max_epochs=3", "--config=eval.yaml", small=False)
    both = {"f1": own_classes.F1, "loss": "loss"}
    evaluate = PerIterationEvalCallback(dirpath="alone", metric=both, predict_fn=own_classes.negated)
    seed_everything(0)
    trainer(evaluate, max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(own_classes.Module(), own_classes.Data())
    assert curves(run).equals(curves("alone"))
    assert "content of tests.own_classes.negated" in metrics(run)["setting"]
    assert curves(resume(run)).equals(curves(run))


@pytest.mark.parametrize(
    ("base", "expected"), [({"typed": {"opt": {"lr": 1, "decay": 2}}}, {"lr": 1e-3, "decay": 2}), ({}, {"lr": 1e-3})]
)
def test_a_flag_that_reaches_into_a_mapping_keeps_its_type_and_the_other_keys(base, expected):
    flags = ["model.init_args.typed.opt.lr=1e-3", "model.typed.on=false", "model.untyped.a=1", "model.untyped.b.c=x"]
    config = {"model": {"class_path": "tests.own_classes.WithMappings", "init_args": base}}
    model = Experiment("fit", [f"--{flag}" for flag in flags], config, headless=True).model
    assert model.given == ({"opt": expected, "on": False}, {"a": 1, "b": {"c": "x"}})


@pytest.mark.slow
def test_metrics_in_a_sweep(capsys):
    f1 = {"class_path": "torchmetrics.F1Score", "init_args": {"task": "multiclass", "num_classes": 10}}
    write(set=TINY | {"eval.metric": f1}, grid={"eval.metric.init_args.average": ["micro", "macro"]})
    assert sweep().mean_final_accuracy.nunique() == 2
    for names in (["loss", "accuracy"], ["accuracy", "loss"]):
        write(set=TINY | {"eval.metric": {name: name for name in names}})
        assert metrics(Path("out", sweep().run[0]))["measure"]["name"] == names[0]
    write(set=TINY, grid={"eval.metric": ["accuracy", "loss"]})
    capsys.readouterr()
    sweep()
    assert capsys.readouterr().out.count("best first (1 of 1)") == 2
    assert main(["sweep", "--config=sweep.yaml", "--out=out", "--workers=0", "--rerun-best=1"]) == 2


def test_a_scripts_key_does_not_overwrite_a_column():
    script_sweep("loop", grid={"objective": ["focal"], "stage": ["early"]})
    row = sweep().iloc[0]
    assert (row["setting.objective"], row["setting.stage"], row.stage) == ("focal", "early", "grid")
    assert row.objective == pytest.approx(row.mean_final_accuracy - row.mean_height)


def test_an_own_module_on_our_stream_gets_its_sizes_and_resumes_exactly():
    sized = [*ON_STREAM, "--model=tests.own_classes.Plateau", "--model.interval=step", "--ema.decay=0.5"]
    sized += ["--model.input_size=null", "--model.num_classes=null"]
    alone = fit(*sized, small=False)
    assert metrics(alone)["task_ends"] == [5, 10, 15]
    assert curves(resume(fit(*sized, "--trainer.max_steps=7", small=False))).equals(curves(alone))


def test_our_classifier_on_own_data():
    network = "--model.network={class_path: stabgap_pl.MLP, init_args: {input_size: 6, hidden_sizes: [4]}}"
    run = fit(*OWN[1:], network, "--trainer.max_epochs=3", small=False)
    assert metrics(run)["status"] == "finished"
    assert main(["test", f"--ckpt_path={run}/checkpoints/last.ckpt"]) == 0


@pytest.mark.filterwarnings("ignore:.*will be overridden")
@pytest.mark.parametrize(
    ("args", "named"),
    [
        (OWN, "trainer.max_epochs or trainer.max_steps"),
        ([*OWN, "--trainer.max_epochs=3", "--trainer.max_time=00:01:00:00"], "would pass for finished"),
        ([*OWN[1:], "--trainer.max_epochs=3", "--model.method=LwF"], "stabgap's own stream"),
        (["--model=tests.models.TaskPerEpoch"], "data.class_path"),
        ([*ON_STREAM, "--optimizer=SGD", "--lr_scheduler=ExponentialLR", "--lr_scheduler.gamma=0.9"], "never step"),
        ([*ON_STREAM, "--model=tests.own_classes.TwoOptimizers"], "2 optimizer steps in 1 batches"),
    ],
)
def test_what_would_give_wrong_curves_is_refused(args, named, capsys):
    assert main(["fit", *args]) == 2
    assert named in capsys.readouterr().err


def test_a_function_gets_its_setting_as_written_and_its_monitor_learns_it():
    Path("defaults.yaml").write_text("optim: {name: sgd, lr: 1}\nthreads: 9")
    script_sweep("loop", base="defaults.yaml", seeds=[7], grid={"optim.lr": [2], "gap.size": [[1, 2]]})
    results = sweep()
    setting = {"optim": {"name": "sgd", "lr": 2}, "threads": 9, "gap.size": [1, 2]}
    flat = {"optim.name": "sgd", "optim.lr": 2, "threads": 9, "gap.size": [1, 2]}
    assert Path("out", results.run[0], "notes/seen.txt").read_text() == repr([setting, 7, flat, 7])
    assert metrics(Path("out", results.run[0]))["sampling"]["seed"] == 7


@pytest.mark.slow
def test_a_function_sweep_continues_and_no_run_depends_on_another():
    script_sweep("loop", seeds=[1], grid={"factor": [1.0]})
    first, name = sweep(), metrics(next(Path("out/runs").iterdir()))["run_id"]
    script_sweep("loop", seeds=2, grid={"factor": [0.5, 1]})
    assert sweep()[3:].reset_index(drop=True).equals(first)
    assert metrics(Path("out", first.run[0]))["run_id"] == name
    assert sweep(out="fresh").equals(sweep())
    Path("helper.py").write_text("LR = 0.15")
    assert sweep().anytime_accuracy[2:].tolist() == load("fresh").runs.anytime_accuracy[:2].tolist()


@pytest.mark.parametrize(("function", "setting"), [("lightning", {"a": 1}), ("nested", {"mine": 1, "a": 1})])
def test_callbacks_in_a_function_need_not_be_told_anything(function, setting):
    script_sweep(function, "elsewhere", seeds=[3], grid={"a": [1]})
    assert main(["sweep", "--config=elsewhere/sweep.yaml", "--out=out", "--workers=0"]) == 0
    (run,) = Path("out/runs").iterdir()
    assert (metrics(run)["setting"], metrics(run)["run_seed"], len(curves(run))) == (setting, 3, 19)
    assert (run / "own_metrics.json").exists() == (function == "nested")
    assert len(load("out").runs) + len(load("out").left_out) == 1


@pytest.mark.parametrize(
    "line",
    [
        "subprocess.run([sys.executable, 'src/inner.py', '--lr', '1'])",
        "os.system(f'python {Path(__file__).parent}/src/inner.py --seed {seed}')",
        "subprocess.run([sys.executable, '-m', 'src.values'])",
        "sys.path.insert(0, str(Path(__file__).parent / 'src')); import inner",
    ],
)
def test_code_that_a_function_reaches_in_other_ways_counts_too(line):
    Path("src").mkdir()
    Path("src/inner.py").write_text("import values")
    Path("outer.py").write_text(f"def main(setting, seed, dirpath):\n    {line}")
    setting, found = Setting({}, {}, {}, Function("outer.main", str(Path.cwd()), 1)), set()
    for text in ("K = 1", "K = 20"):
        Path("src/values.py").write_text(text)
        found.add(jobs.check([setting])[0].valid["identity"]["setting"])
    assert len(found) == 2


@pytest.mark.slow
def test_a_function_in_a_search_on_worker_processes(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT)
    script_sweep("loop", search={"trials": 3, "ranges": {"factor": {"low": 0.1, "high": 1.0}}}, rerun={"seeds": 1})
    assert sweep(where="--workers=1").stage.tolist() == ["search"] * 3 + ["rerun"]
    assert "your own evaluation sets" in capsys.readouterr().out
    assert main(["sweep", "--config=sweep.yaml", "--out=out", "--workers=0", "--dry-run"]) == 0


@pytest.mark.parametrize(
    ("function", "shown"),
    [("early", "Only 2 of 3 tasks"), ("silent", "must measure one run"), ("broken", 'return setting["missing"]')],
)
def test_a_function_that_fails_is_told_why(function, shown, capsys):
    script_sweep(function)
    assert not len(sweep(code=1))
    assert shown in capsys.readouterr().out


@pytest.mark.parametrize(
    ("function", "content", "named"),
    [
        ("py", {}, "such as train.main"),
        ("absent", {}, "no attribute 'absent'"),
        ("short", {}, "must take (setting, seed, dirpath)"),
        ("loop", {"grid": {"seed": [1]}}, "`seeds`"),
        ("loop", {"grid": {"optim": {"lr": [1, 2]}}}, "optim.NAME"),
    ],
)
def test_a_bad_function_sweep_is_refused(function, content, named, capsys):
    script_sweep(function, **content)
    assert named in error_of(capsys, "sweep", "--config=sweep.yaml", "--out=out", "--workers=0")


@pytest.mark.parametrize("line", ["import missing_library", "x = (1,"])
@pytest.mark.parametrize(
    "command", [["sweep", "-c", "sweep.yaml", "--out=o", "--workers=0"], ["fit", "--model=train.Net"]]
)
def test_an_error_on_import_names_the_users_line(line, command, capsys):
    script_sweep("loop")
    Path("helper.py").write_text(f"LR = 1\n{line}")
    assert main(command) == 2
    error = capsys.readouterr().err
    assert "helper.py" in error
    assert "line 2" in error
