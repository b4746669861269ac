"""Writes the plan that the search has found, and says what to expect of it."""

import dataclasses
import os
import shlex
from pathlib import Path

from inductor_mem._files import write_whole
from inductor_mem._problems import InductorMemError
from inductor_mem._sizes import format_size
from inductor_mem.analysis.summary import ProcessReport
from inductor_mem.fitting import wording
from inductor_mem.fitting.plain_pytorch import plain_lines
from inductor_mem.fitting.plan import Expected, read_plan
from inductor_mem.fitting.search import Outcome
from inductor_mem.fitting.watcher import Request
from inductor_mem.report import prediction
from inductor_mem.report.text import printable

# If a plan only adds work and a step seems much faster with it, that was timed beside other work on the device.
_LEAST_CREDIBLE_SLOWDOWN = 0.9
_START_SECONDS_WORTH_MENTIONING = 3
_UNPROVED = 3


def conclude(
    outcome: Outcome,
    process: ProcessReport,
    request: Request,
    budget: int,
    output: str,
    is_within_budget: bool,
) -> int:
    """Return `fit`'s status. `process` is the best trial's, with its assumptions settled."""
    best = outcome.best
    lines = [*wording.left_out_lines(outcome.left_out), *wording.lost_graph_lines(outcome)]
    lines += prediction.assumption_lines(process, is_brief=True)
    if not is_within_budget:
        _print([*wording.failure_lines(outcome, budget), *lines])
        return 1
    lines = [*wording.caveat_lines(outcome, budget, request.steps), *lines]
    if doubt := prediction.doubt_of_peak(process):
        lines.append(f"cannot tell whether a real card keeps to these figures: {doubt}")
    status = _UNPROVED if doubt else 0
    expected = _expected(
        outcome, budget, f"simulated {process.simulated.name}" if process.simulated else best.device.device
    )
    write_whole(output, dataclasses.replace(best.plan, expected=expected).as_toml().encode())
    peak = f"{format_size(best.peak_bytes)} of {format_size(budget)}"
    if best.plan.is_empty:
        _print(
            [
                f"The job already fits, with a peak of {peak}. The plan in {output} is empty.",
                *wording.faster_lines(outcome),
                *lines,
            ]
        )
        return status
    before = (
        "It does not run without one"
        if outcome.first.ran_out
        else f"Without it the peak is {format_size(outcome.first.peak_bytes)}"
    )
    if best.is_on_gpu:
        peak += f", and the allocator reserves {format_size(best.taken_bytes)}"
    basis = "as measured over a few steps" if expected.is_slowdown_measured else "by estimate"
    _print(
        [
            *wording.plan_lines(best.plan, outcome.choice),
            f"With it the peak is {peak}. {before}.",
            f"A step takes {expected.slowdown:.2f}x its time, {basis}.",
            *_start_lines(outcome),
            *wording.gradient_lines(best),
            *lines,
            f"Written to {output}. Next: {_command_with_plan(request, output)}",
            *plain_lines(best, outcome.facts),
        ]
    )
    return status


def check_destination(path: Path) -> None:
    """Raise if the plan could not be written there. This is done before the trials, which take minutes."""
    if not os.access(path.absolute().parent, os.W_OK) or path.is_dir():
        raise InductorMemError(f"cannot write {path}: it must be a file in a folder that exists and can be written")
    if path.is_file() and path.stat().st_size:
        try:
            read_plan(path)
        except InductorMemError as error:
            raise InductorMemError(f"only an earlier plan is overwritten, and {error}") from error


def _expected(outcome: Outcome, budget: int, device: str) -> Expected:
    before, after = outcome.first.step_seconds, outcome.best.step_seconds
    least = _LEAST_CREDIBLE_SLOWDOWN if outcome.choice.cost >= 0 and not outcome.choice.inexact else 0
    if before and after and after >= least * before and not outcome.first.ran_out:
        return Expected(device, budget, outcome.best.peak_bytes, round(after / before, 2), is_slowdown_measured=True)
    return Expected(device, budget, outcome.best.peak_bytes, round(outcome.slowdown, 2))


def _start_lines(outcome: Outcome) -> list[str]:
    before, after = outcome.first.start_seconds, outcome.best.start_seconds
    if before is None or after is None or after - before < _START_SECONDS_WORTH_MENTIONING:
        return []
    return [f"The first step ends {after - before:.0f} s later, with nothing compiled in advance."]


def _command_with_plan(request: Request, plan: str) -> str:
    """Return the command that runs the job where its trials ran."""
    words = ["run"] if request.gpu is None else ["predict", "--gpu", request.gpu]
    if request.ranks is not None:
        words += ["--ranks", str(request.ranks)]
    if request.skips_weights:
        words.append("--skip-weights")
    script = ["-m", *request.words] if request.is_module else request.words
    return shlex.join(["inductor-mem", *words, "--plan", plan, *script])


def _print(lines: list[str]) -> None:
    print("\n".join(map(printable, lines)))
