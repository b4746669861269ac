"""One screen for each device: the peak, the module tree by role, and the largest buffers."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from inductor_mem.analysis.groups import Group, group_by, module_tree
from inductor_mem.analysis.holders import Peak
from inductor_mem.analysis.summary import DeviceSummary, ProcessSummary
from inductor_mem.recording.labels import Label
from inductor_mem.report import graphs
from inductor_mem.report.tables import new_table, plain
from inductor_mem.report.text import format_size, keep_end, printable, unit_for

_GROUP_ROWS = 18
_CHILDREN_SHOWN = 4
_BUFFER_ROWS = 8
_SMALLEST_SHARE = 0.005  # of the peak, for a row or a column of its own
_ROLE_HEADINGS = {
    "parameter": "param",
    "buffer": "buffer",
    "gradient": "grad",
    "optimizer_state": "optim",
    "input": "input",
    "saved_activation": "saved",
    "output": "output",
    "temporary": "temp",
    "workspace": "work",
    "compile": "compile",
    "unknown": "unknown",
}

_Row = tuple[int, str, Counter[str]]  # depth, name, bytes by role


def print_report(console: Console, processes: Sequence[ProcessSummary], grouping: str | None = None) -> None:
    sections = itertools.count()
    for process in processes:
        rank = _rank_prefix(process, processes)
        for device in process.devices:
            if next(sections):
                console.print()
            _print_device(console, f"{rank}{device.device}", device, grouping)
            graphs.print_pools(console, device.pools, in_full=False)
        if not process.devices:
            console.print(plain(f"{rank}No memory was allocated on a tracked device."))
        graphs.print_decisions(console, process.decisions, rank, in_full=False)
        _print_notes(console, process, rank)


def print_cudagraphs(console: Console, processes: Sequence[ProcessSummary]) -> None:
    for process in processes:
        rank = _rank_prefix(process, processes)
        console.print(f"{rank}Compiled graphs that ran: {len(process.decisions)}")
        graphs.print_decisions(console, process.decisions, rank, in_full=True)
        for device in process.devices:
            graphs.print_pools(console, device.pools, in_full=True)
        _print_notes(console, process, rank)


def _rank_prefix(process: ProcessSummary, processes: Sequence[ProcessSummary]) -> str:
    return f"rank {process.rank} " if len(processes) > 1 or process.rank else ""


def _print_notes(console: Console, process: ProcessSummary, rank: str) -> None:
    for note in process.notes:
        console.print(plain(f"{rank}Note: {note}", "yellow"))
    if not process.complete:
        console.print(plain(f"{rank}Note: the recording is unfinished: the job died, or still runs.", "yellow"))


def _print_device(console: Console, title: str, device: DeviceSummary, grouping: str | None) -> None:
    for phase, peak in (("running", device.running), ("compiling", device.compiling)):
        if peak is not None:
            headline = f"{title}: peak while {phase} {format_size(peak.size)}"
            console.print(plain(headline, "bold" if peak is device.peak else "") + plain(_when(peak)))
    console.print(f"{format_size(device.final)} live at the end; at most {format_size(device.peak_reserved)} reserved")
    if device.ooms:
        times = "once" if len(device.ooms) == 1 else f"{len(device.ooms)} times"
        console.print(f"Out of memory {times}, last asking for {format_size(device.ooms[-1].requested)}", style="red")
    if (peak := device.running or device.compiling) is not None and peak.size > 0:
        console.print()
        console.print(_groups_table(peak, grouping, console.width))
        console.print()
        console.print(_buffers_table(peak, console.width))


def _when(peak: Peak) -> str:
    label = peak.reached_by
    inside = label.compile_context or label.op
    words = [
        f"at {peak.seconds:.2f} s",
        inside and f"in {inside}",
        label.user_metadata and f"tag {label.user_metadata}",
    ]
    return ", " + ", ".join(filter(None, words))


def _groups_table(peak: Peak, grouping: str | None, width: int) -> Table:
    total = module_tree(peak.holders) if grouping is None else group_by(peak.holders, grouping)
    unit, scale = unit_for(peak.size // 10)
    # With too little room, the smallest roles share one column.
    largest = total.by_role.most_common(max((width - 46) // 9, 2))
    roles = [role for role, size in largest if size >= _SMALLEST_SHARE * peak.size]
    roles.sort(key=lambda role: [*_ROLE_HEADINGS, role].index(role))
    has_others = total.size - sum(total.by_role[role] for role in roles) >= 0.05 * scale

    table = new_table()
    room = max(width - 9 * (len(roles) + has_others + 1) - 6, 12)
    table.add_column(f"By {grouping or 'module'}, in {unit}", no_wrap=True, max_width=room)
    headings = ["total", "%", *(_ROLE_HEADINGS.get(role, role) for role in roles), *["other"] * has_others]
    for heading in headings:
        table.add_column(plain(heading), justify="right", no_wrap=True)
    for depth, name, by_role in _tree_rows(total) if grouping is None else _flat_rows(total, grouping):
        sizes = [by_role[role] for role in roles]
        sizes += [by_role.total() - sum(sizes)] * has_others
        figures = [f"{size / scale:.1f}" if size else "-" for size in (by_role.total(), *sizes)]
        shown = "  " * depth + keep_end(printable(name), max(room - 2 * depth, 8))
        table.add_row(Text(shown), figures[0], f"{by_role.total() / peak.size:.0%}", *figures[1:])
    return table


def _sum_of(groups: Sequence[Group]) -> Counter[str]:
    return sum((group.by_role for group in groups), Counter())


def _flat_rows(total: Group, grouping: str) -> Iterator[_Row]:
    groups = total.largest_first()
    for group in groups[:_GROUP_ROWS]:
        yield 0, f"(no {grouping})" if group.name is None else group.name or "(root)", group.by_role
    if rest := groups[_GROUP_ROWS:]:
        yield 0, f"({len(rest)} more)", _sum_of(rest)


def _tree_rows(total: Group) -> Iterator[_Row]:
    opened = _choose_opened(total)

    def rows(parent: Group, depth: int) -> Iterator[_Row]:
        shown, rest = _split_children(parent, total.size)
        for group in map(_narrowed, shown) if depth else shown:
            yield depth, group.name or "(no module)", group.by_role
            if group in opened:
                yield from rows(group, depth + 1)
        if rest:
            yield depth, f"({len(rest)} more)", _sum_of(rest)

    return rows(total, 0)


def _narrowed(group: Group) -> Group:
    """A module whose memory is all in one child says nothing that the child does not, and gets no row."""
    while any(child.size >= (1 - _SMALLEST_SHARE) * group.size for child in group.children.values()):
        group = group.largest_first()[0]
    return group


def _split_children(parent: Group, peak_size: int) -> tuple[list[Group], list[Group]]:
    children = parent.largest_first()
    count = sum(child.size >= _SMALLEST_SHARE * peak_size for child in children[:_CHILDREN_SHOWN])
    shown, rest = children[:count], children[count:]
    if sum(child.size for child in rest) < _SMALLEST_SHARE * peak_size:
        return shown, []
    return (children, []) if len(rest) == 1 else (shown, rest)  # a row for "1 more" might as well name it


def _choose_opened(total: Group) -> set[Group]:
    """Open the largest modules for as long as their children fit the screen."""
    opened: set[Group] = set()
    order = itertools.count()
    waiting, rows = [(0, next(order), total, 0)], 0
    while waiting:
        *_, group, depth = heapq.heappop(waiting)
        if depth > 1:
            group = _narrowed(group)
        shown, rest = _split_children(group, total.size)
        needed = len(shown) + bool(rest)
        if shown and rows + needed <= _GROUP_ROWS:
            opened.add(group)
            rows += needed
            for child in shown:
                heapq.heappush(waiting, (-child.size, next(order), child, depth + 1))
    return opened


def _buffers_table(peak: Peak, width: int) -> Table:
    rows = [_buffer_row(holder.size, holder.label) for holder in peak.holders[:_BUFFER_ROWS]]
    headings = ["Largest", "role", "module", "what", "line", "shape"]
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    if sum(widths) + 2 * len(widths) > width:
        del headings[-1], widths[-1]
    # The line is what a reader acts on, so names give way first.
    while sum(widths) + 2 * (len(widths) - 1) > width and max(widths[2:4]) > 8:
        widths[2 if widths[2] > widths[3] else 3] -= 1

    table = new_table()
    for heading, column_width in zip(headings, widths, strict=True):
        justify_right = heading == "Largest"
        table.add_column(heading, justify="right" if justify_right else "left", no_wrap=True, max_width=column_width)
    for row in rows:
        row[2] = keep_end(row[2], widths[2])
        table.add_row(*map(Text, row[: len(headings)]))
    return table


def _buffer_row(size: int, label: Label) -> list[str]:
    module = "-" if label.module is None else label.module or "(root)"
    shape = "-" if label.shape is None else f"{label.dtype}[{', '.join(map(str, label.shape))}]"
    role = _ROLE_HEADINGS.get(label.role, label.role)
    cells = [format_size(size), role, module, label.tensor or label.op or "-", label.source or "-", shape]
    return [printable(cell) for cell in cells]
