"""Keys of a sweep that change nothing, whose runs would be the same under different labels."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from stabgap_pl.errors import InputError
from stabgap_pl.report.groups import Group
from stabgap_pl.storage.identity import canonical, is_in_setting
from stabgap_pl.sweep.checking import Checker
from stabgap_pl.sweep.jobs import Checked
from stabgap_pl.sweep.settings import Setting

_ALSO_IN_THE_IDENTITY = ("gap.", "trainer.accelerator")


def refuse_keys_without_effect(
    settings: Sequence[Setting], answers: Sequence[Checked], fixed: Collection[str], where: str = "this sweep"
) -> None:
    """Those that have none in any setting. A `fixed` key may well be one that only says how a run is shown."""
    reasons: defaultdict[str, list[str | None]] = defaultdict(list)
    for setting, answer in zip(settings, answers, strict=True):
        for key in (*setting.values, *fixed):
            reasons[key].append(_why_unused(key, setting, answer))
    for key, found in reasons.items():
        if all(found):
            raise InputError(f"{key} has no effect in {where}: {found[0]}. Take it out of the sweep file.")


def without_unused_keys(settings: Sequence[Setting], checker: Checker) -> list[Setting]:
    """Settings that differ only in a key that neither uses become one, which is made once and not named after it."""
    answers = checker.check(settings)
    return [
        setting.without({key for key in setting.values if _why_unused(key, setting, answer)})
        for setting, answer in zip(settings, answers, strict=True)
    ]


def keys_that_changed_nothing(groups: Sequence[Group]) -> list[str]:
    """What no check can foresee, such as an argument that the user's class ignores, shows in the results."""

    def outcome(group: Group) -> str:
        return canonical([[run.metrics[name] for name in ("final_accuracy", "gaps")] for run in group.finished])

    outcomes, found = {group: outcome(group) for group in groups if group.finished}, []
    for key in dict.fromkeys(key for group in outcomes for key in group.values if is_in_setting(key)):
        by_rest = defaultdict(list)
        for group in (group for group in outcomes if key in group.values):
            by_rest[canonical(group.values | {key: None})].append(outcomes[group])
        compared = [alike for alike in by_rest.values() if len(alike) > 1]
        found += [key] if compared and all(len({*alike}) == 1 for alike in compared) else []
    return found


def _why_unused(key: str, setting: Setting, answer: Checked) -> str | None:
    counts = setting.function or is_in_setting(key, setting.names("data")) or key.startswith(_ALSO_IN_THE_IDENTITY)
    if key in setting.values and not counts:
        return "it changes no result"
    return answer.valid["unused"].get(key.replace(".init_args", "")) if answer.valid else None
