"""One device's memory over time."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from inductor_mem.recording.labels import LabelIds
from inductor_mem.recording.schema import CPU_DEVICE, OUTSIDE_CACHE, Action, Events

_BLOCK_STARTS = (Action.ALLOC, Action.EXISTING_BLOCK)
_SEGMENT_STARTS = (Action.SEGMENT_ALLOC, Action.SEGMENT_MAP, Action.EXISTING_SEGMENT)
_SEGMENT_ENDS = (Action.SEGMENT_FREE, Action.SEGMENT_UNMAP)
# Each of these ends what a block held before.
_BOUNDARIES = (*_BLOCK_STARTS, Action.RELABEL, Action.FREE)

Rows = npt.NDArray[np.intp]


@dataclass(frozen=True)
class LiveBlock:
    size: int
    ids: LabelIds


class Timeline:
    """A moment is a row of `events`, and means just after that event."""

    def __init__(self, events: Events) -> None:
        self.events = events
        self._action = np.ascontiguousarray(events["action"])
        self.requested = np.cumsum(self._changes(_BLOCK_STARTS, (Action.FREE,)))

    def reserved(self) -> npt.NDArray[np.int64]:
        """Segments, and the CPU blocks that are in none."""
        changes = self._changes(_SEGMENT_STARTS, _SEGMENT_ENDS)
        outside = (self.events["device"] == CPU_DEVICE) & (self.events["pool"] == OUTSIDE_CACHE)
        changes[outside] = self._changes(_BLOCK_STARTS, (Action.FREE,))[outside]
        return np.cumsum(changes, out=changes)

    def rows_with(self, *actions: Action) -> Rows:
        wanted = np.zeros(256, dtype=bool)
        wanted[list(actions)] = True
        return np.flatnonzero(wanted[self._action])

    def block_starts(self) -> Rows:
        return self.rows_with(*_BLOCK_STARTS)

    def alive_at(self, moment: int) -> list[LiveBlock]:
        """The blocks of that moment, with all that was ever learnt of what they then held."""
        boundaries = self.rows_with(*_BOUNDARIES)
        split = int(np.searchsorted(boundaries, moment, side="right"))
        latest = self._first_row_of_each_address(boundaries[:split][::-1])
        starts = {address: row for address, row in latest.items() if self._action[row] != Action.FREE}
        ends = self._first_row_of_each_address(self._at_addresses(boundaries[split:], starts))

        ids = {a: LabelIds(*self.events[["site", "context", "tag"]][row].item()) for a, row in starts.items()}
        corrections = self._at_addresses(self.rows_with(Action.REFINE, Action.CLAIM), starts)
        for row in self._within_spans(corrections, starts, ends).tolist():
            address, site = self.events[["address", "site"]][row].item()
            is_claim = self._action[row] == Action.CLAIM
            ids[address] = ids[address]._replace(owner=site) if is_claim else ids[address]._replace(site=site)
        return [LiveBlock(int(self.events["size"][row]), ids[address]) for address, row in starts.items()]

    def _changes(self, gains: tuple[Action, ...], losses: tuple[Action, ...]) -> npt.NDArray[np.int64]:
        signs = np.zeros(256, dtype=np.int8)
        signs[list(gains)], signs[list(losses)] = 1, -1
        change = self.events["size"].astype(np.int64)
        change *= signs[self._action]
        return change

    def _first_row_of_each_address(self, rows: Rows) -> dict[int, int]:
        addresses, first = np.unique(self.events["address"][rows], return_index=True)
        return dict(zip(addresses.tolist(), rows[first].tolist(), strict=True))

    def _at_addresses(self, rows: Rows, blocks: dict[int, int]) -> Rows:
        return rows[np.isin(self.events["address"][rows], np.fromiter(blocks, np.uint64))]

    def _within_spans(self, rows: Rows, starts: dict[int, int], ends: dict[int, int]) -> Rows:
        addresses = sorted(starts)
        block = np.searchsorted(np.array(addresses, np.uint64), self.events["address"][rows])
        first = np.array([starts[address] for address in addresses], np.intp)
        last = np.array([ends.get(address, len(self.events)) for address in addresses], np.intp)
        return rows[(first[block] < rows) & (rows < last[block])]
