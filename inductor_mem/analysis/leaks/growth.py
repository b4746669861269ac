"""Tells whether the blocks of one owner grow from step to step. It knows only numbers, and nothing of labels.

Memory is measured at each of a loop's marks. It grows in one of two ways: blocks pile up, or a block swells, which
is to say that it is replaced by an ever larger one. Either may last to the end of the loop, or be cleared now and then.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from inductor_mem.analysis.steps.loops import FEWEST_STEPS
from inductor_mem.analysis.timeline.spans import Mask, Rows, Sizes

_FEWEST_GAINS = FEWEST_STEPS - 1
_FEWEST_UNEVEN_SWELLINGS = 6  # changing shapes make a block grow a few times in a row by chance


@dataclass(frozen=True)
class Blocks:
    """The blocks of one owner. Each is alive from the mark `born` until just before the mark `died`."""

    born: Rows
    died: Rows
    size: Sizes
    steps: int  # the marks are numbered from 0 to this

    def __getitem__(self, which: Rows | Mask) -> "Blocks":
        return Blocks(self.born[which], self.died[which], self.size[which], self.steps)

    def between(self, first: int, last: int) -> "Blocks":
        inside, steps = self[(self.born <= last) & (self.died > first)], last - first
        return Blocks(
            np.maximum(inside.born - first, 0), np.minimum(inside.died - first, steps + 1), inside.size, steps
        )

    @property
    def stays(self) -> Mask:
        return self.died > self.steps

    def settled_by(self) -> int:
        """Return the last mark whose staying blocks have outlived those that were freed.

        A later block may stay only because the loop ended before it was replaced. Where too few are left to go by,
        all count.
        """
        lives = (self.died - self.born)[~self.stays & (self.born > 0)]
        mark = self.steps - int(lives.max(initial=0))
        births = np.unique(self.born[self.stays & (self.born > 0) & (self.born <= mark)])
        return mark if len(births) > 1 else self.steps

    def at_each_mark(self, weights: Sizes | None = None) -> Rows:
        """Return how many blocks are alive at each mark, or the sum of their weights."""
        changes = (np.bincount(each, weights, self.steps + 2) for each in (self.born, self.died))
        return np.cumsum(np.subtract(*changes))[:-1].astype(np.int64)

    def new_bytes(self) -> Rows:
        return np.bincount(self.born, self.size, self.steps + 1).astype(np.int64)


@dataclass(frozen=True)
class Growth:
    bytes_per_step: float
    blocks_per_step: float  # 0 for a block that swells
    held_bytes: int
    steps: int  # over which it was measured
    gains: int  # the steps in which it grew
    is_certain: bool
    is_cleared: bool = False
    has_stopped: bool = False  # It stopped growing late in the loop, and not in the way of a queue that has filled.


def later_half(steps: int) -> int:
    """Return the mark at which it starts."""
    return max(steps - max(_FEWEST_GAINS, steps // 2), 0)


def floor_of(levels: Rows) -> Rows:
    """Return, for each mark, the amount that is never given back after it."""
    return np.minimum.accumulate(levels[::-1])[::-1]


def deepest_fall(levels: Rows) -> int:
    return int((np.maximum.accumulate(levels) - levels).max())


def goes_with(sizes: Sizes, others: Sizes) -> bool:
    """Return whether the sizes are a linear function of the others, or become them by scaling and padding."""
    levels, level = np.unique(others, return_inverse=True)
    if len(levels) < _FEWEST_GAINS or not np.ptp(sizes):
        return False
    # Padding rounds up to the next level, so one scale must put each size above the level below and within its own.
    is_padded = (np.append([0], levels)[level] / sizes).max() < (others / sizes).min()
    return bool(is_padded or np.corrcoef(sizes, others)[0, 1] > 0.9999)


def find_growth(blocks: Blocks, is_one_place: bool) -> Growth | None:
    """Return how these blocks grow, if they do.

    Without `is_one_place`, the blocks have nothing in common but that they lack a label.
    """

    def piling(each: Blocks) -> Growth | None:
        return _piling(each, is_one_place)

    searches: list[Callable[[], Growth | None]] = [
        lambda: _cleared(blocks, blocks.at_each_mark(), piling),
        lambda: piling(blocks),
        lambda: _cleared(blocks, blocks.at_each_mark(blocks.size), _swelling),
        lambda: _swelling(blocks),
    ]
    doubtful = None
    for search in searches:
        if (growth := search()) is not None and growth.is_certain:
            return growth
        doubtful = doubtful or growth
    return doubtful


def _gains_in(floor: Rows) -> Rows:
    return np.flatnonzero(np.diff(floor) > 0) + 1


def _piling(blocks: Blocks, is_one_place: bool) -> Growth | None:
    counts, half = blocks.at_each_mark(), later_half(blocks.steps)
    floor = floor_of(counts)
    gains = _gains_in(floor)
    # A list that is replaced in each step may get longer a few times by chance, but then all its blocks are new.
    births = len(np.unique(blocks.born[blocks.stays & (blocks.born > 0)]))
    if min(len(gains), births) < 2 or gains[-1] <= half:
        return None

    longest_wait, quiet = int(np.diff(gains).max()), blocks.steps - int(gains[-1])
    is_full_queue = ((blocks.died > gains[-1]) & ~blocks.stays & (blocks.died - blocks.born > 1)).any()
    goes_on = quiet < longest_wait or (quiet <= 2 * longest_wait and not is_full_queue)
    may_go_on = not is_full_queue and quiet <= 4 * longest_wait and 3 * quiet <= blocks.steps
    # The requests that other threads are serving come and go.
    gained, noise = int(counts[-1] - counts[half]), deepest_fall(counts[half:])
    has_stopped = not (goes_on or is_full_queue) and len(gains[gains > half]) >= _FEWEST_GAINS
    if not (goes_on or may_go_on or has_stopped) or gained <= noise or counts[-1] <= counts[: half + 1].max():
        return None
    is_certain = goes_on and min(len(gains), births) >= _FEWEST_GAINS and gains[-2] > half and gained > 2 * noise

    # Blocks that are only replaced are a constant amount. It builds up at the start, and is still there at the end.
    settled = blocks.settled_by()
    rate, steps = _rate(floor, gains[gains >= min(blocks.steps - settled, gains[-2])], half)
    most_in_a_step = int(np.diff(floor)[gains[1:] - 1].max())
    kept = _leaked(blocks[blocks.stays & (blocks.born <= settled)], most_in_a_step, is_one_place)
    recent = kept.size[kept.born >= min(half + 1, kept.born.max())]
    # With random sizes, the mean of a few recent blocks is often far from that of all by chance.
    by_chance = 3 * float(kept.size.std() / kept.size.mean()) / len(recent) ** 0.5
    size = _settled(float(kept.size.mean()), float(recent.mean()), max(0.4, by_chance))
    held = int(kept.size.sum()) + round(size * int(floor[-1] - floor[settled]))
    return Growth(rate * size, rate, held, steps, len(gains), bool(is_certain), has_stopped=has_stopped)


def _rate(floor: Rows, gains: Rows, half: int) -> tuple[float, int]:
    """Return the rise in a step, and the steps that it was measured over.

    It is measured from gain to gain, so that it is also right for a leak in every tenth step.
    """
    first, last = int(gains[0]), int(gains[-1])
    middle = int(gains[gains <= half].max(initial=first))
    whole, recent = (float(floor[last] - floor[each]) / (last - each) for each in (first, middle))
    rate = _settled(whole, recent, 0.25)
    return rate, last - (first if rate == whole else middle)


def _settled(whole: float, recent: float, tolerance: float) -> float:
    """Choose between the figure for the whole loop, which has less noise, and a recent one that clearly differs."""
    return whole if abs(recent - whole) <= tolerance * whole else recent


def _leaked(kept: Blocks, most_in_a_step: int, is_one_place: bool) -> Blocks:
    """Leave out what was made once, before the loop or in its first step: a data set, say, or a workspace."""
    is_later = kept.born > 1
    later = kept.size[is_later]
    is_alike = kept.size <= 16 * later.max() if is_one_place else np.isin(kept.size, later)
    is_leaked = is_later | (is_alike & (kept.born > 0))
    # The blocks are in order of their allocation, so those of the first step come last among the early ones.
    is_leaked[np.flatnonzero(is_alike & (kept.born == 0))[-most_in_a_step:]] = True
    return kept[is_leaked]


def _swelling(blocks: Blocks) -> Growth | None:
    # The size of the newest blocks is what counts. The total of a queue of random sizes often rises for a while.
    new_bytes = blocks.new_bytes()
    marks = np.flatnonzero(new_bytes)
    if len(marks) < FEWEST_STEPS:
        return None
    sizes, counts, totals = new_bytes[marks], blocks.at_each_mark(), blocks.at_each_mark(blocks.size)
    rises, gains = np.diff(sizes), _gains_in(floor_of(sizes))
    half = max(len(rises) - max(_FEWEST_UNEVEN_SWELLINGS + 1, len(rises) // 2), 0)
    if len(gains) < _FEWEST_GAINS or totals[-1] <= totals[marks[half]]:
        return None
    goes_on = blocks.steps - marks[gains[-1]] <= 2 * np.diff(marks[gains]).max()
    if not goes_on or 2 * (counts[-1] - counts[marks[half]]) >= np.count_nonzero(gains > half):
        return None

    is_even = rises[0] > 0 and (rises == rises[0]).all()
    is_lasting = len(gains) >= _FEWEST_UNEVEN_SWELLINGS and np.count_nonzero(gains > half) >= _FEWEST_GAINS
    is_certain = is_even or (is_lasting and sizes[-1] - sizes[half] > 4 * deepest_fall(sizes[half:]))
    if not is_certain and (rises[-(_FEWEST_UNEVEN_SWELLINGS - 1) :] <= 0).any():
        return None
    middle = min(later_half(blocks.steps), int(marks[gains[-1]]) - 1)
    rate, steps = _rate(floor_of(totals), np.union1d(marks[gains], marks[gains[0] - 1]), middle)
    return Growth(rate, 0, int(totals[-1]), steps, len(gains), bool(is_certain)) if rate > 0 else None


def clearings_in(levels: Rows) -> Rows:
    """Return the marks at which at least half of what had been gained is gone."""
    above = levels - levels.min()
    return np.flatnonzero((2 * above[1:] <= above[:-1]) & (above[:-1] > 1)) + 1


def is_refilled(blocks: Blocks) -> bool:
    """Return whether they are a buffer, which is emptied and then filled to the same size again and again.

    Its rounds are a loop of their own, so it takes as many refills as it takes steps to tell that a loop is steady.
    """
    totals = blocks.at_each_mark(blocks.size)
    for levels in (blocks.at_each_mark(), totals):
        starts = np.append([0], clearings_in(levels))
        if len(starts) < FEWEST_STEPS + 1:
            continue
        tops, top_bytes = np.maximum.reduceat(levels, starts), np.maximum.reduceat(totals, starts)[:-1]
        # The first and the last round may be cut short.
        is_full = tops == tops.max()
        third = max(len(top_bytes) // 3, 2)
        has_swollen = top_bytes[-third:].min() > top_bytes[:third].max()
        if is_full[1:-1].all() and is_full.sum() > FEWEST_STEPS and not has_swollen:
            return True
    return False


def _cleared(blocks: Blocks, levels: Rows, search: Callable[[Blocks], Growth | None]) -> Growth | None:
    """Search each stretch between two clearings. Those that grow must be at least half of the loop."""
    edges = np.concatenate([[0], clearings_in(levels), [len(levels)]])
    lengths = np.diff(edges)
    is_long = lengths >= FEWEST_STEPS
    if len(lengths) == 1 or 2 * lengths[is_long].sum() < len(levels):
        return None
    # A long run may have thousands of epochs, so only an evenly spaced sample of them is searched.
    starts, lengths = edges[:-1][is_long], lengths[is_long]
    chosen = np.unique(np.linspace(0, len(starts) - 1, 32).round().astype(int))
    stretches = zip(starts[chosen].tolist(), lengths[chosen].tolist(), strict=True)
    found = [(search(blocks.between(start, start + length - 1)), length) for start, length in stretches]
    growing = [(growth, length) for growth, length in found if growth is not None and growth.is_certain]
    covered = sum(length for _, length in growing) * lengths.sum() / lengths[chosen].sum()
    if 2 * covered < len(levels):
        return None
    if len(growing) == 1 and found[-1][0] is growing[0][0] and is_long[-1]:
        return growing[0][0]  # only the last stretch grows, and nothing has cleared that
    growths, weights = [growth for growth, _ in growing], [length for _, length in growing]
    return dataclasses.replace(
        max(growths, key=lambda each: each.held_bytes),
        bytes_per_step=float(np.average([each.bytes_per_step for each in growths], weights=weights)),
        blocks_per_step=float(np.average([each.blocks_per_step for each in growths], weights=weights)),
        steps=sum(each.steps for each in growths),
        gains=round(sum(each.gains for each in growths) * covered / sum(weights)),
        is_cleared=True,
    )
