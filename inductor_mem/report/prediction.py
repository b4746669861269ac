"""The sentences about a run on a simulated GPU: whether it fits, and what was assumed."""

from inductor_mem._sizes import format_size
from inductor_mem.analysis.summary import DeviceReport, ProcessReport
from inductor_mem.recording.simulation import GPU_IN_CHILD, STALE_FILE, STOPPED_EARLY, UNMODELLED_CALL

_MOST_ASSUMPTIONS = 8
_MINOR = ("made_up_value", "hollow_weights")
_UNSEEN = {
    GPU_IN_CHILD: "a child process asked for a GPU, and got none",
    UNMODELLED_CALL: "a call that is not modelled failed",
    STALE_FILE: "the job may have read an old file in place of one that it wrote",
}


def verdict(process: ProcessReport) -> str:
    assert process.simulated is not None
    card, gpus = process.simulated, [each for each in process.devices if each.device != "cpu"]
    where = f"a simulated {card.name}"
    has_ended_badly = process.failure is not None or not process.complete
    doubts = sum(each.needs_allowance and each.code == "made_up_value" for each in card.assumptions)
    codes = {each.code for each in card.assumptions}
    unseen = "".join(f"; {text}" for code, text in _UNSEEN.items() if code in codes)
    if has_ended_badly and not ("OutOfMemory" in (process.failure or "") and any(each.ooms for each in gpus)):
        ending = f"ended with {process.failure.rstrip(':.')}" if process.failure else "died, or still runs"
        so_far = f"; the peak until then was {format_size(_fullest(gpus).peak_bytes or 0)}" if gpus else ""
        hint = "; a made-up value may be the cause" * bool(doubts)
        return f"cannot tell whether it fits on {where}: the job {ending}{so_far}{hint}{unseen}"
    if process.lacks_memory or not gpus:
        cause = "its memory was not observed" if process.lacks_memory else "the job used no GPU memory"
        return f"cannot tell whether it fits on {where}: {cause}{unseen}"

    gpu = _fullest(gpus)
    where += f" ({gpu.device})" * (len(gpus) > 1)
    total, context = format_size(card.total_bytes), format_size(card.context_bytes)
    caveat = f"; this rests on made-up values at {doubts} line{'s' * (doubts > 1)}" * bool(doubts) + unseen
    if gpu.ooms:
        last = gpu.ooms[-1]
        if last.limit_bytes is not None:
            total += f", of which the job's own limit allows {format_size(last.limit_bytes)}"
        caveat += "; the job caught the error, and went on" * (not has_ended_badly)
        return (
            f"does not fit on {where}: it asked for {format_size(last.requested_bytes)} more with "
            f"{format_size(last.live_bytes)} live, {format_size(last.reserved_bytes)} reserved and {context} of CUDA "
            f"context, out of {total}{caveat}"
        )
    reserved = gpu.peak_reserved_bytes or 0
    room = format_size(max(card.total_bytes - card.context_bytes - reserved, 0))
    if leaking := sum(each.bytes_per_step for each in gpu.leaks or () if not each.is_cleared):
        caveat += f"; but it leaks {format_size(leaking)} a step"
    if STOPPED_EARLY in codes:
        caveat += f"; only the first {gpu.steps} steps ran"
    peak = format_size(gpu.peak_bytes or 0) + " while compiling" * (gpu.peak is not gpu.running)
    return (
        f"fits on {where}: peak {peak}, and {room} of {total} left after "
        f"{format_size(reserved)} reserved and {context} of CUDA context{caveat}"
    )


def assumption_lines(process: ProcessReport, is_brief: bool = False) -> list[str]:
    """Those that need an allowance come first. `is_brief` leaves out those that hardly ever matter."""
    found = sorted(
        process.simulated.assumptions if process.simulated else (), key=lambda each: not each.needs_allowance
    )
    found = [each for each in found if each.needs_allowance or not (is_brief and each.code in _MINOR)]
    more = [f"{len(found) - _MOST_ASSUMPTIONS} more; report --json has them all"] * (len(found) > _MOST_ASSUMPTIONS)
    return [f"Assumed: {each}" for each in (*(each.describe() for each in found[:_MOST_ASSUMPTIONS]), *more)]


def _fullest(gpus: list[DeviceReport]) -> DeviceReport:
    return max(gpus, key=lambda each: (bool(each.ooms), each.peak_reserved_bytes or 0))
