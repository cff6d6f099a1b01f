"""The argument parser of the commands that do not go through LightningCLI."""

from argparse import ArgumentParser
from typing import NoReturn

from stabgap_pl.errors import InputError


class CommandParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")
