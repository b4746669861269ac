"""Advice for attention that fell back to the math kernel, which holds each head's whole matrix of scores."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from inductor_mem._sizes import format_size
from inductor_mem.analysis.advice.replay import Proposal, Replay
from inductor_mem.analysis.timeline.facts import with_fact


class _Obstacle(NamedTuple):
    cause: str
    fix: str
    on_cpu: bool = True
    on_gpu: bool = True


# The keys are the facts that csrc/torch/attention_facts.h records.
_OBSTACLES = {
    "switched_off": _Obstacle(
        "a fused kernel is switched off", "allow all backends in sdpa_kernel and torch.backends.cuda"
    ),
    "not_4d": _Obstacle("its inputs are not 4-dimensional", "pass them as [batch, heads, position, head size]"),
    "strided": _Obstacle("an input's last dimension is not contiguous", "call contiguous() on that input"),
    "broadcast": _Obstacle("keys are broadcast over the batch", "expand keys and values to the queries' batch"),
    "grouped": _Obstacle(
        "keys have fewer heads than queries, which the fused kernels take only in half precision and without a mask",
        "repeat keys and values to the queries' heads with repeat_interleave, and drop enable_gqa",
        on_cpu=False,
    ),
    "float64": _Obstacle("its inputs are float64", "cast them to float32", on_cpu=False),
    "odd_head_size": _Obstacle(
        "a head's bytes are no multiple of 16", "pad the head size to a multiple of 8", on_cpu=False
    ),
    "unequal_head_sizes": _Obstacle("values have another head size", "pad them to the same head size", on_gpu=False),
    "dropout": _Obstacle("it has dropout", "set attention's dropout to 0", on_gpu=False),
    "mask_gradient": _Obstacle("its mask needs a gradient", "detach the mask unless it is learnt", on_gpu=False),
}


def why_math_attention(facts: set[str], is_cpu: bool) -> tuple[str, str]:
    """Return a sentence with the cause, and one with the fix."""
    found = [each for fact, each in _OBSTACLES.items() if fact in facts and (each.on_cpu if is_cpu else each.on_gpu)]
    # Later releases of torch have kernels for these two, so they are blamed only if nothing else is.
    found = [each for each in found if each not in (_OBSTACLES["grouped"], _OBSTACLES["not_4d"])] or found
    cause = "scaled_dot_product_attention fell back to its math kernel"
    if not found:
        return f"{cause}.", "Call it under sdpa_kernel without SDPBackend.MATH, and torch says what to change."
    fix = "; and ".join(each.fix for each in found)
    return f"{cause}, because {', and '.join(each.cause for each in found)}.", f"{fix[0].upper()}{fix[1:]}."


def cost_of_fusing(changes_training: bool) -> str:
    return "That changes what the model learns." if changes_training else "Its results may differ in their rounding."


def propose(replay: Replay) -> Iterator[Proposal]:
    blocks, spans = replay.blocks, replay.blocks.spans
    is_scores = with_fact(blocks.timeline, "math_attention")
    if not is_scores.any():
        return
    # Backward has the line of its forward, and makes matrices of the same size.
    lines, _ = blocks.numbered(lambda label: (label.model, label.module, label.source))
    is_alike = np.isin(lines, lines[is_scores]) & np.isin(spans.size, spans.size[is_scores])
    is_spared = is_scores | (is_alike & blocks.is_backward)
    if not replay.is_worth_trying(at_peak := replay.at_peak(is_spared)):
        return
    rows = np.flatnonzero(is_scores & (lines == lines[at_peak[spans.size[at_peak].argmax()]]))
    largest, label = rows[spans.size[rows].argmax()], blocks.largest(rows)
    kinds = blocks.timeline.labels.operations.with_fact("math_attention")
    facts = kinds[int(spans.site[largest]), int(spans.size[largest])]
    cause, fix = why_math_attention(facts, blocks.timeline.is_cpu)
    changes_training = blocks.timeline.is_cpu and not facts.isdisjoint({"dropout", "mask_gradient"})
    shape = f" of {label.shape_text()}" if label.shape else ""
    yield Proposal(
        "fused_attention",
        [replay.without(np.flatnonzero(is_spared))],
        f"At {label.source}, {cause} Its scores{shape} are {format_size(blocks.bytes_of(at_peak))} of the peak.",
        fix,
        cost_of_fusing(changes_training),
    )
