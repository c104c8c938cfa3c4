"""The argument parser that the subcommands share."""

import argparse
from typing import NoReturn

from elastic_gpt.errors import UserError


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line. Abbreviations are off, so a new flag breaks no script."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"elastic-gpt {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)
