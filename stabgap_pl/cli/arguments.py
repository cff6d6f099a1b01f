"""The argument parser of the commands that do not go through LightningCLI."""

from argparse import ArgumentParser, ArgumentTypeError
from typing import NoReturn

from stabgap_pl.errors import InputError


class CommandParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def add_window_and_smoothing(parser: CommandParser) -> None:
    parser.add_argument(
        "--window",
        type=_window,
        metavar="N",
        help="steps after a switch in which to seek the minimum, or `all` (default: the run's own, else all)",
    )
    parser.add_argument(
        "--smoothing",
        type=float,
        metavar="W",
        help="measure moving averages in which each new value has weight W (the thesis: 0.1)",
    )


def _window(text: str) -> int | str:
    if text != "all" and not text.isdecimal():
        raise ArgumentTypeError(f"expected a number of steps or `all`, got {text!r}")
    return text if text == "all" else int(text)
