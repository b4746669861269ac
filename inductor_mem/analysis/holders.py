"""Who holds the memory when there is most of it."""

from dataclasses import dataclass

import numpy as np

from inductor_mem.analysis.timeline import Rows, Timeline
from inductor_mem.recording.labels import Label, LabelIds
from inductor_mem.recording.reader import Recording, RecordingError
from inductor_mem.recording.schema import Action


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


def peak_among(recording: Recording, timeline: Timeline, moments: Rows) -> Peak | None:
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
