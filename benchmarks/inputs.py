"""Large inputs for the commands that only read."""

from pathlib import Path

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

from stabgap_pl.storage.configs import read_config
from stabgap_pl.storage.runs import read_metrics, write_metrics
from stabgap_pl.storage.sweeps import SweepFolder
from stabgap_pl.sweep.executors import local_workers
from stabgap_pl.sweep.runner import Engine, Runner
from stabgap_pl.sweep.spec import SweepSpec


def table(path, rows):
    scores = np.random.default_rng(0).uniform(80, 95, (rows + 1, 3))
    np.savetxt(
        path,
        np.column_stack([np.arange(rows + 1), scores]),
        ["%d", *["%.2f"] * 3],
        ",",
        header="step,task_1,task_2,task_3",
        comments="",
    )


def events(path, points):
    with Path(path).open("wb") as file:
        writer = RecordWriter(file)
        for step, score in enumerate(np.random.default_rng(0).uniform(80, 95, points + 1)):
            writer.write(
                Event(step=step, summary={"value": [{"tag": "acc", "simple_value": score}]}).SerializeToString()
            )


def image_folder(path):
    draw = np.random.default_rng(0)
    for label in range(10):
        Path(path, str(label)).mkdir(parents=True)
        for index in range(500):
            Image.fromarray(draw.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(f"{path}/{label}/{index}.png")


def finished_sweep(config, out, run):
    """Fill a sweep's folder with copies of one real run."""
    spec, folder = SweepSpec(Path(config), read_config(Path(config)), {}, None), SweepFolder(Path(out))
    files = {name: Path(run, name).read_bytes() for name in ("config.yaml", "curves.csv", "metrics.json")}
    folder.path.mkdir()
    runner = Runner(folder, local_workers(0, 1, 1, {"cpu"}), Engine(), spec.rank_by, tqdm(disable=True))
    for missing in runner.enlist(spec.grid_settings(), spec.seeds, "grid")[1]:
        folder.save_run(missing.job.name, files)


def as_own_runs(sweep, out, settings):
    """Turn a sweep's runs into many seeds of a few settings, all of whose curves a report has to read."""
    for index, run in enumerate(sorted(Path(sweep, "runs").rename(out).iterdir())):
        own = {"setting": {"method": index % settings}, "run_seed": index // settings, "run_id": str(index)}
        write_metrics(run, read_metrics(run) | own)
