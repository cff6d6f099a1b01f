"""The version of each kind of stored file. A kind's version is one more than the number of its migrations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import msgspec

from stabgap_pl.errors import InputError
from stabgap_pl.storage import migrations, schemas

VERSION_KEY = "format_version"


@dataclass(frozen=True)
class Format[Content: Mapping[str, Any]]:
    """`migrations[n]` turns version n + 1 into the next."""

    schema: type[Content]
    migrations: tuple[Callable[[dict[str, Any]], dict[str, Any]], ...] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def stamped(self, content: Content) -> dict[str, Any]:
        return {VERSION_KEY: self.version, **content}

    def read(self, stored: Mapping[str, Any], source: object) -> Content:
        """The content in the current version, checked against the schema."""
        content = dict(stored)
        version = content.pop(VERSION_KEY, 1)  # two callbacks' states had no version at first
        if version not in range(1, self.version + 1):
            raise InputError(f"{source} has format version {version}; this stabgap reads up to version {self.version}.")
        try:
            for migrate in self.migrations[version - 1 :]:
                content = migrate(content)
            msgspec.convert(content, self.schema)
        except (msgspec.ValidationError, KeyError, TypeError) as error:
            raise InputError(f"{source} is not as stabgap wrote it: {error}.") from error
        return cast(Content, content)


RUN = Format(schemas.RunFile, (migrations.run_1_to_2, migrations.run_2_to_3, migrations.run_3_to_4))
SWEEP = Format(schemas.Manifest, (migrations.sweep_1_to_2,))
PROBES = Format(schemas.ProbesFile)
MONITOR = Format(
    schemas.MonitorState, (migrations.monitor_1_to_2, migrations.monitor_2_to_3, migrations.monitor_3_to_4)
)
BOUNDARIES = Format(schemas.BoundaryState, (migrations.boundaries_1_to_2,))
AVERAGE = Format(schemas.AverageState)
METHOD = Format(schemas.MethodState)
FIT = Format(schemas.FitState, (migrations.fit_1_to_2,))
