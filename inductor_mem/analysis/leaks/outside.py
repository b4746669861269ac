"""Memory that grows outside torch's allocators, from the samples that a recording takes at its marks.

Resident memory is noisy: heaps grow in jumps, and give pages back when they please. So growth counts only if it is
large, and is spread over the later half of a loop. A data loader's workers are one more memory, which is measured
over the life of one set of workers.
"""

import dataclasses
import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from inductor_mem.analysis.leaks.growth import deepest_fall, floor_of, later_half
from inductor_mem.analysis.leaks.workers import WARM_UP_STEPS_PER_WORKER, Workers, end_of, rows_about
from inductor_mem.analysis.steps.loops import FEWEST_STEPS, Loop, MarkedLoop, origin_of
from inductor_mem.analysis.timeline.spans import Mask, Rows, Timeline
from inductor_mem.recording.schema import CPU_DEVICE
from inductor_mem.recording.traces.conversion import TraceLog

HOST = "host"
WORKERS = "workers"

_LEAST_GROWTH = 2 << 20
_LEAST_IN_A_STEP = 4 << 10  # a list of losses and a log take less
_OWN_BYTES_MARGIN = 3  # the writer's figure for its own labels is rough
_BATCHES_AHEAD_PER_WORKER = 2  # a data loader's default


@dataclass(frozen=True)
class Outside:
    """How the memory outside torch's allocators changed in one loop."""

    memory: str  # "host", "workers" for those of data loaders, or the name of a GPU
    loop: Loop
    bytes_per_step: int | None  # 0 if no growth was seen; None if the samples cannot tell
    grown_bytes: int = 0  # in the steps that were measured
    steps: int = 0
    least_visible_bytes: int | None = None  # growth of less than this in a step would not have been seen
    is_whole_device: bool = False  # The samples include other processes, so growth in them proves nothing.
    is_shared_memory: bool = False  # Most of the host's growth is batches that workers put into shared memory.
    ends_with_workers: bool = False  # The workers restart within the loop, which frees all that they hold.


@dataclass(frozen=True)
class _Samples:
    moments: Rows
    outside: Rows
    own: Rows  # an estimate of the part that is our own labels
    disturbances: Rows  # A rise near one of these moments is not counted.
    is_whole_device: bool = False
    noise_bytes: int = _LEAST_GROWTH  # It may rise by this much although nothing leaks.
    may_level_off: bool = False  # Its warm-up may take most of a loop, so growth counts only if it lasts to the end.


def find_outside_growth(timeline: Timeline, loops: list[MarkedLoop], with_host: bool) -> list[Outside]:
    """Measure the growth of each memory in each loop. Return nothing for a kind of file that has no samples."""
    if not timeline.log.has_marks or isinstance(timeline.log, TraceLog):
        return []
    memories = {} if timeline.is_cpu else {timeline.log.name: _gpu_samples(timeline)}
    memories |= {HOST: _host_samples(timeline)} if with_host else {}
    # The samples of a loop with pauses would show what happened in the pauses. The loop around it has them all.
    searched = [each for each in loops if len(each.marks) >= FEWEST_STEPS and not each.has_pauses]
    first_use = timeline.spans.start.min(initial=len(timeline))
    workers = Workers.of(timeline)
    found = [
        _with_cause(_attributed(_measure(memory, samples, loop), samples), workers, loop)
        for memory, samples in memories.items()
        for loop in searched
        if memory == HOST or first_use < loop.marks[later_half(len(loop.marks) - 1)]
    ]
    of_workers = [_measure_workers(workers, loop) for loop in searched if with_host and workers.are_alive_in(loop)]
    # A brief evaluation leaves no doubt. Its workers either end with it, or are in the main loop's later samples.
    return found + of_workers[:1] + [each for each in of_workers[1:] if each.steps]


def _measure_workers(workers: Workers, loop: MarkedLoop) -> Outside:
    lives = workers.lives_in(loop)
    epochs = np.count_nonzero(2 * lives >= lives.max())  # An evaluation's workers live for less than a step.
    restart = epochs > 1 and 2 * lives.max() <= len(loop.marks)
    measured = _measure_longest_crew(workers, loop)
    if measured.bytes_per_step == 0 and 4 * measured.steps < lives.max():  # The samples cover little of their life.
        measured = Outside(WORKERS, loop.public(), None)
    if measured.bytes_per_step is None and restart and epochs >= FEWEST_STEPS:
        measured = Outside(WORKERS, loop.public(), 0)  # like a buffer that is emptied in each round
    return dataclasses.replace(measured, ends_with_workers=bool(restart))


