"""A comparison of two runs, on a terminal."""

from collections.abc import Sequence

from rich.console import Console

from inductor_mem._sizes import format_change, format_size
from inductor_mem.analysis.diff.comparison import Cause, DeviceDiff
from inductor_mem.analysis.diff.layers import with_layers_joined
from inductor_mem.report.findings import place_of, what_is
from inductor_mem.report.tables import new_table, plain, say
from inductor_mem.report.text import keep_end

_ROWS = 14
_OTHER_RANKS = 7
_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "optimizer": "the optimizer's step"}
_HOST_PARTS = {
    "process_bytes": "this process",
    "worker_bytes": "data loader workers",
    "shared_bytes": "batches in shared memory",
    "pinned_bytes": "pinned memory",
}
_LEAST_HOST_CHANGE = 32 << 20
_LEAST_SHARE = 0.25  # Sampled figures differ between two runs of one job, so a smaller change is not mentioned.


def headline(diff: DeviceDiff, has_ranks: bool = False) -> str:
    moment = "peak while running" if diff.moment == "peak" else "live at the end"
    share = f", {diff.change_bytes / diff.before_bytes:+.1%}" if diff.before_bytes else ""
    change = f"{format_change(diff.change_bytes)}{share}" if diff.change_bytes else "no change"
    rank = f"rank {diff.rank} " if diff.rank or has_ranks else ""
    return (
        f"{rank}{diff.device}: {moment} {format_size(diff.before_bytes)} -> {format_size(diff.after_bytes)} ({change})"
    )


def moved_peak(diff: DeviceDiff) -> str | None:
    if diff.before_phase is None or diff.after_phase is None or diff.before_phase == diff.after_phase:
        return None
    return (
        f"The peak moved from {_PHASES[diff.before_phase]} to {_PHASES[diff.after_phase]}. "
        "So a block that only one peak has may still be made in both runs."
    )


def beyond_the_blocks(diff: DeviceDiff) -> list[str]:
    """Return a line on the host's account and one on leaks, each only if it changed by more than noise."""
    lines, parts = [], []
    for field, name in _HOST_PARTS.items():
        was, now = (getattr(each, field, None) for each in (diff.before_host_account, diff.after_host_account))
        if was is not None and now is not None and _differ(was, now, _LEAST_HOST_CHANGE):
            parts.append(f"{name} {format_size(was)} -> {format_size(now)} ({format_change(now - was)})")
    if parts:
        lines.append(f"On the host: {', '.join(parts)}")
    if _differ(diff.before_leak_bytes or 0, diff.after_leak_bytes or 0, least=1):
        lines.append(f"Leak: {_leak_rate(diff.before_leak_bytes)} -> {_leak_rate(diff.after_leak_bytes)}")
    return lines


def _differ(was: int, now: int, least: int) -> bool:
    return abs(now - was) >= max(least, _LEAST_SHARE * min(was, now))


def _leak_rate(size: int | None) -> str:
    if size is None:
        return "cannot tell"
    return f"{format_size(size)} a step" if size else "none found"


def print_diff(console: Console, diffs: Sequence[DeviceDiff], notes: Sequence[str]) -> None:
    """Print the diff. Only the rank that grew most, which comes first, is given in full."""
    others = [each for each in diffs if each.rank != diffs[0].rank]
    for index, diff in enumerate(each for each in diffs if each.rank == diffs[0].rank):
        if index:
            console.print()
        say(console, headline(diff, bool(others)), "bold")
        if moved := moved_peak(diff):
            say(console, moved, "cyan")
        if diff.by_role:
            say(console, "By role: " + ", ".join(f"{role} {format_change(n)}" for role, n in diff.by_role.items()))
        for cause in diff.causes:
            say(console, *_cause_line(cause, diff))
            if cause.fix:
                say(console, f"  Fix: {cause.fix}", "dim")
        for line in beyond_the_blocks(diff):
            say(console, line, "cyan")
        for note in diff.notes:
            say(console, note, "dim")
        if diff.changes:
            console.print()
            _print_changes(console, diff)
    if others:
        console.print()
    for diff in others[:_OTHER_RANKS]:
        say(console, headline(diff, True))
    if others[_OTHER_RANKS:]:
        say(console, f"({len(others) - _OTHER_RANKS} more that grew less; --rank N shows one.)", "dim")
    for note in notes:
        say(console, f"Note: {note}", "yellow")


def _cause_line(cause: Cause, diff: DeviceDiff) -> tuple[str, str]:
    """Return the text and its style. What moved against the total is not called a cause of it."""
    if cause.code == "other_changes":
        return cause.explanation, "dim"
    if cause.bytes * diff.change_bytes < 0:
        return f"Against that: {cause.explanation}", ""
    return f"Cause: {cause.explanation}", "yellow" if diff.change_bytes > 0 else "green"


def _print_changes(console: Console, diff: DeviceDiff) -> None:
    table = new_table()
    for heading in ("Change", "before", "after", "blocks"):
        table.add_column(heading, justify="right", no_wrap=True)
    for heading in ("role", "where"):
        table.add_column(heading, no_wrap=True)
    table.add_column("mostly", overflow="fold")
    changes = with_layers_joined(diff.changes)
    for each in changes[:_ROWS]:
        label = each.mostly
        share = None if each.mostly_bytes == each.change_bytes else f"({format_change(each.mostly_bytes)})"
        table.add_row(
            plain(format_change(each.change_bytes), "red" if each.change_bytes > 0 else "green"),
            *(format_size(size) if size else "-" for size in (each.before_bytes, each.after_bytes)),
            f"{each.before_blocks} -> {each.after_blocks}",
            plain(each.role),
            plain(keep_end(place_of(each), max(console.width // 4, 12))),
            plain(" ".join(filter(None, (what_is(label).removeprefix("-"), label.shape_text(), share)))),
        )
    if rest := changes[_ROWS:]:
        table.add_row(format_change(sum(each.change_bytes for each in rest)), "", "", "", "", f"({len(rest)} more)")
    console.print(table)
