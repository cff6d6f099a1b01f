"""What a probe is."""

import re
from typing import TYPE_CHECKING, Any

from stabgap_pl.core.observers import snake_case
from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_EVAL_SAMPLES, check_count

if TYPE_CHECKING:
    from stabgap_pl.core.probes.moment import Moment


class ProbeError(InputError):
    """The probe called `name` cannot measure this run."""

    name = ""


class Probe:
    """Looks at the weights being trained, and records rows in `probes/NAME.csv`. Subclass it and write `measure`.

    A probe gets the model in evaluation mode, and whatever it does to the weights, the gradients or the random
    generators is undone. It should keep what it needs later in `now.memory`, which is saved in checkpoints.

    Args:
        dense_steps: Measure after each of this many updates that follow a switch. Default: the probe's own.
        every_n_steps: Then measure this often, counted from the switch. Default: the probe's own.
        num_samples: Samples of each task. Default: the probe's own, or else those of the curves.
        samples: A Dataset or DataLoader for each task, such as training sets. Default: the evaluation sets.
        name: That of its file. Default: from the class, so `WeightNormProbe` gives `weight_norm`.

    Attributes:
        at_lows: Whether to measure also wherever an earlier task's curve reaches a new low.

    Example::

        class WeightNormProbe(Probe):
            def measure(self, now):
                now.record(norm=torch.nn.utils.get_total_norm(now.model.parameters()))
    """

    dense_steps = 10
    every_n_steps = 25
    num_samples: int | None = None
    samples: Any = None
    at_lows = False
    name = ""

    def __init__(
        self,
        *,
        dense_steps: int | None = None,
        every_n_steps: int | None = None,
        num_samples: int | None = None,
        samples: Any = None,
        name: str | None = None,
    ) -> None:
        given = {"dense_steps": dense_steps, "every_n_steps": every_n_steps, "num_samples": num_samples}
        given |= {"samples": samples, "name": name}  # type: ignore[dict-item]
        vars(self).update({key: value for key, value in given.items() if value is not None})

    def measure(self, now: Moment) -> None:
        """Called before a task's first update, on the probe's cadence, and after the task's last update."""

    def prepare(self, now: Moment) -> None:
        """Called one update before each step of the cadence, for a probe that compares two steps."""

    def task_ended(self, now: Moment) -> None:
        """Called after a task's last `measure`. The task may yet go on, so changes to `now.memory` are not kept."""

    def is_due(self, steps_in_task: int, has_old_tasks: bool) -> bool:
        """Whether the cadence has a step after this many of the task's updates."""
        return (has_old_tasks and steps_in_task <= self.dense_steps) or steps_in_task % self.every_n_steps == 0


def name_of(probe: Probe) -> str:
    """
    >>> name_of(type("WeightNormProbe", (Probe,), {})())
    'weight_norm'
    """
    return probe.name or snake_case(type(probe).__name__).strip("_").removesuffix("_probe")


def check_probe(probe: Probe) -> None:
    name = name_of(probe)
    check_file_name("A probe's name", name)
    check_count(f"dense_steps of the probe {name}", probe.dense_steps, least=0)
    check_count(f"every_n_steps of the probe {name}", probe.every_n_steps)
    if probe.num_samples is not None:
        check_count(f"num_samples of the probe {name}", probe.num_samples, least=2, most=MAX_EVAL_SAMPLES)
    if type(probe).measure is Probe.measure and type(probe).task_ended is Probe.task_ended:
        raise InputError(f"The probe {name} would record nothing: give its class a method measure(self, now).")


def check_file_name(subject: str, name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9_]{1,60}", name):
        raise InputError(f"{subject} may hold small letters, digits and _ only, got {name!r}.")
