"""inductor-mem build"""

import argparse
from typing import Any

from inductor_mem.cli.help import add_command


def add_parser(commands: Any) -> None:
    parser = add_command(
        commands,
        "build",
        "build the native library now, and print its path",
        [""],
        "Otherwise it is built when a job first needs it.",
    )
    parser.set_defaults(handler=_build)


def _build(arguments: argparse.Namespace) -> int:
    from inductor_mem.native import build  # imports torch

    library = build.build()
    build.load(library)
    print(library)
    return 0
