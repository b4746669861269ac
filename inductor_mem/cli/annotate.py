"""inductor-mem annotate"""

import argparse
from pathlib import Path
from typing import Any

from inductor_mem._problems import InductorMemError
from inductor_mem.cli.help import add_command
from inductor_mem.report.text import escape_what_stdout_cannot_encode


def add_parser(commands: Any) -> None:
    parser = add_command(
        commands,
        "annotate",
        "label the replayed kernels of a profiler trace, and sum their time",
        ["trace.json run.imem -o annotated.json"],
    )
    parser.add_argument("trace", type=Path, metavar="TRACE", help="from export_chrome_trace; .json or .json.gz")
    parser.add_argument("path", type=Path, metavar="PATH", help="the recording of the same run")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="the trace to write, for Perfetto")
    parser.set_defaults(handler=_annotate)


def _annotate(arguments: argparse.Namespace) -> int:
    # Imported late: `run` must not load numpy before the script has set its thread counts.
    from inductor_mem.recording.graphs import Graph
    from inductor_mem.recording.sources import readers_of
    from inductor_mem.report.annotated_trace import annotate_file

    graphs: dict[int, list[Graph]] = {}
    for recording in (read() for read in readers_of(arguments.path, with_events=False)):
        if recording.pid is None:
            raise InductorMemError(f"{arguments.path} is a snapshot, which has no kernels; give a recording")
        graphs.setdefault(recording.pid, []).extend(recording.graphs)  # ranks in containers may share a pid
    try:
        times = annotate_file(arguments.trace, graphs, arguments.output)
    except OSError as error:
        raise InductorMemError(f"cannot write {arguments.output}: {error.strerror}") from error
    escape_what_stdout_cannot_encode()
    print(times)
    return 0
