"""inductor-mem build"""

import argparse
from typing import Any


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("build", help="build the native library now, and print its path")
    parser.set_defaults(handler=_build)


def _build(arguments: argparse.Namespace) -> int:
    from inductor_mem.native import build  # imports torch

    library = build.build()
    build.load(library)
    print(library)
    return 0