def _measure_longest_crew(workers: Workers, loop: MarkedLoop) -> Outside:
    settled = workers.settled_in(loop)
    if not len(settled.crew):
        return Outside(WORKERS, loop.public(), None)
    crew = settled.longest_crew_in(loop)
    first, last = crew.steps(loop)[[0, -1]]
    born = max(first - WARM_UP_STEPS_PER_WORKER * crew.count[0], 0)
    # A sample catches each worker somewhere in the making of a batch. The waiting batches show how large those are.
    noise = int(crew.count[0]) * _LEAST_GROWTH + int(np.median(crew.shared))
    samples = _Samples(
        crew.moments, crew.size, np.zeros_like(crew.size), np.empty(0, np.intp), noise_bytes=noise, may_level_off=True
    )
    # Workers run ahead of the job, and so idle in its last steps. With samples there, the rate would come out too low.
    busy_until = last - _BATCHES_AHEAD_PER_WORKER * crew.count[0]
    if busy_until - first < FEWEST_STEPS:
        return Outside(WORKERS, loop.public(), None)
    end = busy_until + 1 if np.count_nonzero(crew.steps(loop) > busy_until) > 1 else last + 2
    life = dataclasses.replace(loop, marks=loop.marks[born:end])
    measured = dataclasses.replace(_measure(WORKERS, samples, life), loop=loop.public())
    # This includes the samples after the loop, where the last evaluation runs.
    to_the_end = workers[(workers.crew == crew.crew[0]) & (workers.moments >= crew.moments[0]) & (workers.size >= 0)]
    if measured.bytes_per_step == 0 and (stairs := to_the_end.stairs_in(loop, noise)):
        return Outside(WORKERS, loop.public(), None, *stairs)
    return measured


def _with_cause(measured: Outside, workers: Workers, loop: MarkedLoop) -> Outside:
    """Mark the host's growth if the batches in shared memory grew at about the same rate."""
    if measured.memory != HOST or not measured.bytes_per_step:
        return measured
    settled = workers.settled_in(loop)
    steps = settled.steps(loop)
    # The number of batches that wait in the queue varies, so a small rise means nothing.
    if len(np.unique(steps)) < 2 or 2 * settled.shared[-1] < 3 * settled.shared[0]:
        return measured
    share = (settled.shared[-1] - settled.shared[0]) / (steps[-1] - steps[0]) / measured.bytes_per_step
    return dataclasses.replace(measured, is_shared_memory=bool(2 / 3 <= share <= 3 / 2))


def _attributed(measured: Outside, samples: _Samples) -> Outside:
    """Mark growth as unknown if only the whole device was sampled, since it may be another process's."""
    if not samples.is_whole_device:
        return measured
    return dataclasses.replace(
        measured, bytes_per_step=0 if measured.bytes_per_step == 0 else None, is_whole_device=True
    )


def fastest_growing(measured: list[Outside]) -> list[Outside]:
    growing = sorted((each for each in measured if each.bytes_per_step), key=lambda each: each.bytes_per_step or 0)
    return list({each.memory: each for each in growing}.values())


def outside_rates(measured: list[Outside]) -> Counter[Loop]:
    """Return each loop's growth outside torch. The memories add up, and of a loop's pieces the fastest counts."""
    by_memory: dict[str, Counter[Loop]] = defaultdict(Counter)
    for each in measured:
        by_memory[each.memory] |= Counter({origin_of(each.loop): each.bytes_per_step or 0})
    return sum(by_memory.values(), Counter())


def _gpu_samples(timeline: Timeline) -> _Samples:
    rows = rows_about(timeline, int(timeline.log.name.partition(":")[2]))
    of_process = rows[timeline.log.events["stream"][rows] != 0]
    is_whole_device = 2 * len(of_process) < len(rows)  # the two kinds cannot be compared with each other
    rows = np.setdiff1d(rows, of_process) if is_whole_device else of_process
    outside = timeline.log.events["size"][rows].astype(np.int64) - timeline.reserved.at(rows)
    return _Samples(rows, outside, np.zeros(len(rows), np.int64), np.empty(0, np.intp), is_whole_device)


