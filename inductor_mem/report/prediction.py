"""The sentences about a run on a simulated GPU: whether it fits, and what was assumed."""

from collections.abc import Collection

from inductor_mem._sizes import format_size
from inductor_mem.analysis.leaks.causes import fastest_rate
from inductor_mem.analysis.summary import DeviceReport, ProcessReport
from inductor_mem.analysis.timeline.holders import activity_of
from inductor_mem.recording import simulation
from inductor_mem.recording.simulation import Assumption, Simulation

FITS, DOES_NOT_FIT, CANNOT_TELL = "fits", "does not fit", "cannot tell"
UNCHECKED_CARD, NOT_CHECKED = "unchecked_card", "not checked on hardware"

_MOST_ASSUMPTIONS = 8
_MINOR = (simulation.MADE_UP_VALUE, "hollow_weights", UNCHECKED_CARD)
_LEAVING_THE_PEAK = (simulation.STOPPED_EARLY, simulation.VALUE_BELOW_PEAK)
_OVERTURNING_A_FAILURE = (simulation.VALUE_RAN_OUT, simulation.WRONG_WORLD, simulation.NOT_QUANTIZED)
# Each kind of guess has a name, and the share of the peak and the bytes that it may add on a real card.
# docs/predict.md gives the reasons.
_MARGINS = {
    "timed_choice": ("choices by timing", 0.16, 0),
    "fast": ("autotuning", 0.16, 0),
    "estimate": ("estimated sizes", 0.02, 0),
    "communication": ("NCCL's buffers", 0, 3 << 29),
    UNCHECKED_CARD: ("another size of CUDA context", 0, 256 << 20),
}


def as_json(process: ProcessReport) -> dict[str, str]:
    line = verdict(process)
    return {"conclusion": line, "verdict": next(filter(line.startswith, (FITS, DOES_NOT_FIT)), CANNOT_TELL)}


def verdict(process: ProcessReport) -> str:
    """Return a sentence that begins with one of the three verdicts."""
    assert process.simulated is not None
    card, gpus = process.simulated, [each for each in process.devices if each.device != "cpu"]
    if card.conclusion is not None:
        return card.conclusion
    gpu = fullest_gpu(process)
    where = f"a simulated {card.name}" + (f" ({gpu.device})" if gpu and len(gpus) > 1 else "")
    doubts = _doubts_in(card)
    has_run_out = gpu is not None and bool(gpu.ooms)
    if cause := lack_of_a_result(process, gpu):
        hint = "; a made-up value may be the cause" if _has_failed_after_a_read(process) else ""
        unseen = [each for each in doubts if each.code in (simulation.GPU_IN_CHILD, simulation.UNMODELLED_CALL)]
        return f"{CANNOT_TELL} whether it fits on {where}: {cause}{hint}" + (f". {_first_of(unseen)}" if unseen else "")
    assert gpu is not None
    if has_run_out:
        doubts = [each for each in doubts if each.code in _OVERTURNING_A_FAILURE]
    figures = _failure(process, card, gpu) if has_run_out else _room(card, gpu)
    if _has(card, simulation.STILL_CHANGING):
        figures += _what_set_the_peak(gpu)
    if _has(card, UNCHECKED_CARD):
        figures += f"; this card was {NOT_CHECKED}"
    if _has(card, simulation.STOPPED_EARLY) and not has_run_out:
        figures += f"; only the first {gpu.steps} steps ran"
    if _trains_without_a_step(gpu) and not has_run_out:
        figures += "; no optimizer step ran, so an optimizer's state is not in that"
    if doubts:
        return f"{CANNOT_TELL} whether it fits on {where}: {_first_of(doubts)} As it ran here: {figures}"
    if not has_run_out and (risk := close_call(card, gpu)):
        return f"{CANNOT_TELL} whether it fits on {where}: it is a close call, since {risk}. As it ran here: {figures}"
    return f"{DOES_NOT_FIT if has_run_out else FITS} on {where}: {figures}"


def fullest_gpu(process: ProcessReport) -> DeviceReport | None:
    gpus = (each for each in process.devices if each.device != "cpu")
    return max(gpus, key=lambda each: (bool(each.ooms), each.peak_reserved_bytes or 0), default=None)


def _has(card: Simulation, code: str) -> bool:
    return any(each.code == code for each in card.assumptions)


def doubt_of_peak(process: ProcessReport) -> str | None:
    doubts = _doubts_in(process.simulated) if process.simulated else []
    return _first_of(doubts) if doubts else None


def _doubts_in(card: Simulation) -> list[Assumption]:
    return [each for each in card.assumptions if each.needs_allowance and each.code not in _LEAVING_THE_PEAK]


