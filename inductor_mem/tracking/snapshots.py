"""The state of now and the recent events, in the schema of torch.cuda.memory._snapshot()."""

import functools
import os
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from inductor_mem._files import write_whole
from inductor_mem.compat import runtime
from inductor_mem.native.api import CpuSegment, Native
from inductor_mem.recording.labels import LabelIds, Labels
from inductor_mem.recording.schema import CPU_DEVICE, EVENT, OUTSIDE_CACHE, UNKNOWN_ROOM, Action, device_name
from inductor_mem.report.exports.snapshot_fields import (
    ACTION_NAMES,
    PICKLE_PROTOCOL,
    Entry,
    label_fields,
    step_annotation,
)
from inductor_mem.tracking import definitions, state, switch
from inductor_mem.tracking.live import live_blocks

_Describe = Callable[[LabelIds, int], Entry]

_RECENT_EVENTS = 1 << 17  # as many as the ledger keeps


def snapshot() -> dict[str, Any]:
    """Segments, blocks and recent events of every tracked device.

    GPUs keep their numbers, and the CPU takes the next; ``"devices"`` names them. Blocks and trace entries also have
    ``compile_context``, ``user_metadata`` and ``label``.
    """
    switch.apply_config()
    switch.label_existing_memory()
    on_gpu = torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native"
    segments: list[Entry] = runtime.cuda_snapshot()["segments"] if on_gpu else []
    devices = [*range(torch.cuda.device_count() if on_gpu else 0)]
    traces: dict[int, list[Entry]] = {}
    steps: list[Entry] = []
    recent: list[Any] = []
    if (native := state.native) is not None:
        blocks, recent = live_blocks(native), np.frombuffer(native.recent_events(), EVENT).tolist()
        labels = Labels(definitions.everything())
        describe = functools.cache(lambda ids, size: label_fields(labels.describe(ids, size)))
        traces = _traces(recent, describe, steps)
        segments += _cpu_segments(native, blocks, len(devices))
        _label_blocks(segments, blocks, describe)
        for trace in traces.values():
            trace.append({"action": "snapshot", "addr": 0, "size": 0, "stream": 0, "time_us": time.time_ns() // 1000})
            trace[-1].update(describe(LabelIds(), 0))
    if not devices or CPU_DEVICE in traces or any(segment["device"] == len(devices) for segment in segments):
        devices.append(CPU_DEVICE)
    return {
        "devices": [device_name(device) for device in devices],
        "segments": segments,
        "device_traces": [traces.get(device, []) for device in devices],
        "external_annotations": steps,
        "is_cut": len(recent) == _RECENT_EVENTS,
    }


def dump_snapshot(path: str | os.PathLike[str]) -> None:
    """Pickle snapshot() for PyTorch's memory viewer. The file is written whole or not at all."""
    write_whole(path, pickle.dumps(snapshot(), protocol=PICKLE_PROTOCOL))


def _traces(events: list[Any], describe: _Describe, steps: list[Entry]) -> dict[int, list[Entry]]:
    """An alloc entry describes the block's first contents; `reused_as` lists the later ones."""
    to_unix_ns = time.time_ns() - time.monotonic_ns()
    traces: dict[int, list[Entry]] = {}
    current: dict[int, tuple[Entry, Entry, LabelIds]] = {}  # address: its alloc entry, latest contents, their ids
    waiting: set[int] = set()  # only a free that had to wait has an event for its request
    for time_ns, address, size, stream, site, context, tag, pool, device, action in events:
        ids, time_us = LabelIds(site, context, tag), (time_ns + to_unix_ns) // 1000
        if action == Action.STEP:
            steps.append(step_annotation(address, time_us))
        elif action in ACTION_NAMES:
            entry = {"action": ACTION_NAMES[action], "size": size, "stream": stream, "time_us": time_us}
            if address != UNKNOWN_ROOM:
                entry["device_free" if action == Action.OUT_OF_MEMORY else "addr"] = address
            if action == Action.ALLOC:
                current[address] = (entry, entry, ids)
            elif action in (Action.FREE, Action.FREE_REQUESTED):
                ids = (current.pop if action == Action.FREE else current.get)(address, (None, None, LabelIds()))[2]
            entry.update(describe(ids, size))
            trace = traces.setdefault(device, [])
            if action == Action.FREE_REQUESTED:
                waiting.add(address)
            elif action == Action.FREE:
                if address not in waiting:
                    trace.append({**entry, "action": "free_requested"})
                waiting.discard(address)
            trace.append(entry)
            if (device, pool, action) == (CPU_DEVICE, OUTSIDE_CACHE, Action.FREE):
                trace.append({**entry, "action": "segment_free"})  # the viewer needs a segment around every block
        elif address in current and action in (Action.RELABEL, Action.REFINE, Action.CLAIM):
            entry, contents, before = current[address]
            if action == Action.RELABEL:
                contents = {"time_us": time_us, "position": len(traces[device])}
                entry.setdefault("reused_as", []).append(contents)
            else:
                ids = before._replace(site=site) if action == Action.REFINE else before._replace(owner=site)
            contents.update(describe(ids, size))
            current[address] = (entry, contents, ids)
    return traces


def _cpu_segments(native: Native, live: dict[int, tuple[int, int, LabelIds]], number: int) -> Iterator[Entry]:
    """A block that is older than the allocator is shown as a segment of its own."""
    segments: list[CpuSegment] = native.cpu_segments()
    cached = {address for *_, blocks in segments for address, _, _ in blocks}
    for address, (device, size, _) in live.items():
        if device == CPU_DEVICE and address not in cached:
            segments.append((address, size, False, [(address, size, size)]))
    for address, total_size, small, blocks in sorted(segments):
        allocated = sum(size for _, size, requested in blocks if requested)
        yield {
            "device": number,
            "address": address,
            "total_size": total_size,
            "allocated_size": allocated,
            "active_size": allocated,
            "requested_size": sum(requested for _, _, requested in blocks),
            "stream": 0,
            "segment_type": "small" if small else "large",
            "segment_pool_id": (0, 0),
            "is_expandable": False,
            "frames": [],
            "blocks": [
                {
                    "address": start,
                    "size": size,
                    "requested_size": requested,
                    "state": "active_allocated" if requested else "inactive",
                    "frames": [],
                }
                for start, size, requested in blocks
            ],
        }


def _label_blocks(segments: list[Entry], live: dict[int, tuple[int, int, LabelIds]], describe: _Describe) -> None:
    for block in (block for segment in segments for block in segment["blocks"] if block["state"] != "inactive"):
        _, size, ids = live.get(block["address"], (None, None, LabelIds()))
        fields = describe(ids if size == block["requested_size"] else LabelIds(), block["requested_size"])
        block.update(fields, frames=fields["frames"] + block.get("frames", []))
