"""inductor-mem check"""

import argparse
import contextlib
from pathlib import Path
from typing import Any

from inductor_mem._files import write_whole
from inductor_mem._problems import InductorMemError
from inductor_mem.analysis.requirements import NothingToCheck, Outcome, Requirements, evaluate
from inductor_mem.cli.project_settings import find_settings
from inductor_mem.report import outcomes as present
from inductor_mem.report.text import escape_what_stdout_cannot_encode, printable


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="fail unless a recording's CUDA graphs ran as required",
        epilog="A flag replaces the setting of its name under [tool.inductor-mem]. Status 0: passed; 1: failed; "
        "2: bad input, or nothing to check.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    codes: dict[str, Any] = {"metavar": "CODE", "action": "extend", "type": lambda text: text.split(",")}
    parser.add_argument("path", type=Path, metavar="PATH", help="the folder that `run` or record() wrote")
    parser.add_argument(
        "--require-cudagraphs",
        action=argparse.BooleanOptionalAction,
        help="every graph must have been replayed in full",
    )
    parser.add_argument("--allow", **codes, help="a reason that does not fail --require-cudagraphs; may be repeated")
    parser.add_argument("--expect", **codes, help="a reason that some graph must have, and that is allowed")
    parser.add_argument("--max-rerecordings", type=int, metavar="N", help="for each graph, beyond its first recording")
    parser.add_argument("--junit", type=Path, metavar="FILE", help="also write the outcomes as JUnit XML")
    parser.add_argument("--config", type=Path, metavar="FILE", help="instead of the nearest pyproject.toml")
    parser.set_defaults(handler=_check)


def _check(arguments: argparse.Namespace) -> int:
    flags = {name: value for name, value in vars(arguments).items() if name not in ("path", "handler", "config")}
    junit = flags.get("junit")
    try:
        source, settings = find_settings(getattr(arguments, "config", None))
        settings |= flags
        junit = settings.pop("junit", None)
        outcomes = _evaluate(arguments.path, _requirements(settings, source))
    except InductorMemError as error:
        _write_junit(junit, present.error_as_junit(str(error)))
        raise
    _write_junit(junit, present.as_junit(outcomes))

    failed = sum(not each.passed for each in outcomes)
    total = (
        f"{failed} of {len(outcomes)} checks failed" if failed else f"{len(outcomes)} of {len(outcomes)} checks passed"
    )
    escape_what_stdout_cannot_encode()
    with contextlib.suppress(BrokenPipeError):  # the status must stand, whoever has stopped reading
        print(
            *present.as_lines(outcomes),
            printable(f"{total}, with settings from {source}" if source else total),
            sep="\n",
        )
    return 1 if failed else 0


def _requirements(settings: dict[str, Any], source: Path | None) -> Requirements:
    try:
        wanted = Requirements(**settings)
    except ValueError as error:
        raise InductorMemError(f"{error} (settings were read from {source})" if source else str(error)) from error
    if not wanted.asks_for_something():
        raise InductorMemError("nothing to check: give --require-cudagraphs, --expect or --max-rerecordings")
    return wanted


def _evaluate(path: Path, wanted: Requirements) -> list[Outcome]:
    # Imported late: `run` must not load numpy before the script has set its thread counts.
    from inductor_mem.recording.reader import process_folders, read_recording

    decisions, unfinished = {}, []
    for folder in process_folders(path):
        recording = read_recording(folder)
        rank = recording.process.rank
        if rank in decisions:
            raise InductorMemError(f"{path} holds two recordings of rank {rank}")
        decisions[rank] = recording.decisions
        if not recording.complete:
            unfinished.append(Outcome("complete", f"rank {rank}", False, "the job died, or still runs"))
    try:
        return evaluate(decisions, wanted) + unfinished
    except NothingToCheck as error:
        raise InductorMemError(f"nothing to check in {path}: {error}") from error


def _write_junit(path: Path | None, contents: bytes) -> None:
    if path is not None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, contents)
        except OSError as error:
            raise InductorMemError(f"cannot write {path}: {error.strerror}") from error
