"""The sentences about what keeps memory, which the terminal and the page share."""

import dataclasses
from collections import defaultdict

from inductor_mem._sizes import format_size
from inductor_mem.analysis.kept import Concern, Kept
from inductor_mem.analysis.summary import DeviceReport

_ADVICE: dict[Concern, str] = {
    "garbage": "Only the garbage collector frees it. Break the cycle.",
    "exception": "A traceback keeps the variables of all its frames. Let go of the exception, or leave the except block.",
    "view": "Keep a .clone() of each view instead.",
    "graph": "No backward pass freed it before the next step. Use torch.no_grad(), or keep only .detach() or .item().",
    "deleted_model": "It has the weights of a model that the job has let go, as constants. Turn Inductor's freezing off.",
    "left_on_model": "Calls from an earlier part of the job left it on the model. Delete it if it is no longer needed.",
    "failure": "It was alive when memory ran out.",
}


def kept_lines(device: DeviceReport, most: int) -> list[str]:
    """Warn of the keepers that an ordinary job would not have."""
    return [_line(each) for each in _with_siblings_joined([each for each in device.kept if each.concern])[:most]]


def _with_siblings_joined(kept: list[Kept]) -> list[Kept]:
    """The attributes of one object, such as the keys and the values of a cache, make one line."""
    families: dict[object, list[Kept]] = defaultdict(list)
    for each in kept:
        holder, _, last = each.kept_by.rpartition(".")
        is_attribute = last.isidentifier() and "." in holder
        families[(holder, each.concern) if is_attribute else each.kept_by].append(each)
    return sorted(map(_joined, families.values()), key=lambda each: -each.bytes)


def _joined(family: list[Kept]) -> Kept:
    first, *others = sorted(family, key=lambda each: each.kept_by)
    return dataclasses.replace(
        first,
        kept_by=" and .".join([first.kept_by, *(each.kept_by.rpartition(".")[2] for each in others)]),
        bytes=sum(each.bytes for each in family),
        blocks=sum(each.blocks for each in family),
        bytes_at_peak=sum(each.bytes_at_peak for each in family),
        view_bytes=sum(each.view_bytes or 0 for each in family) or None,
    )


def _line(kept: Kept) -> str:
    assert kept.concern is not None
    size = format_size(kept.bytes)
    if 0 < kept.bytes_at_peak < kept.bytes:
        size = f"{format_size(kept.bytes_at_peak)} of the peak, and up to {size},"
    views = f", through views that cover only {format_size(kept.view_bytes)} of it" if kept.view_bytes else ""
    return f"{size} by {kept.kept_by}{views}. {_ADVICE[kept.concern]}"
