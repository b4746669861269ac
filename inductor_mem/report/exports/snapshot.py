"""A snapshot that PyTorch's memory viewer opens."""

import bisect
import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

from inductor_mem.analysis.timeline import Spans
from inductor_mem.analysis.views import View
from inductor_mem.recording.labels import LabelIds
from inductor_mem.recording.ranges import Segment, Segments, segments_after
from inductor_mem.recording.schema import OUTSIDE_CACHE, UNKNOWN_ROOM, Action, pool_id
from inductor_mem.report.exports.snapshot_fields import (
    ACTION_NAMES,
    PICKLE_PROTOCOL,
    Entry,
    label_fields,
    step_annotation,
)

_Describe = Callable[[LabelIds, int], Entry]
_SMALL_SEGMENT = 2 << 20
_FOUND_LATE = {Action.EXISTING_BLOCK: "alloc", Action.EXISTING_SEGMENT: "segment_alloc"}


def write_snapshot(views: Sequence[View], unix_offset_ns: int, file: BinaryIO) -> None:
    """Of one process. GPUs keep their numbers, and the CPU takes the next."""
    gpus = {int(view.whole.log.name.partition(":")[2]): view for view in views if not view.whole.is_cpu}
    names = [f"cuda:{number}" for number in range(max(gpus, default=-1) + 1)]
    numbered = {**gpus, **{len(names): view for view in views if view.whole.is_cpu}}
    names += ["cpu"] * (len(numbered) > len(gpus))

    segments: list[Entry] = []
    traces: list[list[Entry]] = [[] for _ in names]
    steps: dict[tuple[int, int], None] = {}
    for number, view in numbered.items():
        labels = view.whole.labels
        describe = functools.cache(lambda ids, size, labels=labels: label_fields(labels.describe(ids, size)))
        traces[number] = _trace(view, describe, unix_offset_ns, steps)
        segments += _final_segments(view, describe, number)
    snapshot = {
        "devices": names,
        "segments": segments,
        "device_traces": traces,
        "external_annotations": [step_annotation(*step) for step in steps],
        "is_cut": any(view.whole.log.history in ("cut", "capped") for view in views),
    }
    pickle.dump(snapshot, file, protocol=PICKLE_PROTOCOL)


def _ids(spans: Spans) -> Iterator[LabelIds]:
    return map(LabelIds, spans.site.tolist(), spans.context.tolist(), spans.tag.tolist(), spans.owner.tolist())


def _trace(view: View, describe: _Describe, unix_offset_ns: int, steps: dict[tuple[int, int], None]) -> list[Entry]:
    timeline = view.whole
    window = range(max(view.window.start, timeline.first_news), view.window.stop)
    spans = timeline.spans[(timeline.spans.start < window.stop) & (timeline.spans.end >= window.start)]
    beginning = dict(zip(spans.start.tolist(), _ids(spans), strict=True))
    ending = dict(zip(spans.end.tolist(), beginning.values(), strict=True))
    trace: list[Entry] = []
    allocations: dict[int, Entry] = {}
    for moment, event in zip(window, timeline.log.events[window.start : window.stop].tolist(), strict=True):
        time_ns, address, size, stream, site, context, tag, pool, _, action = event
        time = {} if timeline.log.started_ns is None else {"time_us": (time_ns + unix_offset_ns) // 1000}
        ids = (ending if action == Action.FREE else beginning).get(moment) or LabelIds(site, context, tag)
        if action == Action.STEP:
            steps[address, time.get("time_us", 0)] = None
        elif action == Action.RELABEL and address in allocations:
            later = {**time, "position": len(trace), **describe(ids, size)}
            allocations[address].setdefault("reused_as", []).append(later)
        elif action != Action.FREE_REQUESTED and (name := ACTION_NAMES.get(action) or _FOUND_LATE.get(action)):
            entry = {"action": name, "size": size, "stream": stream, **time, **describe(ids, size)}
            if address != UNKNOWN_ROOM:
                entry["device_free" if name == "oom" else "addr"] = address
            entry["pool_id"] = pool_id(0 if timeline.is_cpu else pool)
            # The viewer needs a segment around every block.
            is_own_segment = timeline.is_cpu and pool == OUTSIDE_CACHE
            if name == "alloc":
                allocations[address] = entry
                trace += [{**entry, "action": "segment_alloc"}] * is_own_segment
            elif name == "free_completed":
                allocations.pop(address, None)
                trace.append({**entry, "action": "free_requested"})
            trace.append(entry)
            if is_own_segment and name == "free_completed":
                trace.append({**entry, "action": "segment_free"})
    return trace


def _final_segments(view: View, describe: _Describe, device: int) -> Iterator[Entry]:
    timeline, last = view.whole, view.window[-1]
    events = timeline.log.events
    segments = segments_after(events[: last + 1])
    alive = timeline.spans.alive_at(last)
    blocks = sorted(zip(events["address"][alive.start].tolist(), alive.size.tolist(), _ids(alive), strict=True))
    if timeline.is_cpu:
        for row in alive.start[alive.pool == OUTSIDE_CACHE].tolist():
            segments.add(Segment(*events[["address", "size"]][row].item()))

    is_expandable = timeline.has_expandable_segments
    for segment in _joined(segments) if is_expandable else segments:
        inside = slice(*(bisect.bisect_left(blocks, (each,)) for each in (segment.address, sum(segment[:2]))))
        used = sum(size for _, size, _ in blocks[inside])
        yield {
            "device": device,
            "address": segment.address,
            "total_size": segment.size,
            **dict.fromkeys(("allocated_size", "active_size", "requested_size"), used),
            "stream": segment.stream,
            "segment_type": "small" if segment.size == _SMALL_SEGMENT else "large",
            "segment_pool_id": pool_id(segment.pool),
            "is_expandable": is_expandable,
            "frames": [],
            "blocks": list(_cover(segment, blocks[inside], describe)),
        }


def _joined(segments: Segments) -> list[Segment]:
    """A block may lie across the pieces in which an expandable segment was mapped."""
    joined: list[Segment] = []
    for segment in segments:
        if joined and sum(joined[-1][:2]) == segment.address and joined[-1][2:] == segment[2:]:
            joined[-1] = joined[-1]._replace(size=joined[-1].size + segment.size)
        else:
            joined.append(segment)
    return joined


def _cover(segment: Segment, blocks: list[tuple[int, int, LabelIds]], describe: _Describe) -> Iterator[Entry]:
    """Events give requested sizes, so rounding shows as free."""
    reached = segment.address
    for address, size, ids in [*blocks, (segment.address + segment.size, 0, LabelIds())]:
        if address > reached:
            yield {
                "address": reached,
                "size": address - reached,
                "requested_size": 0,
                "state": "inactive",
                "frames": [],
            }
        if size:
            yield {"address": address, "size": size, "requested_size": size, "state": "active_allocated"} | describe(
                ids, size
            )
        reached = address + size
