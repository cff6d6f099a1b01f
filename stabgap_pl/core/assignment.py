"""What a sweep tells the monitors within a user's function. It is in the environment, so subprocesses have it too."""

import json
import os
from dataclasses import asdict, dataclass

from stabgap_pl.storage.schemas import Setting

_VARIABLE = "STABGAP_RUN"


@dataclass(frozen=True)
class Assignment:
    """Each is the default of the option of that name."""

    setting: Setting
    run_seed: int
    dirpath: str

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}


def assigned_options() -> dict[str, object]:
    return dict(json.loads(os.environ.get(_VARIABLE, "{}")))
