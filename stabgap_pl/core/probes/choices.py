"""From what the user gives as `probes` to probes by name."""

from collections.abc import Iterable
from typing import Any

from stabgap_pl.core.probes.base import Probe, check_probe, name_of
from stabgap_pl.core.probes.classes import ClassesProbe
from stabgap_pl.core.probes.gradients import GradientsProbe
from stabgap_pl.core.probes.head import HeadProbe
from stabgap_pl.core.probes.path import PathProbe
from stabgap_pl.core.probes.sharpness import SharpnessProbe
from stabgap_pl.errors import InputError
from stabgap_pl.storage.schemas import ProbeDescription

SHIPPED: dict[str, type[Probe]] = {
    "classes": ClassesProbe,
    "gradients": GradientsProbe,
    "head": HeadProbe,
    "path": PathProbe,
    "sharpness": SharpnessProbe,
}
ALL = ("classes", "gradients", "head", "path", "sharpness")  # fixed, or stored runs with "all" would not resume


def probes_by_name(given: Any) -> dict[str, Probe]:
    """
    >>> [*probes_by_name("all")], [*probes_by_name(["path", HeadProbe(name="early")])]
    (['classes', 'gradients', 'head', 'path', 'sharpness'], ['path', 'early'])
    """
    listed = [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [*filter(None, [given])]
    probes = {}
    for choice in (one for item in listed for one in (ALL if item == "all" else [item])):
        probe = SHIPPED[choice]() if isinstance(choice, str) and choice in SHIPPED else choice
        if not isinstance(probe, Probe):
            raise InputError(
                f"probes takes all, {', '.join(SHIPPED)} and objects of a Probe class, got {choice!r:.80}."
            )
        check_probe(probe)
        if name_of(probe) in probes:
            raise InputError(f"Two probes are called {name_of(probe)}. Leave one out, or give it a name=.")
        probes[name_of(probe)] = probe
    return probes


def describe(probe: Probe) -> ProbeDescription:
    return {
        "kind": next((kind for kind, shipped in SHIPPED.items() if type(probe).measure is shipped.measure), None),
        "num_samples": None if probe.num_samples is None else int(probe.num_samples),
        "own_samples": probe.samples is not None,
        "own_loss": getattr(probe, "loss", None) is not None,
    }
