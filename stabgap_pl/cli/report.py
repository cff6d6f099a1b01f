"""`stabgap report`: figures, tables and a page for runs or sweeps."""

from dataclasses import fields
from pathlib import Path

from stabgap_pl.cli.arguments import CommandParser, add_window_and_smoothing
from stabgap_pl.errors import InputError
from stabgap_pl.limits import check_count

_MOST_SHOWN = 60
_WIDTHS = (2.5, 20)


def _parser() -> CommandParser:
    parser = CommandParser(prog="stabgap report", description="Make figures, tables and report.html, without training.")
    add = parser.add_argument
    add("dirs", nargs="+", type=Path, metavar="DIR", help="sweep folders, run folders, or folders that contain them")
    add("--out", type=Path, metavar="DIR", help="default: `report` in the first DIR")
    add(
        "--group-by",
        choices=("setting", "parent"),
        default="setting",
        help="parent: runs without a setting that share a parent folder are seeds of one experiment",
    )
    add(
        "--baseline",
        metavar="LABEL",
        help="any part of a label that only one setting has (default: the first with two runs)",
    )
    add(
        "--label",
        dest="labels",
        nargs=2,
        action="append",
        default=[],
        metavar=("LABEL", "NAME"),
        help="call that setting NAME; may be repeated",
    )
    add("--metric", metavar="NAME", help="which of the runs' metrics to report (default: the main one of most runs)")
    add_window_and_smoothing(parser)
    add("--rank-by", metavar="METRIC", help="default: the first sweep's, else smoothed_objective")
    add("--top", type=int, default=15, metavar="N", help="how many of the best settings to show (default: 15)")
    add("--task", type=int, metavar="N", help="the task in the main figure (default: the one trained first)")
    add("--switch", type=int, metavar="N", help="the switch in the main figure, counted from 1 (default: its first)")
    add(
        "--span", type=int, metavar="N", help="the steps after the switch in that figure (default: enough for the dips)"
    )
    add("--width", type=float, metavar="INCHES", help="of every figure, such as 3.25 for one column of two")
    return parser


def report(args: list[str]) -> int:
    given = _parser().parse_args(args)
    for name, most in (("top", _MOST_SHOWN), ("task", None), ("switch", None), ("span", None)):
        if getattr(given, name) is not None:
            check_count(f"--{name}", getattr(given, name), most=most)
    if given.width is not None and not _WIDTHS[0] <= given.width <= _WIDTHS[1]:
        raise InputError(f"--width is in inches, from {_WIDTHS[0]} to {_WIDTHS[1]}; got {given.width:g}.")
    from stabgap_pl.report.collect import collect
    from stabgap_pl.report.study import Choices, Study
    from stabgap_pl.report.writing import write_report

    choices = Choices(**{field.name: getattr(given, field.name) for field in fields(Choices)})
    study, out = (
        Study(collect(given.dirs, given.group_by), choices),
        (given.out or given.dirs[0] / "report").expanduser(),
    )
    names = [*dict.fromkeys(folder.resolve().name for folder in given.dirs)]
    print(write_report(study, out, title=", ".join(names[:3] + ["..."] * bool(names[3:]))))
    print(f"\nWrote {out / 'report.html'}, with figures/ (PNG, PDF) and tables/ (Markdown, LaTeX, CSV) beside it.")
    return 0
