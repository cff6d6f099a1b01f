"""`python -m reproduction compare DIR` for a study of your own, and `publish` for docs/results.md."""

import re
import sys
from argparse import ArgumentParser
from pathlib import Path

import pandas as pd

from reproduction.cells import DATA, Comparison
from reproduction.collect import MEAN_CURVES_FILE, RUNS_FILE, export
from reproduction.figures import save_figures
from reproduction.tables import make_tables
from stabgap_pl.errors import InputError

PAGES = [Path(__file__).parents[1] / "docs" / name for name in ("results.md", "results-cells.md")]
_FIGURE_FOLDER = "results"


def main(args: list[str]) -> int:
    parser = ArgumentParser(prog="python -m reproduction", description="Hold a study's runs against the thesis.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("compare", help="write comparison.md into the study's folder").add_argument("study", type=Path)
    publishing = commands.add_parser("publish", help="remake the tables and figures of docs/results.md")
    publishing.add_argument("study", type=Path, nargs="?", help="first replace the committed runs with this study's")
    given = parser.parse_args(args)
    try:
        page = _compare(given.study) if given.command == "compare" else _publish(given.study)
    except InputError as error:
        parser.error(str(error))
    print(f"Wrote {page}.")
    return 0


def with_tables(page: str, tables: dict[str, str]) -> str:
    """Replace what stands between `<!-- name -->` and `<!-- end -->` with the table of that name."""
    return re.sub(
        r"(?s)<!-- (\w+) -->.*?<!-- end -->", lambda m: f"<!-- {m[1]} -->\n\n{tables[m[1]]}\n\n<!-- end -->", page
    )


def _compare(study: Path) -> Path:
    export(study, study)
    tables, figures = _make(study, study / _FIGURE_FOLDER)
    sections = [f"## {name.replace('_', ' ').capitalize()}\n\n{table}" for name, table in tables.items()]
    pictures = [f"![{name}]({_FIGURE_FOLDER}/{name})" for name in figures]
    title = "# This study beside the thesis\n\nstabgap's docs/results.md explains each table and figure."
    page = study / "comparison.md"
    page.write_text("\n\n".join([title, *sections, "## Figures", *pictures]) + "\n", "utf-8")
    return page


def _publish(study: Path | None) -> Path:
    if study is not None:
        export(study, DATA)
    tables, _ = _make(DATA, PAGES[0].parent / _FIGURE_FOLDER)
    for page in PAGES:
        page.write_text(with_tables(page.read_text("utf-8"), tables), "utf-8")
    return PAGES[0]


def _make(data: Path, figure_folder: Path) -> tuple[dict[str, str], list[str]]:
    comparison, curves = Comparison(pd.read_csv(data / RUNS_FILE)), pd.read_csv(data / MEAN_CURVES_FILE)
    return make_tables(comparison), save_figures(comparison, curves, figure_folder)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
