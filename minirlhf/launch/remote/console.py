"""The launchers' side of the terminal: subcommands, questions and tables."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from minirlhf.errors import UserError, notice

Options = argparse.Namespace


def ask(question: str) -> bool | None:
    """Returns None for an answer that is neither yes nor no, and where there is no terminal to ask on."""
    if not os.isatty(0):
        return None
    notice(f"{question} [y/n]")
    return {"y": True, "yes": True, "n": False, "no": False}.get(sys.stdin.readline().strip().lower())


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See: {self.prog} --help")


class Commands:
    """Subcommands, each a function of its options."""

    def __init__(self, program: str) -> None:
        self.parser = _Parser(prog=program, allow_abbrev=False)
        self.commands = self.parser.add_subparsers(dest="command", metavar="COMMAND", prog=program)

    def add(self, name: str, action: Callable[[Options], None], about: str = "") -> Callable[..., object]:
        """Returns the function that adds an option. The help is `about`, or else the action's docstring."""
        takes_config = name in ("run", "submit")
        usage = "%(prog)s config.yaml [key=value ...] [options]" if takes_config else None
        about = about or action.__doc__ or ""
        parser = self.commands.add_parser(
            name, help=about, description=about, usage=usage, allow_abbrev=False
        )
        parser.set_defaults(action=action, takes_config=takes_config)
        return parser.add_argument

    def run(self, argv: Sequence[str]) -> None:
        options, rest = self.parser.parse_known_args(argv)
        if not options.command:
            return self.parser.print_help()
        if rest and not options.takes_config:
            self.parser.error(f"unknown argument {rest[0]!r}")
        options.config = rest
        options.action(options)
