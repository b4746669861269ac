"""Advice for attention whose scores are made by plain operators, as in softmax(q @ k.mT) @ v.

A recording does not say what an operator reads, so attention is known by this series of blocks:

1. A product of matrices makes square scores. Only nn.MultiheadAttention is trusted with other shapes.
2. Each later matrix of that shape is made while the one before is alive, by an operator that the fused kernels have
   too. One of these is a softmax over the last dimension, and none is changed in place in another way.
3. A second product makes something smaller, while the last matrix is alive.

Backward, if there is one, must make matrices of that shape only on those lines, and by those operators.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from inductor_mem._sizes import format_size
from inductor_mem.analysis.advice.attention import cost_of_fusing
from inductor_mem.analysis.advice.blocks import Blocks, next_after
from inductor_mem.analysis.advice.replay import Proposal, Replay
from inductor_mem.analysis.timeline.distinct import distinct_rows, kinds_with_operations
from inductor_mem.analysis.timeline.spans import Rows
from inductor_mem.recording.labels import Label

_MODULE = "MultiheadAttention"
_PRODUCTS = {"matmul", "mm", "bmm", "baddbmm", "einsum"}
_SOFTMAXES = {"softmax", "_softmax"}
_MODULE_OPERATORS = _PRODUCTS | _SOFTMAXES | {"dropout"}  # The module's other matrices are masks, which stay.
_OPERATORS = _MODULE_OPERATORS | {"mul", "div", "add", "masked_fill", "where", "to", "type_as"}
_PRODUCT_NODES = {"Mm", "Bmm", "Baddbmm"}
_NODES = _PRODUCT_NODES | {"Softmax", "NativeDropout", "Mul", "Div", "MaskedFill", "Where", "ToCopy"}
_MOST_BETWEEN = 8  # other blocks from one step of attention to the next, such as masks, casts and Python's numbers


@dataclass(frozen=True)
class _Attention:
    softmax: Label
    has_dropout: bool
    spared: Rows  # in all its calls


def propose(replay: Replay) -> Iterator[Proposal]:
    blocks, operations = replay.blocks, replay.blocks.timeline.labels.operations
    if not any((made := operations.of(*each)) and "softmax" in (made.name or "") for each in operations.known()):
        return
    found = list(_Search(blocks).attentions())
    # The two kinds have different fixes, so they are alternatives.
    for is_module in (True, False):
        alike = [each for each in found if (each.softmax.op == _MODULE) == is_module]
        if not alike:
            continue
        spared = np.unique(np.concatenate([each.spared for each in alike]))
        if not replay.is_worth_trying(at_peak := blocks.alive(spared, replay.peak_moment)):
            continue
        label = max(alike, key=lambda each: blocks.bytes_of(blocks.alive(each.spared, replay.peak_moment))).softmax
        needs_no_dropout = blocks.timeline.is_cpu and any(each.has_dropout for each in alike)
        subject = "nn.MultiheadAttention returns its weights, so it" if is_module else "attention"
        yield Proposal(
            "fused_attention",
            [replay.without(spared)],
            f"At {label.source}, {subject} makes all its scores with plain operators. Scores such as "
            f"{label.shape_text()} are {format_size(blocks.bytes_of(at_peak))} of the peak.",
            _fix(is_module, needs_no_dropout),
            cost_of_fusing(changes_training=needs_no_dropout),
        )


def _fix(is_module: bool, needs_no_dropout: bool) -> str:
    change = (
        "pass need_weights=False"
        if is_module
        else "replace softmax(q @ k.mT) @ v with F.scaled_dot_product_attention, on inputs of "
        "[batch, heads, position, head size]"
    )
    dropout = " The CPU's fused kernel also needs attention's dropout set to 0." if needs_no_dropout else ""
    return f"Unless the job reads the attention weights, {change}.{dropout}"


def _operators_of(label: Label) -> set[str]:
    """Return the operators that the job's own code called. One line may make blocks of one size with several."""
    names = label.operator.split(" or ") if label.operator else []
    return {each.rpartition(" in ")[2].removeprefix("aten.") for each in names}


def _node_of(label: Label) -> str:
    return (label.op or "").partition("Backward")[0]


def _is_like(label: Label, other: Label) -> bool:
    """Return whether both hold as many matrices of one shape. A product folds the batch and the heads into one."""
    shape, wanted = ([each for each in which.shape or [] if isinstance(each, int)] for which in (label, other))
    return label.dtype != "bool" and shape[-2:] == wanted[-2:] and math.prod(shape) == math.prod(wanted)


