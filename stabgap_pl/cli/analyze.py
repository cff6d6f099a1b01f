"""`stabgap analyze`: gap metrics for a run folder or for anyone's curves."""

import json
import sys
from dataclasses import fields
from pathlib import Path

import msgspec

from stabgap_pl.cli.arguments import CommandParser, add_window_and_smoothing
from stabgap_pl.errors import InputError
from stabgap_pl.storage.claims import local_path
from stabgap_pl.storage.importers.options import Options
from stabgap_pl.storage.schemas import Setting

_FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
_MOST_GAPS_PRINTED = 50
_JSON_SPELLING = {"True": "true", "False": "false", "None": "null"}


def _parser() -> CommandParser:
    parser = CommandParser(prog="stabgap analyze", description="Measure the gaps in a run folder or in other curves.")
    add = parser.add_argument
    add(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="run or log folder, event file, CSV, TSV or trainer_state.json; or one for each task",
    )
    add(
        "--switches",
        nargs="*",
        type=int,
        metavar="N",
        help="updates done before each new task, such as 500 1000; 0 for a pretrained one",
    )
    add("--columns", nargs="+", metavar="NAME", help="each task's column or tag, in the order the tasks arrive")
    add("--step-column", metavar="NAME", help="the column that counts updates (default: step, iteration, ...)")
    add("--task-column", metavar="NAME", help="in a table with a row for each task, the column that names the task")
    add(
        "--step-offset",
        type=int,
        metavar="N",
        help="add to steps to get updates (default: as the library that wrote the log needs)",
    )
    add(
        "--between-tasks",
        choices=("changed", "ignore", "none"),
        help="if a switch has different scores: the model was changed, keep the first, or all were logged in training",
    )
    add("--scale", choices=("fraction", "percent", "raw"), help="default: fraction if no value is above 1")
    add("--decimal", choices=("point", "comma"), help="the decimal mark, if a table does not show what 1,250 is")
    direction = parser.add_mutually_exclusive_group().add_argument
    direction("--lower-is-better", action="store_true", help="for a loss or an error, whose gap is a rise")
    direction("--higher-is-better", action="store_true", help="for a score that only looks like a loss")
    add_window_and_smoothing(parser)
    add("--json", action="store_true", help="print the metrics in the shape of metrics.json")
    add("--plot", type=Path, metavar="FILE", help="draw the curves to a .png, .pdf or .svg file")
    add("--save", metavar="DIR", help="write the curves and metrics as a run folder, for `stabgap report`")
    add("--setting", nargs="+", action="extend", metavar="KEY=VALUE", help="what the saved run is, such as method=er")
    add("--seed", type=int, metavar="N", help="the saved run's seed, which pairs it with other settings' runs")
    return parser


def _setting(pairs: list[str]) -> Setting:
    """Values are typed as in JSON, so that lr=0.1 equals the setting of a run that was measured live.

    >>> _setting(["method=er", "lr=1e-3", "replay=True", "sizes=[1, 2]"])
    {'method': 'er', 'lr': 0.001, 'replay': True, 'sizes': [1, 2]}
    """
    setting: Setting = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (key and equals) or key in setting:
            raise InputError(f"--setting takes KEY=VALUE, once for each key; got {pair!r}.")
        try:
            value = msgspec.json.decode(_JSON_SPELLING.get(text, text))
        except msgspec.DecodeError:
            value = text
        setting[key] = text if isinstance(value, dict) else value
    return setting


def analyze(args: list[str]) -> int:
    given = _parser().parse_args(args)
    if given.plot and given.plot.suffix.lower() not in _FIGURE_SUFFIXES:
        raise InputError(f"--plot {given.plot} must end in one of {', '.join(_FIGURE_SUFFIXES)}.")
    if given.save is None and (given.setting or given.seed is not None):
        raise InputError("--setting and --seed describe a saved run. Add --save DIR.")
    setting = _setting(given.setting) if given.setting else None
    from stabgap_pl.report.analysis import account, measure, to_save
    from stabgap_pl.report.run_text import summary_text
    from stabgap_pl.storage.importers.loading import load
    from stabgap_pl.storage.importers.saving import save_run

    loaded = load(given.paths, Options(**{field.name: getattr(given, field.name) for field in fields(Options)}))
    curves, metrics = measure(loaded, given.window, given.smoothing)
    if given.plot:
        from stabgap_pl.report.plots.run import save_run_figure

        save_run_figure(curves, metrics["gaps"], given.plot)
    lines = account(loaded, metrics)
    if given.smoothing is not None:
        lines.append(f"All metrics are of curves smoothed with weight {given.smoothing}.")
    if given.save is not None:
        saved = to_save(loaded, given.window, setting, given.seed)
        save_run(local_path(given.save, "--save"), loaded.curves, saved)
        metrics = saved if given.smoothing is None else metrics
        lines.append(f"Saved to {given.save}{'' if given.smoothing is None else ', without the smoothing'}.")
    print(*lines, "", sep="\n", file=sys.stderr if given.json else sys.stdout)
    print(json.dumps(metrics, indent=2) if given.json else summary_text(metrics, _MOST_GAPS_PRINTED))
    return 0
