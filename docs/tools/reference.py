"""`make reference` writes docs/api.md from the docstrings, and docs/config-keys.md from the parser of `stabgap fit`."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import docstring_parser

import stabgap_pl
from stabgap_pl import methods
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.storage.configs import flatten

DOCS = Path(__file__).parents[1]
_MARK = "<!-- `make reference` writes this page from the code. -->"
_Definition = ast.ClassDef | ast.FunctionDef
_SECTIONS = {
    "Measuring": ["GapMonitor", "Options"],
    "Lightning's callbacks": [
        *("PerIterationEvalCallback", "GapMetricsCallback", "SchedulerResetCallback", "WeightAverageCallback")
    ],
    "Adapters": ["integrations.huggingface.GapCallback", "integrations.avalanche.GapPlugin"],
    "Probes": ["Probe", "Moment", "ClassesProbe", "GradientsProbe", "HeadProbe", "PathProbe", "SharpnessProbe"],
    "Methods": ["Method", "Batch", "Task", *(f"methods.{name}" for name in methods.__all__ if name != "Method")],
    "Results": ["load"],
}
_SECTIONS["The shipped experiment"] = [
    name for name in stabgap_pl.__all__ if not any(name in names for names in _SECTIONS.values())
]
_NOT_FOR_USERS = {"observers", "carry_on", "on_save", "counted", "relu_layers"}
_FOR_ADAPTERS = "# The rest of the public methods are for"


def api_page() -> str:
    parts = ["# API reference", _MARK, "Tasks are numbered from 1, and accuracy is in percent."]
    for title, names in _SECTIONS.items():
        parts += [f"## {title}", *(part for name in names for part in _entry(name))]
    return "\n\n".join(parts) + "\n"


def keys_page() -> str:
    experiment = Experiment("fit", ["--trainer.accelerator=cpu"], headless=True)
    defaults, rows = flatten(experiment.settings, depth=2), []
    for action in sorted(experiment.parser._actions, key=lambda action: "." in action.dest):
        if action.dest in defaults and not action.dest.startswith("trainer.") and action.help:
            default = defaults.pop(action.dest)
            shown = default["class_path"] if isinstance(default, dict) else json.dumps(default).replace('"', "")
            rows.append([f"`{action.dest}`", f"`{shown}`", action.help])
    opening = (
        "These are the keys of `stabgap fit`, and of a sweep's `set` and `grid`. [Configuration](configuration.md) "
        "says how they work together. `trainer` takes the arguments of Lightning's Trainer, with one device by default."
    )
    return "\n\n".join(["# Config keys", _MARK, opening, _table(["Key", "Default", "Meaning"], rows)]) + "\n"


def _entry(name: str) -> Iterator[str]:
    """From the source, so that the adapters' libraries need not be installed."""
    home, _, own = f"stabgap_pl.{name}".rpartition(".")
    found = getattr(methods if "." in name else stabgap_pl, own, None)
    module = home if found is None else found.__module__
    source = Path(find_spec(module).origin).read_text("utf-8")
    node = next(node for node in ast.parse(source).body if isinstance(node, _Definition) and node.name == own)
    yield f"### {own}"
    members = {one.name: one for one in node.body if isinstance(one, ast.FunctionDef)}
    if own in ("Batch", "Moment", "Task"):  # users are given these, and do not make them
        yield _code(f"{home}.{own}")
    else:
        yield _code(f"{home}.{own}({_arguments(members['__init__']) if module == home else _signature(found)})")
    yield from _described(ast.get_docstring(node) or "")
    if hasattr(found, "continue_from"):
        members["continue_from"] = ast.parse(textwrap.dedent(inspect.getsource(found.continue_from))).body[0]
    last_line = source[: source.find(_FOR_ADAPTERS)].count("\n")
    for member in members.values():
        text = ast.get_docstring(member)
        if (
            text
            and not member.name.startswith("_")
            and member.name not in _NOT_FOR_USERS
            and member.lineno <= last_line
        ):
            is_property = any("property" in ast.unparse(one) for one in member.decorator_list)
            yield f"**`{member.name}{'' if is_property else f'({_arguments(member)})'}`**"
            yield from _described(text)


def _signature(found: Any) -> str:
    """With the values of its defaults."""
    parameters = inspect.signature(found).parameters.values()
    plain = (
        one.replace(
            annotation=one.empty, default=... if callable(one.default) and one.default is not one.empty else one.default
        )
        for one in parameters
    )
    return str(inspect.Signature([*plain]))[1:-1].replace("Ellipsis", "...")


def _arguments(function: ast.FunctionDef) -> str:
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return re.sub(r"^self(, )?", "", ast.unparse(function.args))


def _described(docstring: str) -> Iterator[str]:
    text, _, example = re.split(r"(?m)^(>>> |Example::)", docstring + "\n>>> ", maxsplit=1)
    parsed = docstring_parser.parse(text, docstring_parser.Style.GOOGLE)
    yield from filter(None, [parsed.short_description, parsed.long_description])
    for kind, header in (("param", "Argument"), ("attribute", "Attribute")):
        if rows := [[f"`{one.arg_name}`", one.description] for one in parsed.params if one.args[0] == kind]:
            yield _table([header, "Meaning"], rows)
    for raised in parsed.raises:
        yield f"**Raises `{raised.type_name}`:** {raised.description}"
    if "Example::" in docstring:
        yield _code(textwrap.dedent(example.removesuffix("\n>>> ")).strip())


def _table(headers: list[str], rows: list[list[Any]]) -> str:
    lines = (" | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in row) for row in (headers, *rows))
    header, *body = (f"| {line} |" for line in lines)
    return "\n".join([header, "|" + "---|" * len(headers), *body])


def _code(text: str) -> str:
    wrapped = text if "\n" in text else textwrap.fill(text, 88, subsequent_indent="    ")
    return f"```py\n{wrapped}\n```"


PAGES = {"api.md": api_page, "config-keys.md": keys_page}

if __name__ == "__main__":
    for file, make in PAGES.items():
        (DOCS / file).write_text(make(), "utf-8")