def _host_samples(timeline: Timeline) -> _Samples:
    rows, spans = rows_about(timeline, CPU_DEVICE), timeline.spans
    events = timeline.log.events[rows]
    # Compiling a graph takes tens of MiB on the host, and so may the libraries that a model's first call loads.
    # Contexts are numbered in order, so only a higher one can be a new graph or model.
    rises = np.flatnonzero(np.diff(np.maximum.accumulate(spans.context))) + 1
    firsts = {timeline.labels.program_of(int(spans.context[row])): row for row in rises[::-1].tolist()}
    compiles = spans.start[list(firsts.values())]
    return _Samples(rows, events["size"].astype(np.int64), events["address"].astype(np.int64), compiles)


def _one_for_each_step(samples: _Samples, marks: Rows) -> tuple[Rows, Rows]:
    """Return the steps that have a sample, and the index of the first in each, which is the nearest to the mark."""
    inside = np.flatnonzero((samples.moments > marks[0]) & (samples.moments <= end_of(marks)))
    steps, firsts = np.unique(np.searchsorted(marks, samples.moments[inside]) - 1, return_index=True)
    return steps, inside[firsts]


def _measure(memory: str, samples: _Samples, loop: MarkedLoop) -> Outside:
    steps, chosen = _one_for_each_step(samples, loop.marks)
    # Start at the last sample that is not later than the middle of the loop.
    start = max(int(np.searchsorted(steps, later_half(len(loop.marks) - 1), side="right")) - 1, 0)
    earlier_most = samples.outside[chosen[: start + 1]].max(initial=0)
    steps, chosen = steps[start:], chosen[start:]
    is_undisturbed: Mask = np.ones(max(len(chosen) - 1, 0), bool)
    # A graph is compiled before its first allocation, and so perhaps before the latest sample.
    after = np.searchsorted(samples.moments[chosen], samples.disturbances) - 1
    is_undisturbed[[each for each in {*after.tolist(), *(after - 1).tolist()} if 0 <= each < len(is_undisturbed)]] = (
        False
    )
    if not is_undisturbed.any():
        return Outside(memory, loop.public(), None)

    own = np.maximum(np.diff(samples.own[chosen]), 0)[is_undisturbed]
    levels = np.append([0], np.cumsum(np.diff(samples.outside[chosen])[is_undisturbed] - own))
    steps = np.append([0], np.cumsum(np.diff(steps)[is_undisturbed]))
    measured = int(steps[-1])
    least = max(samples.noise_bytes, _LEAST_IN_A_STEP * measured, 2 * deepest_fall(levels))
    least += _OWN_BYTES_MARGIN * own.sum()
    no_growth = Outside(memory, loop.public(), 0, 0, measured, math.ceil(least / measured))
    if levels[-1] < least or samples.outside[chosen[-1]] <= earlier_most:
        return no_growth
    early, late = np.diff(np.interp([0, measured / 2, measured], steps, floor_of(levels)))
    if samples.may_level_off and late < min(least, 2 / 3 * early):  # Only the late part vouches for this verdict.
        return dataclasses.replace(no_growth, least_visible_bytes=math.ceil(2 * least / measured))
    # Workers idle at the end of each epoch, so they need a sample for each quarter, and one of those may be flat.
    if len(levels) < (5 if samples.may_level_off else FEWEST_STEPS):
        return Outside(memory, loop.public(), None, int(levels[-1]), measured)

    quarters = np.unique(np.linspace(0, len(levels) - 1, 5).round().astype(int))
    rises, lengths = np.diff(floor_of(levels)[quarters]), np.diff(steps[quarters])
    if 2 * rises.max() > rises.sum():  # one jump on top of steady growth must neither hide it nor count as it
        rises[rises.argmax()] = np.median(rises / lengths) * lengths[rises.argmax()]
    grown = int(rises.sum())
    if grown < least or np.count_nonzero(12 * rises >= grown) < 3:
        return no_growth
    return Outside(memory, loop.public(), round(grown / measured), grown, measured, no_growth.least_visible_bytes)
