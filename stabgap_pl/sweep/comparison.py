"""The rows of a comparison: each is tuned on its own, and its best setting stands for it."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from stabgap_pl.errors import InputError
from stabgap_pl.report.groups import Group, ranked
from stabgap_pl.storage.identity import digest
from stabgap_pl.storage.sweeps import ROW_KEY
from stabgap_pl.sweep.checking import Checker
from stabgap_pl.sweep.effects import refuse_keys_without_effect, without_unused_keys
from stabgap_pl.sweep.outcome import require_ranking
from stabgap_pl.sweep.runner import Runner
from stabgap_pl.sweep.settings import Setting
from stabgap_pl.sweep.spec import SweepSpec


class Comparison:
    """
    Attributes:
        settings: Those of all rows. After `tune`, each row has one.
        trials: Those of the rows that have several, as they are scored to choose among them.
    """

    def __init__(self, spec: SweepSpec, checker: Checker) -> None:
        self._spec, self.settings = spec, spec.grid_settings()
        tuned = (one for one in self.settings if spec.rows[one.values[ROW_KEY]] > 1)
        self.trials = [spec.setting(one.values, is_trial=True) for one in tuned]
        _refuse_shared_settings(self.settings, checker)
        _refuse_other_data(self.settings, checker)
        for row in spec.rows:  # a row whose key has no effect would go untuned
            own = [one for one in self.settings if one.values[ROW_KEY] == row]
            refuse_keys_without_effect(own, checker.check(own), (), f"the row {row}")
        refuse_keys_without_effect(self.trials, checker.require_valid(self.trials), spec.fixed_in_trials, "the trials")

    def tune(self, runner: Runner) -> list[Group]:
        """Run the trials, and leave each row with its best setting. The first wins a tie."""
        groups = runner.run(self.trials, self._spec.tuning_seeds, "search")
        by_row: defaultdict[str, dict[Group, Setting]] = defaultdict(dict)
        for trial, group in zip(self.trials, groups, strict=True):
            by_row[trial.values[ROW_KEY]].setdefault(group, trial)
        for row, tried in by_row.items():
            require_ranking([*tried], self._spec.rank_by, runner.folder, needs_a_best=True)
            best = tried[ranked(tried, self._spec.rank_by)[0]]
            self.settings = [one for one in self.settings if one.values[ROW_KEY] != row or one.values is best.values]
        return runner.groups


def _refuse_shared_settings(settings: list[Setting], checker: Checker) -> None:
    """They would be one set of runs, and so one row."""
    rows: dict[str, str] = {}
    for setting, answer in zip(settings, checker.check(without_unused_keys(settings, checker)), strict=True):
        row = setting.values[ROW_KEY]
        if answer.valid and (other := rows.setdefault(digest(answer.valid["identity"]), row)) != row:
            raise InputError(f"The rows {other} and {row} have a setting in common. Take it out of one of them.")


def _refuse_other_data(settings: list[Setting], checker: Checker) -> None:
    """A row's `base` replaces the file's whole, so it may bring other tasks that nobody meant to compare."""

    def data_of(setting: Setting) -> dict[str, Any]:
        return {key: value for key, value in setting.base.items() if str(key).partition(".")[0] == "data"}

    for setting in {(one.values[ROW_KEY], id(one.base)): one for one in settings if not one.function}.values():
        own, usual = data_of(setting), data_of(settings[0])
        if own != usual:  # but one may only spell out a default, or a key that `set` replaces
            base = {key: value for key, value in setting.base.items() if key not in own} | usual
            ours, theirs = (one.valid for one in checker.check([setting, replace(setting, base=base)]))
            if ours and (not theirs or ours["identity"] != theirs["identity"]):
                raise InputError(
                    f"The base configs of the rows {settings[0].values[ROW_KEY]} and {setting.values[ROW_KEY]} differ "
                    "in `data`. Put those keys under `set` for all rows, or in each row if they are meant to differ."
                )
