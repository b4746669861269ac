"""The samples of a data loader's workers, and which of them are of the same workers."""

from dataclasses import dataclass

import numpy as np

from inductor_mem.analysis.leaks.growth import floor_of
from inductor_mem.analysis.steps.loops import MarkedLoop
from inductor_mem.analysis.timeline.spans import Mask, Rows, Timeline
from inductor_mem.recording.schema import UNKNOWN_BYTES, Action, HostPart

WARM_UP_STEPS_PER_WORKER = 4  # a new worker's heap grows during its first few batches


@dataclass(frozen=True)
class Workers:
    """The accounts of the host in which data loaders had workers. A crew is the workers that were alive together."""

    moments: Rows
    size: Rows
    count: Rows
    crew: Rows
    shared: Rows  # their batches

    @classmethod
    def of(cls, timeline: Timeline) -> "Workers":
        events = timeline.log.events
        rows, shared_rows = (rows_about(timeline, int(part)) for part in (HostPart.WORKERS, HostPart.SHARED))
        rows = rows[(events["address"][rows] > 0) & (rows < shared_rows.max(initial=0))]
        # Older recordings have no identity in `stream`, and tell crews apart only by their number of workers.
        count, identity = (events[field][rows].astype(np.int64) for field in ("address", "stream"))
        size = np.where(events["size"][rows] == UNKNOWN_BYTES, -1, events["size"][rows].astype(np.int64))
        shared = events["size"][shared_rows[np.searchsorted(shared_rows, rows)]].astype(np.int64)
        return cls(rows, size, count, np.where(identity == 0, -count, identity), shared)

    def __getitem__(self, which: Mask) -> "Workers":
        return Workers(*(column[which] for column in vars(self).values()))

    def steps(self, loop: MarkedLoop) -> Rows:
        """Return the step of each sample. It is -1 before the loop's first mark."""
        return np.searchsorted(loop.marks, self.moments) - 1

    def are_alive_in(self, loop: MarkedLoop) -> bool:
        before_end, after_start = self.crew[self.moments <= loop.marks[-1]], self.crew[self.moments > loop.marks[0]]
        return bool(np.isin(before_end, after_start).any())

    def lives_in(self, loop: MarkedLoop) -> Rows:
        """Return the most steps for which each crew can have lived, which is up to the sample after its last."""
        inside = self[self.moments <= loop.marks[-1]]
        steps = np.append(inside.steps(loop), len(loop.marks) - 1)
        firsts, from_end = (np.unique(each, return_index=True)[1] for each in (inside.crew, inside.crew[::-1]))
        afters = len(inside.crew) - from_end
        return np.extract(steps[afters] >= 0, steps[afters] - steps[firsts])

    def settled_in(self, loop: MarkedLoop) -> "Workers":
        """Return the samples within the loop that have a size, and were taken after their crew's warm-up."""
        steps = self.steps(loop)
        _, firsts, crews = np.unique(self.crew, return_index=True, return_inverse=True)
        is_warm = steps - steps[firsts][crews] >= WARM_UP_STEPS_PER_WORKER * self.count
        return self[is_warm & (self.size >= 0) & (self.moments <= end_of(loop.marks))]

    def longest_crew_in(self, loop: MarkedLoop) -> "Workers":
        """Return the samples of one crew. Of those that lived about equally long, it is the one with the most."""
        crews = [self[self.crew == each] for each in np.unique(self.crew)]
        lives = [np.ptp(each.steps(loop)) for each in crews]
        longest_life = max(lives)
        longest = [each for each, life in zip(crews, lives, strict=True) if 4 * life >= 3 * longest_life]
        return max(longest, key=lambda each: len(each.moments))

    def stairs_in(self, loop: MarkedLoop, noise_bytes: int) -> tuple[int, int] | None:
        """Return the bytes and steps of one crew's growth in jumps that have not stopped, as in each evaluation."""
        steps, from_end = np.unique(self.steps(loop)[::-1], return_index=True)
        sizes = self.size[::-1][from_end]
        jumps = np.flatnonzero(np.diff(floor_of(sizes)) > noise_bytes) + 1
        if len(jumps) < 2 or steps[-1] - steps[jumps[-1]] >= np.diff(steps[jumps]).max():
            return None
        grown = int(sizes[-1] - sizes[: jumps[0]].max())
        return (grown, int(steps[-1] - steps[0])) if grown > noise_bytes else None


def rows_about(timeline: Timeline, device: int) -> Rows:
    rows = timeline.rows_with(Action.SAMPLE)
    return np.extract(timeline.log.events["pool"][rows] == device, rows)


def end_of(marks: Rows) -> int:
    """Return the last moment at which a sample still belongs to the loop's last mark."""
    return int(marks[-1] + np.diff(marks).min())
