"""What changed from one run to another. `matching` pairs their blocks, and `causes` explains the rest."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from inductor_mem._problems import InductorMemError
from inductor_mem._sizes import format_change, format_size
from inductor_mem.analysis.account import HostAccount
from inductor_mem.analysis.diff.causes import Cause, describe, find_causes
from inductor_mem.analysis.diff.matching import Block, Pair, Side, largest_part, match
from inductor_mem.analysis.leaks.causes import rates_by_loop
from inductor_mem.analysis.leaks.outside import outside_rates
from inductor_mem.analysis.selection import Moment
from inductor_mem.analysis.summary import DeviceReport
from inductor_mem.analysis.timeline.owners import at_line, of_module
from inductor_mem.analysis.timeline.phases import Phase
from inductor_mem.recording.labels import Label
from inductor_mem.recording.reasons import listed

__all__ = ["Cause", "Change", "DeviceDiff", "compare", "describe_change", "in_order", "paired"]

_Row = tuple[str | None, str, str | None]


@dataclass(frozen=True)
class Change:
    """The change in the blocks of one module and role or, if the module is not known, of one line and role."""

    module: str | None
    role: str
    source: str | None
    before_bytes: int
    after_bytes: int
    before_blocks: int
    after_blocks: int
    mostly: Label  # The label of the blocks that changed most.
    mostly_bytes: int  # The change in those blocks alone.

    @property
    def change_bytes(self) -> int:
        return self.after_bytes - self.before_bytes


@dataclass(frozen=True)
class DeviceDiff:
    device: str
    rank: int
    moment: Moment  # the peak while running, unless the end was asked for or a file cannot tell its peak
    before_bytes: int
    after_bytes: int
    by_role: dict[str, int]  # the change in each, largest first
    changes: list[Change]  # these add up to change_bytes
    causes: list[Cause]  # These never add up to more than change_bytes.
    relabelled_bytes: int  # Blocks that both runs have under different roles. The three fields above leave them out.
    notes: list[str]
    before_phase: Phase | None = None  # The part of a step that each peak is in. It is None if that is not known.
    after_phase: Phase | None = None
    before_host_account: HostAccount | None = None
    after_host_account: HostAccount | None = None
    before_leak_bytes: int | None = None  # The growth in a step, in the allocators and outside. None if it is unknown.
    after_leak_bytes: int | None = None

    @property
    def change_bytes(self) -> int:
        return self.after_bytes - self.before_bytes


def paired(before: Sequence[Any], after: Sequence[Any]) -> tuple[list[tuple[Any, Any]], list[str]]:
    """Pair two lists by rank and device. Return the pairs, and a note on each item that has no partner.

    Two lists of one item each always make a pair.
    """
    if len(before) == len(after) == 1:
        return [(before[0], after[0])], []
    old, new = ({(each.rank, each.device): each for each in side} for side in (before, after))
    pairs = [(old[key], each) for key, each in new.items() if key in old]
    if not pairs:
        sides = (listed([f"rank {rank} {device}" for rank, device in side]) or "none" for side in (old, new))
        raise InductorMemError("the two have no device in common: one has {}, the other {}".format(*sides))
    alone = [(key, "first" if key in old else "second") for key in sorted(old.keys() ^ new.keys())]
    return pairs, [f"rank {rank} {device} is only in the {side}." for (rank, device), side in alone]


def compare(before: DeviceReport, after: DeviceReport, at: Moment = "peak") -> DeviceDiff:
    """Compare one device in two runs. The peak while compiling is left out, since it depends on what was cached."""
    moment: Moment = "end"
    old, new, old_phase, new_phase = before.at_end, after.at_end, None, None
    if at == "peak" and before.running is not None and after.running is not None:
        moment, old, new = "peak", before.running.holders, after.running.holders
        old_phase, new_phase = before.running.phase, after.running.phase
    pairs = match(Side(old, before.initial_bytes > 0), Side(new, after.initial_bytes > 0))
    relabelled = [each for each in pairs if each.is_relabelled]
    changes = _changes([each for each in pairs if not each.is_relabelled])
    by_role: Counter[str] = Counter()
    for each in changes:
        by_role[each.role] += each.change_bytes
    return DeviceDiff(
        device=after.device,
        rank=after.rank,
        moment=moment,
        before_bytes=sum(each.bytes for each in old),
        after_bytes=sum(each.bytes for each in new),
        by_role={role: n for role, n in sorted(by_role.items(), key=lambda item: (-abs(item[1]), item[0])) if n},
        changes=changes,
        causes=find_causes(pairs, _named_inputs(before, after)),
        relabelled_bytes=sum(map(_bytes_in_each_run, relabelled)),
        notes=list(_relabelling_notes(relabelled)),
        before_phase=old_phase,
        after_phase=new_phase,
        before_host_account=before.host_account,
        after_host_account=after.host_account,
        before_leak_bytes=_leak_bytes(before),
        after_leak_bytes=_leak_bytes(after),
    )


def _leak_bytes(report: DeviceReport) -> int | None:
    """Return the growth in a step of the loop that leaks fastest, which is what --max-leak limits."""
    if rates := rates_by_loop(report.leaks or []) + outside_rates(report.outside):
        return max(rates.values())
    is_in_doubt = report.suspects or any(each.bytes_per_step is None for each in report.outside)
    return 0 if report.steps_searched and not is_in_doubt else None


def describe_change(change: Change) -> str:
    """Return one line, which gives a line of code only the bytes that were allocated there."""
    label = change.mostly
    text = f"{format_change(change.change_bytes)} {change.role}"
    if label.module is not None:
        text += f" {of_module(label)}"
    elif label.source is not None:
        return f"{text} at {label.source}"
    if label.source is None:
        return text
    line = at_line(label)
    if change.mostly_bytes == change.change_bytes:
        return f"{text} {line}"
    return f"{text}, with {format_change(change.mostly_bytes)} {line}"


def _named_inputs(before: DeviceReport, after: DeviceReport) -> tuple[int, int] | None:
    shared = before._largest_inputs.keys() & after._largest_inputs.keys()
    was, now = (sum(side._largest_inputs[key] for key in shared) for side in (before, after))
    return (was, now) if shared else None


def _row_of(block: Block) -> _Row:
    return block.module, block.role, block.label.source if block.module is None else None


def _changes(pairs: Sequence[Pair]) -> list[Change]:
    rows: dict[_Row, list[Pair]] = defaultdict(list)
    for pair in pairs:
        if pair.before and pair.after and _row_of(pair.before) != _row_of(pair.after):
            rows[_row_of(pair.before)].append(Pair(pair.before, None, pair.count))
            rows[_row_of(pair.after)].append(Pair(None, pair.after, pair.count))
        else:
            rows[_row_of(pair.larger)].append(pair)
    changes = []
    for (module, role, source), own in rows.items():
        if size := sum(each.change_bytes for each in own):
            most = largest_part(own, 1 if size > 0 else -1)
            change = Change(
                module,
                role,
                source,
                before_bytes=sum(each.before.size * each.count for each in own if each.before),
                after_bytes=sum(each.after.size * each.count for each in own if each.after),
                before_blocks=sum(each.count for each in own if each.before),
                after_blocks=sum(each.count for each in own if each.after),
                mostly=most.larger.label,
                mostly_bytes=most.change_bytes,
            )
            changes.append(change)
    return in_order(changes)


def in_order(changes: Sequence[Change]) -> list[Change]:
    """Put the largest first."""
    changes = sorted(
        changes, key=lambda each: (-abs(each.change_bytes), repr(each.module), each.role, each.source or "")
    )
    total = sum(each.change_bytes for each in changes)
    if changes and changes[0].change_bytes * total < 0:
        changes.sort(key=lambda each: each.change_bytes * total < 0)  # The first row must not point the wrong way.
    return changes


def _bytes_in_each_run(pair: Pair) -> int:
    return pair.larger.size * pair.count


def _relabelling_notes(pairs: Sequence[Pair]) -> Iterator[str]:
    """Describe the blocks that are in both runs under different roles.

    A block whose role is unknown was paired by its size alone, so less is claimed of it.
    """
    known = [each for each in pairs if all(block.role != "unknown" for block in each.blocks)]
    if known:
        largest = max(known, key=lambda each: (_bytes_in_each_run(each), sorted(map(repr, each.blocks))))
        first, second = largest.blocks
        example = max(first, second, key=lambda each: (each.label.shape is not None, repr(each)))
        yield (
            f"{format_size(sum(map(_bytes_in_each_run, known)))} is in both runs under different roles, and is not "
            f"counted as a change. For example, {describe(Pair(None, example, 1))} is {first.role} in the first and "
            f"{second.role} in the second."
        )
    if unknown := sum(map(_bytes_in_each_run, pairs)) - sum(map(_bytes_in_each_run, known)):
        yield (
            f"{format_size(unknown)} has no known role in one run, and the other has blocks of the same sizes. "
            "It is not counted as a change."
        )
