"""``report --json`` and ``diff --json``. Their keys are public: add to them, but never rename or remove one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from inductor_mem.analysis.diff.comparison import DeviceDiff
from inductor_mem.analysis.keepers.kept import Kept
from inductor_mem.analysis.leaks.causes import Leak
from inductor_mem.analysis.out_of_memory import OutOfMemory
from inductor_mem.analysis.runs import Findings
from inductor_mem.analysis.selection import Moment
from inductor_mem.analysis.summary import DeviceReport
from inductor_mem.analysis.timeline.groups import group_by
from inductor_mem.analysis.timeline.holders import Holder, Peak
from inductor_mem.analysis.timeline.pools import Pool
from inductor_mem.recording.labels import Label
from inductor_mem.report import prediction

SCHEMA = 1

_Json = dict[str, Any]


def report(found: Findings, grouping: str | None = None, at: Moment = "peak") -> _Json:
    processes, ranks = found.processes, found.ranks
    return {
        "schema": SCHEMA,
        "devices": [_device(device, grouping, at) for process in processes for device in process.devices],
        "processes": [
            {
                "rank": each.rank,
                "complete": each.complete,
                "failure": each.failure,
                "notes": each.notes,
                "children": list(map(dataclasses.asdict, each.children)),
                "worker_views": list(map(dataclasses.asdict, each.worker_views)),
                "displaced": each.displaced,
                "simulated": each.simulated and {**dataclasses.asdict(each.simulated), **prediction.as_json(each)},
                "dynamo_events": each.dynamo_events and list(map(dataclasses.asdict, each.dynamo_events)),
            }
            for each in processes
        ],
        "cudagraphs": [
            {"rank": process.rank, **dataclasses.asdict(each)} for process in processes for each in process.cudagraphs
        ],
        "ranks": ranks and {**vars(ranks), "difference": ranks.difference and _device_diff(ranks.difference)},
    }


def diff(devices: Sequence[DeviceDiff], notes: Sequence[str]) -> _Json:
    return {"schema": SCHEMA, "devices": [_device_diff(each) for each in devices], "notes": list(notes)}


def _device(device: DeviceReport, grouping: str | None, at: Moment) -> _Json:
    nothing: _Json = {"peak_bytes": device.peak_bytes, "peak_seconds": None, "at_peak": []}
    default = [_pool(pool, grouping) for pool in device.pools if not pool.is_private]
    return {
        "device": device.device,
        "rank": device.rank,
        "history": device.history,
        "initial_bytes": device.initial_bytes,
        "final_bytes": device.final_bytes,
        "final_reserved_bytes": device.final_reserved_bytes,
        "peak_reserved_bytes": device.peak_reserved_bytes,
        **(_peak(device.peak, grouping) or nothing),
        "compile_garbage_bytes": device.compile_garbage_bytes,
        "peak_step": device.peak_step,
        "steps": device.steps,
        "running": _peak(device.running, grouping),
        "compiling": _peak(device.compiling, grouping),
        "at_end": _blocks(device.at_end),
        **({"groups": _groups(device.at_end, grouping)} if grouping and at == "end" else {}),
        "tags": [vars(each).copy() for each in device.tags],
        "ooms": [_failure(each) for each in device.ooms],
        "leaks": None if device.leaks is None else [_leak(each) for each in device.leaks],
        "steps_searched": device.steps_searched,
        "step_evidence": device.step_evidence,
        "loops": [dataclasses.asdict(each) for each in device.loops],
        "suspects": [_leak(each) for each in device.suspects],
        "outside": [dataclasses.asdict(each) for each in device.outside],
        "account": device.account and dataclasses.asdict(device.account),
        "host_account": device.host_account and dataclasses.asdict(device.host_account),
        "kept": [_kept(each) for each in device.kept],
        "advice": [dataclasses.asdict(each) for each in device.advice],
        "default_pool": default[0] if default else None,
        "pools": [_pool(pool, grouping) for pool in device.pools if pool.is_private],
    }


def _label(label: Label) -> _Json:
    return {**vars(label), "stack": label.stack and list(label.stack)}


def _leak(leak: Leak) -> _Json:
    fields = {**vars(leak), "loop": dataclasses.asdict(leak.loop), "parts": [_leak(each) for each in leak.parts]}
    del fields["label"]
    return {**fields, **_label(leak.label)}


def _kept(kept: Kept) -> _Json:
    return {**{name: value for name, value in vars(kept).items() if name != "label"}, **_label(kept.label)}


def _blocks(holders: Sequence[Holder]) -> list[_Json]:
    rows = [(each, {"bytes": each.bytes // each.blocks, **_label(each.label)}) for each in holders]
    rows.sort(key=lambda pair: -pair[1]["bytes"])
    return [row for holder, row in rows for _ in range(holder.blocks)]


def _failure(failure: OutOfMemory) -> _Json:
    holders = None if failure.holders is None else _blocks(failure.holders)
    return {**vars(failure), "asked_by": _label(failure.asked_by), "holders": holders}


def _pool(pool: Pool, grouping: str | None) -> _Json:
    graphs = [
        {"compile_context": need.reached_by.compile_context, **(_peak(need, grouping or "module") or {})}
        for need in pool.graphs
    ]
    return {**vars(pool), "id": list(pool.id), "graphs": graphs}


def _peak(peak: Peak | None, grouping: str | None) -> _Json | None:
    if peak is None:
        return None
    fields: _Json = {"peak_bytes": peak.bytes, "peak_seconds": peak.seconds}
    if grouping is not None:
        fields["groups"] = _groups(peak.holders, grouping)
    return {**fields, "at_peak": _blocks(peak.holders)}


def _groups(holders: Sequence[Holder], grouping: str) -> list[_Json]:
    groups = group_by(holders, grouping).largest_first()
    return [{"name": each.name, "bytes": each.size, "by_role": dict(each.by_role)} for each in groups]


def _device_diff(device: DeviceDiff) -> _Json:
    changes = [
        {**vars(each), "change_bytes": each.change_bytes, "mostly": _label(each.mostly)} for each in device.changes
    ]
    causes = [vars(each).copy() for each in device.causes]
    return {
        **vars(device),
        "change_bytes": device.change_bytes,
        "changes": changes,
        "causes": causes,
        "before_host_account": device.before_host_account and dataclasses.asdict(device.before_host_account),
        "after_host_account": device.after_host_account and dataclasses.asdict(device.after_host_account),
    }
