"""A device's segments, as address ranges. An expandable one is unmapped in other pieces than it was mapped in."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from inductor_mem.recording.schema import EVENT, SEGMENT_ENDS, SEGMENT_STARTS, Action, Events


class Segment(NamedTuple):
    address: int
    size: int
    stream: int = 0
    pool: int = 0


class Segments:
    def __init__(self) -> None:
        self._sorted: list[Segment] = []

    def __iter__(self) -> Iterator[Segment]:
        return iter(self._sorted)

    def as_events(self, action: Action) -> Events:
        events = np.zeros(len(self._sorted), EVENT)
        events["action"] = action
        for index, name in enumerate(Segment._fields):
            events[name] = np.array([segment[index] for segment in self._sorted], EVENT[name])
        return events

    def add(self, segment: Segment) -> None:
        self.remove(segment.address, segment.size)
        bisect.insort(self._sorted, segment)

    def remove(self, address: int, size: int) -> None:
        end = address + size
        first = last = bisect.bisect_left(self._sorted, (end,))
        while first > 0 and self._sorted[first - 1].address + self._sorted[first - 1].size > address:
            first -= 1
        if first < last:
            low, high = self._sorted[first], self._sorted[last - 1]
            below = low._replace(size=address - low.address)
            above = high._replace(address=end, size=high.address + high.size - end)
            self._sorted[first:last] = [each for each in (below, above) if each.size > 0]


def segments_after(events: Events) -> Segments:
    segments = Segments()
    changes = events[np.isin(events["action"], (*SEGMENT_STARTS, *SEGMENT_ENDS))]
    for action, *fields in changes[["action", *Segment._fields]].tolist():
        if action in SEGMENT_STARTS:
            segments.add(Segment(*fields))
        else:
            segments.remove(*fields[:2])
    return segments
