"""inductor-mem report"""

import argparse
import json
from pathlib import Path
from typing import Any

from inductor_mem.report import GROUPING_NAMES


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("report", help="say who holds the peak of a recording", allow_abbrev=False)
    parser.add_argument("path", type=Path, metavar="PATH", help="the folder that `run` or record() wrote")
    parser.add_argument("--json", action="store_true", help="print every block at the peak, as JSON")
    parser.add_argument("--by", choices=GROUPING_NAMES, help="sum by this, instead of up the module tree")
    parser.add_argument(
        "--cudagraphs", action="store_true", help="every CUDA graph decision, capture and pool, instead"
    )
    parser.set_defaults(handler=_report)


def _report(arguments: argparse.Namespace) -> int:
    # Imported late: `run` must not load numpy before the script has set its thread counts.
    from inductor_mem.analysis.summary import summarize
    from inductor_mem.recording.reader import process_folders, read_recording
    from inductor_mem.report import as_json, tables, terminal

    processes = [summarize(read_recording(folder)) for folder in process_folders(arguments.path)]
    if arguments.json:
        print(json.dumps(as_json.report(processes, arguments.by), indent=1))
    elif arguments.cudagraphs:
        terminal.print_cudagraphs(tables.new_console(), processes)
    else:
        terminal.print_report(tables.new_console(), processes, arguments.by)
    return 0
