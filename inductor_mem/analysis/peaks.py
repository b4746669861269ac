"""Who holds the memory when there is most of it."""

from dataclasses import dataclass

import numpy as np

from inductor_mem.analysis.timeline import Rows, Timeline
from inductor_mem.recording.labels import Label, LabelIds, is_compiling
from inductor_mem.recording.reader import Recording, RecordingError
from inductor_mem.recording.schema import CPU_DEVICE, Action, device_name


@dataclass(frozen=True)
class Holder:
    size: int
    label: Label


@dataclass(frozen=True)
class Peak:
    size: int
    seconds: float  # since the recording began
    reached_by: Label  # the block that set it, as labelled when it was made
    holders: list[Holder]  # largest first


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

    @property
    def peak(self) -> Peak | None:
        return max(filter(None, (self.running, self.compiling)), key=lambda peak: peak.size, default=None)


@dataclass(frozen=True)
class ProcessSummary:
    rank: int
    devices: list[DeviceSummary]
    notes: list[str]
    complete: bool


def summarize(recording: Recording) -> ProcessSummary:
    column = recording.events["device"]
    devices = sorted(np.unique(column).tolist(), key=lambda device: (device == CPU_DEVICE, device))
    summaries = []
    for device in devices:
        events = recording.events if len(devices) == 1 else recording.events[column == device]
        summaries.append(_summarize_device(recording, device, Timeline(events)))
    return ProcessSummary(recording.process.rank, summaries, recording.notes, recording.complete)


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
        running=_peak_among(recording, timeline, starts[~compiling]),
        compiling=_peak_among(recording, timeline, starts[compiling]),
        final=int(timeline.requested[-1]),
        peak_reserved=int(timeline.reserved().max()),
        ooms=[OutOfMemory(int(e["size"]), None if device == CPU_DEVICE else int(e["address"])) for e in failures],
    )


def _peak_among(recording: Recording, timeline: Timeline, moments: Rows) -> Peak | None:
    if len(moments) == 0:
        return None
    # The last of equal peaks: the first step is the least typical.
    moment = int(moments[::-1][np.argmax(timeline.requested[moments][::-1])])
    size, blocks = int(timeline.requested[moment]), timeline.alive_at(moment)
    if sum(block.size for block in blocks) != size:
        raise RecordingError(f"{recording.folder} is damaged: its allocations and frees do not match")
    blocks.sort(key=lambda block: (-block.size, block.ids))
    event = timeline.events[moment]
    is_new = event["action"] == Action.ALLOC
    ids = LabelIds(int(event["site"]), int(event["context"]), int(event["tag"])) if is_new else LabelIds()
    return Peak(
        size=size,
        seconds=max(int(event["time_ns"]) - recording.process.started_monotonic_ns, 0) / 1e9,
        reached_by=recording.labels.describe(ids, int(event["size"])),
        holders=[Holder(block.size, recording.labels.describe(block.ids, block.size)) for block in blocks],
    )
