"""Estimates what a plan does to a step's time on a GPU, where the host may be slower than the kernels it launches."""

import numpy as np

from inductor_mem.analysis.advice.blocks import Blocks
from inductor_mem.fitting.facts import PROBED_PASSES

# The host's time for each block that a step allocates, in the units of ModuleFacts: 30 and 40 microseconds.
_EAGER_LAUNCH_COST = 9e7
_COMPILED_LAUNCH_COST = 1.2e8
_OVERLAP = 3  # Host and GPU work side by side, but each waits at times. This norm of their times fits measured steps.


def host_cost_of(blocks: Blocks) -> float:
    """Return the host's time for as many passes as the probe has."""
    starts = blocks.first_after_each_backward(blocks.call_marks)
    if len(starts) < 2:
        return 0
    costs = np.where(blocks.where(lambda label: label.compile_context), _COMPILED_LAUNCH_COST, _EAGER_LAUNCH_COST)
    passes = np.histogram(blocks.spans.start, starts, weights=costs)[0]
    return PROBED_PASSES * float(passes[len(passes) // 2 :].mean())  # the first ones compile, and make state


def slowdown_of(cost: float, step_cost: float, host_before: float, host_after: float) -> float:
    """Return the ratio of the steps' times. `cost` is what the plan adds to the GPU's work, as a share of that."""
    before, after = (step_cost, host_before), (step_cost * (1 + cost), host_after)
    return float(np.linalg.norm(after, _OVERLAP) / np.linalg.norm(before, _OVERLAP))
