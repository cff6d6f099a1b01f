"""`python -m benchmarks [SECTION ...]`; with no argument, all sections."""

import contextlib
import json
import os
import platform
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.measuring import CONFIGS, call, show, stabgap

SMALL, LARGE = 60, 600


def milliseconds(measured):
    return f"{1000 * measured.value:.1f}"


def step():
    contenders = {
        "stabgap fit": "subjects.fit",
        "hand-written loop": "baselines.hand_written_loop",
        "Lightning, val_check_interval=1": "baselines.stock_lightning",
    }
    rounds = [{name: call(function, steps=300).value for name, function in contenders.items()} for _ in range(3)]
    times = {name: [1000 * one[name] for one in rounds] for name in contenders}
    ours = median(times["stabgap fit"])
    rows = [
        [name, f"{median(ms):.1f}", f"{min(ms):.1f} to {max(ms):.1f}", f"{median(ms) / ours:.2f}x"]
        for name, ms in times.items()
    ]
    show("A step: median of three alternating rounds of 300 steps", ["", "ms", "range", "speed-up of fit"], rows)


def sweep():
    Path("four.yaml").write_text("seeds: 4\nset: {trainer.accelerator: cpu}")
    loop, alone = call("baselines.hand_written_loop", steps=1500), call("subjects.checkpoint_share")
    seconds = {"hand-written loop": loop.seconds, "stabgap fit": alone.seconds}
    for engine in ("single", "stacked"):
        seconds[f"sweep of 4, {engine} engine"] = (
            stabgap("sweep", "-c", "four.yaml", "--out", engine, "--engine", engine).seconds / 4
        )
    rows = [[name, f"{value:.1f}", f"{loop.seconds / value:.2f}x"] for name, value in seconds.items()]
    show("A whole run of 1,500 steps, start-up included", ["", "seconds a run", "speed-up over the loop"], rows)
    print(f"\nfit peaks at {alone.peak_mb:.0f} MB, and spends {alone.value:.1%} of its training on checkpoints.")


def variants():
    cases = {  # our arguments, and the loop's
        "default": ([], {}),
        "resampled": (["--eval.resample=true"], {"resample": True}),
        "plateau schedule": ([f"--config={CONFIGS}/plateau.yaml"], {}),
        "10 tasks": ([], {"tasks": 10}),
        "200 samples": (["--eval.num_samples=200"], {"samples": 200}),
        "10,000 samples": (["--eval.num_samples=10000"], {"samples": 10_000}),
        "MLP of width 1,000": (["--model.network.hidden_sizes=[1000,1000]"], {"width": 1000}),
    }
    rows = []
    for name, (args, options) in cases.items():
        ours = [call("subjects.fit", steps=n, tasks=options.get("tasks", 3), args=args) for n in (SMALL, LARGE)]
        rows.append(_beside(name, ours, call("baselines.hand_written_loop", steps=2 * SMALL, **options)))
    ours = [call("subjects.foreign_cnn", steps=n) for n in (SMALL, LARGE)]
    rows.append(_beside("callbacks on a foreign CNN", ours, call("subjects.foreign_cnn", steps=LARGE, by_hand=True)))
    show("Other workloads", ["", *_SIZE_HEADERS, "by hand, ms", "speed-up"], rows)


def methods():
    rows = []
    for method in ("null", "ER", "AGEM", "DERpp", "ERACE", "LwF", "EWC"):
        args = [f"--model.method={method}", "--data.replay=buffer", "--model.optimizer.lr=0.05"]
        args += ["--model.method.new_weight=0.5"] * (method == "ER")
        rows.append([method])
        for evaluates, steps in ((True, LARGE), (False, 1500)):
            ours = call("subjects.fit", steps=steps, args=[*args, f"--eval.every_n_steps={1 if evaluates else steps}"])
            by_hand = call("plain_methods.loop", method=method, steps=steps, evaluates=evaluates)
            rows[-1] += [milliseconds(ours), milliseconds(by_hand), f"{by_hand.value / ours.value:.2f}x"]
    headers = ["method", "fit, ms", "loop, ms", "speed-up", "fit without evaluation, ms", "loop, ms", "speed-up"]
    show("Each method against the same in a plain loop", headers, rows)


def monitor():
    rows = [
        [f"3 x {n:,} samples", f"{call('subjects.monitor_against_hand', samples=n).value:.2f}x"] for n in (200, 2000)
    ]
    show("GapMonitor.step against a hand-written evaluation of a CNN", ["", "speed-up"], rows)
    rows = [[f"{tasks} tasks", f"{call('subjects.many_tasks', tasks=tasks).value:.2f}"] for tasks in (10, 100)]
    show("The metrics at all switches of a run", ["", "seconds"], rows)


