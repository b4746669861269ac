"""All that a report says of one process."""

from dataclasses import dataclass

import numpy as np

from inductor_mem.analysis.holders import Peak, peak_among
from inductor_mem.analysis.pools import Pool, pools_in
from inductor_mem.analysis.timeline import Timeline
from inductor_mem.recording.decisions import Decision
from inductor_mem.recording.labels import is_compiling
from inductor_mem.recording.reader import Recording, RecordingError
from inductor_mem.recording.schema import CPU_DEVICE, UNKNOWN_ROOM, Action, device_name


@dataclass(frozen=True)
class OutOfMemory:
    requested: int
    free: int | None


@dataclass(frozen=True)
class DeviceSummary:
    device: str
    rank: int
    running: Peak | None
    compiling: Peak | None
    final: int
    peak_reserved: int
    ooms: list[OutOfMemory]
    pools: list[Pool]

    @property
    def peak(self) -> Peak | None:
        return max(filter(None, (self.running, self.compiling)), key=lambda peak: peak.size, default=None)


@dataclass(frozen=True)
class ProcessSummary:
    rank: int
    devices: list[DeviceSummary]
    decisions: list[Decision]
    notes: list[str]
    complete: bool


def summarize(recording: Recording) -> ProcessSummary:
    column = recording.events["device"]
    devices = sorted(np.unique(column).tolist(), key=lambda device: (device == CPU_DEVICE, device))
    summaries = []
    for device in devices:
        events = recording.events if len(devices) == 1 else recording.events[column == device]
        summaries.append(_summarize_device(recording, device, Timeline(events)))
    return ProcessSummary(recording.process.rank, summaries, recording.decisions, recording.notes, recording.complete)


def _summarize_device(recording: Recording, device: int, timeline: Timeline) -> DeviceSummary:
    if timeline.requested.min() < 0:
        raise RecordingError(f"{recording.folder} is damaged: more is freed than was allocated")
    starts = timeline.block_starts()
    contexts = timeline.events["context"][starts]
    # An existing block keeps the context that it was made in, but says nothing of what is going on now.
    compiling = is_compiling(contexts) & (timeline.events["action"][starts] == Action.ALLOC)
    failures = timeline.events[timeline.rows_with(Action.OUT_OF_MEMORY)]
    return DeviceSummary(
        device=device_name(device),
        rank=recording.process.rank,
        running=peak_among(recording, timeline, starts[~compiling]),
        compiling=peak_among(recording, timeline, starts[compiling]),
        final=int(timeline.requested[-1]),
        peak_reserved=int(timeline.reserved().max()),
        ooms=[
            OutOfMemory(int(e["size"]), None if e["address"] == UNKNOWN_ROOM else int(e["address"])) for e in failures
        ],
        pools=[] if device == CPU_DEVICE else list(pools_in(recording, timeline.events)),
    )
