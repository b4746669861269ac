"""Memory that grows from step to step, by owner."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from inductor_mem.analysis.distinct import kinds_of, labels_of
from inductor_mem.analysis.steps import FEWEST_STEPS
from inductor_mem.analysis.timeline import Rows, Spans, Timeline
from inductor_mem.recording.labels import Label
from inductor_mem.recording.schema import Action
from inductor_mem.recording.tags import shared_start

_BOUNDED_ROLES = ("optimizer_state", "compile")  # these grow for a while by design
_LOOKS = 9
_LOOKS_FOR_ONE_BLOCK = 7  # changing shapes make a block grow a few times in a row by chance


@dataclass(frozen=True)
class Leak:
    bytes_per_step: int
    blocks_per_step: float  # 0 where the same blocks keep getting larger
    held_bytes: int  # at the last step
    steps: int  # over which it was measured
    label: Label  # of its largest block, with the metadata that all its blocks share


def find_leaks(timeline: Timeline, loops: list[Rows]) -> list[Leak]:
    """An owner that grows in two loops is listed for the first."""
    found = {_owner(leak.label): leak for loop in reversed(loops) for leak in _leaks_in(timeline, loop)}
    return sorted(found.values(), key=lambda leak: -leak.bytes_per_step)


def _owner(label: Label) -> tuple[object, ...]:
    return label.model, label.module, label.role, label.op, label.source, label.user_source, label.stack


def _leaks_in(timeline: Timeline, loop: Rows) -> Iterator[Leak]:
    """An owner leaks if it grows through each part of the later half. What has stopped by then was warming up."""
    steps = max(FEWEST_STEPS - 1, len(loop) // 2)
    looks = loop[-steps - 1 :][np.unique(np.linspace(0, steps, _LOOKS).round().astype(int))]
    quarters = np.unique(np.linspace(0, len(looks) - 1, 5).round().astype(int))
    spans = timeline.spans
    is_seen = np.zeros(len(spans), bool)
    for moment in looks.tolist():
        is_seen |= (spans.start <= moment) & (spans.end > moment)
    spans = spans[is_seen]

    kinds, labels = kinds_of(spans, timeline.labels)
    numbers: dict[object, int] = {}
    keys = map(_owner, labels)
    owners = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)[kinds]
    sizes, blocks = np.zeros((2, len(looks), len(numbers)), np.int64)
    for index, moment in enumerate(looks.tolist()):
        alive = (spans.start <= moment) & (spans.end > moment)
        np.add.at(sizes[index], owners[alive], spans.size[alive])
        blocks[index] = np.bincount(owners[alive], minlength=len(numbers))

    gains_blocks = (np.diff(blocks[quarters], axis=0) > 0).all(axis=0) & (sizes[-1] > sizes[0])
    swells = (np.diff(sizes, axis=0) > 0).all(axis=0) & (len(looks) >= _LOOKS_FOR_ONE_BLOCK)
    replaced = spans.size[
        (spans.action == int(Action.EXISTING_BLOCK)) & (looks[0] < spans.end) & (spans.end <= looks[-1])
    ]
    for owner in np.flatnonzero(gains_blocks | swells).tolist():
        held = spans[owners == owner].alive_at(int(looks[-1]))
        # Blocks without a label all have one owner. A data set from before the loop is no part of its leak.
        held = held[(held.start > loop[0]) | np.isin(held.size, held.size[held.start > loop[0]])]
        growth = int(sizes[-1, owner] - sizes[0, owner])
        label = _common_label(held, timeline)
        # A queue that is older than the history only swaps blocks without a label for blocks with one.
        if label.role not in _BOUNDED_ROLES and 2 * replaced[np.isin(replaced, held.size)].sum() < growth:
            more_blocks = int(blocks[-1, owner] - blocks[0, owner])
            yield Leak(round(growth / steps), more_blocks / steps, int(held.size.sum()), steps, label)


def _common_label(held: Spans, timeline: Timeline) -> Label:
    first, largest, last = labels_of(held[np.array([0, np.argmax(held.size), len(held) - 1])], timeline.labels)
    shared = shared_start((each.user_metadata or "" for each in (first, largest, last)), "/")
    return dataclasses.replace(largest, user_metadata=shared or None)