def extensions():
    call("inputs.image_folder", path="images")
    rows = []
    for config in [CONFIGS / "ema.yaml", *sorted((CONFIGS / "beyond").iterdir())]:
        kept_in = {"fashion_mnist": "FashionMNIST", "cifar10_cnn": "cifar-10-batches-py"}.get(config.stem, "")
        if kept_in and not Path("~/.cache/stabgap", kept_in).expanduser().exists():
            rows.append([config.stem, "data not downloaded", "", ""])
            continue
        tasks = {"ten_tasks": 10, "class_split": 5}.get(config.stem, 3)
        ours = [call("subjects.fit", steps=n, tasks=tasks, args=[f"--config={config}"]) for n in (SMALL, LARGE)]
        rows.append([config.stem, *_sizes(ours)])
    show("The configs that go past the thesis", ["", *_SIZE_HEADERS], rows)


def commands():
    measured = {"--help": stabgap("--help"), "fit, one step a task": stabgap("fit", "--data.steps_per_task=1")}
    for steps, tasks in ((1500, 3), (15_000, 30)):
        run = Path(f"{steps}/lightning_logs/version_0")
        stabgap(
            "fit",
            f"--trainer.default_root_dir={steps}",
            f"--data.num_tasks={tasks}",
            "--data.grow_batch=false",
            f"--eval.num_samples={2000 if tasks == 3 else 10}",
            f"--eval.every_n_steps={tasks // 3}",
        )
        measured[f"resume at step {steps:,}, {tasks} tasks"] = stabgap(
            "fit", f"--ckpt_path={run}/checkpoints/last.ckpt"
        )
        measured[f"test, {tasks} tasks"] = stabgap("test", f"--ckpt_path={run}/checkpoints/last.ckpt")
    run = "1500/lightning_logs/version_0"
    measured["analyze, a run folder"] = stabgap("analyze", run)
    for rows in (100_000, 1_000_000):
        call("inputs.table", path="big.csv", rows=rows)
        measured[f"analyze, {rows:,} CSV rows"] = stabgap("analyze", "big.csv", "--switches", rows // 3, rows // 2)
        call("inputs.events", path="big.tfevents", points=rows)
        measured[f"analyze, {rows:,} events"] = stabgap("analyze", "big.tfevents", "--switches", rows // 2)
    measured["report, 1 run"] = stabgap("report", run)
    for count in (500, 5000):
        grid = {
            "model.optimizer.lr": [0.01 * n for n in range(1, 51)],
            "model.optimizer.momentum": [0.01 * n for n in range(count // 100)],
        }
        Path("big.yaml").write_text(json.dumps({"seeds": 2, "grid": grid}))
        call("inputs.finished_sweep", config="big.yaml", out=f"sweep{count}", run=run)
        for name in (f"checking {count // 2:,} settings", f"restart of {count:,} finished runs"):
            measured[f"sweep, {name}"] = stabgap("sweep", "-c", "big.yaml", "--out", f"sweep{count}")
        measured[f"report, {count:,} runs"] = stabgap("report", f"sweep{count}")
        measured[f"report, {count:,} runs, new window"] = stabgap("report", f"sweep{count}", "--window=100")
    call("inputs.as_own_runs", sweep="sweep5000", out="own", settings=15)
    measured["report, 5,000 runs of 15 settings"] = stabgap("report", "own")
    show(
        "Commands",
        ["", "seconds", "peak MB"],
        ([k, f"{v.seconds:.2f}", f"{v.peak_mb:.0f}"] for k, v in measured.items()),
    )


_SIZE_HEADERS = [f"ms, {SMALL} steps", f"ms, {LARGE} steps", "peak MB"]


def _sizes(ours):
    return [*map(milliseconds, ours), " / ".join(f"{one.peak_mb:.0f}" for one in ours)]


def _beside(name, ours, by_hand):
    return [name, *_sizes(ours), milliseconds(by_hand), f"{by_hand.value / ours[-1].value:.2f}x"]


SECTIONS = {section.__name__: section for section in (step, sweep, variants, methods, monitor, extensions, commands)}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - SECTIONS.keys():
        sys.exit(f"No section {unknown.pop()}; there are {', '.join(SECTIONS)}.")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}", flush=True)
    for name in sys.argv[1:] or SECTIONS:
        with TemporaryDirectory() as folder, contextlib.chdir(folder):
            SECTIONS[name]()
