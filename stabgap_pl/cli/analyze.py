"""`stabgap analyze`: gap metrics for a run folder or for anyone's curves."""

import json
import sys
from pathlib import Path

from stabgap_pl.cli.arguments import CommandParser, add_window_and_smoothing
from stabgap_pl.errors import InputError

_FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
_MOST_GAPS_PRINTED = 50


def _parser() -> CommandParser:
    parser = CommandParser(prog="stabgap analyze", description="Measure the gaps in a run folder or in other curves.")
    add = parser.add_argument
    add(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="run folder, event file or folder, CSV or TSV; or one per task",
    )
    add("--switches", nargs="*", type=int, metavar="N", help="updates done before each new task, such as 500 1000")
    add("--columns", nargs="+", metavar="NAME", help="each task's column or tag, in the order the tasks arrive")
    add("--step-column", metavar="NAME", help="the column that counts updates (default: step, iteration, ...)")
    add(
        "--step-offset",
        type=int,
        metavar="N",
        help="add to steps to get updates (default: 1 for Lightning's logs, else 0)",
    )
    add("--scale", choices=("fraction", "percent", "raw"), help="default: fraction if no value is above 1")
    add("--lower-is-better", action="store_true", help="for a loss or an error, whose gap is a rise")
    add_window_and_smoothing(parser)
    add("--json", action="store_true", help="print the metrics in the shape of metrics.json")
    add("--plot", type=Path, metavar="FILE", help="draw the curves to a .png, .pdf or .svg file")
    return parser


def analyze(args: list[str]) -> int:
    given = _parser().parse_args(args)
    if given.plot and given.plot.suffix.lower() not in _FIGURE_SUFFIXES:
        raise InputError(f"--plot {given.plot} must end in one of {', '.join(_FIGURE_SUFFIXES)}.")
    from stabgap_pl.report.analysis import account, measure
    from stabgap_pl.report.run_text import summary_text
    from stabgap_pl.storage.importers.loading import Options, load

    options = Options(
        given.switches, given.columns, given.step_column, given.step_offset, given.scale, given.lower_is_better
    )
    loaded = load(given.paths, options)
    curves, metrics = measure(loaded, given.window, given.smoothing)
    if given.plot:
        from stabgap_pl.report.plots.run import save_run_figure

        save_run_figure(curves, metrics["gaps"], given.plot)
    lines = account(loaded, metrics)
    if given.smoothing is not None:
        lines.append(f"All metrics are of curves smoothed with weight {given.smoothing}.")
    print(*lines, "", sep="\n", file=sys.stderr if given.json else sys.stdout)
    print(json.dumps(metrics, indent=2) if given.json else summary_text(metrics, _MOST_GAPS_PRINTED))
    return 0
