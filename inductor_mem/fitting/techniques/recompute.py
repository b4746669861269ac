"""Recomputing a module frees its activations from the end of its forward until backward comes back to it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from inductor_mem.analysis.timeline.extents import Extents
from inductor_mem.analysis.timeline.spans import Sizes
from inductor_mem.fitting.facts import Entry, ModuleFacts, Use
from inductor_mem.fitting.survey import Survey
from inductor_mem.fitting.techniques.base import Layer, LeftOut, ModuleTechnique, Proposal
from inductor_mem.fitting.techniques.keep_activations import KeepActivations

if TYPE_CHECKING:
    from torch import nn

KEPT_WORDS: dict[str, tuple[str, ...]] = {
    "recompute": (),
    "recompute_except_attention": ("attention", "attn"),
    "recompute_elementwise": ("mm", "addmm", "bmm", "baddbmm", "convolution", "attention", "attn"),
}
"""Each key keeps the results of the operators whose names have one of its words."""


class Recompute(ModuleTechnique):
    key, layer = "recompute", Layer.RECOMPUTING

    def describe(self, modules: str) -> str:
        return f"recompute {modules}"

    def is_exact_on(self, module: ModuleFacts | None) -> bool:
        """Return True only for eager code, since a compiler fuses other operators around what it recomputes."""
        return module is not None and not module.is_in_compiled_call

    def apply(self, module: "nn.Module", entry: Entry) -> None:
        from inductor_mem.fitting.mechanisms.recomputing import recompute

        recompute(module, self.key, entry)

    def propose(self, survey: Survey) -> Iterator[Proposal | LeftOut]:
        recomputed = [each for each in survey.facts if each.under("recompute") in survey.applied]
        checkpointed = [each for each in survey.facts if each.is_checkpointed]
        for module in (each for each in survey.facts if each.name and each.saved_bytes > each.boundary_bytes):
            if any(each is not module and each.is_within(module) for each in checkpointed):
                continue
            around = [each for each in checkpointed if module.is_within(each)]
            is_hidden = bool(around) or any(each.is_within(module) or module.is_within(each) for each in recomputed)
            waits, is_compiled = survey.gaps(module) if is_hidden else survey.waits(module), survey.is_compiled(module)
            if is_compiled and not module.has_product:  # the compiler has already chosen what to keep of it
                continue
            is_traced = is_compiled and survey.is_traced(module)
            if (way := self._way(survey, module, waits.size, is_traced, is_hidden)) is None:
                continue
            kept = module.boundary_bytes - (0 if is_hidden else _input_kept(survey, module, waits))
            freed = waits._replace(size=np.maximum(way[0] - kept, 0))
            if not survey.is_worth_proposing(freed):
                continue
            if module.hazard is not None:
                yield LeftOut.for_hazard(module)
                continue
            yield Proposal(
                module.under(self.key),
                freed,
                way[1] / survey.step_cost,
                is_exact=self.is_exact_on(module) and not is_compiled,
                claims=survey.activations_of(module),
                needs=frozenset(each.under(KeepActivations.key) for each in around),
            )

    def _way(
        self, survey: Survey, module: ModuleFacts, saved: Sizes, is_traced: bool, is_hidden: bool
    ) -> tuple[Sizes, float] | None:
        """Return how much of what each call saves is made again, and the cost of that."""
        return saved, survey.rerun_cost(module)

    def leanest(self, facts: list[ModuleFacts], is_gpu: bool, host_budget: int) -> list[Use]:
        return [each.under(self.key) for each in leanest_choice(facts)] if self.key == "recompute" else []


class RecomputeExceptAttention(Recompute):
    key = "recompute_except_attention"

    def describe(self, modules: str) -> str:
        return f"recompute all but the attention kernels of {modules}"

    def _way(
        self, survey: Survey, module: ModuleFacts, saved: Sizes, is_traced: bool, is_hidden: bool
    ) -> tuple[Sizes, float] | None:
        if not (is_traced and module.attention_bytes):
            return None
        return saved - module.attention_bytes, survey.rerun_cost(module) - module.attention_cost


class RecomputeElementwise(Recompute):
    key = "recompute_elementwise"

    def describe(self, modules: str) -> str:
        return f"recompute the elementwise operators of {modules}"

    def _way(
        self, survey: Survey, module: ModuleFacts, saved: Sizes, is_traced: bool, is_hidden: bool
    ) -> tuple[Sizes, float] | None:
        if is_hidden or not (is_traced and module.product_bytes):
            return None
        # Compiled code may save more than the probe saw, as when it takes attention apart. That may be products too.
        seen = np.minimum(saved, module.saved_bytes)
        return seen - module.product_bytes, survey.rerun_cost(module) - module.product_cost


def _input_kept(survey: Survey, module: ModuleFacts, waits: Extents) -> Sizes | int:
    """Return how much of the module's input stays alive even without recomputing.

    A block that is compiled by itself has saved its input already, which is labelled the last graph's output.
    """
    blocks, own = survey.blocks, survey.rows_of(module)
    is_output = blocks.where(lambda label: label.role == "output" and label.compile_context)
    if not (is_output[own].any() and len(others := np.setdiff1d(np.flatnonzero(is_output), own))):
        return 0
    latest = blocks.spans[others[np.searchsorted(blocks.spans.start[others], waits.start) - 1]]
    is_kept = (latest.start < waits.start) & (latest.end >= waits.end)
    return np.minimum(latest.size * is_kept, module.boundary_bytes)


def leanest_choice(facts: list[ModuleFacts]) -> list[ModuleFacts]:
    """Return the modules whose recomputation gives the lowest peak.

    Larger modules keep fewer inputs between them, but backward brings back all of a module's activations at once.
    """
    checkpointed = [each for each in facts if each.is_checkpointed]
    safe = [each for each in facts if each.name and each.hazard is None and each.saved_bytes > each.boundary_bytes]
    safe = [each for each in safe if not any(each.is_within(other) or other.is_within(each) for other in checkpointed)]
    around = [{n for n, other in enumerate(safe) if other is not each and each.is_within(other)} for each in safe]
    divisible = set().union(*around)

    def outermost_up_to(size: int) -> list[ModuleFacts]:
        allowed = {n for n, each in enumerate(safe) if each.saved_bytes <= size or n not in divisible}
        return [each for n, each in enumerate(safe) if n in allowed and allowed.isdisjoint(around[n])]

    def change_in_peak(chosen: list[ModuleFacts]) -> int:
        gains = [each.saved_bytes - each.boundary_bytes for each in chosen]
        return max(gains) - sum(gains)

    sizes = sorted({each.saved_bytes for each in safe}, reverse=True)
    return min(map(outermost_up_to, sizes), key=change_in_peak, default=[])


TECHNIQUES = (Recompute(), RecomputeElementwise(), RecomputeExceptAttention())