def lack_of_a_result(process: ProcessReport, gpu: DeviceReport | None) -> str | None:
    assert process.simulated is not None
    so_far = f"; the peak until then was {format_size(gpu.peak_bytes or 0)}" if gpu else ""
    if cut := next((each for each in process.simulated.assumptions if each.code == simulation.CUT_SHORT), None):
        return cut.message.rstrip(".") + so_far + (_what_set_the_peak(gpu) if gpu else "")
    if process.failure is not None and not ("OutOfMemory" in process.failure and gpu and gpu.ooms):
        return f"the job ended with {process.failure.rstrip(':.')}{so_far}"
    if not process.complete:
        return f"the job died, or still runs{so_far}"
    if process.lacks_memory:
        return "its memory was not observed"
    return "the job used no GPU memory" if gpu is None else None


def _trains_without_a_step(gpu: DeviceReport) -> bool:
    """Return whether it computed gradients and never used them, as when the data ends before enough are accumulated."""
    roles = {each.label.role for each in gpu.peak.holders} if gpu.peak else set()
    has_steps = "optimizer_state" in roles or any(each.evidence in ("optimizer", "step") for each in gpu.loops)
    return "gradient" in roles and not has_steps


def _what_set_the_peak(gpu: DeviceReport) -> str:
    if gpu.peak is None or gpu.peak_step is None:
        return ""
    inputs = (each for each in gpu.peak.holders if each.label.role == "input" and each.label.shape is not None)
    largest = max(inputs, key=lambda each: each.bytes // each.blocks, default=None)
    if largest is None:
        return f"; step {gpu.peak_step} set the peak"
    name = " ".join(filter(None, (largest.label.tensor, largest.label.shape_text())))
    return f"; step {gpu.peak_step} set the peak, with the input {name}"


def _has_failed_after_a_read(process: ProcessReport) -> bool:
    assumptions = process.simulated.assumptions if process.simulated and process.failure else ()
    return any(each.needs_allowance and each.code == simulation.MADE_UP_VALUE for each in assumptions)


def _first_of(doubts: list[Assumption]) -> str:
    return doubts[0].describe() + (f" That is one of {len(doubts)} doubts." if len(doubts) > 1 else "")


def _failure(process: ProcessReport, card: Simulation, gpu: DeviceReport) -> str:
    last = gpu.ooms[-1]
    limit = "" if last.limit_bytes is None else f", of which the job's own limit allows {format_size(last.limit_bytes)}"
    return (
        f"it asked for {format_size(last.requested_bytes)} more with {format_size(last.live_bytes)} live, "
        f"{format_size(last.reserved_bytes)} reserved and {format_size(card.context_bytes)} of CUDA context, out of "
        f"{format_size(card.total_bytes)}{limit}"
        + ("" if process.failure else "; the job caught the error, and went on")
    )


def _room(card: Simulation, gpu: DeviceReport) -> str:
    text = f"peak {format_size(gpu.peak_bytes or 0)}" + (
        f" while {activity_of(gpu.peak.reached_by)}" if gpu.peak and gpu.peak is not gpu.running else ""
    )
    text += (
        f", and {format_size(_bytes_left(card, gpu))} of {format_size(card.total_bytes)} left after "
        f"{format_size(gpu.peak_reserved_bytes or 0)} reserved and {format_size(card.context_bytes)} of CUDA context"
    )
    if leaking := fastest_rate(each for each in gpu.leaks or () if not each.is_cleared):
        text += f"; but it leaks {format_size(leaking)} a step"
    return text


def _bytes_left(card: Simulation, gpu: DeviceReport) -> int:
    return max(card.total_bytes - card.context_bytes - (gpu.peak_reserved_bytes or 0), 0)


def margin_for(codes: Collection[str], peak_bytes: int) -> int:
    """Return the room that a job with these assumptions must leave, beside that for its workspaces."""
    return sum(int(share * peak_bytes) + size for code, (_, share, size) in _MARGINS.items() if code in codes)


def workspace_margin(card: Simulation) -> int:
    """Return the room to leave for workspaces. Each lives for one call, so only the largest counts."""
    return max((each.margin_bytes for each in card.assumptions), default=0)


def close_call(card: Simulation, gpu: DeviceReport) -> str | None:
    guesses = [code for code in _MARGINS if _has(card, code)]
    if (margin := margin_for(guesses, gpu.peak_bytes or 0) + workspace_margin(card)) <= _bytes_left(card, gpu):
        return None
    return f"{' and '.join(_MARGINS[code][0] for code in guesses)} may take {format_size(margin)} more"


def assumption_lines(process: ProcessReport, is_brief: bool = False) -> list[str]:
    """List the assumptions, first those that need an allowance. `is_brief` leaves out the minor ones."""
    found = sorted(
        process.simulated.assumptions if process.simulated else (), key=lambda each: not each.needs_allowance
    )
    found = [each for each in found if each.needs_allowance or not (is_brief and each.code in _MINOR)]
    lines = [each.describe() for each in found[:_MOST_ASSUMPTIONS]]
    if len(found) > _MOST_ASSUMPTIONS:
        lines.append(f"{len(found) - _MOST_ASSUMPTIONS} more; report --json has them all")
    return [f"Assumed: {each}" for each in lines]
