"""What a log's columns measure, and in which unit."""

from typing import Any

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Curves, Measure
from stabgap_pl.storage.importers.columns import is_own_tag
from stabgap_pl.storage.importers.names import is_lower_better, metric_of, split_run
from stabgap_pl.storage.importers.options import Options, Scale
from stabgap_pl.storage.importers.paths import Column
from stabgap_pl.storage.importers.source import Origin, Series

_EITHER_WAY = "Pass --lower-is-better, or --higher-is-better."


def restated(stated: Measure, options: Options) -> tuple[Measure, int]:
    """A run's own measure as the options change it, and the factor that brings its scores to that unit."""
    percent = stated.percent if options.scale is None else options.scale != "raw"
    higher_is_better = options.higher_is_better or (stated.higher_is_better and not options.lower_is_better)
    return Measure(stated.name, higher_is_better, percent), 100 if options.scale == "fraction" else 1


def find_measure(
    columns: list[Column], series: list[Series], stored: dict[str, Any], options: Options
) -> tuple[Measure, int]:
    """What the columns measure, and the factor that brings them to its unit."""
    first = columns[0]
    if stored:
        others = {key.lower(): results for key, results in stored.get("other_metrics", {}).items()}
        return restated(Measure(**others.get(first.name.lower().rpartition("_task_")[0], stored)["measure"]), options)
    metrics = {metric: column.name for column in columns if (metric := metric_of(_metric_part(column)))}
    if len(metrics) > 1:
        raise InputError(f"{' and '.join(map(repr, metrics.values()))} are different metrics. Give --columns one.")
    for column in columns if not (options.lower_is_better or options.higher_is_better) else ():
        is_other_metric = is_own_tag(column.source, column.name) and not metrics and not options.scale
        if is_other_metric or is_lower_better(_metric_part(column)):
            raise InputError(
                f"{column.name!r} is no accuracy, and a log does not say which way is better. {_EITHER_WAY}"
            )
    scale = _scale(columns, series, options)
    if is_own_tag(first.source, first.name) and not metrics:
        name = _metric_part(first)
    else:
        name = next(iter(metrics), "score" if scale == "raw" or options.lower_is_better else "accuracy")
    return Measure(name, not options.lower_is_better, scale != "raw"), 100 if scale == "fraction" else 1


def check_is_accuracy(curves: Curves, columns: list[Column], options: Options) -> None:
    """Columns such as task_1 do not say what they hold, but the signs of a loss may show."""
    source = columns[0].source
    if options.lower_is_better or options.higher_is_better or any(metric_of(_metric_part(one)) for one in columns):
        return
    is_own = source.origin is Origin.STABGAP
    other = next((name for name in source.names if metric_of(name) == "accuracy" and name.endswith("_task_1")), None)
    if is_own and other and columns[0].name == "task_1":
        raise InputError(f"{source.path} has its accuracy in {other!r}, so 'task_1' is another metric. {_EITHER_WAY}")
    learned = [
        curves.between(task, curves.start_of(stretch), curves.end_of(stretch))[1]
        for stretch, task in enumerate(curves.order[: len(curves.task_ends)], 1)
        if task <= len(columns) and stretch == curves.first_stretch_of(task)
    ]
    # Our curves begin before a task's first update; someone else's may begin at any point.
    falls = [values[-1] < values[0] * (1 if is_own else 0.5) for values in learned if len(values) > 1]
    if falls and all(falls):
        raise InputError(f"In {source.path} each task's score falls while it is learned, as a loss does. {_EITHER_WAY}")


def _metric_part(column: Column) -> str:
    """Our tags end in a task's name, which may have any word. TensorBoard's exports have the tag in the file's name."""
    if is_own_tag(column.source, column.name):
        return split_run(column.name)[1].partition("/")[0]
    return column.source.path.stem.rpartition("tag-")[2] if column.name.lower() == "value" else column.name


def _scale(columns: list[Column], series: list[Series], options: Options) -> Scale:
    named = {column.label: one for column, one in zip(columns, series, strict=True)}
    signed = [name for name, one in named.items() if one.has_percent_signs]
    if signed and options.scale == "fraction":
        raise InputError(f"{signed[0]!r} has % signs, so it holds no fractions. Leave out --scale fraction.")
    if options.scale or (options.lower_is_better and not signed):
        return options.scale or "raw"
    for name, one in named.items():
        if one.values.min() < 0 or one.values.max() > 100:
            raise InputError(
                f"{name!r} has values outside 0..100. If it is no accuracy, pass --lower-is-better or --scale raw."
            )
    percent = [name for name, one in named.items() if one.values.max() > 1 or name in signed or "%" in name]
    fractions = [name for name, one in named.items() if 0 < one.values.max() <= 1 and name not in signed]
    if percent and fractions:
        raise InputError(
            f"{percent[0]!r} looks like percent, and the values of {fractions[0]!r} like fractions. Pass --scale "
            "percent or fraction if all are that, --lower-is-better for a loss, or leave one out with --columns."
        )
    return "percent" if percent else "fraction"
