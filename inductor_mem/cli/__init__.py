"""The inductor-mem command. Status 0: fine; 1: a check failed; 2: bad usage or input; `run` gives its script's."""

import argparse
import os
import sys
from collections.abc import Sequence

from inductor_mem._problems import InductorMemError
from inductor_mem._version import __version__
from inductor_mem.cli import annotate, build, check, diff, doctor, export, report, run
from inductor_mem.report.text import printable


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="inductor-mem",
        description="Say who holds the memory of a torch.compile job, and whether its CUDA graphs ran.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"inductor-mem {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (run, report, check, diff, export, annotate, doctor, build):
        command.add_parser(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    status = 0
    try:
        status = arguments.handler(arguments)
        sys.stdout.flush()
    except InductorMemError as error:
        print(f"inductor-mem: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # the reader, `head` say, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status
