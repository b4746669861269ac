"""Tells two snapshots of one running process, as a notebook takes them, from the snapshots of two runs."""

from typing import Any

from inductor_mem.recording.sources import Source


def are_of_one_process(before: Source, after: Source) -> bool:
    """Return whether both are snapshots in memory that one process took of itself. Both have been read already.

    A snapshot does not name its process. But each process has addresses of its own, and a segment that one snapshot
    has is in the other as well, or in the other's trace, where it was made or released.
    """
    if not isinstance(before, dict) or not isinstance(after, dict) or before is after:
        return False
    if not _was_taken_live(before) or not _was_taken_live(after):
        return False
    return _has_a_segment_of(before, after) or _has_a_segment_of(after, before)


def _traces(snapshot: dict[str, Any]) -> list[list[dict[str, Any]]]:
    return [each for each in snapshot.get("device_traces") or () if each]


def _was_taken_live(snapshot: dict[str, Any]) -> bool:
    """Our snapshot() and PyTorch's both end a trace with an entry for themselves. An exported recording has none."""
    traces = _traces(snapshot)
    return not traces or any(trace[-1].get("action") == "snapshot" for trace in traces)


def _has_a_segment_of(snapshot: dict[str, Any], other: dict[str, Any]) -> bool:
    addresses = {each["address"] for each in other.get("segments") or ()}
    if not addresses:  # it was taken before anything was allocated
        return not _traces(other)
    if any(each["address"] in addresses for each in snapshot.get("segments") or ()):
        return True
    return any(entry.get("addr") in addresses for trace in _traces(snapshot) for entry in trace)
