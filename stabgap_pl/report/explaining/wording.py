"""The phrases of a reading, for one run or for several."""

from collections.abc import Iterable
from statistics import fmean, stdev

from stabgap_pl.metrics.curves import Measure
from stabgap_pl.report.cells import Cell, digits_of
from stabgap_pl.report.explaining.subject import Subject


def spread(values: Iterable[float], digits: int = 1) -> str:
    return Cell([*map(float, values)], digits).text


def spread_of_any_size(values: Iterable[float]) -> str:
    """
    >>> spread_of_any_size([0.001234]), spread_of_any_size([120, 140])
    ('0.00123', '130 ± 14')
    """
    numbers = [*map(float, values)]
    return f"{fmean(numbers):.3g}" + (f" ± {float(f'{stdev(numbers):.2g}'):g}" if numbers[1:] else "")


def amount(values: Iterable[float], measure: Measure) -> str:
    """A difference of two scores."""
    return f"{spread(values)} points" if measure.percent else spread(values, digits_of(measure))


def fall_of(subject: Subject, falls: Iterable[float]) -> str:
    """Probes find the lowest point by the curves, so they may miss it where those do not show it."""
    return "at least " * (subject.skips_steps or subject.runs[0].is_averaged) + spread(falls)


def steps(values: Iterable[float]) -> str:
    text = spread(values, 0)
    return "1 step" if text == "1" else f"{text} steps"


def either(holds: Iterable[bool], yes: str, no: str) -> str:
    """A sentence from one of two clauses, or from both if the runs disagree.

    >>> either([True, True], "it rains", "it is dry"), either([True, False, False], "it rains", "it is dry")
    ('It rains.', 'In 1 of 3 runs it rains; in the others, it is dry.')
    """
    found = [*map(bool, holds)]
    if len({*found}) > 1:
        return f"In {sum(found)} of {len(found)} runs {yes}; in the others, {no}."
    clause = yes if found[0] else no
    return f"{clause[0].upper()}{clause[1:]}."


def verdict(subject: Subject, falls: Iterable[float], holds: Iterable[bool], yes: str, no: str) -> str:
    """Nothing where there is no gap to speak of: by the curves, or by the `falls` that the probe saw."""
    return "" if subject.is_within_noise or min(falls) <= 0 else either(holds, yes, no)


def samples(subject: Subject, probe: str) -> str:
    described, sampling = subject.probes[probe], subject.runs[0].run.metrics["sampling"]
    count = described["num_samples"] or sampling["num_samples"]
    source = "its own samples" if described["own_samples"] else "the evaluation samples"
    return f"The probe uses {f'up to {count:,}' if count else 'all'} of {source} for each task, the same at every step."


def loss(subject: Subject, probe: str) -> str:
    which = "the one given to the probe" if subject.probes[probe]["own_loss"] else "the model's plain loss"
    return f"The loss is {which} in evaluation mode, without a method's own terms and weights."
