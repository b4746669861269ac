"""Who holds the memory, as tables that fit a terminal: a tree or list by role, and the largest buffers."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.table import Table
from rich.text import Text

from inductor_mem._sizes import format_size, unit_for
from inductor_mem.analysis.groups import Group, fold_layers, group_by, list_own_memory, module_tree
from inductor_mem.analysis.holders import Holder
from inductor_mem.report.findings import what_is
from inductor_mem.report.tables import new_table, plain
from inductor_mem.report.text import keep_end, printable

_CHILDREN_SHOWN = 4
_BUFFER_ROWS = 8
_SMALLEST_SHARE = 0.005  # of the peak, for a row or a column of its own
_SMALLEST_OWN_SHARE = 0.05
_ROLE_HEADINGS = {
    "parameter": "param",
    "gathered_parameter": "gathered",
    "buffer": "buffer",
    "gradient": "grad",
    "optimizer_state": "optim",
    "input": "input",
    "saved_activation": "saved",
    "output": "output",
    "temporary": "temp",
    "user_tensor": "user",
    "communication": "comm",
    "workspace": "work",
    "graph_pool": "pool",
    "compile": "compile",
    "unknown": "unknown",
}

_Row = tuple[int, str, Counter[str]]  # depth, name, bytes by role


def groups_table(holders: Sequence[Holder], grouping: str | None, width: int, most_rows: int) -> Table:
    total = module_tree(holders) if grouping is None else group_by(holders, grouping)
    name_of_tree = "call stack" if any(each.label.stack for each in holders) else "module"
    unit, scale = unit_for(total.size // 10)
    # With too little room, the smallest roles share one column.
    largest = total.by_role.most_common(max((width - 46) // 9, 2))
    roles = [role for role, size in largest if size >= _SMALLEST_SHARE * total.size]
    roles.sort(key=lambda role: [*_ROLE_HEADINGS, role].index(role))
    has_others = total.size - sum(total.by_role[role] for role in roles) >= 0.05 * scale

    table = new_table()
    room = max(width - 9 * (len(roles) + has_others + 1) - 6, 12)
    table.add_column(f"By {grouping or name_of_tree}, in {unit}", no_wrap=True, max_width=room)
    headings = ["total", "%", *(_ROLE_HEADINGS.get(role, role) for role in roles), *["other"] * has_others]
    for heading in headings:
        table.add_column(plain(heading), justify="right", no_wrap=True)
    rows = _tree_rows(total, name_of_tree, most_rows) if grouping is None else _flat_rows(total, grouping, most_rows)
    for depth, name, by_role in rows:
        sizes = [by_role[role] for role in roles]
        sizes += [by_role.total() - sum(sizes)] * has_others
        figures = [f"{size / scale:.1f}" if size else "-" for size in (by_role.total(), *sizes)]
        shown = "  " * depth + keep_end(printable(name), max(room - 2 * depth, 8))
        table.add_row(Text(shown), figures[0], f"{by_role.total() / max(total.size, 1):.0%}", *figures[1:])
    return table


def _sum_of(groups: Sequence[Group]) -> Counter[str]:
    return sum((group.by_role for group in groups), Counter())


def _flat_rows(total: Group, grouping: str, most_rows: int) -> Iterator[_Row]:
    groups = total.largest_first()
    for group in groups[:most_rows]:
        yield 0, group.title(grouping), group.by_role
    if rest := groups[most_rows:]:
        yield 0, f"({len(rest)} more)", _sum_of(rest)


def _tree_rows(total: Group, name_of_tree: str, most_rows: int) -> Iterator[_Row]:
    if name_of_tree == "module":
        fold_layers(total)
        list_own_memory(total, max(_SMALLEST_OWN_SHARE * total.size, 1))
    opened = _choose_opened(total, most_rows)

    def rows(parent: Group, depth: int) -> Iterator[_Row]:
        shown, rest = _split_children(parent, total.size)
        for outer in shown:
            group = _narrowed(outer) if depth else outer
            # A module's name includes those around it, and a frame's does not.
            skipped = (
                f"{outer.name} > " if group is not outer and not f"{group.name}".startswith(f"{outer.name}.") else ""
            )
            count = _instances_down_to(group, outer)
            yield depth, skipped + group.title(name_of_tree) + f" (x{count})" * (count > 1), group.by_role
            if group in opened:
                yield from rows(group, depth + 1)
        if rest:
            yield depth, f"({len(rest)} more)", _sum_of(rest)

    return rows(total, 0)


def _instances_down_to(narrowed: Group, group: Group) -> int:
    count = group.instances
    while group is not narrowed:
        group = group.largest_first()[0]
        count *= group.instances
    return count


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


def _choose_opened(total: Group, most_rows: int) -> set[Group]:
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
        if shown and rows + needed <= most_rows:
            opened.add(group)
            rows += needed
            for child in shown:
                heapq.heappush(waiting, (-child.size, next(order), child, depth + 1))
    return opened


def buffers_table(holders: Sequence[Holder], width: int) -> Table:
    rows = [_buffer_row(holder) for holder in holders[:_BUFFER_ROWS]]
    headings = ["Largest", "role", "module", "what", "line", "called from", "shape"]
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    is_shown = [any(row[column] != "-" for row in rows) for column in range(len(headings))]
    for column in (-1, -2):  # the shape, and then the user's line behind a library's
        if sum(each + 2 for each in itertools.compress(widths, is_shown)) > width:
            is_shown[column] = False
    # The line is what a reader acts on, so names give way first.
    while sum(each + 2 for each in itertools.compress(widths, is_shown)) - 2 > width and max(widths[2:4]) > 8:
        widths[2 if widths[2] > widths[3] else 3] -= 1

    table = new_table()
    for heading, column_width in itertools.compress(zip(headings, widths, strict=True), is_shown):
        justify_right = heading == "Largest"
        table.add_column(heading, justify="right" if justify_right else "left", no_wrap=True, max_width=column_width)
    for row in rows:
        row[2] = keep_end(row[2], widths[2])
        table.add_row(*map(Text, itertools.compress(row, is_shown)))
    return table


def _buffer_row(holder: Holder) -> list[str]:
    label, size = holder.label, format_size(holder.bytes // holder.blocks)
    module = "-" if label.module is None else label.module or "(root)"
    role = _ROLE_HEADINGS.get(label.role, label.role)
    cells = [
        size,
        role,
        module,
        what_is(label),
        label.source or "-",
        label.user_source or "-",
        label.shape_text() or "-",
    ]
    if holder.blocks > 1:
        cells[0] = f"{holder.blocks} x {size}"
    return [printable(cell) for cell in cells]
