"""Writing and running small sweeps."""

from pathlib import Path

import pandas as pd
import yaml

from stabgap_pl.cli.main import main

LR = "model.optimizer.init_args.lr"
FAULT = "model.network.init_args.fault"
TINY = {"data.steps_per_task": 5, "data.batch_size": 16, "eval.num_samples": 50, "trainer.accelerator": "cpu"}
SMALL = TINY | {"model.network.init_args.hidden_sizes": [16]}
UNRELIABLE = TINY | {"model.network": "tests.models.Unreliable"}


def write(**content):
    Path("sweep.yaml").write_text(yaml.safe_dump({"set": SMALL} | content, sort_keys=False))


def sweep(*args, out="out", code=0, where="--workers=0"):
    assert main(["sweep", "--config=sweep.yaml", f"--out={out}", where, *args]) == code
    return pd.read_csv(f"{out}/results.csv")
