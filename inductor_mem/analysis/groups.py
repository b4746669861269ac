"""Sums the holders of a peak: by one field, or up the module tree."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from inductor_mem.analysis.holders import Holder
from inductor_mem.recording.labels import Label

GROUPINGS: dict[str, Callable[[Label], str | None]] = {
    "module": lambda label: label.module,
    "role": lambda label: label.role,
    "op": lambda label: label.op,
    "line": lambda label: label.source,
    "tag": lambda label: label.user_metadata,
    "graph": lambda label: label.compile_context,
}


@dataclass(eq=False)
class Group:
    name: str | None
    by_role: Counter[str] = field(default_factory=Counter)
    children: dict[str | None, "Group"] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return self.by_role.total()

    def title(self, grouping: str) -> str:
        return f"(no {grouping})" if self.name is None else self.name or "(root)"

    def add(self, holder: Holder, path: Iterable[str | None]) -> None:
        group = self
        group.by_role[holder.label.role] += holder.bytes
        for name in path:
            group = group.children.setdefault(name, Group(name))
            group.by_role[holder.label.role] += holder.bytes

    def largest_first(self) -> list["Group"]:
        return sorted(self.children.values(), key=lambda group: (-group.size, group.name or ""))


def group_by(holders: Iterable[Holder], grouping: str) -> Group:
    total = Group(None)
    for holder in holders:
        total.add(holder, [GROUPINGS[grouping](holder.label)])
    return total


def module_tree(holders: Iterable[Holder]) -> Group:
    """Models with their modules' full names beneath them, call stacks where there is no module, and None."""
    total = Group(None)
    for holder in holders:
        label = holder.label
        total.add(holder, [label.model, *label.module_path()] if label.model else label.stack or [None])
    return total
