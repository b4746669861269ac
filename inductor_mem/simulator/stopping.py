"""Ends a predicted job once its steps repeat, or have long varied below one peak."""

import threading
from collections import defaultdict
from dataclasses import dataclass
from typing import NoReturn

from inductor_mem._sizes import format_size
from inductor_mem.recording.simulation import STILL_CHANGING, STOPPED_EARLY, Assumption
from inductor_mem.tracking.simulated import simulated

_STEPS_TO_SHOW_A_LEAK = 24
_STEPS_WITHOUT_A_NEW_PEAK = 100
_WARM_UP_STEPS = 3
_SAME = 1.01
_COUNTERS = (
    *(f"requested_bytes.all.{each}" for each in ("allocated", "current", "peak")),
    "active.all.current",
    "allocation.all.current",
)
_VARYING = "Its steps differ in size"


class Stopped(SystemExit):
    """Raised in the job. It passes `except Exception`, and lets `finally` blocks run."""


@dataclass
class _Series:
    """The steps of one optimizer, or those of step()."""

    steps: int = 0
    totals: tuple[int, ...] = (0, 0, 0, 0)
    changes: tuple[int, ...] = (0,)
    repeats: int = 0
    has_grown: bool = False
    has_late_frees: bool = False
    peak: int = 0
    peak_step: int = 0


class SteadySteps:
    """A step is steady if it allocates as many bytes as the one before, keeps as many, and compiles nothing."""

    def __init__(self, wanted: int, last_step: int | None = None) -> None:
        """With `last_step` the job stops there, whether or not it is steady."""
        self._wanted, self._last_step = wanted, last_step
        self._patience = max(wanted, _STEPS_WITHOUT_A_NEW_PEAK)
        self.steps = 0  # of all series
        self.stopped_after: int | None = None
        self._series: dict[int | None, _Series] = defaultdict(_Series)

    def after_step(self, key: int | None) -> None:
        import torch

        from inductor_mem.tracking.tracker import tracker

        if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
            return
        if threading.current_thread() is not threading.main_thread():  # an optimizer within backward, say
            return
        devices = [torch.cuda.memory_stats(each) for each in range(torch.cuda.device_count())]
        made, kept, peak, blocks, held_blocks = (sum(each.get(key, 0) for each in devices) for key in _COUNTERS)
        series, totals = self._series[key], (made, kept, tracker.compiles, held_blocks)
        changes = tuple(now - before for now, before in zip(totals, series.totals, strict=True))
        if blocks > held_blocks or series.has_late_frees:  # bytes that only wait for another stream are not kept
            series.has_late_frees, changes = True, (changes[0], changes[1] if changes[3] else 0, *changes[2:])
        (_, growth, compiles, _), before = changes, series.changes[0]
        self.steps += 1
        series.repeats = series.repeats + 1 if changes == series.changes and not compiles else 0
        series.steps, series.totals, series.changes = series.steps + 1, totals, changes
        # The first steps make state and record graphs. After them, one that takes more shows that sizes vary.
        series.has_grown |= series.steps > _WARM_UP_STEPS and not compiles and changes[0] > _SAME * before
        if peak > _SAME * series.peak:
            series.peak, series.peak_step = peak, series.steps
        is_changing = growth > 0 or series.has_grown
        if self._last_step is not None:
            if self.steps >= self._last_step:
                raise Stopped(0)
        elif series.repeats >= (max(self._wanted, _STEPS_TO_SHOW_A_LEAK) if is_changing else self._wanted):
            state = f"each kept {format_size(growth)} more" if growth > 0 else "were steady"
            how = f"It keeps {format_size(growth)} more in each step" if growth > 0 else _VARYING
            self._stop(series, f"{series.repeats} {state}", how if is_changing else None)
        elif not series.repeats and (since := series.steps - series.peak_step) >= self._patience:
            self._stop(series, f"{since} set no new peak", _VARYING)

    def _stop(self, series: _Series, last_steps: str, change: str | None) -> NoReturn:
        self.stopped_after = self.steps
        message = (
            f"The job was stopped after {series.steps} steps, of which the last {last_steps}. What it does later, such "
            "as an evaluation, was not seen. --steps 0 runs it to its end."
        )
        simulated.assume(Assumption(STOPPED_EARLY, message, needs_allowance=True))
        if change is not None:
            message = f"{change}, and it was stopped early. --steps 0 runs it to its end."
            simulated.assume(Assumption(STILL_CHANGING, message, needs_allowance=True))
        raise Stopped(0)
