"""`stabgap explain`: one page on why a run has its gap."""

import textwrap
from pathlib import Path

from stabgap_pl.cli.arguments import CommandParser
from stabgap_pl.storage.escaping import printable

_REPEATS = ".repeats"  # hidden, so that a report does not count them as runs


def _parser() -> CommandParser:
    parser = CommandParser(
        prog="stabgap explain",
        description="Draw a run's probes in explain.html. A run of `stabgap fit` without any is repeated with all.",
    )
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or folders with the seeds of one setting")
    add("--out", type=Path, metavar="DIR", help="default: `explain` in the first RUN")
    add("--setting", metavar="LABEL", help="where there are several settings, any part of a label that only one has")
    add("--group-by", choices=("setting", "parent"), default="setting", help="as in `stabgap report`")
    add("--task", type=int, metavar="N", help="the task whose gap is drawn (default: that of the highest gap)")
    add("--switch", type=int, metavar="N", help="the switch, counted from 1 (default: that of the highest gap)")
    return parser


def explain(args: list[str]) -> int:
    given = _parser().parse_args(args)
    from stabgap_pl.report.explaining import choosing
    from stabgap_pl.report.explaining.subject import ProbedRun, Subject
    from stabgap_pl.report.explaining.writing import open_page, write_explanation
    from stabgap_pl.report.table import TERMINAL_WIDTH

    runs, notes = choosing.runs_of_one_setting(given.runs, given.group_by, given.setting)
    out = (given.out or given.runs[0] / "explain").expanduser().absolute()
    page = open_page(out)
    choosing.highest_gap(runs, given.task, given.switch)  # it refuses before anything is trained
    if configs := choosing.configs_to_repeat(runs):
        from stabgap_pl.experiment.repeating import repeat_with_probes

        folders, refusals = repeat_with_probes(runs, configs, out / _REPEATS)
        runs, repeated = choosing.in_place_of(runs, folders)
        notes = [repeated, *refusals, *notes]
    subject = Subject([*map(ProbedRun, runs)], choosing.highest_gap(runs, given.task, given.switch))
    for paragraph in write_explanation(subject, page, given.runs[0].resolve().name, notes):
        print(textwrap.fill(printable(paragraph), TERMINAL_WIDTH), end="\n\n")
    print(f"Wrote {page.path}, with figures/, probes/ and tables/ beside it.")
    return 0
