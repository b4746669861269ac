"""analyze(), diff() and export(), and what they return."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from rich.console import Console

from inductor_mem._sizes import parse_size
from inductor_mem.analysis import comparison
from inductor_mem.analysis.comparison import DeviceDiff
from inductor_mem.analysis.groups import GROUPINGS
from inductor_mem.analysis.ranks import listed_ranks
from inductor_mem.analysis.runs import Findings, Run
from inductor_mem.analysis.selection import Selection, parse_device, parse_steps
from inductor_mem.recording.decisions import Decision
from inductor_mem.recording.sources import Source
from inductor_mem.report import EXPORT_FORMATS, as_json, differences, exporting, tables, terminal

Grouping = Literal["module", "role", "op", "line", "tag", "graph"]


class _Displayed:
    """Shows itself as its command would: as text, or in a notebook."""

    def _print(self, console: Console) -> None:
        raise NotImplementedError

    def __repr__(self) -> str:
        return tables.as_text(self._print)

    def _repr_html_(self) -> str:
        return tables.as_html(self._print)


@dataclass(frozen=True, repr=False)
class Report(_Displayed, Findings):
    by: Grouping | None = None

    @property
    def cudagraphs(self) -> list[Decision]:
        return [decision for process in self.processes for decision in process.cudagraphs]

    def to_dict(self) -> dict[str, Any]:
        """What ``report --json`` prints."""
        return as_json.report(self, self.by)

    def _print(self, console: Console) -> None:
        terminal.print_report(console, self, self.by)


@dataclass(frozen=True, repr=False)
class Diff(_Displayed):
    devices: list[DeviceDiff]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """What ``diff --json`` prints."""
        return as_json.diff(self.devices, self.notes)

    def _print(self, console: Console) -> None:
        differences.print_diff(console, self.devices, self.notes)


def analyze(
    source: Source,
    *,
    by: Grouping | None = None,
    device: str | int | None = None,
    tag: str | None = None,
    step: int | str | None = None,
    device_memory: int | str | None = None,
    rank: int | None = None,
) -> Report:
    """Report on a recording's folder, a snapshot file, or a snapshot in memory. The options are those of ``report``."""
    if by is not None and by not in GROUPINGS:
        raise ValueError(f"by must be one of {', '.join(GROUPINGS)}, not {by!r}")
    found = Run(source, _selection(device, tag, step, device_memory, rank)).findings()
    return Report(found.processes, found.ranks, by)


def diff(before: Source | Report, after: Source | Report) -> Diff:
    """What changed. To compare a device, tag or step alone, pass what analyze() gave for it."""
    old, new = (each if isinstance(each, Report) else analyze(each) for each in (before, after))
    pairs, notes = comparison.paired(old.devices, new.devices)
    for which, report in (("first", old), ("second", new)):
        notes += [
            f"in the {which}, {f'rank {process.rank}: ' if report.ranks else ''}{note}"
            for process in report.processes
            for note in process.notices()
        ]
        notes += [
            f"in the {which}, the history of {each.device} is cut." for each in report.devices if each.history == "cut"
        ]
        cards = {each.simulated.name for each in report.processes if each.simulated}
        notes += [f"the {which} ran on a simulated {name}." for name in sorted(cards)]
        if report.ranks is not None and report.ranks.missing:
            notes.append(f"the {which} lacks {listed_ranks(report.ranks.missing)}.")
    return Diff(sorted((comparison.compare(*pair) for pair in pairs), key=lambda each: -each.change_bytes), notes)


def export(
    source: Source,
    path: str | os.PathLike[str],
    format: Literal["snapshot", "perfetto", "parquet", "html"],
    *,
    device: str | int | None = None,
    step: int | str | None = None,
    rank: int | None = None,
) -> None:
    """Write the timeline for another tool, or as the page of ``report --html``. The file is whole, or absent."""
    if format not in EXPORT_FORMATS:
        raise ValueError(f"format must be one of {', '.join(EXPORT_FORMATS)}, not {format!r}")
    exporting.write(Run(source, _selection(device, None, step, None, rank)), path, format)


def _selection(device: object, tag: str | None, step: object, device_memory: object, rank: int | None) -> Selection:
    def parsed(parse: Callable[[object], Any], value: object) -> Any:
        return None if value is None else parse(value)

    return Selection(
        parsed(parse_device, device), tag, parsed(parse_steps, step), parsed(parse_size, device_memory), rank
    )
