"""What makes a run another run. A sweep must never serve, nor a resume continue, what was made by other code."""

import importlib
import json
import sys
from pathlib import Path

import pytest

from stabgap_pl.cli.main import main
from stabgap_pl.experiment import fingerprints, own_code
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.storage.identity import OWN_CODE, digest
from stabgap_pl.sweep import worker
from tests.runs import SMALL, error_of, fit, metrics, resume
from tests.sweeps import TINY, sweep, write

NETWORK = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        from lab.sizes import WIDTH
        super().__init__(nn.Flatten(), nn.Linear(784, WIDTH), nn.Linear(WIDTH, 10))
"""
OWN_NETWORK = [*(arg for arg in SMALL if "network" not in arg), "--model.network=lab.Net"]
pytestmark = pytest.mark.filterwarnings("ignore:.*Changing class_path")


@pytest.fixture(autouse=True)
def lab(isolated, monkeypatch):
    """A user's package, which hands on a class from one module that takes its size from another."""
    Path("lab").mkdir()
    Path("lab/__init__.py").write_text("from .networks import Net")
    Path("lab/networks.py").write_text(NETWORK)
    Path("lab/sizes.py").write_text("WIDTH = 8")
    Path("lab/plots.py").write_text("")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
        del sys.modules[name]


def identity(*args):
    return digest(Experiment("fit", ["--trainer.accelerator=cpu", *args], headless=True).setting)


def test_the_seal_is_of_this_code():
    assert own_code.own_code() == own_code.RESULTS_VERSION, "Run `make seal`; see CONTRIBUTING.md."


def test_an_edit_to_stabgap_itself_makes_runs_anew(trained, monkeypatch):
    write()
    sweep()
    monkeypatch.setattr(own_code, "source_digest", lambda: "edited")
    own_code.own_code.cache_clear()
    try:
        assert metrics(Path("out", sweep().run[0]))["setting"][OWN_CODE] == "edited"
    finally:
        own_code.own_code.cache_clear()
    assert len(trained) == 2


def test_every_key_counts_but_those_known_not_to():
    same = ["--seed_everything=3", "--trainer.logger=false", "--trainer.callbacks+=ModelSummary", "--gap.window=5"]
    assert identity(*same) == identity()
    others = ["trainer.callbacks+=tests.models.Shrinking", "trainer.precision=bf16-mixed", "ema.decay=0.9"]
    others += ["trainer.gradient_clip_val=1", "eval.every_n_steps=2", "scheduler_reset.optimizer_state=true"]
    assert len({identity(), *(identity(f"--{other}") for other in others)}) == 1 + len(others)


@pytest.mark.slow
def test_a_sweep_makes_anew_what_an_edit_can_change_and_nothing_else(trained):
    Path("data.yaml").write_text("rotations: [0, 9]")
    Path("base.yaml").write_text("model: {network: lab.Net}\ndata: data.yaml")
    write(base="base.yaml", set=TINY)
    scores = [sweep().anytime_accuracy.item()]
    for name in ("base.yaml", "data.yaml", "lab/networks.py"):
        Path(name).write_text("# a comment changes nothing\n" + Path(name).read_text())
    Path("lab/plots.py").write_text("NOT_IMPORTED = 1")
    assert len(sweep()) == len(trained) == 1
    for name, old, new in (
        ("data.yaml", "9", "90"),
        ("lab/networks.py", "10))", "10), nn.Tanh())"),
        ("lab/sizes.py", "8", "9"),
    ):
        Path(name).write_text(Path(name).read_text().replace(old, new))
        scores.append(sweep().anytime_accuracy.item())
    assert len({*scores}) == len(trained) == 4
    assert (len(sweep("--threads=2")), len(trained)) == (1, 5)


@pytest.mark.parametrize("moment", ["before", "during"])
def test_code_edited_while_a_sweep_runs_is_never_stored_as_the_old(moment, monkeypatch, capsys):
    write(set=TINY | {"model.network": "lab.Net"}, seeds=2)
    expected = sweep(out="alone")
    name = {"before": "run", "during": "train"}[moment]
    real, calls = getattr(worker, name), []

    def edit_at_the_second(argument):
        calls.append(argument)
        if len(calls) == 2:
            Path("lab/sizes.py").write_text("WIDTH = 1")
        return real(argument)

    monkeypatch.setattr(worker, name, edit_at_the_second)
    assert main(["sweep", "--config=sweep.yaml", "--out=out", "--workers=0"]) == 2
    assert "Net was edited while the sweep ran" in capsys.readouterr().err
    assert len([*Path("out/runs").iterdir()]) == 1
    Path("lab/sizes.py").write_text("WIDTH = 8")
    assert sweep().equals(expected)


