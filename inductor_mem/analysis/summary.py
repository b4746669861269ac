"""All that a report says of one process."""

from dataclasses import dataclass, field

import numpy as np

from inductor_mem.analysis.account import Account, HostAccount, account_of, host_account_of, wasteful_batches
from inductor_mem.analysis.advice.result import Advice
from inductor_mem.analysis.advice.search import find_advice
from inductor_mem.analysis.keepers.garbage import left_by_compiling
from inductor_mem.analysis.keepers.kept import Kept, find_kept
from inductor_mem.analysis.leaks.causes import Leak
from inductor_mem.analysis.leaks.outside import Outside, fastest_growing, find_outside_growth
from inductor_mem.analysis.leaks.search import find_leaks
from inductor_mem.analysis.out_of_memory import OutOfMemory, explain_failures
from inductor_mem.analysis.replayed import GraphPools
from inductor_mem.analysis.steps.loops import Evidence, Loop
from inductor_mem.analysis.tag_uses import TagUse, find_tag_uses
from inductor_mem.analysis.timeline.distinct import distinct_rows, labels_of
from inductor_mem.analysis.timeline.holders import Holder, Peak, holders_at, peak_at, peak_moments
from inductor_mem.analysis.timeline.pools import Pool, pools_in
from inductor_mem.analysis.views import View
from inductor_mem.recording.children import Child, describe_children
from inductor_mem.recording.contents import History, Recording
from inductor_mem.recording.decisions import Decision
from inductor_mem.recording.dynamo_events import DynamoEvent
from inductor_mem.recording.schema import Action, WorkerBatch
from inductor_mem.recording.simulation import Simulation

LEAST_CHILD_BYTES = 8 << 20
"""A child process that adds less than this has done little more than start and stop."""


@dataclass(frozen=True, repr=False)
class DeviceReport:
    """One device of one process. Sizes are requested bytes, and what the file cannot tell is None."""

    device: str
    rank: int
    history: History
    initial_bytes: int  # alive before the history
    running: Peak | None
    compiling: Peak | None
    peak_step: int | None
    peak_reserved_bytes: int | None
    final_bytes: int
    final_reserved_bytes: int | None
    at_end: list[Holder]
    tags: list[TagUse]  # highest peak first
    steps: int | None
    ooms: list[OutOfMemory]
    leaks: list[Leak] | None  # None without a history
    steps_searched: int  # for leaks; 0 if there were too few
    step_evidence: Evidence | None  # what ends most of the numbered steps
    loops: list[Loop]
    suspects: list[Leak]  # growth that may or may not be a leak
    outside: list[Outside]  # for the device itself, and for the host and workers on one device of each process
    pools: list[Pool]
    account: Account | None  # None on the CPU, and unless NVML told this process's use of the GPU
    host_account: HostAccount | None  # on one device of a process that had loader workers or pinned memory
    kept: list[Kept]
    advice: list[Advice]  # largest saving first
    compile_garbage_bytes: int  # the peak while running would be this much lower without what compiling left behind
    _settled: Peak | None  # that lower peak; None if the file cannot show such garbage
    _replayed_bytes: int  # what replayed CUDA graphs hold beyond the peak
    _may_hide_peak: bool  # a higher one may have been among the events that were dropped
    _largest_inputs: dict[tuple[str | None, str], int]  # by module and name; none need be alive at the peak

    @property
    def peak(self) -> Peak | None:
        return max(filter(None, (self.running, self.compiling)), key=lambda peak: peak.bytes, default=None)

    @property
    def peak_bytes(self) -> int | None:
        if self.peak is not None:
            return self.peak.bytes
        return None if self.peak_reserved_bytes is None else 0

    @property
    def growing_outside(self) -> list[Outside]:
        """For each memory that grows outside torch's allocators, the loop in which it does so fastest."""
        return fastest_growing(self.outside)

    def __repr__(self) -> str:
        return f"<DeviceReport {self.device} rank={self.rank} peak_bytes={self.peak_bytes}>"


