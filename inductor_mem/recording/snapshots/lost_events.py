"""Says why a snapshot of PyTorch's lacks the events of its older blocks.

There are two ways to lose them. The trace is a ring of `max_entries` entries, which drops its oldest when it is full.
And switching history off empties the trace, while the blocks keep their stacks. The file names neither the ring's size
nor the switch. But a ring that has overflowed is exactly `max_entries` long, and that is the same on every device.
"""

_USUAL_MULTIPLES = (100, 1024)
_OLD_DEFAULT = 1  # Early releases kept one entry unless they were asked for more.


def explain(entries: int, longest_trace: int, starts_mid_free: bool) -> str:
    """Return the likelier reason for a trace of this many entries, in words that stay true if it is the other one."""
    if entries < longest_trace:
        return "older events are gone because history was switched off and on, or cleared."
    is_round = entries == _OLD_DEFAULT or any(entries % multiple == 0 for multiple in _USUAL_MULTIPLES)
    if is_round or starts_mid_free:
        return f"the history's length is {entries:,}. If that is its max_entries, a larger one keeps older events."
    return (
        "older events are gone because history was switched off and on, or cleared "
        f"(unless it was limited to exactly {entries:,} events)."
    )
