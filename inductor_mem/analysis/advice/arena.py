"""A model of PyTorch's CUDA caching allocator, to tell what it would reserve for other requests or settings.

It has the allocator's rounding, best fit, splitting and merging, for one stream. It never gives memory back.
"""

import bisect
from collections.abc import Iterable

_MIB = 1 << 20
_ROUNDING = 512
_SEGMENT_DISTANCE = 1 << 48  # keeps the blocks of two segments from merging


class _Arena:
    """The allocator has one for requests of up to 1 MiB, and one for the rest."""

    def __init__(self, is_small: bool, is_expandable: bool) -> None:
        self.reserved = 0
        self._is_small, self._is_expandable = is_small, is_expandable
        self._segments = 0
        self._free: list[tuple[int, int]] = []  # sizes and addresses, in order
        self._free_from: dict[int, int] = {}  # the end of the free block that starts at an address
        self._free_until: dict[int, int] = {}  # and the reverse
        if is_expandable:
            self._add(0, _SEGMENT_DISTANCE)

    def allocate(self, requested: int) -> tuple[int, int]:
        size = _rounded(requested, _ROUNDING)
        if (place := bisect.bisect_left(self._free, (size, 0))) < len(self._free):
            start = self._free[place][1]
            end = self._take(start)
        else:
            self._segments += 1
            start = self._segments * _SEGMENT_DISTANCE
            end = start + self._segment_size(size)
            self.reserved += end - start
        if end - start - size >= (_ROUNDING if self._is_small or self._is_expandable else _MIB + 1):
            self._add(start + size, end)
            end = start + size
        if self._is_expandable:
            self.reserved = max(self.reserved, _rounded(end, 2 * _MIB if self._is_small else 20 * _MIB))
        return start, end

    def free(self, start: int, end: int) -> None:
        if end in self._free_from:
            end = self._take(end)
        if start in self._free_until:
            self._take(start := self._free_until[start])
        self._add(start, end)

    def _segment_size(self, size: int) -> int:
        return 2 * _MIB if self._is_small else 20 * _MIB if size < 10 * _MIB else _rounded(size, 2 * _MIB)

    def _add(self, start: int, end: int) -> None:
        bisect.insort(self._free, (end - start, start))
        self._free_from[start], self._free_until[end] = end, start

    def _take(self, start: int) -> int:
        del self._free_until[end := self._free_from.pop(start)]
        del self._free[bisect.bisect_left(self._free, (end - start, start))]
        return end


def reserved_for(requests: Iterable[tuple[int, int, int]], is_expandable: bool) -> int:
    """Each request is a block's key, its size and its stream. The first with a key allocates, and the next frees."""
    arenas: dict[tuple[int, bool], _Arena] = {}
    live: dict[int, tuple[_Arena, int, int]] = {}
    for key, size, stream in requests:
        if key in live:
            arena, start, end = live.pop(key)
            arena.free(start, end)
        elif size > 0:
            if (kind := (stream, size <= _MIB)) not in arenas:
                arenas[kind] = _Arena(size <= _MIB, is_expandable)
            live[key] = (arenas[kind], *arenas[kind].allocate(size))
    return sum(arena.reserved for arena in arenas.values())


def _rounded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
