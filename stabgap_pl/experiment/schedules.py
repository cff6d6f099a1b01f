"""An experiment under other optimizer and scheduler arguments, without the cost of building it again."""

from dataclasses import dataclass
from typing import Any

import yaml

from stabgap_pl.errors import as_input_error
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.experiment.fingerprints import identify
from stabgap_pl.experiment.parser import ShortErrorParser
from stabgap_pl.recipes.classifier import Classifier
from stabgap_pl.storage.schemas import Setting

_NO_SCHEDULE: set[Any] = {"network", "method"}


@dataclass(frozen=True)
class Variant:
    """A module with another schedule around the experiment's own network, with its full config and its setting.

    `model` is None for the user's own module, which has no schedule of ours.
    """

    model: Classifier | None
    settings: dict[str, Any]
    setting: Setting


class ScheduleVariants:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        if not experiment.subclass_mode_model:
            self._parser = ShortErrorParser(allow_abbrev=False)
            self._parser.add_class_arguments(Classifier, "model", skip=_NO_SCHEDULE, instantiate=False)
            schedule = {key: value for key, value in experiment.settings["model"].items() if key not in _NO_SCHEDULE}
            self._config = self._parser.parse_object({"model": schedule})

    def with_arguments(self, arguments: list[str]) -> Variant:
        if self.experiment.subclass_mode_model or self.experiment.classifier is None:
            return Variant(None, self.experiment.settings, self.experiment.setting)
        config = self._parser.parse_args(arguments, self._config.clone(), defaults=False)
        schedule = yaml.safe_load(self._parser.dump(config, skip_none=False))["model"]
        settings = self.experiment.settings | {"model": self.experiment.settings["model"] | schedule}
        with as_input_error("Invalid config"):
            model = Classifier(self.experiment.classifier.network, **self._parser.instantiate_classes(config).model)
        return Variant(model, settings, identify(settings))
