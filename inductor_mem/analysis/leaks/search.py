"""Searches each loop for owners whose memory grows, and tells leaks from growth that is by design."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from inductor_mem.analysis.keepers.kept import keeper_of_leak
from inductor_mem.analysis.keepers.kept_spans import KeptSpans, kept_spans
from inductor_mem.analysis.leaks.causes import Leak, by_cause
from inductor_mem.analysis.leaks.growth import (
    Blocks,
    Growth,
    clearings_in,
    find_growth,
    goes_with,
    is_refilled,
    later_half,
)
from inductor_mem.analysis.steps.loops import FEWEST_STEPS, Loop, MarkedLoop, origin_of
from inductor_mem.analysis.timeline.distinct import distinct_rows, kinds_of, labels_of
from inductor_mem.analysis.timeline.spans import Mask, Rows, Sizes, Spans, Timeline
from inductor_mem.recording.labels import Label
from inductor_mem.recording.tags import shared_start

_BOUNDED_ROLES = ("optimizer_state", "compile")  # these grow for a while by design

_FEW_GAINS = "it grew, but not often enough to tell a leak from warm-up. Record more steps."
_HAS_STOPPED = "it grew until late in the loop, and nothing has freed or replaced it since. Record more steps."
_FOLLOWS_INPUTS = "it grew along with the model's inputs, which got larger in each step."
_IS_A_GROWING_INPUT = (
    "it is the model's input, and got larger with each call, as a history does that is never trimmed. If it starts "
    "again for each request or epoch, record several."
)
_MAY_BE_A_CACHE = (
    "it grew with each call, as the cache of one generation does. Call inductor_mem.step() after each request."
)

_Owner = tuple[object, ...]
_OwnerOf = Callable[[Label], _Owner]


@dataclass(frozen=True, eq=False)
class _Finding:
    leak: Leak
    steadiness: float  # the share of the loop's steps in which it grew
    is_of_whole_loop: bool  # a stage's steps may have those of another stage between them
    starts: Rows  # the moments at which the leaked blocks were made
    births: Rows  # and their steps


def find_leaks(timeline: Timeline, loops: list[MarkedLoop]) -> tuple[list[Leak], list[Leak]]:
    """Return the leaks, and the suspects: growth of which the file cannot tell whether it would go on."""
    job = _Job(timeline, loops)
    best = dict.fromkeys(job.best_for_each(_Owners([label for each in job.searches for label in each.makers]).of))
    finding_of = {start: each for each in best for start in each.starts.tolist()}
    # One line may leak through one module after another, so that no single owner grows for long.
    for whole in job.best_for_each(_line_of):
        parts = best.keys() & map(finding_of.get, whole.starts.tolist())
        known = [each.starts for each in parts if each.leak.doubt is None or whole.leak.doubt is not None]
        is_unexplained = ~np.isin(whole.starts, np.concatenate([[], *known]))
        # A few steps' blocks that are freed in the end may be those of the requests that other threads are serving.
        fewest = max(FEWEST_STEPS - 1, whole.leak.loop.steps // 2 if whole.leak.is_cleared else 0)
        if whole.leak.blocks_per_step and len(np.unique(whole.births[is_unexplained])) >= fewest:
            for each in parts:
                del best[each]
            best[whole] = None
    if not best:
        return [], []
    kept = kept_spans(timeline)
    found = [_with_keeper(each, kept) for each in best]
    leaks = by_cause([each for each in found if each.doubt is None])
    return leaks, by_cause([each for each in found if each.doubt is not None])


def _with_keeper(finding: _Finding, kept: KeptSpans) -> Leak:
    if (keeper := keeper_of_leak(kept, finding.starts, piles_up=finding.leak.blocks_per_step > 0)) is None:
        return finding.leak
    return dataclasses.replace(finding.leak, kept_by=keeper.describe(), view_bytes=keeper.view_bytes)


def _line_of(label: Label) -> _Owner:
    return label.model, label.role, label.source, label.user_source, label.stack


class _Job:
    """The searches of all loops, and what they ask of the job as a whole."""

    def __init__(self, timeline: Timeline, loops: list[MarkedLoop]) -> None:
        self.timeline, self._loops = timeline, loops
        stretches = [(loop, marks) for loop in loops for marks in (loop.marks, *loop.stages)]
        self.searches = [_Search(self, loop, marks) for loop, marks in stretches if len(marks) >= FEWEST_STEPS - 1]

    def best_for_each(self, owner_of: _OwnerOf) -> list[_Finding]:
        findings: dict[_Owner, list[_Finding]] = defaultdict(list)
        buffers_in = functools.cache(lambda origin: self._search_of_all_pieces(origin).buffers(owner_of))
        for search in self.searches:
            for owner, finding in search.findings(owner_of):
                if owner not in buffers_in(origin_of(finding.leak.loop)):
                    findings[owner].append(finding)
        # A leak in each epoch's evaluation also shows in the training around it. It belongs where it is steadiest.
        return [_best_of(each) for each in findings.values()]

    def _search_of_all_pieces(self, origin: Loop) -> "_Search":
        pieces = [each for each in self._loops if origin_of(each.public()) == origin]
        if len(pieces) == 1:
            return next(each for each in self.searches if each.marks is pieces[0].marks)
        return _Search(self, pieces[0], np.unique(np.concatenate([each.marks for each in pieces])))

    def goes_on_after(self, moment: int) -> bool:
        """Return whether the job was still at work after this moment.

        What is freed only as the whole job is torn down may have been kept by the model.
        """
        return moment < len(self.timeline) and (bool(self.timeline.spans.start[-1] > moment) or self._ends_with_model)

    @functools.cached_property
    def _ends_with_model(self) -> bool:
        _, labels = kinds_of(self.timeline.spans.alive_at(len(self.timeline) - 1), self.timeline.labels)
        return any(each.role == "parameter" for each in labels)

    def makers_of(self, spans: Spans) -> tuple[Rows, list[Label]]:
        """Like kinds_of, but a place that makes inputs which are stored has one label for all its blocks.

        Otherwise the items of a replay buffer would be two piles: those that happen to have been drawn, and the rest.
        """
        owner = np.where(np.isin(spans.site, self._sites_of_stored_inputs), 0, spans.owner)
        return kinds_of(dataclasses.replace(spans, owner=owner), self.timeline.labels)

    @functools.cached_property
    def inputs(self) -> Spans:
        spans = self.timeline.spans
        claimed = np.flatnonzero(spans.owner)
        kinds, examples = distinct_rows(spans.owner[claimed])
        labels = labels_of(spans[claimed[examples]], self.timeline.labels)
        return spans[claimed[np.array([each.role == "input" for each in labels], bool)[kinds]]]

    @functools.cached_property
    def _sites_of_stored_inputs(self) -> Rows:
        inputs, is_stored = self.inputs, np.zeros(len(self.inputs), bool)
        for loop in self._loops:
            is_stored |= np.searchsorted(loop.marks, inputs.end) - np.searchsorted(loop.marks, inputs.start) > 1
        return np.setdiff1d(inputs.site[is_stored], [0])


def _rows_by_owner(owners: Rows, rows: Rows) -> Iterator[tuple[int, Rows]]:
    rows = rows[np.argsort(owners[rows], kind="stable")]
    for group in np.split(rows, np.flatnonzero(np.diff(owners[rows])) + 1) if len(rows) else ():
        yield int(owners[group[0]]), group


def _numbered(kinds: Rows, makers: list[Label], owner_of: _OwnerOf) -> tuple[Rows, list[_Owner]]:
    """Return each span's place in a list of owners."""
    numbers: dict[_Owner, int] = {}
    return np.array([numbers.setdefault(owner_of(each), len(numbers)) for each in makers], np.intp)[kinds], [*numbers]


