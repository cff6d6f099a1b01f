"""Reading a sweep file."""

import math
import random
import re
import sys
from pathlib import Path
from typing import Any

from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_SWEEP_RUNS, check_count
from stabgap_pl.metrics.registry import DEFAULT_RANKING, RUN_METRICS
from stabgap_pl.storage.configs import checked_section, flatten, read_config, with_named_configs
from stabgap_pl.storage.sweeps import ROW_KEY
from stabgap_pl.sweep.search_space import Search
from stabgap_pl.sweep.settings import Function, Setting, overlaid

KEYS = (
    *("function", "base", "set", "seeds", "rank_by"),
    *("grid", "sample", "sample_seed", "search", "rerun", "compare", "tuning"),
)
_NOT_SWEPT = {"seed_everything": "use `seeds`", "threads": "use --threads", "ckpt_path": "runs start from scratch"}
_ACCELERATOR = "trainer.accelerator"
_HOLDOUT = "data.holdout"
_TRIAL_HOLDOUT = 0.1
_FIRST_FRESH_SEED = 1000


class SweepSpec:
    """A checked sweep. `path` is its file, and `rerun` replaces keys of its rerun section.

    Attributes:
        rows: Each name in `compare`, with its number of settings. Several are tried on `tuning_seeds`.
    """

    rerun_best: int
    rerun_seeds: list[int]

    def __init__(
        self,
        path: Path,
        content: dict[str, Any],
        rerun: dict[str, Any],
        threads: int | None,
        only_grid: int | None = None,
    ) -> None:
        self.path = path
        content = checked_section(content, str(path), KEYS)
        self._bases: dict[str, dict[str, Any]] = {}
        self._files: dict[tuple[str, str], Any] = {}
        self._base = content.get("base")
        self._is_function = "function" in content
        self._fixed = self._overrides(content.get("set", {}), "set")
        self.threads: int = threads or (not self._is_function and self._read_base(self._base).get("threads")) or 1
        check_count("threads", self.threads)
        self._function = _function(content["function"], path, self.threads) if self._is_function else None
        self.seeds = _seeds(content.get("seeds", 1), "seeds", first=0)
        self.rank_by: str = content.get("rank_by", DEFAULT_RANKING)
        if self.rank_by not in [*RUN_METRICS]:
            raise InputError(f"rank_by is {self.rank_by!r}; the metrics are {', '.join(RUN_METRICS)}.")
        self._read_rerun(checked_section(content.get("rerun", {}), "rerun", ("best", "seeds")) | rerun)
        self.search = self._search(content["search"]) if "search" in content else None
        if self.search and content.keys() & {"grid", "sample"}:
            raise InputError("A sweep has either a `search` or a `grid`; `set` fixes values for a search.")
        self._grids, self._other_grids = self._read_grids(content.get("grid", {})), list[dict[str, list[Any]]]()
        self._read_comparison(content)
        if only_grid is not None:
            if self.rows:
                raise InputError("--only-grid is for a file with a `grid`. Rows that have been run are not run again.")
            count = len(self._grids) if "grid" in content else 0
            if not 1 <= only_grid <= count:
                raise InputError(f"--only-grid {only_grid} is not one of the {count} grids in {path}.")
            self._other_grids, self._grids = self._grids, [self._grids.pop(only_grid - 1)]
        self.grid_size = _size(self._grids)
        self._sample, self._sample_seed = content.get("sample"), content.get("sample_seed", 0)
        if self._sample is not None:
            check_count("sample", self._sample)
            check_count("sample_seed", self._sample_seed, least=0)
            check_count("The number of settings to sample from", self.grid_size, most=sys.maxsize)
        self.size: int = self.search.trials if self.search else min(self.grid_size, self._sample or self.grid_size)
        self.rerun_best = min(self.rerun_best, self.size)
        self.runs = (len(self.rows) or self.size) * len(self.seeds) + self.rerun_best * len(self.rerun_seeds)
        self.runs += sum(count for count in self.rows.values() if count > 1) * len(self.tuning_seeds)
        if self.runs > MAX_SWEEP_RUNS:
            raise InputError(f"This sweep has {self.runs:,} runs; the limit is {MAX_SWEEP_RUNS:,}. Try --sample N.")

    @property
    def is_whole(self) -> bool:
        """Whether it is a search, or more than a sample of its grids."""
        return self.search is not None or self.size == self.grid_size

    @property
    def fixed_keys(self) -> list[str]:
        """Those of `set`, if every setting of the file is run. Else they may be meant for the others."""
        return [*self._fixed] if self.is_whole and not self._other_grids else []

    @property
    def accelerators(self) -> set[str]:
        """Every value of trainer.accelerator that a run may have."""
        if self._is_function:
            return {"auto"}
        spaces = [self.search.ranges] if self.search else self._grids
        bases = [name for space in spaces for name in space.get("base", [self._base])]
        swept = {str(value) for space in spaces for value in space.get(_ACCELERATOR, ())}
        return swept or {str(self.setting({"base": base}).merged().get(_ACCELERATOR, "auto")) for base in bases}

    def is_in_other_grid(self, values: dict[str, Any]) -> bool:
        """Whether these values are of a grid that `only_grid` leaves out. They lack the keys that had no effect."""
        return any(all(value in grid.get(key, ()) for key, value in values.items()) for grid in self._other_grids)

    def grid_settings(self) -> list[Setting]:
        if self.size == self.grid_size:
            return [self.setting(self._point(index)) for index in range(self.size)]
        # Drawn one by one, so that a larger sample continues a smaller one.
        draw, chosen = random.Random(self._sample_seed), set[int]()
        while len(chosen) < self.size:
            chosen.add(draw.randrange(self.grid_size))
        return [self.setting(self._point(index)) for index in sorted(chosen)]

    def setting(self, values: dict[str, Any], is_trial: bool = False) -> Setting:
        """A trial is run to choose a setting, and so is scored on held-out images."""
        base = self._read_base(values.get("base", self._base))
        swept = {key: value for key, value in values.items() if key not in ("base", ROW_KEY)}
        spelled_out = {key.replace(".init_args", "") for key in flatten(swept)}
        fixed = overlaid(self._fixed, self.fixed_in_trials) if is_trial else self._fixed
        given = {key: value for key, value in fixed.items() if key.replace(".init_args", "") not in spelled_out}
        # A section or a class comes before the keys within it, which it would otherwise replace.
        in_order = sorted((given | swept).items(), key=lambda item: _depth(item[0]))
        if self._function is not None:
            return Setting(base, dict(in_order), values, self._function)
        overrides = {key: self._named(key, value) for key, value in in_order}
        plain, defaults = Setting(base, overrides, values), dict[str, Any]()
        merged = plain.merged()
        if "eval.seen_only" not in merged:
            defaults["eval.seen_only"] = True  # no metric reads a task before it arrives
        # A base may be a run's own config.yaml, which spells out a holdout of 0 that nobody chose for a trial.
        if is_trial and not plain.names("data") and _HOLDOUT not in flatten(overrides) and not merged.get(_HOLDOUT):
            defaults[_HOLDOUT] = _TRIAL_HOLDOUT
        return Setting(base, overrides | defaults | {"threads": self.threads}, values)

    def _named(self, key: str, value: Any) -> Any:
        """A file that stands for a section is read once, so that an edit cannot reach the runs that are yet to come."""
        if not isinstance(value, str):
            return value
        if (key, value) not in self._files:
            self._files[key, value] = with_named_configs({key: value}, self.path.parent)[key]
        return self._files[key, value]

    def _point(self, index: int) -> dict[str, Any]:
        """The grids' `index`th combination, found without expanding them."""
        for grid in self._grids:
            size = math.prod(map(len, grid.values()))
            if index < size:
                break
            index -= size
        point = {}
        for key, choices in grid.items():
            size //= len(choices)
            position, index = divmod(index, size)
            point[key] = choices[position]
        return point

    def _read_base(self, name: Any) -> dict[str, Any]:
        if name is None:
            return {}
        if str(name) not in self._bases:
            path = self.path.parent / Path(str(name)).expanduser()
            base = read_config(path) if self._is_function else with_named_configs(read_config(path), path.parent)
            if not self._is_function and base.pop("ckpt_path", None):
                raise InputError(f"The base config {name} has a ckpt_path, but a sweep's runs start from scratch.")
            self._bases[str(name)] = base
        return self._bases[str(name)]

    def _overrides(self, content: Any, name: str, depth: int = 8) -> dict[str, Any]:
        if not isinstance(content, dict):
            raise InputError(f"`{name}` must map config keys to values, such as data.batch_size: [64, 128].")
        overrides, refused = flatten(content, 1 if self._is_function else depth), _NOT_SWEPT
        if self._is_function:
            refused = {"seed": "use `seeds`, and the function is given each"}
        refused = refused | {ROW_KEY: "name the rows with `compare`"}
        for key in overrides.keys() & refused.keys():
            raise InputError(f"{key} cannot be in `{name}`: {refused[key]}.")
        return overrides

    def _read_grids(self, content: Any, name: str = "grid") -> list[dict[str, list[Any]]]:
        grids = [
            self._overrides(one, name) for one in (content if isinstance(content, list) and content else [content])
        ]
        for key, value in (item for grid in grids for item in grid.items()):
            if self._is_function and isinstance(value, dict):
                raise InputError(f"In a grid, {key} needs a list. To sweep a value within it, write {key}.NAME: [...].")
            check_count(f"The number of values of {key}", len(value) if isinstance(value, list) else 1)
        return [{key: value if isinstance(value, list) else [value] for key, value in one.items()} for one in grids]

    def _search(self, content: Any) -> Search:
        search = checked_section(content, "search", ("trials", "ranges", "seed"))
        ranges = self._overrides(search.get("ranges"), "search.ranges", depth=1)
        return Search(search.get("trials", 0), ranges, search.get("seed", 0))

    def _read_rerun(self, rerun: dict[str, Any]) -> None:
        self.rerun_best = rerun.get("best", 1 if rerun else 0)
        check_count("rerun.best", self.rerun_best, least=0)
        self.rerun_seeds = self._fresh_seeds(rerun.get("seeds", 20), "rerun.seeds")

    def _read_comparison(self, content: dict[str, Any]) -> None:
        rows, tuning = content.get("compare"), checked_section(content.get("tuning", {}), "tuning", ("seeds", "set"))
        self.rows: dict[str, int] = {}
        self.tuning_seeds = self._fresh_seeds(tuning.get("seeds", 1), "tuning.seeds")
        self.fixed_in_trials = self._overrides(tuning.get("set", {}), "tuning.set")
        if rows is None:
            if tuning:
                raise InputError("`tuning` is for the rows of `compare`, and this sweep has none.")
            return
        if content.keys() & {"grid", "sample", "search"} or self.rerun_best:
            raise InputError("A sweep with `compare` has no grid, sample, search or rerun: each row has its own grid.")
        if not isinstance(rows, dict) or not rows or not all(isinstance(name, str) and name.strip() for name in rows):
            raise InputError("`compare` must map names to grids, as in `Replay: {model.method: ER}`.")
        self._grids = []
        for name, row in rows.items():
            grids = self._read_grids(row, f"compare.{name}")
            self.rows[name] = _size(grids)
            self._grids += [{ROW_KEY: [name]} | grid for grid in grids]

    def _fresh_seeds(self, content: Any, name: str) -> list[int]:
        seeds = _seeds(content, name, max(_FIRST_FRESH_SEED, max(self.seeds) + 1))
        if shared := {*seeds} & {*self.seeds}:
            raise InputError(f"{name} must be fresh, but seed {min(shared)} is among `seeds` too.")
        return seeds


def _size(grids: list[dict[str, list[Any]]]) -> int:
    return sum(math.prod(map(len, grid.values())) for grid in grids)


def _depth(key: str) -> int:
    is_epochs = key == "data.epochs_per_task"  # they come after the steps, which would also replace them
    return key.removesuffix(".class_path").replace(".init_args", "").count(".") + is_epochs


def _seeds(content: Any, name: str, first: int) -> list[int]:
    if not isinstance(content, list):
        check_count(name, content, most=MAX_SWEEP_RUNS)
        return list(range(first, first + content))
    check_count(f"The number of {name}", len(content))
    for seed in content:
        check_count(f"Each of {name}", seed, least=0, most=2**32 - 1)
    return list(dict.fromkeys(content))


def _function(name: Any, path: Path, threads: int) -> Function:
    if not isinstance(name, str) or not re.fullmatch(r"\w+(\.\w+)+", name) or name.endswith(".py"):
        raise InputError(f"function is {name!r}; give a module and its function, such as train.main for train.py.")
    return Function(name, str(path.parent.resolve()), threads)
