"""What a recomputed block saves can wait in pinned host memory, until backward is one block away from it."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from inductor_mem.analysis.timeline.extents import Extents, levels_of
from inductor_mem.analysis.timeline.owners import any_layer
from inductor_mem.fitting.facts import Entry, ModuleFacts, Use
from inductor_mem.fitting.survey import FUSED_SHARE, HOST_COPY_COST, Survey
from inductor_mem.fitting.techniques.base import Layer, LeftOut, ModuleTechnique, Observer, Proposal
from inductor_mem.fitting.techniques.recompute import leanest_choice

if TYPE_CHECKING:
    from torch import nn

PAGE_BYTES = 8 << 20  # a power of two, so that PyTorch's pinned allocator takes just that
LEAST_BYTES = 1 << 20


class OffloadInputs(ModuleTechnique):
    key, layer = "offload_inputs", Layer.HOST
    needed_keys = ("recompute", "recompute_except_attention")  # or all of its activations would be pinned

    def describe(self, modules: str) -> str:
        return f"keep the inputs of {modules} in pinned host memory until backward"

    def apply(self, module: "nn.Module", entry: Entry) -> None:
        from inductor_mem.fitting.mechanisms import offloading, wrapping

        wrapping.wrap(module, self.key, offloading.offload)

    def observer(self) -> Observer:
        from inductor_mem.fitting.mechanisms.offloading import InputObserver

        return InputObserver()

    def propose(self, survey: Survey) -> Iterator[Proposal | LeftOut]:
        if not survey.is_gpu:
            return
        blocks = leanest_choice(survey.facts) + [each for each in survey.facts if each.is_checkpointed]
        modules = list(filter(self._suits, blocks))
        waits = {each: _waits(survey, each) for each in modules}
        for module in (each for each in modules if len(waits[each].size)):
            counterparts = [
                waits[each]
                for each in modules
                if (each.model, any_layer(each.name)) == (module.model, any_layer(module.name))
            ]
            ways = [
                each
                for each in self._ways(survey, module, waits[module], counterparts)
                if survey.is_worth_proposing(each.freed)
            ]
            if ways and module.is_in_compiled_call:
                yield LeftOut(module, "The job compiles the code around such a module, so its inputs stay on the GPU.")
            else:
                yield from ways

    def _suits(self, module: ModuleFacts) -> bool:
        is_recomputable = module.hazard is None and module.saved_bytes > module.boundary_bytes
        return bool(module.name) and is_recomputable and self.key in module.findings

    def _ways(
        self, survey: Survey, module: ModuleFacts, waits: Extents, counterparts: list[Extents]
    ) -> Iterator[Proposal]:
        found, is_compiled = module.findings[self.key], survey.is_compiled(module)
        # The next layer's wait lies within this module's. Backward fetches for this module when it reaches that layer.
        starts, ends = (
            np.concatenate(each) for each in zip(*((each.start, each.end) for each in counterparts), strict=True)
        )
        is_inner = (starts > waits.start[:, None]) & (ends < waits.end[:, None])
        fetches = np.where(is_inner.any(1), np.where(is_inner, ends, 0).max(1), waits.end)
        shares = waits.size / max(waits.size.max(), 1)  # lengths may vary
        at_once = int(levels_of([waits._replace(size=np.ones_like(waits.size))], waits.end.max() + 1).max())
        work = module.whole_cost - ((1 - FUSED_SHARE) * module.elementwise_cost if is_compiled else 0)

        def way(needed: str, made_bytes: int) -> Proposal:
            sizes = (shares * (found["bytes"] + made_bytes)).astype(np.int64)
            copy, late_copy = (HOST_COPY_COST * found["calls"] * each for each in (found["bytes"], made_bytes))
            # The copy back has the recomputation and backward to hide behind, except for the last layer.
            back = copy + late_copy
            unhidden = max(copy - work, 0) + late_copy + max(back - 3 * work, 0) + back / len(counterparts)
            # Attention has two results, and each takes whole pages.
            pinned = _in_pages(found["bytes"]) + (_in_pages(made_bytes) + PAGE_BYTES if made_bytes else 0)
            return Proposal(
                module.under(self.key),
                Extents(waits.start, fetches, sizes),
                unhidden / survey.step_cost,
                host_bytes=at_once * pinned,
                needs=frozenset({module.under(needed)}),
            )

        yield way("recompute", 0)
        if survey.is_traced(module) and module.attention_bytes and module.under("recompute") not in survey.applied:
            yield way("recompute_except_attention", module.attention_bytes)

    def leanest(self, facts: list[ModuleFacts], is_gpu: bool, host_budget: int) -> Iterator[Use]:
        """Offload as many inputs as the host has room for. The earliest blocks go first, since theirs wait longest."""
        for module in leanest_choice(facts) if is_gpu else ():
            if self._suits(module) and not module.is_in_compiled_call:
                host_budget -= self.host_bytes_of(module.under(self.key), facts)
                if host_budget >= 0:
                    yield module.under(self.key)

    def host_bytes_of(self, use: Use, facts: list[ModuleFacts]) -> int:
        found = {each.under(self.key): each.findings[self.key] for each in facts if self.key in each.findings}
        calls_in_a_pass = math.ceil(found[use]["calls"] / min(each["calls"] for each in found.values()))
        return int(_in_pages(found[use]["bytes"]) * calls_in_a_pass)


def _waits(survey: Survey, module: ModuleFacts) -> Extents:
    recomputed = (each for each in survey.facts if each.is_checkpointed or each.under("recompute") in survey.applied)
    return survey.gaps(module) if any(map(module.is_within, recomputed)) else survey.waits(module)


def _in_pages(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES


TECHNIQUES = (OffloadInputs(),)
