"""What grew from one run to another."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from inductor_mem._problems import InductorMemError
from inductor_mem._sizes import format_change, format_size
from inductor_mem.analysis.holders import Holder
from inductor_mem.analysis.summary import DeviceReport
from inductor_mem.recording.labels import Label
from inductor_mem.recording.reasons import listed

_CASTS = ("aten._to_copy", "prims.convert_element_type", "aten.t", "aten.permute", "aten.transpose")
_LEAST_SHARE = 0.25  # of all that grew, to be called a cause


@dataclass(frozen=True)
class Change:
    """Blocks of one module and role; or, where the module is not known, of one line and role."""

    module: str | None
    role: str
    source: str | None
    before_bytes: int
    after_bytes: int
    before_blocks: int
    after_blocks: int
    mostly: Label  # of the blocks that changed most

    @property
    def change_bytes(self) -> int:
        return self.after_bytes - self.before_bytes


@dataclass(frozen=True)
class Cause:
    code: Literal["saved_casts", "second_gradients", "larger_inputs", "more_blocks", "larger_blocks"]
    bytes: int
    explanation: str
    fix: str | None


@dataclass(frozen=True)
class DeviceDiff:
    device: str
    rank: int
    moment: Literal["peak", "end"]  # the peak while running, unless a file cannot tell it
    before_bytes: int
    after_bytes: int
    by_role: dict[str, int]  # the change in each, largest first
    changes: list[Change]  # these add up to change_bytes
    causes: list[Cause]

    @property
    def change_bytes(self) -> int:
        return self.after_bytes - self.before_bytes


def paired(before: Sequence[Any], after: Sequence[Any]) -> tuple[list[tuple[Any, Any]], list[str]]:
    """Things with a rank and a device; and a note on each that has no partner. Two single ones are always a pair."""
    if len(before) == len(after) == 1:
        return [(before[0], after[0])], []
    old, new = ({(each.rank, each.device): each for each in side} for side in (before, after))
    pairs = [(old[key], each) for key, each in new.items() if key in old]
    if not pairs:
        sides = (listed([f"rank {rank} {device}" for rank, device in side]) or "none" for side in (old, new))
        raise InductorMemError("the two have no device in common: one has {}, the other {}".format(*sides))
    alone = [(key, "first" if key in old else "second") for key in sorted(old.keys() ^ new.keys())]
    return pairs, [f"rank {rank} {device} is only in the {side}." for (rank, device), side in alone]


def compare(before: DeviceReport, after: DeviceReport) -> DeviceDiff:
    """Compiling is left out: its peak depends on what was cached."""
    moment: Literal["peak", "end"] = "end"
    old, new = before.at_end, after.at_end
    if before.running is not None and after.running is not None:
        moment, old, new = "peak", before.running.holders, after.running.holders
    several_models = any(len({each.label.model for each in side} - {None}) > 1 for side in (old, new))

    def key(label: Label) -> tuple[str | None, str, str | None]:
        if label.module is None:
            return None, label.role, label.source
        return ".".join(filter(None, (label.model if several_models else None, label.module))), label.role, None

    groups = _side_by_side(old, new, lambda each: key(each.label))
    changes = [
        Change(
            module, role, source, _bytes(was), _bytes(now), _blocks(was), _blocks(now), _most_changed(was, now)[0].label
        )
        for (module, role, source), (was, now) in groups.items()
        if _bytes(was) != _bytes(now)
    ]
    changes.sort(key=lambda each: (-abs(each.change_bytes), each.module or "", each.role))
    if changes and changes[0].change_bytes < 0 < _bytes(new) - _bytes(old):
        changes.sort(key=lambda each: each.change_bytes < 0)  # the first row must not point the wrong way
    by_role: Counter[str] = Counter()
    for each in changes:
        by_role[each.role] += each.change_bytes
    roles = {role: size for role, size in sorted(by_role.items(), key=lambda pair: -abs(pair[1])) if size}
    has_grown = _bytes(new) > _bytes(old)
    causes = [*_larger_inputs(before, after, old, new), *_causes(old, new, by_role)] if has_grown else []
    return DeviceDiff(after.device, after.rank, moment, _bytes(old), _bytes(new), roles, changes, causes)


def _bytes(holders: Sequence[Holder]) -> int:
    return sum(each.bytes for each in holders)


def _blocks(holders: Sequence[Holder]) -> int:
    return sum(each.blocks for each in holders)


def _side_by_side(
    old: Sequence[Holder], new: Sequence[Holder], key: Callable[[Holder], Any]
) -> dict[Any, tuple[list[Holder], list[Holder]]]:
    groups: dict[Any, tuple[list[Holder], list[Holder]]] = defaultdict(lambda: ([], []))
    for side, holders in enumerate((old, new)):
        for holder in holders:
            groups[key(holder)][side].append(holder)
    return groups


def _most_changed(old: Sequence[Holder], new: Sequence[Holder]) -> list[Holder]:
    """The blocks of the size that accounts for most of the change, from the side that has more of them."""
    sign = 1 if _bytes(new) >= _bytes(old) else -1
    sizes = _side_by_side(old, new, lambda each: each.bytes // each.blocks).values()
    was, now = max(sizes, key=lambda pair: sign * (_bytes(pair[1]) - _bytes(pair[0])))
    return now if sign > 0 else was


def _causes(old: Sequence[Holder], new: Sequence[Holder], by_role: Counter[str]) -> list[Cause]:
    grown = {role: size for role, size in by_role.most_common() if size > 0}
    causes = []
    for role, growth in grown.items():
        if growth >= _LEAST_SHARE * sum(grown.values()):
            was, now = ([each for each in side if each.label.role == role] for side in (old, new))
            known = next(_known_causes(role, growth, old, new), None)
            causes.append(known or _plain_cause(role, growth, was, now))
    return causes


def _larger_inputs(
    before: DeviceReport, after: DeviceReport, old: Sequence[Holder], new: Sequence[Holder]
) -> Iterator[Cause]:
    if shared := before._largest_inputs.keys() & after._largest_inputs.keys():
        was, now = (sum(side._largest_inputs[key] for key in shared) for side in (before, after))
    else:
        was, now = _alike_inputs(old, new)
    if was and now >= 1.1 * was:
        sizes = f"{format_size(now)} against {format_size(was)}"
        text = f"The inputs are {now / was:.2f} times as large, {sizes}: a larger batch, or longer ones."
        yield Cause("larger_inputs", now - was, text, None)


def _alike_inputs(old: Sequence[Holder], new: Sequence[Holder]) -> tuple[int, int]:
    """For inputs without names. With more or fewer of them, other tensors may be alive, or known as inputs."""
    was, now = ([each for each in side if each.label.role == "input"] for side in (old, new))
    pairs = [(was, now)]
    if _blocks(was) != _blocks(now):
        by_module = _side_by_side(was, now, lambda each: (each.label.model, each.label.module)).values()
        pairs = [pair for pair in by_module if _blocks(pair[0]) == _blocks(pair[1])]
    return sum(_bytes(pair[0]) for pair in pairs), sum(_bytes(pair[1]) for pair in pairs)


def _known_causes(role: str, growth: int, old: Sequence[Holder], new: Sequence[Holder]) -> Iterator[Cause]:
    if role == "saved_activation":
        casts = _saved_casts(new)
        if 2 * (_bytes(casts) - _bytes(_saved_casts(old))) > growth and _blocks(casts) > len(_modules(casts)):
            whose = "one weight" if len(_modules(casts)) == 1 else f"the weights of {len(_modules(casts))} modules"
            yield Cause(
                "saved_casts",
                _bytes(casts),
                f"{_blocks(casts)} saved casts of {whose} take {format_size(_bytes(casts))}: {_describe(casts)}. "
                "Autocast shares one cast among eager calls; each call of a compiled graph saves its own.",
                "Make the calls inside one compiled function, batch them, or keep the weight in the lower precision.",
            )
    if role == "gradient":
        doubled = _extra_gradients(new)
        if 2 * (doubled.total() - _extra_gradients(old).total()) > growth:
            extent = "full " if len(doubled) == len(_modules([e for e in new if e.label.role == role])) else ""
            yield Cause(
                "second_gradients",
                doubled.total(),
                f"A second {extent}set of gradients takes {format_size(doubled.total())}, in {len(doubled)} modules. "
                "A compiled backward returns all its gradients before any is added to an existing .grad.",
                "Compile each block on its own, or, when not accumulating, call zero_grad(set_to_none=True).",
            )


def _modules(holders: Sequence[Holder]) -> set[tuple[str | None, str | None]]:
    return {(each.label.model, each.label.module) for each in holders}


def _saved_casts(holders: Sequence[Holder]) -> list[Holder]:
    """Saved copies that have the shape of a weight of their module, and another dtype."""

    def outline(label: Label) -> tuple[Any, ...]:
        return label.model, label.module, *sorted(map(str, label.shape or ()))

    weights = {outline(each.label): each.label.dtype for each in holders if each.label.role == "parameter"}
    return [
        each
        for each in holders
        if each.label.role == "saved_activation"
        and each.label.op in _CASTS
        and each.label.shape
        and weights.get(outline(each.label), each.label.dtype) != each.label.dtype
    ]


def _extra_gradients(holders: Sequence[Holder]) -> Counter[tuple[str | None, str | None]]:
    """By module, the gradient bytes beyond its parameters', where there are about twice as many."""
    sizes: dict[str, Counter[tuple[str | None, str | None]]] = defaultdict(Counter)
    for each in holders:
        if each.label.module is not None:
            sizes[each.label.role][each.label.model, each.label.module] += each.bytes
    parameters, gradients = sizes["parameter"], sizes["gradient"]
    return Counter({key: gradients[key] - size for key, size in parameters.items() if gradients[key] >= 1.9 * size})