@pytest.mark.parametrize(
    "source",
    [
        "try:\n    from .sizes import WIDTH\nexcept ImportError:\n    from lab.sizes import WIDTH",
        "import importlib\nname = 'sizes'\nWIDTH = importlib.import_module(f'lab.{name}').WIDTH",
    ],
)
def test_imports_in_a_fallback_or_by_a_computed_name_count(source, request):
    request.addfinalizer(lambda: sys.modules.pop("alone", None))
    Path("alone.py").write_text(f"{source}\nfrom torch import nn\nclass Net(nn.Identity): ...")
    before = identity("--model.network=alone.Net")
    Path("lab/sizes.py").write_text("WIDTH = 80")
    assert identity("--model.network=alone.Net") != before


def test_a_module_that_was_edited_after_its_import_is_refused(capsys, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    importlib.import_module("lab.sizes")
    Path("lab/sizes.py").write_text("WIDTH = 80")
    assert "sizes.py has been edited since" in error_of(capsys, "fit", *OWN_NETWORK)


def test_a_run_does_not_start_from_what_the_last_left_in_a_module():
    Path("lab/sizes.py").write_text("import itertools\nWIDTHS = itertools.count(8)")
    Path("lab/networks.py").write_text(NETWORK.replace("import WIDTH", "import WIDTHS; WIDTH = next(WIDTHS)"))
    write(set=TINY | {"model.network": "lab.Net"}, seeds=2)
    both = sweep()
    write(set=TINY | {"model.network": "lab.Net"}, seeds=[1])
    assert sweep(out="alone").anytime_accuracy.item() == both.anytime_accuracy[1]


@pytest.mark.parametrize("marker", ["stack/site-packages/any.txt", "target/library-1.0.dist-info"])
def test_a_library_from_any_folder_on_the_path_is_imported_once(marker, monkeypatch, request):
    request.addfinalizer(lambda: sys.modules.pop("library", None))
    Path(marker).mkdir(parents=True)
    Path(marker).with_name("library.py").write_text("open('imports.txt', 'a').write('.')")
    monkeypatch.syspath_prepend(Path(marker).parent.absolute())
    Path("lab/sizes.py").write_text("import library\nWIDTH = 8")
    write(set=TINY | {"model.network": "lab.Net"}, seeds=2)
    assert (len(sweep()), Path("imports.txt").read_text()) == (2, ".")


def test_a_file_that_a_callback_writes_is_no_input():
    for name in ("stats.yaml", "rules.yaml"):
        Path(name).write_text("a: 1")
    callback = {"class_path": "mine.Stats", "init_args": {"out_file": "stats.yaml", "rules": "rules.yaml"}}
    found = fingerprints.identify({"trainer": {"callbacks": [callback]}})
    assert [key for key in found if key.endswith(".yaml")] == ["content of rules.yaml"]


def test_a_resume_refuses_other_code_unless_told(capsys):
    run = fit(*OWN_NETWORK, "--trainer.max_steps=5", small=False)
    checkpoint = f"--ckpt_path={run}/checkpoints/last.ckpt"
    assert "trainer.callbacks" in error_of(capsys, "fit", checkpoint, "--trainer.callbacks+=tests.models.Shrinking")
    Path("lab/sizes.py").write_text("WIDTH = 8\nDEPTH = 2")
    assert "allow_edits" in error_of(capsys, "fit", checkpoint)
    runs = run, resume(run, "--checkpoint.allow_edits=true"), fit(*OWN_NETWORK, small=False)
    assert len({json.dumps(metrics(one)["setting"], sort_keys=True) for one in runs}) == 3
    Path("lab/sizes.py").write_text("WIDTH = 9")
    assert main(["fit", checkpoint, "--checkpoint.allow_edits=true"]) == 2
    assert "does not fit the model" in capsys.readouterr().err
