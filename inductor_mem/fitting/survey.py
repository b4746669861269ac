"""What one recording and the probe's facts tell techniques about a job. Imports no torch."""

import functools
from dataclasses import dataclass

import numpy as np

from inductor_mem.analysis.advice.blocks import Blocks, next_after
from inductor_mem.analysis.advice.recomputed_calls import RecomputedCalls
from inductor_mem.analysis.timeline.extents import Extents
from inductor_mem.analysis.timeline.spans import Mask, Rows
from inductor_mem.fitting.facts import ModuleFacts, Use

FUSED_SHARE = 1 / 3  # of the time that elementwise operators take one by one
_RERUN_SHARE = 0.15  # of that time, if a compiler repeats them within the kernels of backward
HOST_COPY_COST = 63  # of a byte between a GPU and pinned memory: about 48 GB/s, against 3 TB/s within an H100

_LEAST_GAIN = 0.001  # of the peak
PASSES_IN_A_STEP = 3  # backward costs about twice what forward does


@dataclass(frozen=True)
class Survey:
    """What techniques are told about the job, to make their proposals from.

    Costs are in units of the time to move one byte on the device, as in ModuleFacts.
    """

    blocks: Blocks
    facts: list[ModuleFacts]
    step_cost: float  # with no plan
    is_gpu: bool = False
    applied: frozenset[Use] = frozenset()  # in the recorded trial
    wasted_bytes: int = 0  # that the allocator reserved beyond the peak
    host_budget: int = 0

    @functools.cached_property
    def peak_bytes(self) -> int:
        return int(self.blocks.timeline.live.max())

    def is_worth_proposing(self, freed: Extents) -> bool:
        return bool(freed.size.max(initial=0) >= _LEAST_GAIN * self.peak_bytes)

    def rows_of(self, module: ModuleFacts) -> Rows:
        """Return the spans that the module and its members made, in forward and in backward."""
        numbers, names = self._modules
        inside = [model == module.model and module.has_member(name) for model, name in names]
        return np.flatnonzero(np.append(inside, False)[numbers].astype(bool) & self.blocks.was_seen_made)

    def is_compiled(self, module: ModuleFacts) -> bool:
        rows = self.rows_of(module)
        return self.blocks.bytes_of(rows[self._is_compiled[rows]]) > 0.9 * self.blocks.bytes_of(rows)

    def is_traced(self, module: ModuleFacts) -> bool:
        """Return whether a wrapper of its forward is in a compiled graph. That of a compiled block's parent is not."""
        is_planned = any(each.under("compile") in self.applied and module.is_within(each) for each in self.facts)
        return (module.is_in_compiled_call or is_planned) and not module.graph_break

    def activations_of(self, module: ModuleFacts) -> frozenset[tuple[str, str]]:
        """Return the claims of a proposal that frees what the module saves. It conflicts with any above or below it."""
        return frozenset((each.model, each.name) for each in self.facts if each.is_within(module))

    def waits(self, module: ModuleFacts) -> Extents:
        """For each of the module's calls, return what it saves, from its end until backward is back."""
        units = np.full(len(self.blocks.spans), -1)
        units[self.rows_of(module)] = 0
        return RecomputedCalls(self.blocks, units).waits()

    def gaps(self, module: ModuleFacts) -> Extents:
        """As waits(), for a module that was recomputed and so saved nothing. The sizes are the probe's.

        It waits from its forward's last allocation until its next one.
        """
        blocks, rows = self.blocks, self.rows_of(module)
        starts, before, after = blocks.spans.start, rows[:-1], rows[1:]
        is_wait = ~blocks.is_backward[before] & (after > before + 1)
        is_wait &= next_after(blocks.backward_moments, starts[before], blocks.never) <= starts[after]
        return Extents(starts[before[is_wait]] + 1, starts[after[is_wait]], np.full(is_wait.sum(), module.saved_bytes))

    def rerun_cost(self, module: ModuleFacts) -> float:
        """Return the cost of running as much of the module again as backward needs."""
        is_fused = self.is_compiled(module) and not module.graph_break
        return module.product_cost + module.elementwise_cost * (_RERUN_SHARE if is_fused else 1)

    @functools.cached_property
    def _modules(self) -> tuple[Rows, list[tuple[str, str]]]:
        return self.blocks.numbered(lambda at: (at.model.partition("#")[0], at.module or "") if at.model else None)

    @functools.cached_property
    def _is_compiled(self) -> Mask:
        return self.blocks.where(lambda label: label.compile_context)


def cost_of_a_step(blocks: Blocks, facts: list[ModuleFacts]) -> float:
    is_compiled = blocks.where(lambda label: label.compile_context) & blocks.was_seen_made
    spared = (1 - FUSED_SHARE) * float(blocks.spans.size[is_compiled].sum() / max(blocks.spans.size.sum(), 1))
    outermost = [each for each in facts if not any(other is not each and each.is_within(other) for other in facts)]
    return PASSES_IN_A_STEP * max(sum(each.whole_cost - spared * each.elementwise_cost for each in outermost), 1.0)
