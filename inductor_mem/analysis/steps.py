"""Where the steps of a job end: at its optimizer's, and otherwise where its allocations start over."""

from dataclasses import dataclass

import numpy as np

from inductor_mem.analysis.distinct import distinct_rows, kinds_of
from inductor_mem.analysis.timeline import Mask, Rows, Spans, Timeline
from inductor_mem.recording.labels import is_compiling
from inductor_mem.recording.schema import Action

FEWEST_STEPS = 4
"""To tell a loop, or growth in one."""

_STATE_ROLES = ("parameter", "buffer", "optimizer_state")
_MOST_KEPT, _MOST_KEPT_AROUND_REPLAYS = 0.25, 0.7  # of a loop's blocks, for it to be one of steps


@dataclass(frozen=True)
class Steps:
    ends: Rows  # the last moment of each finished step
    numbers: Rows  # of each of those, and of the one after; a cap leaves some out
    loops: list[Rows]  # for each loop, the moments at which it is at the same point
    gaps: list[int]

    @property
    def count(self) -> int:
        return int(self.numbers[-1])

    def number_at(self, moment: int) -> int | None:
        index = int(np.searchsorted(self.ends, moment))
        if index < len(self.ends) and any(moment < gap <= self.ends[index] for gap in self.gaps):
            return None
        return int(self.numbers[index]) if len(self.ends) else None


def find_steps(timeline: Timeline) -> Steps:
    trained, gaps = _optimizer_steps(timeline), timeline.log.gaps
    # What follows the training, an evaluation say, may be a loop of its own. That can leak, but has no numbers.
    restarts = _loop_after(timeline, max([0, *trained[-1:], *gaps]), follows_training=len(trained) > 0)
    ends = trained if len(trained) or not len(restarts) else np.append(restarts[1:], len(timeline) - 1)
    numbers = np.arange(len(ends) + 1)
    if gaps and len(trained):
        counted = _steps_counted(timeline, trained)
        numbers = np.append(counted - 1, counted[-1])
    loops = (trained[trained >= max(gaps, default=0)], restarts)
    return Steps(ends, numbers, [loop for loop in loops if len(loop) >= FEWEST_STEPS], gaps)


def _optimizer_steps(timeline: Timeline) -> Rows:
    """Of optimizers that are in use together, those of the one that steps most; of equals, the one that comes last."""
    rows = timeline.rows_with(Action.STEP)
    codes, _ = distinct_rows(timeline.log.events["address"][rows].view(np.int64) & (2**62 - 1))
    counts = np.bincount(codes)
    if len(rows) == 0 or counts.max() == 1:  # a new optimizer for each step, or just one step
        return rows
    firsts = np.unique(codes, return_index=True)[1]
    lasts = len(codes) - 1 - np.unique(codes[::-1], return_index=True)[1]
    is_taken: Mask = np.zeros(len(rows), bool)
    is_chosen: Mask = np.zeros(len(counts), bool)
    for code in np.lexsort((lasts, counts))[::-1].tolist():
        in_use = is_taken[firsts[code] : lasts[code] + 1]
        if counts[code] > 1 and not in_use.any():
            in_use[:] = is_chosen[code] = True
    # One that takes over for a while, an epoch say.
    turns = np.append(0, np.cumsum(codes[1:] != codes[:-1]))
    return np.extract(is_chosen[codes] | (np.bincount(turns)[turns] >= FEWEST_STEPS), rows)


def _steps_counted(timeline: Timeline, trained: Rows) -> Rows:
    """Each optimizer counts its own steps, also those that a cap has dropped."""
    optimizers, own = timeline.log.events["address"][trained], timeline.log.events["size"][trained].astype(np.int64)
    order = np.argsort(optimizers, kind="stable")
    earlier, later = order[:-1], order[1:]
    goes_on = (optimizers[later] == optimizers[earlier]) & (own[later] > own[earlier])  # else its address was reused
    own[later] -= own[earlier] * goes_on
    return np.cumsum(own)


