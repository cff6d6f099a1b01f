"""Each setting against the baseline: which differences are real."""

from dataclasses import dataclass

from stabgap_pl.metrics.comparison import SIGNIFICANCE, Difference, Sample, difference, holm
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.report.cells import as_text, digits_of
from stabgap_pl.report.groups import Group, left_out, ranked
from stabgap_pl.report.study import Study
from stabgap_pl.report.table import Table


@dataclass(frozen=True)
class Finding:
    difference: Difference
    p_holm: float | None

    @property
    def is_real(self) -> bool:
        return self.p_holm is not None and self.p_holm < SIGNIFICANCE


Findings = dict[Group, dict[str, Finding]]


def headline_metrics(study: Study) -> list[str]:
    """Accuracy, height and learning speed. Where some setting never reaches 90%, the anytime score tells its speed."""
    reaches_90 = [group.signed_mean("mean_steps_to_90") is not None for group in study.shown if group.finished]
    speed = ["mean_steps_to_90"] * any(reaches_90) + ["anytime_accuracy"] * (not all(reaches_90))
    return ["mean_final_accuracy", "mean_height", "learning_accuracy", *speed]


def compare(study: Study) -> Findings:
    """Holm's rule counts the settings that are not shown too, since the shown ones were picked by their results."""
    baseline = study.baseline
    others = [group for group in ranked(study.shown, study.rank_by) if group is not baseline and group.finished]
    findings: Findings = {group: {} for group in others}
    hidden = {group for group in study.groups if len(group.finished) > 1} - {*study.shown}
    for name in RUN_METRICS if baseline else ():
        assert baseline is not None
        theirs, samples = _sample(baseline, name), {group: _sample(group, name) for group in others}
        found = {group: difference(ours, theirs) for group, ours in samples.items() if ours and theirs}
        p_values = {group: one.p for group, one in found.items() if one.p is not None}
        corrected = dict(zip(p_values, holm([*p_values.values()], len(p_values) + len(hidden)), strict=True))
        for group, one in found.items():
            findings[group][name] = Finding(one, corrected.get(group))
    return findings


def differences_table(study: Study, findings: Findings) -> Table:
    baseline, names = study.names[study.baseline] if study.baseline else "", headline_metrics(study)

    def cell(name: str, finding: Finding | None) -> str:
        if finding is None:
            return "-"
        found, digits = finding.difference, _digits(study, name)
        interval = (
            ""
            if found.low is None or found.high is None
            else f" [{as_text(found.low, digits)}, {as_text(found.high, digits)}]"
        )
        return f"{as_text(found.mean, digits, '+')}{interval}{' *' if finding.is_real else ''}"

    rows = [
        [study.names[group], *(cell(name, own.get(name)) for name in names), _test_of(own)]
        for group, own in findings.items()
    ]
    records = [
        {"setting": study.names[group], "baseline": baseline, "metric": name, "difference": one.difference.mean}
        | {"low": one.difference.low, "high": one.difference.high, "p_holm": one.p_holm, "pairs": one.difference.pairs}
        for group, own in findings.items()
        for name, one in own.items()
    ]
    note = (
        "Each setting less the baseline, with a 95% interval: Student's t on the runs that share a seed, or else "
        "Welch's. A star marks p < 0.05 after Holm's correction across the settings, for each metric on its own."
    )
    headers = ["setting", *(RUN_METRICS[name].title(study.measure) for name in names), "test"]
    return Table(headers, rows, "differences", f"Differences from {baseline}", note, records=records)


def verdicts(study: Study, findings: Findings) -> list[str]:
    """A sentence or two for each setting."""
    return [f"{study.names[group]}: {_verdict(study, group, own)}" for group, own in findings.items()]


def _verdict(study: Study, group: Group, findings: dict[str, Finding]) -> str:
    assert study.baseline is not None
    if all(finding.p_holm is None for finding in findings.values()):
        return "nothing can be told from chance, since that takes two runs on each side, and runs that vary."
    are_bounds = max(group.max_spacing, study.baseline.max_spacing) > 1
    real, unclear = [], []
    for name in (name for name in headline_metrics(study) if name in findings):
        metric, mean = RUN_METRICS[name], findings[name].difference.mean
        title = metric.title(study.measure) + (
            " (as far as it was evaluated)" * (are_bounds and metric.rests_on_heights)
        )
        if findings[name].is_real:
            side = "better" if metric.sign(study.measure) * mean > 0 else "worse"
            real.append(f"{side} {title} ({as_text(mean, _digits(study, name), '+')})")
        else:
            unclear.append(title)
    listed = " or ".join(filter(None, [", ".join(unclear[:-1]), *unclear[-1:]]))
    parts = [", ".join(real), f"no clear difference in {listed}" if unclear else ""]
    sentences = [f"{'; '.join(filter(None, parts))}."]
    if len({study.evaluations[group], study.evaluations[study.baseline]} - {""}) > 1:
        sentences.append("It was not evaluated as the baseline was, which can make a difference of its own.")
    if group.is_unstable or study.baseline.is_unstable:
        sentences.append(f"This leaves out runs: {left_out([*group.runs, *study.baseline.runs])}.")
    return " ".join(sentences)


def _sample(group: Group, name: str) -> Sample:
    """Empty unless every finished run has the metric: those that do would be the luckier ones."""
    return [] if group.signed_mean(name) is None else [(run.seed, run.metrics[name]) for run in group.finished]


def _digits(study: Study, name: str) -> int:
    return 1 if RUN_METRICS[name].is_time else digits_of(study.measure)


def _test_of(findings: dict[str, Finding]) -> str:
    if all(finding.p_holm is None for finding in findings.values()):
        return "-"
    return f"{pairs} pairs" if (pairs := findings["mean_final_accuracy"].difference.pairs) else "Welch"
