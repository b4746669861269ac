"""Notices when a child process of a simulated job asks for the GPU, which it cannot see. Imports no torch."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from inductor_mem._problems import contained
from inductor_mem.compat import patches
from inductor_mem.compat.untraced import never_compiled
from inductor_mem.simulator.frames import lines_of, module_of, outward, sources_of
from inductor_mem.tracking.simulated import simulated

Place = tuple[str, str | None]
"""A line and, if that is a library's, the nearest line of the user's own."""

_PASSING_THE_QUESTION_ON = ("inductor_mem.", "torch.cuda.", "torch.accelerator.")


@contextlib.contextmanager
def watching(on_request: Callable[[Place], None]) -> Iterator[None]:
    """Do nothing in any other process, such as the one that has the simulated GPU."""
    with contextlib.ExitStack() as stack:
        if "INDUCTOR_MEM_SIMULATED_GPU" in os.environ and simulated.gpu is None:
            stack.enter_context(patches.START_CUDA.applied(functools.partial(_ask, on_request, False)))
            for each in (patches.COUNT_GPUS, patches.COUNT_GPUS_BY_NVML):
                stack.enter_context(each.applied(functools.partial(_ask, on_request, True)))
        yield


@never_compiled
def _ask(on_request: Callable[[Place], None], is_question: bool, stock: Callable[[], Any]) -> Any:
    with contained("noting that a child process asked for a GPU"):
        frames = list(outward(sys._getframe(1)))  # our own frame would make a cycle, and keep the job's tensors
        asker = next((each for each in map(module_of, frames) if not each.startswith(_PASSING_THE_QUESTION_ON)), "")
        # Torch asks whether there is a GPU for reasons of its own, even in work that stays on the CPU.
        is_routine = is_question and (not asker or asker.startswith("torch."))
        if not is_routine and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            on_request(sources_of(lines_of(frames)))
    return stock()
