"""The sentences that the terminal and the HTML page share."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from inductor_mem._sizes import format_size
from inductor_mem.analysis.account import Account, HostAccount
from inductor_mem.analysis.diff.comparison import Change
from inductor_mem.analysis.leaks.causes import fastest_rate
from inductor_mem.analysis.leaks.wording import (
    leak_line,
    outside_line,
    suspect_line,
    unsampled_line,
)
from inductor_mem.analysis.out_of_memory import OutOfMemory
from inductor_mem.analysis.ranks import Ranks, listed_ranks
from inductor_mem.analysis.steps.loops import Loop
from inductor_mem.analysis.summary import DeviceReport, ProcessReport
from inductor_mem.analysis.timeline.holders import Holder
from inductor_mem.analysis.timeline.owners import describe_owner, sum_by_owner
from inductor_mem.recording.labels import Label
from inductor_mem.recording.reasons import counted
from inductor_mem.report.advice import advice_lines
from inductor_mem.report.kept import kept_lines

_GARBAGE_WORTH_A_NOTICE = 0.01  # of the peak

VERDICT_TITLES = {
    "live_data": "live data",
    "fragmentation": "fragmentation",
    "graph_pools": "CUDA graph pools",
    "user_pools": "the job's own memory pools",
    "limit": "a set limit",
    "outside_pytorch": "memory outside PyTorch",
}


def history_notice(device: DeviceReport) -> str | None:
    before = format_size(device.initial_bytes)
    if device.history == "none":
        return "The file has no history of allocations. torch.cuda.memory._record_memory_history() keeps one."
    if device.history == "capped":
        return "The recording reached its cap. It has the latest events, and those around the peak."
    if device.history == "cut":
        peak = "an earlier peak may have been higher" if device.peak else "the peak was before it"
        return f"The history is cut: it begins with {before} alive, and {peak}."
    is_late = device.history == "started_late" and device.initial_bytes > 0
    return f"The history begins with {before} already alive." if is_late else None


def garbage_notice(device: DeviceReport) -> str | None:
    if device.running is None or device.compile_garbage_bytes <= _GARBAGE_WORTH_A_NOTICE * device.running.bytes:
        return None
    return (
        f"{format_size(device.compile_garbage_bytes)} of the peak is garbage that compiling left. "
        "Call gc.collect() after the steps that compile."
    )


def account_lines(device: DeviceReport) -> list[str]:
    lines = [] if device.account is None else [_gpu_account(device.account)]
    return lines + ([] if device.host_account is None else [_host_account(device.host_account)])


def _gpu_account(account: Account) -> str:
    parts = [(account.live_bytes, "live"), (account.cached_bytes, "cached"), (account.graph_pool_bytes, "graph pools")]
    if account.context_bytes is None:
        parts.append((account.outside_bytes, "CUDA context and all else outside torch"))
    else:
        parts += [(account.context_bytes, "CUDA context"), (account.outside_bytes, "outside torch")]
    terms = " + ".join(f"{format_size(size)} {name}" for size, name in parts if size or name == "live")
    return f"In nvidia-smi: {format_size(account.total_bytes)} = {terms}"


def _host_account(account: HostAccount) -> str:
    parts = [] if account.process_bytes is None else [f"{format_size(account.process_bytes)} in this process"]
    if account.workers:
        size = "an unknown amount" if account.worker_bytes is None else format_size(account.worker_bytes)
        parts.append(f"{size} in {counted(account.workers, 'data loader worker')}")
    if account.shared_bytes:
        parts.append(f"{format_size(account.shared_bytes)} of batches in shared memory")
    if account.pinned_bytes:
        parts.append(f"{format_size(account.pinned_bytes)} pinned")
    return f"On the host: {', '.join(parts) or 'not known'}"


def worker_view_lines(process: ProcessReport) -> list[str]:
    return [
        f"a batch of {each.dataset} takes {format_size(each.shared_bytes)} of shared memory for "
        f"{format_size(each.used_bytes)} of data. Its tensors are views, and a worker hands over a view's whole "
        "storage. Fix: Return a clone() of each view from the data set, or from the collate_fn that makes it."
        for each in process.worker_views
    ]


def failure_headline(failures: list[OutOfMemory]) -> str:
    last = failures[-1]
    times = "Out of memory" if len(failures) == 1 else f"Out of memory {len(failures)} times, last"
    where = f" at {last.asked_by.source}" if last.asked_by.source else ""
    free = "" if last.free_bytes is None else f", with {format_size(last.free_bytes)} free"
    return f"{times} asking for {format_size(last.requested_bytes)}{where}{free}"


def largest_owners(holders: list[Holder], count: int, with_tags: bool = True) -> list[tuple[str, int]]:
    labels = (each.label if with_tags else dataclasses.replace(each.label, user_metadata=None) for each in holders)
    return sum_by_owner(zip(labels, (each.bytes for each in holders), strict=True), describe_owner).most_common(count)


def leak_lines(device: DeviceReport, most: int) -> list[str]:
    leaks = device.leaks or []
    lines = [leak_line(each) for each in leaks[:most]]
    if rest := leaks[most:]:
        lines.append(f"{format_size(fastest_rate(rest))} a step in {len(rest)} more")
    return [*lines, *map(outside_line, device.growing_outside)]


def leak_doubts(device: DeviceReport, most: int) -> list[str]:
    unsampled = [unsampled_line(each) for each in device.outside if each.bytes_per_step is None]
    return [*map(suspect_line, device.suspects), *unsampled][:most]


class Kind(NamedTuple):
    """One kind of finding about a device, and how the terminal and the page show it."""

    lines_of: Callable[[DeviceReport, int], list[str]]  # takes the most lines that are wanted
    tone: str  # "bad", "warn" or "good"
    prefix: str  # of each line on the terminal
    title: str  # of the list on the page
    terminal_lines: int
    page_lines: int = 10
    is_wrapped: bool = False  # on the terminal, since each finding has several sentences


LEAKS = Kind(leak_lines, "bad", "Leak", "Leaks", terminal_lines=3, page_lines=50)
KINDS = (
    LEAKS,
    Kind(leak_doubts, "warn", "Cannot tell", "Cannot tell", terminal_lines=2),
    Kind(kept_lines, "warn", "Kept", "Kept", terminal_lines=3, is_wrapped=True),
    Kind(advice_lines, "good", "Advice", "Advice", terminal_lines=4, is_wrapped=True),
)


def steps_line(device: DeviceReport, most: int) -> str | None:
    """Say which loops there were and, if so, that no leak was found in them."""
    if device.leaks is None:
        return None
    steps: Counter[Loop] = Counter()
    for each in device.loops:  # an evaluation within a training and after it is one loop to the reader
        steps[dataclasses.replace(each, steps=0)] += each.steps
    loops = [dataclasses.replace(each, steps=count) for each, count in steps.most_common()]
    parts = [each.describe() for each in loops[:most]]
    if len(loops) > most:
        parts.append(f"{len(loops) - most} more loops")
    if not device.steps_searched:
        return "; ".join([*(parts or ["No loop was found"]), "cannot tell whether it leaks"])
    is_clean = not leak_lines(device, 1) and not leak_doubts(device, 1)
    if is_clean:
        extent = "" if device.outside else ", within the allocator"
        parts.append(f"no leak in {device.steps_searched} steps{extent}")
    return "; ".join(parts)


def place_of(change: Change) -> str:
    return change.source or "(no module)" if change.module is None else change.module or "(root)"


def what_is(label: Label) -> str:
    if label.output is not None:
        return f"{label.tensor} of {label.output}"
    return label.tensor or label.operator or label.op or (label.stack[-1] if label.stack else "-")


def size_or_unknown(size: int | None) -> str:
    return "unknown" if size is None else format_size(size)


def rank_troubles(ranks: Ranks, processes: Sequence[ProcessReport]) -> list[str]:
    kinds = (
        (ranks.missing, "Missing: {}, which left no recording in this folder."),
        (ranks.dead, "Killed, or still running: {}."),
        (ranks.stale, "From an earlier job: {}."),
    )
    lines = [text.format(listed_ranks(found)) for found, text in kinds if found]
    failures: dict[str, list[int]] = {}
    for process in sorted(processes, key=lambda each: each.rank):
        if process.failure:
            failures.setdefault(process.failure, []).append(process.rank)
    return lines + [f"Failed: {listed_ranks(found)}, with {error}" for error, found in list(failures.items())[:4]]


def worst_rank(ranks: Ranks) -> list[str]:
    if (difference := ranks.difference) is None:
        return [] if ranks.typical is None else [f"Rank {ranks.worst} is worst, and within 1% of the median rank."]
    sizes = f"{format_size(difference.after_bytes)} against {format_size(difference.before_bytes)}"
    headline = f"Rank {ranks.worst} is worst: {sizes} on rank {ranks.typical}, the median."
    reasons = [each for each in difference.causes if each.bytes * difference.change_bytes >= 0]
    return [headline, *(f"Why: {each.explanation}" for each in reasons if each.code != "other_changes")]


def rank_state(process: ProcessReport) -> str:
    states = {
        "out of memory": any(device.ooms for device in process.devices),
        "leaks": any(device.leaks or device.growing_outside for device in process.devices),
        "failed": process.failure is not None,
        "unfinished": not process.complete,
    }
    return ", ".join(name for name, holds in states.items() if holds)