@dataclass(frozen=True)
class ProcessReport:
    rank: int
    devices: list[DeviceReport]
    cudagraphs: list[Decision]
    notes: list[str]  # on what was not observed
    complete: bool  # False if the job died, or still runs
    failure: str | None  # the error that ended it
    lacks_memory: bool  # a note says that some memory was not counted
    is_snapshot: bool
    world_size: int | None
    job: str | None
    started_unix_ns: int
    dynamo_events: list[DynamoEvent] | None = None  # None if they were not recorded
    children: list[Child] = field(default_factory=list)  # those that were not recorded
    displaced: str | None = None  # where the recording went of a job that was still using the folder
    simulated: Simulation | None = None  # None if the run was real
    worker_views: list[WorkerBatch] = field(default_factory=list)  # the most wasteful batch of each data set

    @classmethod
    def of(cls, recording: Recording, devices: list[DeviceReport]) -> "ProcessReport":
        notes = [note.message for note in recording.notes]
        lacks_memory = any(note.memory_is_missing for note in recording.notes)
        return cls(
            rank=recording.rank,
            devices=devices,
            cudagraphs=recording.decisions,
            notes=notes,
            complete=recording.complete,
            failure=recording.failure,
            lacks_memory=lacks_memory,
            is_snapshot=recording.is_snapshot,
            world_size=recording.world_size,
            job=recording.job,
            started_unix_ns=recording.started_unix_ns,
            dynamo_events=recording.dynamo_events,
            children=recording.children,
            displaced=recording.displaced,
            simulated=recording.simulated,
            worker_views=wasteful_batches(recording.worker_batches),
        )

    def notices(self) -> list[str]:
        found = list(self.notes)
        if not self.complete:
            found.append("the recording is unfinished: the job died, or still runs.")
        if self.failure:
            found.append(f"the job ended with {self.failure}")
        busy = [c for c in self.children if c.used_gpu or c.host_bytes is None or c.host_bytes > LEAST_CHILD_BYTES]
        if busy:
            found.append(describe_children(busy))
        if self.displaced is not None:
            found.append(self.displacement())
        return found

    def displacement(self) -> str:
        return (
            f"another job was still recording into this folder, and its recording is now in {self.displaced}. "
            "Give each job a folder of its own."
        )


def summarize_device(view: View, device_memory: int | None) -> DeviceReport:
    timeline, window, last = view.timeline, view.window, view.window[-1]
    running, compiling = (None if moment is None else peak_at(timeline, moment) for moment in view.peak_moments)
    highest = max((each for each in view.peak_moments if each is not None), key=timeline.live.item, default=None)
    failures = zip(
        timeline.rows_with(Action.OUT_OF_MEMORY).tolist(),
        explain_failures(view.whole, view.steps, device_memory),
        strict=True,
    )
    loops = view.loops()
    leaks, suspects = find_leaks(timeline.without_waits(), loops)
    peak_bytes = 0 if highest is None else int(timeline.live[highest])
    settled = _without_compile_garbage(view, running)
    kept = find_kept(view)
    reserved = view.whole.reserved if timeline.log.shows_reserved else None
    return DeviceReport(
        device=timeline.log.name,
        rank=view.rank,
        history=timeline.log.history,
        initial_bytes=int(timeline.live[view.whole.first_new_event - 1]) if view.whole.first_new_event else 0,
        running=running,
        compiling=compiling,
        peak_step=None if highest is None else view.steps.number_at(max(highest, window.start)),
        peak_reserved_bytes=reserved.highest(window) if reserved and view.shows_peak else None,
        final_bytes=int(timeline.live[last]),
        final_reserved_bytes=int(reserved.at(last)) if reserved else None,
        at_end=holders_at(timeline, last),
        tags=find_tag_uses(view),
        steps=view.steps.count or None,
        ooms=[failure for moment, failure in failures if moment in window],
        leaks=None if timeline.log.history == "none" else leaks,
        steps_searched=sum(int((each.marks >= window.start).sum()) for each in loops if each.public().is_searched),
        step_evidence=view.steps.evidence,
        # The search starts from the end of the step before the chosen ones, which is not one of them.
        loops=[chosen for each in loops if (chosen := each.between(window.start, last).public()).steps],
        suspects=suspects,
        outside=find_outside_growth(view.whole, loops, view.includes_host) if timeline is view.whole else [],
        pools=pools_in(view.whole, view.shows_peak),
        account=account_of(view),
        host_account=host_account_of(view),
        kept=kept,
        advice=find_advice(view, kept, leaks),
        compile_garbage_bytes=running.bytes - settled.bytes if running and settled else 0,
        _settled=settled,
        _replayed_bytes=GraphPools(view).unseen_need(),
        _may_hide_peak=view.highest_dropped is None or view.highest_dropped > peak_bytes,
        _largest_inputs=_largest_inputs(view),
    )


def _without_compile_garbage(view: View, running: Peak | None) -> Peak | None:
    if running is None or not view.whole.log.has_marks:
        return None
    if (garbage := left_by_compiling(view.timeline, view.steps)) is None:
        return running
    rest = view.timeline.only(~garbage)
    moment, _ = peak_moments(rest, view.window, is_part=view.timeline is not view.whole)
    return running if moment is None else peak_at(rest, moment)


def _largest_inputs(view: View) -> dict[tuple[str | None, str], int]:
    spans = view.timeline.spans
    spans = spans[
        np.flatnonzero((spans.owner != 0) & (spans.start < view.window.stop) & (spans.end > view.window.start))
    ]
    codes, examples = distinct_rows(spans.owner)
    sizes = np.zeros(len(examples), np.int64)
    np.maximum.at(sizes, codes, spans.size)
    found: dict[tuple[str | None, str], int] = {}
    for label, size in zip(labels_of(spans[examples], view.timeline.labels), sizes.tolist(), strict=True):
        if label.role == "input" and label.tensor is not None:
            found[label.module, label.tensor] = max(size, found.get((label.module, label.tensor), 0))
    return found
