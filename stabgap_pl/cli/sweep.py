"""`stabgap sweep`: a grid or a search, over seeds."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from stabgap_pl.cli.arguments import CommandParser
from stabgap_pl.errors import InputError
from stabgap_pl.limits import check_count


def _parser() -> CommandParser:
    parser = CommandParser(prog="stabgap sweep", description="Run a grid or a search. Running it again continues it.")
    add = parser.add_argument
    add("-c", "--config", type=Path, required=True, metavar="FILE", help="sweep file, such as configs/sweeps/demo.yaml")
    add("--out", type=Path, required=True, metavar="DIR", help="folder for the results")
    add("--dry-run", action="store_true", help="check every setting, and estimate time and disk")
    add("--seeds", type=int, metavar="N", help="seeds for each setting, in place of the file's")
    add("--sample", type=int, metavar="N", help="run a seeded random sample of N settings of the grid")
    add("--only-grid", type=int, metavar="N", help="run only the Nth of the file's joined grids, counting from 1")
    add("--only-part", metavar="NAME", help="run only this one of the file's parts")
    add("--rerun-best", type=int, metavar="N", help="run the N best settings again on fresh seeds; 0 for none")
    add("--rerun-seeds", type=int, metavar="N", help="how many fresh seeds (default: 20)")
    add("--rank-by", metavar="METRIC", help="default: the file's, else smoothed_objective")
    add("--workers", type=int, metavar="N", help="local processes (default: one for each GPU or core; 0: this process)")
    add("--threads", type=int, metavar="N", help="CPU threads for each run (default: 1)")
    add("--scheduler", metavar="ADDRESS", help="run on the Dask cluster at this address, such as tcp://host:8786")
    add("--engine", choices=("single", "stacked"), default="single", help="stacked trains many MLPs as one, for GPUs")
    add("--stack-size", type=int, default=32, metavar="N", help="runs in one stacked model (default: 32)")
    return parser


def sweep(args: list[str]) -> int:
    given = _parser().parse_args(args)
    for name, least in (("workers", 0), ("threads", 1), ("stack_size", 1)):
        if getattr(given, name) is not None:
            check_count(f"--{name.replace('_', '-')}", getattr(given, name), least=least, most=4096)
    if given.scheduler and given.workers is not None:
        raise InputError("--workers counts local processes; with --scheduler the cluster decides.")
    from stabgap_pl.storage.sweeps import SweepFolder
    from stabgap_pl.sweep.driver import check_sweep, dry_run, run_sweep
    from stabgap_pl.sweep.executors import dask_workers, local_workers
    from stabgap_pl.sweep.parts import read_parts
    from stabgap_pl.sweep.runner import Engine
    from stabgap_pl.sweep.spec import SweepSpec

    changes = _without_none(seeds=given.seeds, sample=given.sample, rank_by=given.rank_by)
    rerun = _without_none(best=given.rerun_best, seeds=given.rerun_seeds)
    specs = {}
    for name, content in read_parts(given.config, given.only_part).items():
        with _naming_the_part(name):
            specs[name] = SweepSpec(given.config, content | changes, rerun, given.threads, given.only_grid)
    if given.scheduler:
        workers = dask_workers(given.scheduler)
    else:
        threads, runs = max(spec.threads for spec in specs.values()), max(spec.runs for spec in specs.values())
        accelerators = {one for spec in specs.values() for one in spec.accelerators}
        workers = local_workers(given.workers, threads, runs, accelerators)
    action, engine, codes = dry_run if given.dry_run else run_sweep, Engine(given.engine, given.stack_size), []
    with closing(workers):
        for name, spec in [*specs.items()][1:]:  # so that a mistake does not show only after hours
            with _naming_the_part(name):
                check_sweep(spec, SweepFolder(given.out / name), workers, engine)
        for name, spec in specs.items():
            if name:
                print(f"\nPart {name}", flush=True)
            codes.append(action(spec, SweepFolder(given.out / name), workers, engine))
    return max(codes)


@contextmanager
def _naming_the_part(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if name:
            raise InputError(f"In the part {name}: {error}") from error
        raise


def _without_none(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
