"""Ends a predicted job once its steps repeat, or its time is up."""

import atexit
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from inductor_mem._sizes import format_size
from inductor_mem.compat.untraced import never_compiled
from inductor_mem.recording.simulation import STOPPED_EARLY, Assumption
from inductor_mem.tracking.simulated import simulated

TIMED_OUT = 124  # the status that timeout(1) gives
_STEPS_TO_SHOW_A_LEAK = 24
_PATIENCE_SECONDS = 30


class Stopped(SystemExit):
    """Raised in the job. It passes `except Exception`, and lets `finally` blocks run."""


@dataclass
class _Series:
    """The steps of one optimizer, or those of step()."""

    steps: int = 0
    totals: tuple[int, ...] = (0, 0, 0)
    changes: tuple[int, ...] = ()
    repeats: int = 0


class SteadySteps:
    """A step is steady if it allocates as many bytes as the one before, keeps as many, and compiles nothing."""

    def __init__(self, wanted: int) -> None:
        self._wanted = wanted
        self._series: dict[int, _Series] = defaultdict(_Series)

    @never_compiled
    def after_optimizer_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        import torch

        from inductor_mem.compat import runtime

        if not torch.compiler.is_compiling() and not runtime.is_in_nested_step(optimizer):
            self.after_step(id(optimizer))

    def after_step(self, key: int = 0) -> None:
        import torch

        from inductor_mem.tracking.tracker import tracker

        if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
            return
        if threading.current_thread() is not threading.main_thread():  # an optimizer within backward, say
            return
        devices = [torch.cuda.memory_stats(each) for each in range(torch.cuda.device_count())]
        made, kept = (
            sum(each.get(f"requested_bytes.all.{key}", 0) for each in devices) for key in ("allocated", "current")
        )
        series, totals = self._series[key], (made, kept, tracker.compiles)
        changes = tuple(now - before for now, before in zip(totals, series.totals, strict=True))
        _, growth, compiles = changes
        series.repeats = series.repeats + 1 if changes == series.changes and not compiles else 0
        series.steps, series.totals, series.changes = series.steps + 1, totals, changes
        if series.repeats >= (max(self._wanted, _STEPS_TO_SHOW_A_LEAK) if growth > 0 else self._wanted):
            state = f"each kept {format_size(growth)} more" if growth > 0 else "were steady"
            message = (
                f"The job was stopped after {series.steps} steps, of which the last {series.repeats} {state}. What it "
                "does later, such as an evaluation, was not seen. --steps 0 runs it to its end."
            )
            simulated.assume(Assumption(STOPPED_EARLY, message, needs_allowance=True))
            raise Stopped(0)


class TimeLimit:
    def __init__(self, seconds: float) -> None:
        self.has_passed = False
        self.description = f"predict's time limit of {seconds:g} s"
        self._is_over = threading.Event()
        # Jobs have their own uses for SIGALRM and for Ctrl-C.
        signal.signal(signal.SIGRTMAX, self._interrupt)
        threading.Thread(target=self._wait, args=(seconds,), name="inductor-mem time limit", daemon=True).start()

    def cancel(self) -> None:
        self._is_over.set()

    @never_compiled
    def _interrupt(self, number: int, frame: object) -> None:
        if not self._is_over.is_set():
            raise Stopped(TIMED_OUT)

    def _wait(self, seconds: float) -> None:
        if self._is_over.wait(min(seconds, threading.TIMEOUT_MAX)):
            return
        self.has_passed = True
        given_up_at = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < given_up_at:  # the job may swallow the exception
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGRTMAX)
            if self._is_over.wait(5):
                return
        print(f"inductor-mem: cannot tell whether it fits: the job ignored {self.description}", file=sys.stderr)
        atexit._run_exitfuncs()
        os._exit(TIMED_OUT)
