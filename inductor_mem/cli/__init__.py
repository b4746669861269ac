"""The inductor-mem command. Status 0: fine; 1: a check failed; 2: bad usage or input; or that of a script."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn, TextIO

from inductor_mem._problems import InductorMemError
from inductor_mem._version import __version__
from inductor_mem.cli import annotate, build, check, diff, export, fit, predict, report, run
from inductor_mem.cli.doctor import command as doctor
from inductor_mem.report.text import printable

_RUNNING_A_SCRIPT = (["run"], ["predict"])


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
    for command in (run, predict, fit, report, check, diff, export, annotate, doctor, build):
        command.add_parser(commands)
    return parser


def _with_steps_joined(words: list[str]) -> list[str]:
    """Join --step with its value, since argparse would take a value such as -3..-1 for a flag."""
    if words[:1] not in (*_RUNNING_A_SCRIPT, ["fit"]) and "--step" in words[:-1]:
        place = words.index("--step")
        words[place : place + 2] = [f"--step={words[place + 1]}"]
    return words


def main(argv: Sequence[str] | None = None) -> int:
    words = _with_steps_joined(list(sys.argv[1:] if argv is None else argv))
    arguments = make_parser().parse_args(words)
    status = 0
    try:
        if words[:1] in _RUNNING_A_SCRIPT:  # the output is the script's, and Python deals with it as it always does
            return int(arguments.handler(arguments))
        if sys.stdout is None:
            raise InductorMemError("cannot write the output: stdout is closed")
        status = arguments.handler(arguments)
        sys.stdout.flush()
    except InductorMemError as error:
        return _refuse(str(error))
    except BrokenPipeError:  # the reader, `head` say, has seen enough
        _discard(sys.stdout)
    except OSError as error:  # never status 1, which means that a check has failed
        _discard(sys.stdout)
        return _refuse(f"{error.filename or 'cannot write the output'}: {error.strerror}")
    return status


def _refuse(message: str) -> int:
    try:
        print(f"inductor-mem: {printable(message)}", file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)
    return 2


def _discard(stream: TextIO) -> None:
    """Send the stream to /dev/null. Otherwise Python tries to write the rest as it exits, and changes the status."""
    if stream in (sys.__stdout__, sys.__stderr__):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
