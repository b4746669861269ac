"""Advice to freeze the parameters that get gradients, and are in no optimizer."""

from collections.abc import Iterator

import numpy as np

from inductor_mem._sizes import format_size
from inductor_mem.analysis.advice.blocks import Blocks, next_after
from inductor_mem.analysis.advice.replay import Proposal, Replay
from inductor_mem.analysis.timeline.owners import any_layer
from inductor_mem.analysis.timeline.spans import Mask, Rows
from inductor_mem.recording.reasons import listed
from inductor_mem.recording.schema import Action


def propose(replay: Replay) -> Iterator[Proposal]:
    blocks, spans = replay.blocks, replay.blocks.spans
    labels = blocks.timeline.labels
    # An optimizer with parameters of its own, such as master weights, may get its gradients from any module's.
    is_copy = blocks.where(lambda label: label.role == "parameter" and label.tensor is None) & blocks.was_seen_made
    if (
        is_copy.any()
        or not len(blocks.timeline.rows_with(Action.STEP))
        or not (owners := labels.unoptimized_gradients())
    ):
        return
    numbers, names = blocks.numbered(lambda label: None if label.module is None else (label.model, label.module))
    # A model that no backward pass of this run has reached may only be left over from earlier work.
    is_gradient = blocks.with_role("gradient") & np.isin(numbers, numbers[blocks.is_backward & (numbers >= 0)])
    is_unread = is_gradient & np.isin(spans.owner, owners)
    # If no gradient at all is read, the recording is too old to say, or the optimizer works in a way of its own.
    is_read = is_gradient & ~is_unread & (spans.owner != 0) & blocks.where(lambda label: label.tensor)
    if not len(at_peak := replay.at_peak(is_unread)) or not is_read.any():
        return
    is_trained = np.isin(numbers, numbers[is_gradient & ~is_unread])
    is_frozen = np.isin(numbers, numbers[is_unread]) & ~is_trained
    # Each later gradient is made apart, and then added to the first.
    keys = spans.size * len(names) + numbers
    is_addend = blocks.is_backward & blocks.with_role("temporary") & np.isin(keys, keys[is_unread])
    for_weights = _saved_for_weights(blocks, numbers, is_frozen, is_trained)
    inputs = np.union1d(for_weights, _saved_too_early(blocks, numbers, is_trained))
    largest = blocks.labels(at_peak[np.argsort(-spans.size[at_peak], kind="stable")])
    names_shown = dict.fromkeys(any_layer(each.module or "") for each in largest if each.model == largest[0].model)
    owner = " in ".join(filter(None, (listed([each for each in names_shown if each.strip("*.")]), largest[0].model)))
    of_model = np.flatnonzero(
        blocks.is_forward_activation & blocks.where(lambda label: label.model == largest[0].model)
    )
    if len(of_model) and (line := blocks.line_of_call(of_model[-1])):
        owner += f" (called at {line})"
    ends = blocks.ends_if_not_saved(inputs)
    explanation = (
        f"{format_size(blocks.bytes_of(at_peak))} of the peak is gradients that no optimizer reads, "
        f"such as those of {owner}."
    )
    if len(saved := replay.overdue_at_peak(inputs, ends)):
        explanation += f" Another {format_size(blocks.bytes_of(saved))} is activations that are saved to compute them."
    yield Proposal(
        "freeze",
        [replay.without(np.flatnonzero(is_unread | is_addend)), replay.freed_at(inputs, ends)],
        explanation,
        "Unless the job reads the gradients, call requires_grad_(False) on the parameters that no optimizer has.",
    )


def _saved_too_early(blocks: Blocks, modules: Rows, is_trained: Mask) -> Rows:
    """Return what a forward pass saves before it reaches a trained module, as a backbone or a teacher does."""
    spans, is_reached = blocks.spans, is_trained & blocks.is_forward_activation
    # Other code uses that module, and we cannot tell when.
    if len(np.setdiff1d(modules[is_trained], modules[is_reached])):
        return np.empty(0, np.intp)
    rows = np.flatnonzero(blocks.is_saved & ~blocks.is_recomputed)
    reached = next_after(spans.start[is_reached], spans.start[rows] - 1, blocks.never)
    passes = np.searchsorted(blocks.backward_moments, spans.start[rows])
    firsts = np.append(blocks.first_after_each_backward(spans.start[is_reached]), [blocks.never])
    is_early = np.isin(reached, firsts) & (np.searchsorted(blocks.backward_moments, reached) == passes)
    # The last of them may be what the trained module takes, and saves too.
    is_last = np.append(spans.start[rows[1:]], [blocks.never]) >= reached
    return np.extract(is_early & ~is_last, rows)


def _saved_for_weights(blocks: Blocks, modules: Rows, is_frozen: Mask, is_trained: Mask) -> Rows:
    """Return the activations that are saved only for the gradient of a matrix that would be frozen.

    Such a one is freed as soon as that module's backward has run, and no trained matrix takes inputs of its width.
    """
    spans = blocks.spans
    is_matrix = blocks.where(lambda label: label.role == "parameter" and len(label.shape or ()) > 1)
    widths = {(each.shape or [0])[-1] for each in blocks.labels(np.flatnonzero(is_matrix & is_trained))}
    rows = np.flatnonzero(blocks.meets_backward & blocks.where(lambda label: (label.shape or [0])[-1] not in widths))
    latest = np.searchsorted(spans.start, spans.end[rows]) - 1
    return np.extract((blocks.is_backward & is_frozen & np.isin(modules, modules[is_matrix]))[latest], rows)
