"""What one of `fit`'s trials is asked, and what it watches for in the job's process."""

import contextlib
import itertools
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from inductor_mem.compat import patches
from inductor_mem.compat.untraced import never_compiled
from inductor_mem.fitting.facts import PROBED_PASSES, ModuleFacts, Offence
from inductor_mem.fitting.gradients import StepSamples, packed
from inductor_mem.simulator.seeding import seeded
from inductor_mem.simulator.stopping import Stopped
from inductor_mem.simulator.variation import RECORDING

_MOST_PASSES_IN_A_STEP = 1024
_STEPS_COMPARED_IN_FULL = 4  # in later ones the plan is checked as in any run, so that they can be timed
_MOST_SAMPLED_STEPS = 32
_STOP_SIGNAL = signal.SIGURG  # which does nothing by default, and which jobs do not use


@dataclass(frozen=True)
class Request:
    words: list[str]
    is_module: bool
    folder: str  # of this trial
    steps: int
    is_probe: bool = False
    plan: str | None = None
    limit_bytes: int | None = None
    keeps_cudnn_benchmark_off: bool = False
    gpu: str | None = None
    ranks: int | None = None
    skips_weights: bool = False

    @property
    def recording(self) -> Path:
        return Path(self.folder, RECORDING)

    @property
    def answer(self) -> Path:
        return Path(self.folder, "answer.json")


