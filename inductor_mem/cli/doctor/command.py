"""inductor-mem doctor"""

import argparse
import contextlib
from pathlib import Path
from typing import Any

from inductor_mem._files import write_whole
from inductor_mem.cli.doctor.checks import examine, gpu_profile
from inductor_mem.cli.help import add_command
from inductor_mem.report.text import escape_what_stdout_cannot_encode, printable


def add_parser(commands: Any) -> None:
    parser = add_command(
        commands,
        "doctor",
        "check torch, the compiler, the GPU and the allocator settings",
        ["", "--write-gpu-profile my-card.toml"],
        "The status is 1 if it finds a problem.",
    )
    parser.add_argument(
        "--write-gpu-profile", type=Path, metavar="FILE", help="describe this GPU for `predict --gpu FILE`, and no more"
    )
    parser.set_defaults(handler=_doctor)


def _doctor(arguments: argparse.Namespace) -> int:
    escape_what_stdout_cannot_encode()
    if arguments.write_gpu_profile is not None:
        write_whole(arguments.write_gpu_profile, gpu_profile().encode())
        print(printable(f"Wrote {arguments.write_gpu_profile}. Other processes on the GPU count as its context."))
        return 0
    problems = 0
    for finding in examine():
        problems += finding.is_problem
        with contextlib.suppress(BrokenPipeError):  # the status must stand, whoever has stopped reading
            print(
                printable(f"{'PROBLEM' if finding.is_problem else 'ok':9}{finding.topic}: {finding.text}"), flush=True
            )
    return 1 if problems else 0
