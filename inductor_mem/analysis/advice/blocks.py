"""The facts about a run's blocks that several kinds of advice need."""

import functools
from collections.abc import Callable, Hashable
from typing import TypeVar

import numpy as np

from inductor_mem.analysis.timeline.distinct import kinds_of, labels_of
from inductor_mem.analysis.timeline.phases import is_from_backward, is_of_optimizer
from inductor_mem.analysis.timeline.spans import Mask, Rows, Timeline
from inductor_mem.analysis.views import View
from inductor_mem.recording.labels import Label, LabelIds
from inductor_mem.recording.schema import Action

_Key = TypeVar("_Key", bound=Hashable)


def next_after(moments: Rows, after: Rows, never: int, skipping: int = 0) -> Rows:
    """For each of `after`, return the first of the sorted `moments` that is later, or `never`."""
    places = np.searchsorted(moments, after, side="right") + skipping
    return np.append(moments, [never])[np.minimum(places, len(moments))]


class Blocks:
    """A span is known by its row in `spans`, and a mask has one entry for each."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.timeline: Timeline = view.whole
        self.spans = view.whole.spans
        self.never = len(view.whole)  # the end of a span that stays
        self._kinds, self._labels = kinds_of(self.spans, view.whole.labels)

    def where(self, holds: Callable[[Label], object]) -> Mask:
        found: Mask = np.array([bool(holds(label)) for label in self._labels], bool)[self._kinds]
        return found

    def with_role(self, *roles: str) -> Mask:
        return self.where(lambda label: label.role in roles)

    def numbered(self, key_of: Callable[[Label], _Key | None]) -> tuple[Rows, list[_Key]]:
        """Return each span's place in a list of keys, or -1 if its key is None, and that list."""
        places: dict[_Key, int] = {}
        numbers = [
            -1 if (key := key_of(each)) is None else places.setdefault(key, len(places)) for each in self._labels
        ]
        return np.array(numbers, np.int32)[self._kinds], list(places)

    def labels(self, rows: Rows) -> list[Label]:
        return labels_of(self.spans[rows], self.timeline.labels)

    def largest(self, rows: Rows) -> Label:
        return self.labels(rows[[self.spans.size[rows].argmax()]])[0]

    def bytes_of(self, rows: Rows) -> int:
        return int(self.spans.size[rows].sum())

    def alive(self, rows: Rows, moment: int) -> Rows:
        return np.extract((self.spans.start[rows] <= moment) & (moment < self.spans.end[rows]), rows)

    @functools.cached_property
    def was_seen_made(self) -> Mask:
        found: Mask = self.spans.action != Action.EXISTING_BLOCK
        return found

    @functools.cached_property
    def varies_in_size(self) -> Mask:
        """For each span, whether its label is shared with blocks of other sizes, as under dynamic shapes."""
        one_size, varies = np.zeros(len(self._labels), np.int64), np.zeros(len(self._labels), bool)
        one_size[self._kinds] = self.spans.size
        varies[self._kinds[one_size[self._kinds] != self.spans.size]] = True
        found: Mask = varies[self._kinds]
        return found

    @functools.cached_property
    def is_backward(self) -> Mask:
        return self.where(is_from_backward) & self.was_seen_made

    @functools.cached_property
    def backward_moments(self) -> Rows:
        return self.spans.start[self.is_backward]

    @functools.cached_property
    def is_forward_activation(self) -> Mask:
        return self.with_role("saved_activation", "temporary", "output") & self.was_seen_made & ~self.is_backward

    @functools.cached_property
    def is_saved(self) -> Mask:
        """For each span, whether a forward pass saved it for backward."""
        return self.with_role("saved_activation") & self.was_seen_made & ~self.is_backward

    @functools.cached_property
    def is_recomputed(self) -> Mask:
        """For each span, whether forward code saved it during a backward pass, as it does under any checkpoint."""
        found, rows = np.zeros(len(self.spans), bool), np.flatnonzero(self.is_saved)
        if len(self.call_marks):
            calls, passes = (np.append([-1], each) for each in (self.call_marks, self.backward_moments))
            starts = self.spans.start[rows]
            found[rows] = passes[np.searchsorted(passes, starts) - 1] > calls[np.searchsorted(calls, starts) - 1]
        return found

    @functools.cached_property
    def is_brief(self) -> Mask:
        """For each span, whether it lasts less than two steps."""
        found = np.ones(len(self.spans), bool)
        for loop in self.view.steps.loops:
            found &= next_after(loop.marks, self.spans.start, self.never, skipping=1) >= self.spans.end
        return found

    @functools.cached_property
    def meets_backward(self) -> Mask:
        """For each span, whether it was saved, and backward then freed it or ran through its model while it lived."""
        models, names = self.numbered(lambda label: label.model)
        found = np.zeros(len(self.spans), bool)
        for model in range(-1, len(names)):
            rows = np.flatnonzero(self.is_saved & (models == model))
            moments = self.backward_moments if model < 0 else self.spans.start[self.is_backward & (models == model)]
            found[rows] = next_after(moments, self.spans.start[rows], self.never + 1) <= self.spans.end[rows]
        # A loss saves the model's result, and is done with it before backward reaches the model.
        rows = np.flatnonzero(self.is_saved & ~found)
        following, is_backward = (
            np.searchsorted(self.spans.start, self.spans.end[rows]),
            np.append(self.is_backward, False),
        )
        found[rows] = is_backward[following - 1] & is_backward[following]
        return found

    @functools.cached_property
    def call_marks(self) -> Rows:
        """The moments at which an outermost call of a model, or of a compiled function, began.

        Only recordings mark those. In other histories, a call is taken to begin with a model's first allocation after
        each backward pass.
        """
        if len(self._marked_calls):
            return self._marked_calls
        is_forward = self.where(lambda label: label.model and label.role in ("temporary", "saved_activation", "output"))
        is_forward &= self.was_seen_made & ~self.is_backward & ~self.where(is_of_optimizer)
        return self.first_after_each_backward(self.spans.start[is_forward]) - 1

    @functools.cached_property
    def _marked_calls(self) -> Rows:
        return self.timeline.rows_with(Action.MODEL_CALL, Action.FUNCTION_CALL)

    def first_after_each_backward(self, moments: Rows) -> Rows:
        """Return the first of these moments, and each that is the first since backward last allocated."""
        return moments[np.flatnonzero(np.diff(np.searchsorted(self.backward_moments, moments), prepend=-1))]

    def sites_of_calls(self, rows: Rows) -> Rows:
        """Return the site of the outermost call in which each span began, or 0."""
        sites = np.append([0], self.timeline.log.events["site"][self._marked_calls])
        found: Rows = sites[np.searchsorted(self._marked_calls, self.spans.start[rows])]
        return found

    def line_of_call(self, row: int) -> str | None:
        label = self.timeline.labels.describe(LabelIds(int(self.sites_of_calls(np.array([row]))[0])), 0)
        return label.user_source or label.source

    def next_of_its_kind(self, rows: Rows) -> Rows:
        """Return the moment at which the same place next makes a block, for each of these spans."""
        is_wanted = np.zeros(len(self._labels), bool)
        is_wanted[self._kinds[rows]] = True
        return self.next_in_group(rows, np.flatnonzero(is_wanted[self._kinds]), self._kinds)

    def freed_with(self, rows: Rows, candidates: Rows) -> Rows:
        """Return the candidates that went when one of these spans did, with no allocation between."""
        bursts, wanted = (np.searchsorted(self.spans.start, self.spans.end[each]) for each in (candidates, rows))
        return np.extract(np.isin(bursts, wanted), candidates)

    def next_in_group(self, rows: Rows, candidates: Rows, groups: Rows) -> Rows:
        """For each of `rows`, return the next start of one of the `candidates` that is in the same group."""
        width = self.never + 1
        keys = np.sort(groups[candidates].astype(np.int64) * width + self.spans.start[candidates])
        firsts = groups[rows].astype(np.int64) * width
        found = next_after(keys, firsts + self.spans.start[rows], np.iinfo(np.int64).max // 2) - firsts
        return np.minimum(found, self.never)

    def ends_of_rounds(self, rows: Rows) -> Rows:
        """Return for each span the end of the step that made it, or the start of the first call after its backward."""
        starts, never = self.spans.start[rows], self.never
        steps = self.timeline.rows_with(Action.STEP, Action.USER_STEP)
        used = np.where(self.meets_backward[rows], next_after(self.backward_moments, starts, never), starts)
        is_input: Mask = self.with_role("input", "user_tensor")[rows]  # made before the call that reads it
        used = np.where(is_input, next_after(self.call_marks, starts, never), used)
        return np.minimum(next_after(steps, starts, never), next_after(self.call_marks, used, never))

    def ends_if_not_saved(self, rows: Rows) -> Rows:
        """Return when each of these activations would be freed if nothing saved it.

        The recording does not say which ops read a block. A layer of a Sequential is read by the next layer alone, so
        it goes once that layer has made its last block of a comparable size. Any other is given until the second such
        block.
        """
        is_in_sequence = self.where(lambda label: (label.module or "").rpartition(".")[2].isdigit())[rows]
        starts, classes = self.spans.start[rows], np.frexp(self.spans.size[rows])[1]
        ends, comparable = np.empty(len(rows), np.int64), np.arange(len(self.spans))
        for size_class in np.unique(classes).tolist():
            comparable = comparable[self.spans.size[comparable] >= 2**size_class // 8]
            chosen, moments = np.flatnonzero(classes == size_class), self.spans.start[comparable]
            first, second = (next_after(moments, starts[chosen], self.never, skipping) for skipping in (0, 1))
            following = np.minimum(np.searchsorted(moments, starts[chosen], side="right"), len(moments) - 1)
            for layer in self._layers_by_depth:
                made_in = layer[comparable]
                lasts = np.flatnonzero(np.diff(made_in, append=-2))
                is_input = (made_in[following] >= 0) & (made_in[following] != layer[rows[chosen]])
                first = np.where(is_input, np.maximum(first, moments[lasts[np.searchsorted(lasts, following)]]), first)
            ends[chosen] = np.where(is_in_sequence[chosen], first, second) + 1
        return np.minimum(ends, self.spans.end[rows])

    @functools.cached_property
    def _layers_by_depth(self) -> list[Rows]:
        """For each depth of modules, number the layer in whose children's forward each span was made, or give -1."""

        def layer_of(label: Label, depth: int) -> tuple[str | None, str] | None:
            path = label.module_path()
            is_layer = depth < len(path) - 1 and path[depth].rpartition(".")[2].isdigit()
            return (label.model, path[depth]) if is_layer and not is_from_backward(label) else None

        depths = range(max(len(each.module_path()) for each in self._labels) - 1)
        numbered = (self.numbered(functools.partial(layer_of, depth=depth)) for depth in depths)
        return [numbers for numbers, names in numbered if names]
