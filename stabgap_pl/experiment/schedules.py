"""An experiment under other optimizer and scheduler arguments, without the cost of building it again."""

from typing import Any

import yaml
from jsonargparse import Namespace

from stabgap_pl.experiment.cli import Experiment, as_input_error
from stabgap_pl.experiment.parser import ShortErrorParser
from stabgap_pl.recipes.classifier import Classifier


class ScheduleVariants:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self._parser = ShortErrorParser(allow_abbrev=False)
        self._parser.add_class_arguments(Classifier, "model", skip={"network"}, instantiate=False)
        schedule = {key: value for key, value in experiment.settings["model"].items() if key != "network"}
        self._config = self._parser.parse_object({"model": schedule})

    def model(self, arguments: list[str]) -> Classifier:
        """A module with that schedule, around the experiment's own network."""
        config = self._parse(arguments)
        with as_input_error("Invalid config"):
            return Classifier(self.experiment.model.network, **self._parser.instantiate_classes(config).model)

    def settings(self, arguments: list[str]) -> dict[str, Any]:
        schedule = yaml.safe_load(self._parser.dump(self._parse(arguments), skip_none=False))["model"]
        return self.experiment.settings | {"model": self.experiment.settings["model"] | schedule}

    def _parse(self, arguments: list[str]) -> Namespace:
        config: Namespace = self._parser.parse_args(arguments, self._config.clone(), defaults=False)
        return config
