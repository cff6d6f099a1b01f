"""Dispatch. A command is imported only when it is called, because importing Lightning takes seconds."""

import atexit
import gc
import os
import sys
import warnings
from argparse import RawDescriptionHelpFormatter
from importlib import import_module
from importlib.metadata import version
from types import ModuleType
from typing import Any

from stabgap_pl.cli.arguments import CommandParser
from stabgap_pl.errors import InputError

_COMMANDS = {
    "fit": ("experiment.fit", "fit", "train one run and measure its gaps"),
    "test": ("experiment.testing", "score_checkpoint", "score a checkpoint on every task's whole test set"),
    "board": ("cli.board", "board", "show runs live in TensorBoard, with every point kept"),
    "configs": ("cli.configs", "copy_configs", "copy the shipped configs to a folder, for editing"),
    "analyze": ("cli.analyze", "analyze", "measure the gaps in a run folder or in curves from other code"),
    "sweep": ("cli.sweep", "sweep", "run a grid or a search over seeds; running it again continues it"),
    "report": ("cli.report", "report", "make figures, tables and report.html from runs or sweeps"),
    "explain": ("cli.explain", "explain", "show why a run has its gap, and who suffers"),
}


def main(args: list[str] | None = None) -> int:
    args = sys.argv[1:] if args is None else args
    warnings.formatwarning = _one_line
    try:
        return _run(args)
    except (InputError, OSError) as error:
        if os.environ.get("STABGAP_TRACEBACK"):
            raise
        from stabgap_pl.experiment.tracebacks import with_users_line

        print(f"stabgap: error: {with_users_line(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _run(args: list[str]) -> int:
    parser = CommandParser(
        prog="stabgap",
        usage="%(prog)s COMMAND [options]",
        description="See and measure the stability gap of continual learning.\n\ncommands:\n"
        + "\n".join(f"  {name:9}{job}" for name, (_, _, job) in _COMMANDS.items()),
        epilog="`stabgap COMMAND --help` lists a command's options.",
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"stabgap {version('stabgap')}")
    if not args or args[0] not in _COMMANDS:
        parser.parse_known_args(args or ["--help"])
        raise InputError(f"{args[0]!r} is not a command; there are {', '.join(_COMMANDS)}.")
    module, function, _ = _COMMANDS[args[0]]
    exit_code: int = getattr(_imported(f"stabgap_pl.{module}"), function)(args[1:])
    return exit_code


def _imported(name: str) -> ModuleType:
    """Lightning's import makes a million objects that all stay, and collecting garbage among them takes a second."""
    if name not in sys.modules and gc.isenabled():
        gc.disable()
        try:
            import_module(name)
            gc.freeze()
            atexit.register(gc.unfreeze)  # else Triton lists its frozen objects as leaks
        finally:
            gc.enable()
    return import_module(name)


def _one_line(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"stabgap: warning: {' '.join(str(message).split())}\n"
