"""Deciding which runs, of those that no sweep laid out, are seeds of one experiment."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from stabgap_pl.report.groups import Group, Run
from stabgap_pl.report.labels import FOLDER_KEY, Values, distinguishing_values, folder_names
from stabgap_pl.storage.files import CURVES_FILE, current
from stabgap_pl.storage.identity import LATER_KEYS, OWN_CODE, canonical, with_setting

GroupBy = Literal["setting", "parent"]

SOURCE = "runs"
REPEAT_KEY = "repeat"
_SEED_KEYS = ("seed", "run_seed", "random_seed")
_MOST_KEYS_IN_A_LONE_LABEL = 3


def group_runs(runs: list[Run], group_by: GroupBy) -> tuple[list[Group], list[Run]]:
    """The groups, and the runs that only repeat another, or a part of one."""
    _take_settings_and_seeds(runs)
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


def _take_settings_and_seeds(runs: list[Run]) -> None:
    """A setting made from a script's arguments often holds the seed, while `run_seed` may be the same in all."""
    for run in runs:
        run.metrics = with_setting(run.folder, run.metrics)
        run.metrics["setting"], run.seed = dict(run.metrics.get("setting") or {}), run.metrics.get("run_seed")
    for key in _SEED_KEYS:
        with_key = [run for run in runs if type(run.metrics["setting"].get(key)) is int]
        tells_nothing = (
            len({run.seed for run in with_key}) == 1 < len({run.metrics["setting"][key] for run in with_key})
        )
        for run in with_key:
            if tells_nothing or run.seed in (None, run.metrics["setting"][key]):
                run.seed = run.metrics["setting"].pop(key)
                run.metrics["setting"] = run.metrics["setting"] or {key: "any"}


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
        known = LATER_KEYS if is_fit else {}
        own = {i: one | known | one for i, one in enumerate(settings) if (OWN_CODE in one) == is_fit}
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
        own["adaptive"] = bool(run.metrics["adaptive"])
        measure = {"metric": run.measure.name, "percent": run.measure.percent, "sign": run.measure.sign}
        return measure | ({} if OWN_CODE in run.metrics["setting"] else own)

    def length(run: Run) -> Values:
        return {"tasks": len(run.metrics["task_order"]), "eval_sets": len(run.metrics["task_names"])}

    parts: list[tuple[Values, list[Run]]] = []
    for alike in _split(runs, lambda run: canonical(how(run))):
        usual = length(next((run for run in alike if run.status == "finished"), alike[0]))
        # Nothing says how long the runs that did not finish would have been.
        lengths = {id(run): length(run) if run.status == "finished" else usual for run in alike}
        for same in _split(alike, lambda run: str(lengths[id(run)])):  # noqa: B023
            parts.append((how(same[0]) | lengths[id(same[0])], same))
    return zip(distinguishing_values([values for values, _ in parts]), (one for _, one in parts), strict=True)


def _copies(runs: list[Run]) -> list[Run]:
    """Those of one setting that add nothing to another with their seed, or with their id if they have no seed."""
    for same in _split(runs, _seed_or_id):
        first_with = dict[Hashable, Run]()
        for run in same if len(same) > 1 else ():
            if (first := first_with.setdefault(_content(run), run)) is not run:
                run.leave_out("repeated", f"It has the same seed and curves as {first.folder}.")
    by_seed = _split((run for run in runs if run.status != "repeated"), _seed_or_id)
    # If all were made again after a change, a crashed run's successor belongs with the new ones.
    has_changed = any(sum(run.status != "unfinished" for run in same) > 1 for same in by_seed)
    for same in by_seed:
        ended = [run for run in same if run.status != "unfinished"]
        for run in (run for run in same if run.status == "unfinished"):
            if later := next((one for one in ended if not has_changed or _starts_as(run, one)), None):
                run.leave_out("repeated", f"It is unfinished, and {later.folder} has its setting and seed.")
    return [run for run in runs if run.status == "repeated"]


def _seed_or_id(run: Run) -> Hashable:
    return (run.metrics["run_id"] or run.folder) if run.seed is None else run.seed


def _content(run: Run) -> Hashable:
    return hashlib.sha256(_rows(run)).digest(), run.status, *run.metrics["task_ends"]


def _starts_as(part: Run, whole: Run) -> bool:
    return _rows(whole).startswith(_rows(part).rstrip().rpartition(b"\n")[0])  # a last row may yet be extended


def _rows(run: Run) -> bytes:
    return current(run.folder / CURVES_FILE).read_bytes()


def _by_round(runs: list[Run]) -> list[list[Run]]:
    """One setting and seed with other curves is no further sample: something that the setting omits has changed.

    So have two branches of one checkpoint. Runs that the user has grouped by folder stay together.
    """
    seen, have_ended = Counter[Hashable](), {_seed_or_id(run) for run in runs if run.status != "unfinished"}

    def round_of(run: Run) -> int:
        seen[_seed_or_id(run)] += 1
        return seen[_seed_or_id(run)] if run.metrics["setting"] and _seed_or_id(run) in have_ended else 1

    return _split(runs, round_of)
