"""The inductor-mem command. Status 0: fine; 1: a check failed; 2: bad usage or input; `run` gives its script's."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from inductor_mem._problems import InductorMemError
from inductor_mem._version import __version__
from inductor_mem.cli import annotate, build, check, diff, doctor, export, report, run
from inductor_mem.report.text import printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}; see --help\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="inductor-mem",
        description="Say who holds the memory of a torch.compile job, and whether its CUDA graphs ran.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"inductor-mem {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (run, report, check, diff, export, annotate, doctor, build):
        command.add_parser(commands)
    return parser


def _with_steps_joined(words: list[str]) -> list[str]:
    """argparse would take the -3..-1 after --step for a flag."""
    if words[:1] != ["run"] and "--step" in words[:-1]:
        place = words.index("--step")
        words[place : place + 2] = [f"--step={words[place + 1]}"]
    return words


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(_with_steps_joined(list(sys.argv[1:] if argv is None else argv)))
    status = 0
    try:
        status = arguments.handler(arguments)
        if sys.stdout is sys.__stdout__ and sys.stdout is not None and not sys.stdout.closed:  # a script may close it
            sys.stdout.flush()
    except InductorMemError as error:
        print(f"inductor-mem: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # the reader, `head` say, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status
