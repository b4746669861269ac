"""inductor-mem doctor"""

import argparse
import contextlib
from typing import Any

from inductor_mem.doctor.checks import examine
from inductor_mem.report.text import escape_what_stdout_cannot_encode, printable


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="check torch, the compiler, the GPU and the allocator settings")
    parser.set_defaults(handler=_doctor)


def _doctor(arguments: argparse.Namespace) -> int:
    escape_what_stdout_cannot_encode()
    problems = 0
    for finding in examine():
        problems += finding.is_problem
        with contextlib.suppress(BrokenPipeError):  # the status must stand, whoever has stopped reading
            print(
                printable(f"{'PROBLEM' if finding.is_problem else 'ok':9}{finding.topic}: {finding.text}"), flush=True
            )
    return 1 if problems else 0