def _plain_cause(role: str, growth: int, was: Sequence[Holder], now: Sequence[Holder]) -> Cause:
    headline = f"{role} {format_change(growth)}"
    largest = _most_changed(was, now)
    if _blocks(was) and math.isclose(_blocks(now), _blocks(was), rel_tol=0.1):
        text = f"{headline}: about as many blocks, {_bytes(now) / max(_bytes(was), 1):.2f} times as large"
        return Cause("larger_blocks", growth, f"{text}, such as {_describe(largest)}.", None)
    text = f"{headline}: {_blocks(now)} blocks against {_blocks(was)}"
    if _bytes(was) and (times := _bytes(now) / _bytes(was) * _blocks(was) / _blocks(now)) > _blocks(now) / _blocks(was):
        text += f", on average {times:.2f} times as large"
        return Cause("larger_blocks", growth, f"{text}, such as {_describe(largest)}.", None)
    return Cause("more_blocks", growth, f"{text}, such as {_describe(largest)}.", None)


def _describe(holders: Sequence[Holder]) -> str:
    largest = max(holders, key=lambda each: each.bytes)
    label = largest.label
    words = [
        label.shape_text() or format_size(largest.bytes // largest.blocks),
        (label.tensor or label.op) and f"({label.tensor or label.op})",
        label.module is not None and f"of {label.module or label.model}",
        label.source and f"at {label.source}",
    ]
    return " ".join(each for each in words if isinstance(each, str))