def _loop_after(timeline: Timeline, moment: int, follows_training: bool) -> Rows:
    spans = timeline.spans
    first = int(np.searchsorted(spans.start, moment))
    is_allocation = (spans.action[first:] == int(Action.ALLOC)) & ~is_compiling(spans.context[first:])
    allocations = spans[first + np.flatnonzero(is_allocation)]
    is_compiled, is_in_model = _where_made(timeline, allocations)
    if follows_training and not is_in_model.any():
        return np.empty(0, np.intp)  # no model runs: this goes through parameters, to save them say
    restarts = _restarts(timeline, allocations, _MOST_KEPT) - 1
    if len(restarts) == 0 and not timeline.is_cpu and any(timeline.reserved_by_pool):
        # A replay allocates nothing, which leaves only the eager code around it: a batch, and a copy of the result.
        last_site = allocations.start[is_compiled].max(initial=-1)
        restarts = _restarts(timeline, allocations[allocations.start > last_site], _MOST_KEPT_AROUND_REPLAYS) - 1
    return restarts


def _where_made(timeline: Timeline, allocations: Spans) -> tuple[Mask, Mask]:
    """Whether each was made by compiled code, and whether by any code of a model. A stack counts as both."""
    codes, examples = distinct_rows(allocations.site)
    labels, sites = timeline.labels, allocations.site[examples].tolist()
    is_compiled = np.array([site != 0 and not labels.is_eager(site) for site in sites], bool)
    is_in_call = np.array([bool(labels.is_in_module_call(site)) for site in sites], bool)
    return is_compiled[codes], (is_compiled | is_in_call)[codes]


def _restarts(timeline: Timeline, allocations: Spans, most_kept: float) -> Rows:
    """The moments of the allocation that opens each round of the outermost loop."""
    nothing: Rows = np.empty(0, np.intp)
    kinds, labels = kinds_of(allocations, timeline.labels)
    wanted = ~np.array([label.role in _STATE_ROLES for label in labels], bool)[kinds]
    has_site = allocations.site != 0
    for telling in (has_site, _where_made(timeline, allocations)[0]):  # the more telling allocations, if there are any
        wanted &= telling if (wanted & telling).any() else True
    if not wanted.all():
        allocations = allocations[wanted]
    if len(allocations) < FEWEST_STEPS:
        return nothing
    places, examples = distinct_rows(
        *([allocations.site, allocations.context] if has_site.any() else [allocations.size])
    )
    counts = np.bincount(places)
    later_quarters = np.array_split(places, 4)[1:]
    recurs: Mask = np.sum([np.bincount(each, minlength=len(counts)) > 0 for each in later_quarters], axis=0) >= 2
    if not recurs.any():
        return nothing
    # Inner loops allocate more often than the outermost. So may a few places less often, to log every tenth step say.
    rounds, support = np.unique(counts[recurs], return_counts=True)
    once_a_round = recurs & (counts == rounds[4 * support >= support.max()][0])
    restarts: Rows = allocations.start[places == places[np.argmax(once_a_round[places])]]
    if len(restarts) < FEWEST_STEPS:
        return nothing

    in_call = [timeline.labels.is_in_module_call(site) for site in allocations.site[examples].tolist()]
    if has_site.any() and None in in_call:  # our own sites tell one layer from the next
        return restarts
    return (
        restarts if _are_steps(allocations, places, recurs, np.array(in_call, bool), restarts, most_kept) else nothing
    )


def _are_steps(allocations: Spans, places: Rows, recurs: Mask, in_call: Mask, restarts: Rows, most_kept: float) -> bool:
    """The layers of one forward repeat too, and so does loading weights. Both would pass for a leak."""
    if in_call.any():
        if np.count_nonzero(places == places[np.argmax(in_call[places])]) < FEWEST_STEPS:
            return False  # the model began only once
        if (recurs & ~in_call).any() and (recurs & in_call).any():
            return True  # the loop is outside the model
    inside = (restarts[0] <= allocations.start) & (allocations.start < restarts[-1])
    return bool(np.mean(allocations.end[inside] > restarts[-1]) <= most_kept)
