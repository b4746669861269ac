"""inductor-mem export"""

import argparse
from pathlib import Path
from typing import Any

from inductor_mem.cli import reading
from inductor_mem.cli.help import add_command
from inductor_mem.report import EXPORT_FORMATS


def add_parser(commands: Any) -> None:
    parser = add_command(
        commands,
        "export",
        "write a run's timeline for another tool",
        ["run.imem --format perfetto -o memory.json.gz"],
    )
    parser.add_argument("path", type=Path, metavar="PATH", help=reading.PATH_HELP)
    parser.add_argument("--format", required=True, choices=EXPORT_FORMATS)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="gzipped if it ends in .gz")
    reading.add_filters(parser, with_tag=False)
    parser.set_defaults(handler=_export)


def _export(arguments: argparse.Namespace) -> int:
    # Imported late: `run` must not load numpy before the script has set its thread counts.
    from inductor_mem.report import exporting

    with reading.opened(arguments.path, reading.selection_from(vars(arguments))) as run:
        exporting.write(run, arguments.output, arguments.format)
    return 0