class _Search:
    def __init__(self, blocks: Blocks) -> None:
        self._blocks, self._spans = blocks, blocks.spans
        self._kinds, self._labels = kinds_with_operations(blocks.spans, blocks.timeline.labels)
        self._lines, _ = blocks.numbered(lambda label: (label.model, label.module, label.source))
        self._alike: dict[tuple[int | str, ...], Rows] = {}

    def attentions(self) -> Iterator[_Attention]:
        """Examine one call for each module, line and size. All the others ran the same code."""
        rows = self._rows_where(self._may_be_weights)
        rows = rows[self._blocks.is_forward_activation[rows]]
        _, examples = distinct_rows(self._lines[rows], self._spans.size[rows])
        for row in rows[examples].tolist():
            if (found := self._attention_at(row)) is not None:
                yield found

    def _may_be_weights(self, label: Label) -> bool:
        shape = label.shape or []
        if _operators_of(label).isdisjoint(_SOFTMAXES) or len(shape) < 2:
            return False
        has_no_fused_kernel = label.dtype == "float64" and not self._blocks.timeline.is_cpu
        return (label.op == _MODULE or shape[-2] == shape[-1]) and not has_no_fused_kernel

    def _label(self, row: int) -> Label:
        return self._labels[int(self._kinds[row])]

    def _attention_at(self, row: int) -> _Attention | None:
        softmax, blocks = self._label(row), self._blocks
        series = [*reversed(self._matrices_from(row, -1)), row, *self._matrices_from(row, 1)]
        while series and _operators_of(self._label(series[0])).isdisjoint(_PRODUCTS):
            del series[0]  # a mask that was made first
        operators = {name for each in series for name in _operators_of(self._label(each))}
        is_module = softmax.op == _MODULE
        if row not in series or not operators <= (_MODULE_OPERATORS if is_module else _OPERATORS):
            return None
        uses_of = blocks.timeline.labels.operations.uses_of
        if any("unlike_attention" in uses_of(int(self._spans.site[at]), int(self._spans.size[at])) for at in series):
            return None
        # What outlives its step is kept by the job, which therefore reads it.
        if not blocks.is_brief[series].all() or (not is_module and self._may_be_of_a_parameter(softmax)):
            return None
        if (product := self._product_after(series[-1])) is None:
            return None
        lines, alike = self._lines[[*series, product]], self._like(softmax)
        if self._has_other_gradient(alike[blocks.is_backward[alike]], lines):
            return None
        rows = np.union1d(alike, self._means) if is_module else alike  # it also averages the weights over the heads
        is_spared = np.isin(self._lines[rows], lines) & (blocks.is_backward[rows] | blocks.is_forward_activation[rows])
        return _Attention(softmax, "dropout" in operators, rows[is_spared])

    def _rows_where(self, holds: Callable[[Label], bool]) -> Rows:
        return np.flatnonzero(np.array([holds(each) for each in self._labels], bool)[self._kinds])

    @functools.cached_property
    def _means(self) -> Rows:
        return self._rows_where(lambda label: _operators_of(label) == {"mean"})

    def _like(self, softmax: Label) -> Rows:
        """Return the spans that hold matrices like those. All layers of a model usually ask for the same."""
        if (shape := tuple(softmax.shape or ())) not in self._alike:
            self._alike[shape] = self._rows_where(lambda label: _is_like(label, softmax))
        return self._alike[shape]

    def _near(self, row: int, direction: int) -> Iterator[int]:
        """Yield the blocks that forward made next, or just before."""
        for other in range(row + direction, row + direction * (_MOST_BETWEEN + 2), direction):
            if not 0 <= other < len(self._spans) or self._blocks.is_backward[other]:
                return
            yield other

    def _overlap(self, row: int, other: int) -> bool:
        return bool(self._spans.start[max(row, other)] < self._spans.end[min(row, other)])

    def _matrices_from(self, row: int, direction: int) -> list[int]:
        """Return the series of matrices that follows this one, or leads to it. Any other product ends it."""
        found, first = [row], self._label(row)
        while True:
            for other in self._near(found[-1], direction):
                if _is_like(self._label(other), first) and self._overlap(other, found[-1]):
                    found.append(other)
                    break
                if self._is_product(other, found[-1]):
                    return found[1:]
            else:
                return found[1:]

    def _is_product(self, row: int, weights: int) -> bool:
        """Return whether a product made this block.

        A small block has no known operator. It counts if a product on its line made a gradient for these weights.
        """
        if operators := _operators_of(self._label(row)):
            return not operators.isdisjoint(_PRODUCTS)
        return (int(self._lines[row]), int(self._spans.size[weights])) in self._product_gradients

    @functools.cached_property
    def _product_gradients(self) -> set[tuple[int, int]]:
        """The lines and sizes of the gradients that products made."""
        rows = np.flatnonzero(self._blocks.is_backward & self._blocks.where(lambda it: _node_of(it) in _PRODUCT_NODES))
        rows = rows[distinct_rows(self._lines[rows], self._spans.size[rows])[1]]
        return set(zip(self._lines[rows].tolist(), self._spans.size[rows].tolist(), strict=True))

    def _product_after(self, weights: int) -> int | None:
        """Return the result of the product that takes these weights. It has a shorter row for each of theirs."""
        size, keys = int(self._spans.size[weights]), int((self._label(weights).shape or [1])[-1])
        for row in self._near(weights, 1):
            made = int(self._spans.size[row])
            has_their_rows = made < size and 2 * made % (size // keys) == 0  # autocast may halve an element's size
            if has_their_rows and self._overlap(row, weights) and self._is_product(row, weights):
                return row
        return None

    def _may_be_of_a_parameter(self, softmax: Label) -> bool:
        """Return whether the module has a matrix of its own that could have made them, as a router or a head has."""
        width = (softmax.shape or [0])[-1]
        return any(
            (each.role, each.model, each.module) == ("parameter", softmax.model, softmax.module)
            and len(each.shape or []) > 1
            and width in (each.shape or [])
            for each in self._labels
        )

    def _has_other_gradient(self, rows: Rows, own_lines: Rows) -> bool:
        """Return whether these gradients show an operator that works in place, or another use of the weights."""
        is_own = np.isin(self._lines[rows], own_lines)
        if any(_node_of(self._labels[each]) not in _NODES for each in np.unique(self._kinds[rows[is_own]]).tolist()):
            return True
        # The gradient of another use waits to be added to theirs. That of another attention has gone by then.
        starts, others = self._spans.start, rows[~is_own]
        return bool(
            (next_after(starts[rows[is_own]], starts[others], self._blocks.never) < self._spans.end[others]).any()
        )