def _best_of(findings: list[_Finding]) -> _Finding:
    """Return the best finding. If its loop is in pieces, give it their mean rate.

    For example, an evaluation within a training and the one after it are pieces of one loop.
    """
    best = max(findings, key=_strength)

    def origin(finding: _Finding) -> object:
        return _strength(finding)[:3], origin_of(finding.leak.loop)

    pieces = [each.leak for each in findings if origin(each) == origin(best)] if best.is_of_whole_loop else [best.leak]
    weights = [each.loop.steps for each in pieces]
    leak = dataclasses.replace(
        max(pieces, key=lambda each: each.held_bytes),
        bytes_per_step=round(np.average([each.bytes_per_step for each in pieces], weights=weights)),
        blocks_per_step=float(np.average([each.blocks_per_step for each in pieces], weights=weights)),
        steps=sum(each.steps for each in pieces),
    )
    starts, births = (
        np.concatenate([each.starts for each in findings]),
        np.concatenate([each.births for each in findings]),
    )
    return dataclasses.replace(best, leak=leak, starts=starts, births=births)


def _strength(finding: _Finding) -> tuple[object, ...]:
    leak, steadiness = finding.leak, finding.steadiness > 0.5 or finding.steadiness
    return leak.doubt is None, steadiness, finding.is_of_whole_loop, leak.bytes_per_step


