"""Deciding which runs, of those that no sweep laid out, are seeds of one experiment."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from stabgap_pl.report.groups import Group, Run
from stabgap_pl.report.labels import FOLDER_KEY, Values, distinguishing_values, folder_names
from stabgap_pl.storage.files import CURVES_FILE, current
from stabgap_pl.storage.identity import OWN_CODE, canonical, with_setting

GroupBy = Literal["setting", "parent"]

SOURCE = "runs"
REPEAT_KEY = "repeat"
_SEED_KEYS = ("seed", "run_seed", "random_seed")
_MOST_KEYS_IN_A_LONE_LABEL = 3


def group_runs(runs: list[Run], group_by: GroupBy) -> tuple[list[Group], list[Run]]:
    """The groups, and the runs that only repeat another, or a part of one."""
    for run in runs:
        _take_setting_and_seed(run)
    repeated = _earlier_parts(runs)
    runs = [run for run in runs if run.status != "continued"]
    by_setting = _split((run for run in runs if run.metrics["setting"]), lambda run: canonical(run.metrics["setting"]))
    by_folder = _by_folder([run for run in runs if not run.metrics["setting"]], group_by)
    folders = ({FOLDER_KEY: name} for name in folder_names([*by_folder]))
    groups = []
    for values, own in zip([*_labels_of(by_setting), *folders], [*by_setting, *by_folder.values()], strict=True):
        for differences, alike in _measured_alike(own):
            repeated += _copies(alike)
            rounds = _by_round([run for run in alike if run.status != "repeated"])
            for number, members in enumerate(rounds, 1):
                repeat = {REPEAT_KEY: number} if number > 1 else {}
                groups.append(Group(SOURCE, values | differences | repeat, "runs", members))
    return groups, repeated


def _split(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return [*parts.values()]


def _take_setting_and_seed(run: Run) -> None:
    """A setting made from a script's arguments often holds the seed too."""
    run.metrics = with_setting(run.folder, run.metrics)
    setting, run.seed = dict(run.metrics.get("setting") or {}), run.metrics.get("run_seed")
    for key in _SEED_KEYS:
        if type(setting.get(key)) is int and run.seed in (None, setting[key]) and len(setting) > 1:
            run.seed = setting.pop(key)
    run.metrics["setting"] = setting


def _earlier_parts(runs: list[Run]) -> list[Run]:
    """Unfinished runs that went on in another folder. Branches of one checkpoint share its id, but not what follows."""

    def scores(run: Run) -> list[Any]:
        return list(run.metrics.get("final_accuracy", []))

    parts = []
    for same in _split(runs, lambda run: (run.metrics["run_id"] or run.folder, canonical(run.metrics["setting"]))):
        same.sort(key=lambda run: (run.status != "unfinished", len(scores(run))))
        for index, run in enumerate(same):
            later = (one for one in same[:index:-1] if scores(one)[: len(scores(run))] == scores(run))
            if run.status == "unfinished" and (last := next(later, None)):
                run.leave_out("continued", f"It went on in {last.folder}.")
                parts.append(run)
    return parts


def _labels_of(by_setting: list[list[Run]]) -> list[Values]:
    """Runs of `stabgap fit` are told from each other, and the user's own from each other."""
    settings = [runs[0].metrics["setting"] for runs in by_setting]
    values: dict[int, Values] = {}
    for is_fit in (True, False):
        own = {index: setting for index, setting in enumerate(settings) if (OWN_CODE in setting) == is_fit}
        values |= dict(zip(own, distinguishing_values([*own.values()]), strict=True))
    return [
        values[index] or (one if len(one) <= _MOST_KEYS_IN_A_LONE_LABEL else {}) for index, one in enumerate(settings)
    ]


def _by_folder(runs: list[Run], group_by: GroupBy) -> dict[Path, list[Run]]:
    """A run that found its folder taken lies in a subfolder of the first, so those two are siblings."""
    parents, by_folder = {run.folder.parent for run in runs}, defaultdict(list)
    for run in runs:
        is_own = group_by == "setting" or run.folder in parents
        by_folder[run.folder if is_own else run.folder.parent].append(run)
    return by_folder


def _measured_alike(runs: list[Run]) -> Iterator[tuple[Values, list[Run]]]:
    """Split by what the runs' files say of them, whatever their setting does, with the values that differ."""

    def how(run: Run) -> Values:
        sampling, averaging = run.metrics.get("sampling") or {}, run.metrics.get("averaging")
        own = {key: sampling.get(key) for key in ("num_samples", "resample")}
        own["averaging"] = averaging and (averaging["decay"] or averaging["by"])
        measure = {"metric": run.measure.name, "percent": run.measure.percent, "sign": run.measure.sign}
        return measure | ({} if OWN_CODE in run.metrics["setting"] else own)

    def length(run: Run) -> Values:
        return {"tasks": len(run.metrics["task_order"]), "eval_sets": len(run.metrics["task_names"])}

    parts: list[tuple[Values, list[Run]]] = []
    for alike in _split(runs, lambda run: canonical(how(run))):
        first, *others = _split((run for run in alike if run.status == "finished"), lambda run: str(length(run))) or [
            []
        ]
        first += [run for run in alike if run.status != "finished"]  # nothing says how long they would have been
        parts += [(how(one[0]) | length(one[0]), one) for one in (first, *others)]
    return zip(distinguishing_values([values for values, _ in parts]), (one for _, one in parts), strict=True)


def _copies(runs: list[Run]) -> list[Run]:
    """Those of one setting that add nothing to another with their seed, or with their id if they have no seed."""
    copies = []
    for same in _split(runs, lambda run: (run.metrics["run_id"] or run.folder) if run.seed is None else run.seed):
        ended, first_with = [run for run in same if run.status != "unfinished"], dict[Hashable, Run]()
        for run in same if len(same) > 1 else ():
            if run.status == "unfinished" and ended:
                run.leave_out("repeated", f"It is unfinished, and {ended[0].folder} is the same run made to its end.")
            elif (first := first_with.setdefault(_content(run), run)) is not run:
                run.leave_out("repeated", f"It has the same seed and curves as {first.folder}.")
        copies += [run for run in same if run.status == "repeated"]
    return copies


def _content(run: Run) -> Hashable:
    return hashlib.sha256(current(run.folder / CURVES_FILE).read_bytes()).digest(), *run.metrics["task_ends"]


def _by_round(runs: list[Run]) -> list[list[Run]]:
    """One setting and seed with other curves is no further sample: something that the setting omits has changed.

    So have two branches of one checkpoint. Runs that the user has grouped by folder stay together.
    """
    seen = Counter[Hashable]()

    def round_of(run: Run) -> int:
        key = (run.metrics["run_id"] or run.folder) if run.seed is None else run.seed
        seen[key] += 1
        return seen[key] if run.metrics["setting"] and run.status != "unfinished" else 1

    return _split(sorted(runs, key=lambda run: run.status == "unfinished"), round_of)
