"""What a sweep says when it ends."""

import textwrap
from itertools import product

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Measure
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.report.cells import BOUND_NOTE, ESTIMATE_NOTE, metric_cell
from stabgap_pl.report.groups import Group, by_metric, can_rank, left_out, ranked
from stabgap_pl.report.labels import label_apart
from stabgap_pl.report.table import TERMINAL_WIDTH, Table
from stabgap_pl.storage.escaping import for_shell, printable
from stabgap_pl.storage.sweeps import RESULTS_FILE, ROW_KEY, SweepFolder
from stabgap_pl.sweep.effects import keys_that_changed_nothing

_MOST_SETTINGS_PRINTED = 15
_LINES_OF_AN_ERROR = 4
_TITLES = {"grid": "Settings", "search": "Trials", "rerun": "The best settings again, on fresh seeds"}


def require_ranking(groups: list[Group], rank_by: str, folder: SweepFolder, needs_a_best: bool) -> None:
    if not can_rank(groups, rank_by):
        row = f" of {groups[0].values[ROW_KEY]}" if needs_a_best and ROW_KEY in groups[0].values else ""
        raise InputError(
            f"No setting{row} has {rank_by} in all its runs, so none is best. The runs are kept in "
            f"{folder.path / RESULTS_FILE}; run the sweep again with another --rank-by."
        )
    if len(by_metric(groups)) > 1 and needs_a_best:
        raise InputError("The settings measure different metrics, so none is best. Sweep each metric apart.")


def print_outcome(groups: list[Group], rank_by: str, folder: SweepFolder) -> None:
    label_apart(groups)
    for (stage, title), alike in product(_TITLES.items(), by_metric(groups)):
        if best := ranked((group for group in alike if group.stage == stage), rank_by):
            shown = best[:_MOST_SETTINGS_PRINTED]
            print(f"\n{title}, best first ({len(shown)} of {len(best)}):\n\n{_table(shown, rank_by).as_text()}")
    runs = [run for group in groups for run in group.runs]
    notes = [BOUND_NOTE] if any(group.max_spacing > 1 for group in groups) else []
    notes += [ESTIMATE_NOTE] if any(group.is_estimate for group in groups) else []
    for key in keys_that_changed_nothing([group for group in groups if group.stage == "grid"]):
        notes.append(f"Every value of {key} gave the very same results, so it may have no effect.")
    print("", *(textwrap.fill(note, TERMINAL_WIDTH) for note in notes), sep="\n")
    print(f"Of {len(runs)} runs, left out: {left_out(runs)}. The finished ones are in {folder.path / RESULTS_FILE}.")
    if failed := next((run for run in runs if run.status == "failed"), None):
        error = folder.error_file(failed.folder.name)
        print(f"Running the sweep again retries failed runs. One's error is in {error}, and ends:")
        print(
            *map(printable, error.read_text("utf-8").strip().split("\n\n")[-1].splitlines()[-_LINES_OF_AN_ERROR:]),
            sep="\n",
        )
    print(f"Figures and tables: stabgap report {for_shell(folder.path)}")


def _table(groups: list[Group], rank_by: str) -> Table:
    measure = next((run.measure for group in groups for run in group.finished), Measure())
    names = list(dict.fromkeys([rank_by, "mean_final_accuracy", "learning_accuracy", "mean_height"]))
    rows = [
        [
            group.label,
            *(metric_cell(group, name, measure).text for name in names),
            str(len(group.finished)),
            left_out(group.runs),
        ]
        for group in groups
    ]
    return Table(["setting", *(RUN_METRICS[name].title(measure) for name in names), "runs", "left out"], rows)
