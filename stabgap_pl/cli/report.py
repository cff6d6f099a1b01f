"""`stabgap report`: figures, tables and a page for runs or sweeps."""

from pathlib import Path

from stabgap_pl.cli.arguments import CommandParser, add_window_and_smoothing
from stabgap_pl.limits import check_count

_MOST_SHOWN = 60


def report(args: list[str]) -> int:
    parser = CommandParser(prog="stabgap report", description="Make figures, tables and report.html, without training.")
    add = parser.add_argument
    add("dirs", nargs="+", type=Path, metavar="DIR", help="sweep folders, run folders, or folders that contain them")
    add("--out", type=Path, metavar="DIR", help="default: `report` in the first DIR")
    add_window_and_smoothing(parser)
    add("--rank-by", metavar="METRIC", help="default: the first sweep's, else smoothed_objective")
    add("--top", type=int, default=15, metavar="N", help="how many of the best settings to show (default: 15)")
    given = parser.parse_args(args)
    check_count("--top", given.top, most=_MOST_SHOWN)
    from stabgap_pl.report.collect import collect
    from stabgap_pl.report.study import Study
    from stabgap_pl.report.writing import notes, write_report

    groups, rank_by = collect(given.dirs)
    study = Study(groups, given.rank_by or rank_by, given.window, given.smoothing, given.top)
    page = write_report(study, given.out or given.dirs[0] / "report")
    print(
        *notes(study), f"Wrote {page}, with figures/ (PNG, PDF) and tables/ (Markdown, LaTeX, CSV) beside it.", sep="\n"
    )
    return 0