class _Owners:
    """An owner is a module, role, op and line, or a stack.

    A module that runs now compiled and now eagerly, past the recompile limit say, has other ops and lines each way. So
    those are left out for it.
    """

    def __init__(self, labels: list[Label]) -> None:
        in_modules = [each for each in labels if each.module is not None]
        compiled = {self._coarse(each) for each in in_modules if each.compile_context is not None}
        self._run_both_ways = compiled & {self._coarse(each) for each in in_modules if each.compile_context is None}

    def of(self, label: Label) -> _Owner:
        if (coarse := self._coarse(label)) in self._run_both_ways:
            return coarse
        return *coarse, label.op, label.source, label.user_source, label.stack

    @staticmethod
    def _coarse(label: Label) -> _Owner:
        return label.model, label.module, label.role


class _Search:
    """The search of one loop, or of one of its stages."""

    def __init__(self, job: _Job, loop: MarkedLoop, marks: Rows) -> None:
        self._job, self._timeline, self._loop, self.marks = job, job.timeline, loop, marks
        self._steps = len(marks) - 1
        spans = job.timeline.spans
        begun = int(np.searchsorted(spans.start, marks[-1], side="right"))
        near = np.flatnonzero(spans.end[:begun] > marks[0])
        born = np.searchsorted(marks, spans.start[near])
        is_seen = spans.end[near] > marks[born]
        self._spans = spans[near[is_seen]]
        self._blocks = Blocks(born[is_seen], np.searchsorted(marks, self._spans.end), self._spans.size, self._steps)
        self._kinds, self._labels = kinds_of(self._spans, job.timeline.labels)
        self._maker_numbers, self.makers = job.makers_of(self._spans)
        self._later: dict[tuple[_OwnerOf, int], dict[_Owner, Spans]] = {}

    def findings(self, owner_of: _OwnerOf) -> Iterator[tuple[_Owner, _Finding]]:
        self._owner_of = owner_of
        for owner, rows in self._candidates(owner_of):
            kinds, counts = np.unique(self._kinds[rows], return_counts=True)
            label = self._labels[kinds[counts.argmax()]]
            if (growth := find_growth(self._blocks[rows], is_one_place=bool(label.source or label.stack))) is None:
                continue
            is_suspect, doubt = self._judge(owner, label, rows, growth)
            if is_suspect:
                yield owner, self._finding(owner, rows, growth, doubt)

    def buffers(self, owner_of: _OwnerOf) -> set[_Owner]:
        return {owner for owner, rows in self._candidates(owner_of) if is_refilled(self._blocks[rows])}

    def _with_role(self, *roles: str) -> Mask:
        return np.array([each.role in roles for each in self._labels], bool)[self._kinds]

    def _candidates(self, owner_of: _OwnerOf) -> Iterator[tuple[_Owner, Rows]]:
        """Yield the owners that keep new blocks for more than a step, or whose sizes change. Most do neither."""
        (numbers, owners), blocks = _numbered(self._maker_numbers, self.makers, owner_of), self._blocks
        may_leak = ~self._with_role(*_BOUNDED_ROLES)
        is_new = may_leak & (blocks.born > 0)
        one_size = np.zeros(len(owners), np.int64)
        one_size[numbers[is_new]] = blocks.size[is_new]
        is_telling = is_new & ((blocks.died - blocks.born > 1) | (blocks.size != one_size[numbers]))
        is_candidate = np.bincount(numbers[is_telling], minlength=len(owners)) > 0
        for number, rows in _rows_by_owner(numbers, np.flatnonzero(is_candidate[numbers] & may_leak)):
            yield owners[number], rows

    def _judge(self, owner: _Owner, label: Label, rows: Rows, growth: Growth) -> tuple[bool, str | None]:
        """Return whether the growth is worth reporting, and if it may be no leak, why."""
        blocks = self._blocks[rows]
        doubt = None if growth.is_certain else _HAS_STOPPED if growth.has_stopped else _FEW_GAINS
        if self.marks is not self._loop.marks and len(self._spans_after(owner, int(self._loop.marks[-1]))):
            return False, None  # a queue that was still filling when this stage ended
        if growth.blocks_per_step:
            return growth.is_cleared or not self._takes_the_place_of_others(blocks), doubt
        if self._loop.is_of_calls and (label.role in ("input", "output") or label.module is not None):
            # Where each token is a step, a generation's cache and its text grow by design, until the generation ends.
            is_carried = label.role in ("input", "output")
            if not is_carried or growth.is_cleared or len(clearings_in(blocks.at_each_mark(blocks.size))):
                return False, None
            freed_at = int(self._spans_after(owner, self._last_step_limit).end.max(initial=self.marks[-1]))
            has_ended = self._job.goes_on_after(freed_at)
            if label.role == "input":
                return not (has_ended and self._growth_of_outputs > self._later_growth(blocks)), _IS_A_GROWING_INPUT
            if freed_at < len(self._timeline):
                return not has_ended, _MAY_BE_A_CACHE
        if self._gives_all_back(rows):
            return False, None
        if self._follows_inputs(blocks):
            return not growth.is_cleared, _FOLLOWS_INPUTS
        return True, doubt

    def _gives_all_back(self, rows: Rows) -> bool:
        """Return whether each step's blocks, the last one's too, are freed before any of the next step's are made."""
        firsts = np.flatnonzero(np.diff(self._blocks.born[rows])) + 1
        freed_at = np.maximum.accumulate(self._spans.end[rows])
        is_apart = (freed_at[firsts - 1] <= self._spans.start[rows[firsts]]).all()
        return bool(is_apart) and self._job.goes_on_after(int(freed_at[-1]))

    def _takes_the_place_of_others(self, blocks: Blocks) -> bool:
        """Return whether an old block of the same size goes as each new one comes, as in a queue that began full."""
        new, own_losses = blocks[(blocks.born > later_half(self._steps)) & blocks.stays], self._losses_of(blocks)
        gains = Counter(zip(new.born.tolist(), new.size.tolist(), strict=True))
        swapped = sum(key[1] * min(count, self._all_losses[key] - own_losses[key]) for key, count in gains.items())
        return bool(2 * swapped > new.size.sum())

    def _losses_of(self, blocks: Blocks) -> Counter[tuple[int, int]]:
        lost = blocks[(blocks.born == 0) & (blocks.died > later_half(self._steps)) & ~blocks.stays]
        return Counter(zip(lost.died.tolist(), lost.size.tolist(), strict=True))

    @functools.cached_property
    def _all_losses(self) -> Counter[tuple[int, int]]:
        return self._losses_of(self._blocks)

    def _later_growth(self, blocks: Blocks) -> int:
        levels = blocks.at_each_mark(blocks.size)
        return int(levels[-1] - levels[later_half(self._steps)])

    @functools.cached_property
    def _growth_of_outputs(self) -> int:
        """Return the growth of the outputs that last from call to call.

        A generation's cache grows by more than the mask beside it.
        """
        return self._later_growth(self._blocks[self._with_role("output")])

    def _follows_inputs(self, blocks: Blocks) -> bool:
        """Return whether the block's size goes with that of a growing input, as with sorted batches."""
        largest, sizes = self._largest_inputs, blocks.new_bytes()
        for lag in (0, 1):  # at the start of a call, the latest result is that of the input before
            given, made = largest[: len(largest) - lag], sizes[lag:]
            is_known = (given > 0) & (made > 0)
            if goes_with(made[is_known], given[is_known]):
                return True
        return False

    @functools.cached_property
    def _largest_inputs(self) -> Sizes:
        inputs = self._job.inputs
        inputs = inputs[(self.marks[0] < inputs.start) & (inputs.start <= self.marks[-1])]
        largest = np.zeros(self._steps + 1, np.int64)
        np.maximum.at(largest, np.searchsorted(self.marks, inputs.start), inputs.size)
        return largest

    def _spans_after(self, owner: _Owner, limit: int) -> Spans:
        """Return the owner's spans that start after the last mark, and no later than the limit."""
        if (by_owner := self._later.get((self._owner_of, limit))) is None:
            spans = self._timeline.spans
            spans = spans[np.arange(*np.searchsorted(spans.start, [self.marks[-1], limit], side="right"))]
            numbers, owners = _numbered(*self._job.makers_of(spans), self._owner_of)
            by_owner = {owners[each]: spans[rows] for each, rows in _rows_by_owner(numbers, np.arange(len(spans)))}
            self._later[self._owner_of, limit] = by_owner
        return by_owner.get(owner) or self._spans[np.arange(0)]

    @functools.cached_property
    def _last_step_limit(self) -> int:
        return int(self.marks[-1]) + 2 * self._loop.longest_step()

    def _finding(self, owner: _Owner, rows: Rows, growth: Growth, doubt: str | None) -> _Finding:
        blocks, spans = self._blocks[rows], self._spans[rows]
        is_shown: Mask = blocks.born > min(1, blocks.born.max() - 1)
        if not growth.is_cleared and (is_shown & blocks.stays).any():
            is_shown &= blocks.stays
        settled = blocks.settled_by() if growth.blocks_per_step and not growth.is_cleared else self._steps
        is_shown &= blocks.born <= settled
        held, rate = growth.held_bytes, max(round(growth.bytes_per_step), 1)
        if self._loop.is_of_calls and growth.blocks_per_step and not growth.is_cleared:
            # The last call comes after the last mark. What it adds to the pile stays for as long as the rest.
            added = self._spans_after(owner, self._last_step_limit)
            freed_at = spans.end[is_shown].min()
            last = int(added.size[(added.start < freed_at) & (added.end >= freed_at - 4 * len(added))].sum())
            held += last if settled == self._steps else min(last, rate)  # the rest only replaces older blocks
        loop = dataclasses.replace(self._loop, marks=self.marks).public()
        label = _common_label(spans[is_shown], self._timeline)
        is_freed_later = bool(growth.blocks_per_step) and self._job.goes_on_after(int(spans.end[is_shown].max()))
        is_cleared = growth.is_cleared or is_freed_later
        leak = Leak(rate, growth.blocks_per_step, held, growth.steps, label, loop, is_cleared, doubt=doubt)
        is_whole = self.marks is self._loop.marks
        return _Finding(leak, growth.gains / self._steps, is_whole, spans.start[is_shown], blocks.born[is_shown])


def _common_label(held: Spans, timeline: Timeline) -> Label:
    first, largest, last = labels_of(held[np.array([0, np.argmax(held.size), len(held) - 1])], timeline.labels)
    shared = shared_start((each.user_metadata or "" for each in (first, largest, last)), "/")
    _, labels = kinds_of(held, timeline.labels)
    module = largest.module and shared_start((each.module or "" for each in labels), ".")
    op = largest.op if all(each.op == largest.op for each in labels) else None
    return dataclasses.replace(largest, module=module, op=op, user_metadata=shared or None)
