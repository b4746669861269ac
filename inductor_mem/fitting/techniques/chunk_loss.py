"""Where a large product feeds cross-entropy, both run on a few rows at a time, so the logits never exist whole."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from inductor_mem.analysis.advice.blocks import Blocks
from inductor_mem.analysis.advice.loss_head import Head, chunking, in_chunks, rows_of_logits
from inductor_mem.analysis.timeline.extents import Extents
from inductor_mem.fitting.facts import Entry, ModuleFacts, Use
from inductor_mem.fitting.survey import PASSES_IN_A_STEP, Survey
from inductor_mem.fitting.techniques.base import Layer, LeftOut, ModuleTechnique, Observer, Proposal

if TYPE_CHECKING:
    from torch import nn

_KERNEL_COST = 8  # for each logit
_LEAST_COST = 0.002  # of a step, where no fused kernel replaces eager operators


class LossFacts(NamedTuple):
    """What the probe saw of one module's product. Counts and costs are the sums of all calls."""

    head: Head  # of the largest call
    fewest_rows: int
    logits: int
    repeated_cost: float  # of the products that would run again, for a reader or in backward
    spared_cost: float  # in forward, of the operators up to the loss, and of what an unaligned product wastes
    cost_in_script: float  # the part of that which runs in no module
    is_read: bool  # by something other than the loss
    obstacle: str | None

    @classmethod
    def of(cls, module: ModuleFacts) -> "LossFacts | None":
        found = module.findings.get(ChunkLoss.key)
        if found is None:
            return None
        seen = cls(**{**found, "head": Head(*found["head"])})
        if seen.obstacle is None and module.graph_break:
            return seen._replace(obstacle=f"the module with the product has a graph break at {module.graph_break}")
        return seen


class ChunkLoss(ModuleTechnique):
    key, layer = "chunk_loss", Layer.LOSS
    is_exact, reshapes, may_name_the_model = False, True, True

    def describe(self, modules: str) -> str:
        return f"take the loss in chunks from {modules}"

    def apply(self, module: "nn.Module", entry: Entry) -> None:
        from inductor_mem.fitting.mechanisms.loss_heads import defer_products

        defer_products(module, self.key, entry)

    def observer(self) -> Observer:
        from inductor_mem.fitting.mechanisms.loss_observer import LossObserver

        return LossObserver()

    def propose(self, survey: Survey) -> Iterator[Proposal | LeftOut]:
        for module, seen in _worthwhile(survey.facts, survey.is_gpu):
            if seen.obstacle is not None:
                yield LeftOut(module, f"The loss cannot be taken in chunks, since {seen.obstacle}.")
            elif survey.is_worth_proposing(freed := _freed(survey, module, seen)):
                # A compiled graph cannot be cut within a module that is recomputed.
                claims = frozenset([(module.model, module.name)] if module.is_in_compiled_call else [])
                yield Proposal(module.under(self.key), freed, _cost(survey, module, seen), False, claims=claims)

    def leanest(self, facts: list[ModuleFacts], is_gpu: bool, host_budget: int) -> list[Use]:
        return [module.under(self.key) for module, seen in _worthwhile(facts, is_gpu) if seen.obstacle is None]

    def cost_outside_modules(self, blocks: Blocks, facts: list[ModuleFacts]) -> float:
        return PASSES_IN_A_STEP * sum(seen.cost_in_script for seen in map(LossFacts.of, facts) if seen)


def _worthwhile(facts: list[ModuleFacts], is_gpu: bool) -> Iterator[tuple[ModuleFacts, LossFacts]]:
    """Yield the modules whose loss is worth taking in chunks.

    A classifier's few logits are smaller than its input, and a few rows are one chunk anyway.
    """
    for module in facts:
        seen = LossFacts.of(module)
        if seen and seen.head.classes > seen.head.features and chunking(seen.head, is_gpu).rows < seen.head.rows:
            yield module, seen


def _freed(survey: Survey, module: ModuleFacts, seen: LossFacts) -> Extents:
    # Other layers' activations may have such a size too. The modules that take a loss have no product of their own.
    others = {
        (each.model, each.name)
        for each in survey.facts
        if each.product_cost and not (module.is_within(each) or each.is_within(module))
    }
    is_elsewhere = survey.blocks.where(lambda at: ((at.model or "").partition("#")[0], at.module) in others)
    rows = rows_of_logits(survey.blocks, seen.head, seen.fewest_rows)
    edits = in_chunks(survey.blocks, rows[~is_elsewhere[rows]], seen.head, survey.is_gpu, seen.is_read)
    start, end, size = map(np.concatenate, zip(*edits, strict=True))
    return Extents(start, end, -size)


def _cost(survey: Survey, module: ModuleFacts, seen: LossFacts) -> float:
    cost = seen.repeated_cost / survey.step_cost
    if not survey.is_gpu or module.is_in_compiled_call:
        return cost + _LEAST_COST
    head = seen.head
    # Each chunk reads the weight twice, and reads and writes the sum of its gradient.
    for_weight = 4 * head.features * head.item_bytes / chunking(head, is_gpu=True).rows
    return cost + (seen.logits * (for_weight + _KERNEL_COST) - PASSES_IN_A_STEP * seen.spared_cost) / survey.step_cost


TECHNIQUES = (ChunkLoss(),)
