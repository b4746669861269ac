"""``report --json``. Its keys are public: add to them, but never rename or remove one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from inductor_mem.analysis.groups import group_by
from inductor_mem.analysis.holders import Peak
from inductor_mem.analysis.pools import Pool
from inductor_mem.analysis.summary import DeviceSummary, ProcessSummary

SCHEMA = 1


def report(processes: Sequence[ProcessSummary], grouping: str | None = None) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "devices": [_device(device, grouping) for process in processes for device in process.devices],
        "processes": [{"rank": each.rank, "complete": each.complete, "notes": each.notes} for each in processes],
        "cudagraphs": [
            {"rank": process.rank, **dataclasses.asdict(each)} for process in processes for each in process.decisions
        ],
    }


def _device(device: DeviceSummary, grouping: str | None) -> dict[str, Any]:
    nothing: dict[str, Any] = {"peak_bytes": 0, "peak_seconds": None, "at_peak": []}
    return {
        "device": device.device,
        "rank": device.rank,
        "final_bytes": device.final,
        "peak_reserved_bytes": device.peak_reserved,
        **(_peak(device.peak, grouping) or nothing),
        "running": _peak(device.running, grouping),
        "compiling": _peak(device.compiling, grouping),
        "ooms": [{"requested_bytes": oom.requested, "free_bytes": oom.free} for oom in device.ooms],
        "leaks": None,
        "pools": [_pool(pool, grouping) for pool in device.pools],
    }


def _pool(pool: Pool, grouping: str | None) -> dict[str, Any]:
    graphs = [
        {"compile_context": need.reached_by.compile_context, **(_peak(need, grouping or "module") or {})}
        for need in pool.needs
    ]
    return {"id": pool.id, "reserved_bytes": pool.reserved, "peak_live_bytes": pool.peak_live, "graphs": graphs}


def _peak(peak: Peak | None, grouping: str | None) -> dict[str, Any] | None:
    if peak is None:
        return None
    fields: dict[str, Any] = {"peak_bytes": peak.size, "peak_seconds": peak.seconds}
    if grouping is not None:
        groups = group_by(peak.holders, grouping).largest_first()
        fields["groups"] = [{"name": each.name, "bytes": each.size, "by_role": dict(each.by_role)} for each in groups]
    return {**fields, "at_peak": [{"bytes": each.size, **dataclasses.asdict(each.label)} for each in peak.holders]}