@dataclass
class Answer:
    backward_passes: int = 0  # that were begun
    has_finished_backward: bool = False
    was_stopped: bool = False
    step_seconds: list[float] = field(default_factory=list)
    start_seconds: float | None = None  # from the import of torch to the end of the first step
    retries: list[int] = field(default_factory=list)  # of the GPU's allocator, from the start to each step's end
    facts: list[ModuleFacts] = field(default_factory=list)
    uses_cudnn_benchmark: bool = False
    rounds_coarsely: bool = False
    samples: list[StepSamples] = field(default_factory=list)
    offences: list[Offence] = field(default_factory=list)
    has_fixed_side_effects: bool = False
    refusal: str | None = None

    @property
    def thrashes(self) -> bool:
        # The first two steps may clear away what compiling has cached, and the second is the first with all the state.
        # A longer trial gives the allocator a third of its steps to settle.
        settling = max(2, len(self.retries) // 3)
        return len(set(self.retries[settling - 1 :])) > 1


class _StepEnd(NamedTuple):
    seconds: float
    retries: int


class Watcher:
    """Counts the job's steps, times them, and stops it. Without an optimizer, each backward pass is a step."""

    def __init__(self, request: Request, answer: Answer) -> None:
        self._request, self._answer, self._stack = request, answer, contextlib.ExitStack()
        self._ends: dict[int, list[_StepEnd]] = defaultdict(list)
        self._has_optimizer = False
        self._limited: set[int] = set()
        self._probe: Any = None
        self._checks: Any = None
        self._latest_samples: StepSamples | None = None
        self._sampling_seconds = self._started = 0.0
        self._is_script_running = True
        self._stack.enter_context(seeded())
        signal.signal(_STOP_SIGNAL, self._stop_script)

    def attach(self, torch: Any) -> None:
        from inductor_mem.compat import recomputation, runtime
        from inductor_mem.tracking.tracker import tracker

        self._started = time.perf_counter()
        self._stack.enter_context(patches.COUNTED_BACKWARD.applied(self._backward))
        self._stack.enter_context(patches.COUNTED_OPTIMIZER_INIT.applied(self._make_optimizer))
        tracker.step_listeners.append(lambda optimizer: self._end_step(optimizer) if optimizer else None)
        recomputation.forget_autotuning()
        if self._request.plan is not None:
            from inductor_mem.fitting.checking import checks

            self._checks, checks.offences, checks.compares_every_call = checks, self._answer.offences, True
        if self._request.limit_bytes is not None:
            runtime.when_cuda_starts(lambda: self._limit(torch.cuda.current_device()))
        if self._request.keeps_cudnn_benchmark_off:
            self._stack.enter_context(recomputation.cudnn_benchmark_kept_off())
        if self._request.is_probe:
            from inductor_mem.fitting.probe import Probe

            self._probe = Probe()
            self._stack.enter_context(self._probe.watching())

    def finish(self) -> None:
        self._is_script_running = False
        # The script may have ended while its loop runs on in a thread. This is how Python itself waits for that.
        threading._shutdown()  # type: ignore[attr-defined]
        if self._probe is not None:
            self._answer.facts = self._probe.facts()
            self._answer.uses_cudnn_benchmark = self._probe.uses_cudnn_benchmark
            self._answer.rounds_coarsely = self._probe.rounds_coarsely
        if self._checks is not None:
            self._checks.settle(waits=True)
            self._answer.has_fixed_side_effects = self._checks.has_fixed_side_effects
        self._keep_samples()
        ends = max(self._ends.values(), key=len, default=[])
        self._answer.step_seconds = [later.seconds - earlier.seconds for earlier, later in itertools.pairwise(ends)]
        self._answer.start_seconds = ends[0].seconds - self._started if ends else None
        self._answer.retries = [each.retries for each in ends]

    def _limit(self, device: int) -> None:
        import torch

        if self._request.limit_bytes is not None and device not in self._limited:
            self._limited.add(device)
            share = self._request.limit_bytes / torch.cuda.mem_get_info(device)[1]
            torch.cuda.set_per_process_memory_fraction(
                min(share, torch.cuda.get_per_process_memory_fraction(device)), device
            )

    def _make_optimizer(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        from inductor_mem.compat import runtime

        self._has_optimizer = True
        for device in runtime.gpus_with_context() if runtime.is_cuda_running() else ():
            self._limit(device)
        stock(*args, **kwargs)

    @never_compiled
    def _backward(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        from inductor_mem.compat import recomputation

        if recomputation.is_in_backward():  # a reentrant checkpoint's
            return stock(*args, **kwargs)
        self._answer.backward_passes += 1
        most = PROBED_PASSES if self._request.is_probe else _MOST_PASSES_IN_A_STEP * self._request.steps
        if self._answer.backward_passes >= most:
            self._stop()
        stock(*args, **kwargs)
        self._answer.has_finished_backward = True
        self._sample(args[0] if args else kwargs["tensors"])
        if not self._has_optimizer:
            self._end_step(0)
        self._stop_if_done()  # the optimizer may have stepped within backward
        return None

    def _sample(self, losses: Any) -> None:
        import torch

        from inductor_mem.compat import recomputation, runtime
        from inductor_mem.fitting.samples import values_now
        from inductor_mem.tracking.tracker import tracker

        has_values = self._request.gpu is None and not self._request.is_probe and not recomputation.is_capturing()
        if not has_values or len(self._answer.samples) >= _MOST_SAMPLED_STEPS:
            return
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        started, loss = time.perf_counter(), values_now(next(iter(recomputation.tree_leaves(losses)), None))
        self._latest_samples = samples = StepSamples(
            "" if loss is None else packed(loss), recomputation.random_checksum()
        )
        for module, known in tracker.models.known_modules():
            for name, each in runtime.parameters_of(module).items():
                gradient = None if each is None else values_now(runtime.gradient_of(each))
                if gradient is not None and (weight := values_now(each)) is not None:
                    key = ".".join(filter(None, (known.model.title.partition("#")[0], known.name, name)))
                    samples.weights[key], samples.gradients[key] = packed(weight), packed(gradient)
        self._sampling_seconds += time.perf_counter() - started

    def _keep_samples(self) -> None:
        self._answer.samples += filter(None, [self._latest_samples])
        self._latest_samples = None

    def _end_step(self, key: int) -> None:
        import torch

        from inductor_mem.compat import runtime

        if torch.cuda.is_initialized():
            if torch.cuda.is_current_stream_capturing():
                return
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self._sampling_seconds
        self._ends[key].append(_StepEnd(seconds, runtime.cuda_statistic("num_alloc_retries")))
        self._keep_samples()
        if self._checks is not None and len(self._ends[key]) >= _STEPS_COMPARED_IN_FULL:
            self._checks.compares_every_call = False
        self._stop_if_done()

    def _stop_if_done(self) -> None:
        from inductor_mem.compat import recomputation

        is_done = any(len(each) >= self._request.steps for each in self._ends.values())
        if is_done and not recomputation.is_in_backward():  # which may be on a thread of autograd's
            self._stop()

    def _stop(self) -> NoReturn:
        """End the job. If this is not the main thread, signal that too, since only a signal ends every kind of wait."""
        was_stopped, self._answer.was_stopped = self._answer.was_stopped, True
        if not was_stopped and (main := threading.main_thread()) is not threading.current_thread():
            signal.pthread_kill(main.ident or 0, _STOP_SIGNAL)
        raise Stopped(0)

    def _stop_script(self, *_: object) -> None:
        if self._answer.was_stopped and self._is_script_running:
            raise Stopped(0)
