"""An Optuna search, whose trials are ordinary settings of the sweep."""

from typing import Any

from stabgap_pl.errors import InputError
from stabgap_pl.report.groups import Group
from stabgap_pl.seeding import Purpose, generator
from stabgap_pl.sweep.runner import Runner
from stabgap_pl.sweep.search_space import Search
from stabgap_pl.sweep.settings import Setting
from stabgap_pl.sweep.spec import SweepSpec


def probe_settings(spec: SweepSpec, search: Search) -> list[Setting]:
    """Every choice and both ends of every range, with the other keys in the middle of theirs."""
    middle = {key: _middle(values) for key, values in search.ranges.items()}
    ends = {key: v if isinstance(v, list) else [v["low"], v["high"]] for key, v in search.ranges.items()}
    return [spec.setting(middle | {key: value}, is_trial=True) for key, values in ends.items() for value in values]


def run_search(spec: SweepSpec, search: Search, runner: Runner) -> None:
    try:
        import optuna
    except ImportError as error:
        raise InputError("A search needs Optuna: install stabgap with the extra [search].") from error
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = {key: _distribution(optuna.distributions, values) for key, values in search.ranges.items()}
    # The study lives in memory. What lasts is the list of points, whose runs are on disk like any others.
    points = runner.trials.setdefault(search.name, [])
    study = optuna.create_study(direction="maximize")

    def run(batch: list[dict[str, Any]]) -> None:
        settings = [spec.setting(_values(search, point), is_trial=True) for point in batch]
        # A combination that is invalid is recorded as failed.
        for point, group in zip(batch, runner.run(settings, spec.seeds, "search"), strict=True):
            value = _trial_value(group, spec.rank_by)
            study.add_trial(optuna.trial.create_trial(params=point, distributions=distributions, value=value))

    if points:
        run(points[: search.trials])
    while len(points) < search.trials:
        draw = generator(search.seed, Purpose.SEARCH, len(points))
        study.sampler = optuna.samplers.TPESampler(seed=int(draw.integers(2**32)))
        count = min(-(-runner.workers.size // len(spec.seeds)), search.trials - len(points))
        asked = [study.ask(distributions) for _ in range(count)]
        batch = [trial.params for trial in asked]
        for trial in asked:  # `run` adds them with their results; left open, they would mislead the sampler
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
        points += batch
        run(batch)


def _trial_value(group: Group, rank_by: str) -> float:
    mean = group.signed_mean(rank_by)
    return float("-inf") if mean is None or group.is_unstable else mean


def _is_whole(bounds: dict[str, Any]) -> bool:
    return isinstance(bounds["low"], int) and isinstance(bounds["high"], int)


def _middle(values: Any) -> Any:
    if isinstance(values, list):
        return values[0]
    total = values["low"] + values["high"]
    return total // 2 if _is_whole(values) else total / 2


def _distribution(distributions: Any, values: Any) -> Any:
    if isinstance(values, list):  # by position, since a choice may itself be a list or a class
        return distributions.CategoricalDistribution(range(len(values)))
    kind = distributions.IntDistribution if _is_whole(values) else distributions.FloatDistribution
    return kind(values["low"], values["high"], log=bool(values.get("log")))


def _values(search: Search, point: dict[str, Any]) -> dict[str, Any]:
    return {
        key: values[point[key]] if isinstance(values, list) else point[key] for key, values in search.ranges.items()
    }
