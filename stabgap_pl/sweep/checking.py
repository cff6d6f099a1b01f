"""Having the workers check settings, which also tells what each one really is."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import batched

from stabgap_pl.errors import InputError
from stabgap_pl.report.labels import describe_values
from stabgap_pl.storage.identity import digest
from stabgap_pl.storage.schemas import Identity, ValidSetting
from stabgap_pl.sweep import jobs
from stabgap_pl.sweep.executors import Workers
from stabgap_pl.sweep.jobs import Checked, Machine
from stabgap_pl.sweep.settings import Setting, in_order

_SETTINGS_CHECKED_AT_ONCE = 200


class Checker:
    """`stored` keeps, from one start to the next, the answers that depend on no file of the user's."""

    def __init__(self, workers: Workers, stored: dict[str, ValidSetting]) -> None:
        self._workers, self.stored = workers, stored
        self._answers: dict[str, Checked] = {}

    @cached_property
    def machines(self) -> list[Machine]:
        # Asking them all starts them all, so that they import torch side by side.
        answers = [done.result() for _, done in self._workers.completed(jobs.describe, range(self._workers.size))]
        return [*dict(sorted({digest(machine): machine for machine in answers}.items())).values()]

    def key(self, setting: Setting) -> str:
        return digest([in_order([setting.base, setting.overrides]), setting.function, self._machines_digest])

    def check(self, settings: Sequence[Setting]) -> list[Checked]:
        keys = {id(setting): self.key(setting) for setting in settings}
        self._answers |= {key: Checked(self.stored[key]) for key in keys.values() if key in self.stored}
        new = [setting for setting in settings if keys[id(setting)] not in self._answers]
        if len(new) > _SETTINGS_CHECKED_AT_ONCE:
            print(f"Checking {len(new):,} settings ...", file=sys.stderr)
        messages = set()
        for setting, answer in self._ask(grouped_by_shared_part(new, lambda one: one, _SETTINGS_CHECKED_AT_ONCE)):
            messages |= set(answer.warnings)
            self._answers[keys[id(setting)]] = answer
            if answer.valid and not answer.names_files:
                self.stored[keys[id(setting)]] = answer.valid
        for message in sorted(messages):
            warnings.warn(message, stacklevel=1)
        return [self._answers[keys[id(setting)]] for setting in settings]

    def require_valid(self, settings: Sequence[Setting]) -> list[Checked]:
        """A setting that killed its worker may be valid on a larger machine. Its runs fail, and the others go on."""
        answers = self.check(settings)
        invalid = [(one, answer) for one, answer in zip(settings, answers, strict=True) if not answer.valid]
        refused = [pair for pair in invalid if not pair[1].killed_its_worker or len(invalid) == len(settings)]
        if refused:
            setting, answer = refused[0]
            more = f" ({len(refused) - 1} more settings are invalid.)" if refused[1:] else ""
            raise InputError(f"With {describe_values(setting.values) or 'the base config'}: {answer.error}{more}")
        return answers

    def identities(self, valid: ValidSetting) -> list[Identity]:
        """What its runs may be. On a cluster of unlike machines, that depends on which one takes a run."""
        found, devices = valid["identity"], (machine["devices"].get(valid["accelerator"]) for machine in self.machines)
        others = (device | {"threads": found["environment"]["threads"]} for device in devices if device)
        return [found, *(found | {"environment": other} for other in others if other != found["environment"])]

    @cached_property
    def _machines_digest(self) -> str:
        return digest(self.machines)

    def _ask(self, batches: list[list[Setting]]) -> list[tuple[Setting, Checked]]:
        answers: list[tuple[Setting, Checked]] = []
        broken = []
        for alike, future in self._workers.completed(jobs.check, batches):
            if (error := future.exception()) is None:
                answers += zip(alike, future.result(), strict=True)
            elif len(alike) > 1:
                broken += [[setting] for setting in alike]
            else:
                cause = f"Its worker died or failed while checking it, perhaps out of memory ({error!r:.200})."
                answers.append((alike[0], Checked(error=cause, killed_its_worker=True)))
        return answers + (self._ask(broken) if broken else [])


def grouped_by_shared_part[Item](
    items: Iterable[Item], setting_of: Callable[[Item], Setting], size: int
) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[setting_of(item).shared_part].append(item)
    return [list(batch) for alike in groups.values() for batch in batched(alike, size, strict=False)]
