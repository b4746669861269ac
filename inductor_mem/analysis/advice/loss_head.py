"""What taking a loss in chunks does to memory. The advice, `fit` and the running job all use this one model."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from inductor_mem._sizes import format_size
from inductor_mem.analysis.advice.blocks import Blocks, next_after
from inductor_mem.analysis.advice.replay import Proposal, Replay
from inductor_mem.analysis.timeline.distinct import kinds_of
from inductor_mem.analysis.timeline.extents import Extents
from inductor_mem.analysis.timeline.owners import LAYER_NUMBER
from inductor_mem.analysis.timeline.phases import is_of_optimizer
from inductor_mem.analysis.timeline.spans import Rows
from inductor_mem.recording.labels import Label

ALIGNMENT = 8  # items, to which the width of a product is rounded up on a GPU, by Inductor or by a plan

_LOSS_OP = re.compile(r"NllLoss|nll_loss|log_softmax")
_ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_MOST_ROUNDED_SUMS = 4  # each rounds the weight's gradient once more
_TILE = 128  # rows
_ROUNDING = 512  # of a block's size, by an allocator
_EAGER_COPIES = 4  # of a chunk in float32, where no fused kernel takes its loss


class Head(NamedTuple):
    """A product of `rows` by `features` with a weight of `classes` by `features`."""

    rows: int
    classes: int
    features: int
    item_bytes: int  # of a logit
    gradient_item_bytes: int  # of the weight's gradient, or 0 if it is frozen
    is_float16: bool = False


class Chunking(NamedTuple):
    rows: int  # in each chunk
    sum_item_bytes: int  # of the sum of the weight's gradient
    working_bytes: int  # that sum, and one chunk


def chunking(head: Head, is_gpu: bool) -> Chunking:
    """Choose the rows in a chunk of the loss.

    Each chunk moves the whole of the weight and its gradient, so a GPU is slow with few rows.
    """

    def of(rows: int, sum_item_bytes: int) -> Chunking:
        rows = min(-(-rows // _TILE) * _TILE if is_gpu else rows, head.rows)
        row_bytes = head.item_bytes + (0 if is_gpu else _EAGER_COPIES * 4)
        return Chunking(rows, sum_item_bytes, head.classes * (rows * row_bytes + head.features * sum_item_bytes))

    fewest = 1024 if head.gradient_item_bytes else 512
    rows = min(max(head.rows // 8, fewest), 2048) if is_gpu else min(max(head.rows // 16, 16), 1024)
    wide = of(rows, head.gradient_item_bytes and max(head.item_bytes, 4))
    if head.gradient_item_bytes != 2 or head.is_float16:
        return wide
    # A float32 sum is twice a bfloat16 weight's size. A few large chunks need none, and may take less memory.
    narrow = of(max(rows, -(-head.rows // _MOST_ROUNDED_SUMS)), 2)
    return min(wide, narrow, key=lambda each: each.working_bytes)


def rows_of_logits(blocks: Blocks, head: Head, fewest_rows: int) -> Rows:
    """Return the spans that look like the logits, what is made of them, and the gradients of those."""

    def has_rows_of_classes(label: Label) -> bool:
        *leading, width = label.shape or [0]
        is_weight = leading == [head.features] and head.features != head.rows  # transposed
        return isinstance(width, int) and 0 <= width - head.classes < ALIGNMENT and not is_weight

    size = blocks.spans.size
    of_weight = {head.features * each for each in (2, 4, 8)} - {head.rows * each for each in (head.item_bytes, 4)}
    is_like = (size % head.classes < _ROUNDING) & ~np.isin(size // head.classes, list(of_weight))
    is_like |= blocks.where(has_rows_of_classes)  # on a GPU Inductor pads each row, so that the size tells nothing
    is_like &= 2 * size > fewest_rows * head.classes * head.item_bytes
    is_like &= blocks.was_seen_made & ~blocks.where(is_of_optimizer)
    return np.flatnonzero(is_like & blocks.with_role("temporary", "saved_activation", "output", "input"))


def in_chunks(blocks: Blocks, rows: Rows, head: Head, is_gpu: bool, is_read: bool = False) -> list[Extents]:
    """Return the edits that replace these spans. If the job reads the logits, the first of each forward stays."""
    spans = blocks.spans
    starts = blocks.first_after_each_backward(spans.start[rows[~blocks.is_backward[rows]]])
    gone = rows[~np.isin(spans.start[rows], starts)] if is_read else rows
    # The weight's gradient is there until the job would have made it anyway, after the last gradient of the logits.
    backward = spans.start[rows[blocks.is_backward[rows]]]
    lasts = np.append([0], backward)[np.searchsorted(backward, np.append(starts, [blocks.never])[1:])] + 1
    ends = np.maximum(lasts, next_after(blocks.backward_moments, starts, blocks.never))
    return [
        Extents(spans.start[gone], spans.end[gone], -spans.size[gone]),
        Extents(starts, ends, np.full(len(starts), chunking(head, is_gpu).working_bytes)),
    ]


def propose(replay: Replay) -> Iterator[Proposal]:
    blocks = replay.blocks
    if not blocks.where(lambda label: _LOSS_OP.search(label.op or "")).any() or (found := _head_of(blocks)) is None:
        return
    head, fewest_rows = found
    rows = rows_of_logits(blocks, head, fewest_rows)
    # Logits that the job keeps for several steps would stay with the loss in chunks too.
    rows = rows[~blocks.where(_is_within_a_layer)[rows] & blocks.is_brief[rows]]
    if replay.is_worth_trying(at_peak := blocks.alive(rows, replay.peak_moment)):
        yield Proposal(
            "chunk_loss",
            in_chunks(blocks, rows, head, is_gpu=blocks.timeline.log.name.startswith("cuda")),
            f"At the peak, the loss over {head.classes:,} classes holds {format_size(blocks.bytes_of(at_peak))}.",
            "Run `inductor-mem fit`, which can take it in chunks.",
            "That changes rounding.",
        )


def _head_of(blocks: Blocks) -> tuple[Head, int] | None:
    """Return the head and the fewest rows of a call. A loss saves the last wide block of its forward pass."""

    def matrix(label: Label) -> tuple[int, int, int] | None:
        shape, item_bytes = label.shape or [], _ITEM_BYTES.get(label.dtype or "")
        return (int(shape[0]), int(shape[1]), item_bytes) if _is_matrix(shape) and item_bytes else None

    _, weights = blocks.numbered(lambda label: matrix(label) if label.role == "parameter" else None)
    wide = np.flatnonzero(blocks.is_saved & blocks.where(_is_wide))
    passes = np.searchsorted(blocks.backward_moments, blocks.spans.start[wide])
    if len(saved := wide[np.diff(passes, append=-1) != 0]) == 0:
        return None
    widths = (blocks.largest(saved).shape or [])[1:]
    classes, features, weight_bytes = max((each for each in weights if each[0] in widths), default=(0, 0, 0))
    if classes <= features:
        return None
    saved = saved[blocks.where(lambda label: classes in (label.shape or []))[saved]]
    kinds, labels = kinds_of(blocks.spans[saved], blocks.timeline.labels)
    dtypes = [label.dtype or "" for label in labels]
    sizes = np.array([_ITEM_BYTES[each] for each in dtypes])[kinds]
    counts = blocks.spans.size[saved] // (classes * sizes)
    is_trained = blocks.where(lambda label: label.role == "gradient" and label.shape == [classes, features]).any()
    # Under autocast the logits are in half precision, although the weight and the last saved block are not.
    is_half = blocks.spans.size == 2 * classes * counts.max()
    item_bytes = min(int(sizes.min()), 2 if is_half.any() else weight_bytes)
    gradient_bytes = weight_bytes if is_trained else 0
    head = Head(int(counts.max()), classes, features, item_bytes, gradient_bytes, "float16" in dtypes)
    return (head, int(counts.min())) if head.rows else None


def _is_wide(label: Label) -> bool:
    return label.dtype in _ITEM_BYTES and len(shape := label.shape or []) > 1 and shape[-1] != 1


def _is_within_a_layer(label: Label) -> bool:
    """Return whether the block belongs to a numbered layer. An MLP's activations may be as large as the logits."""
    number = LAYER_NUMBER.search(label.module or "")
    return number is not None and number.end() < len(label.module or "")


def _is_matrix(shape: list[int | str]) -> bool:
    return len(shape) == 2 and all(isinstance(each, int) for each in shape)
