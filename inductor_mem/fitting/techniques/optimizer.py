"""Two settings for a job whose peak is its optimizer's: a step in pieces, and state that waits on the host."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from inductor_mem._sizes import format_size
from inductor_mem.analysis.advice.blocks import Blocks
from inductor_mem.analysis.timeline.extents import Extents, levels_of
from inductor_mem.analysis.timeline.phases import is_of_optimizer
from inductor_mem.analysis.timeline.spans import Mask
from inductor_mem.fitting.facts import PROBED_PASSES, ModuleFacts, Use, Value
from inductor_mem.fitting.survey import HOST_COPY_COST, Survey
from inductor_mem.fitting.techniques.base import NOTHING, LeftOut, Observer, Proposal, Setting
from inductor_mem.recording.schema import Action

SLOTS = 3  # on the GPU: one piece arrives, one is updated and one leaves

_SIZES_PROPOSED = 24
_UPDATE_COST = 14  # for each byte of the parameters, as measured for clipping and a fused Adam
_PIECE_COST_ON_GPU = 3e8  # about 0.1 ms of Python and launches
_PIECE_COST_ON_CPU = 1e6
_DUPLEX_COST = 1.6  # Copying both ways at once takes this many times as long as one way.
_WORTH_A_REASON = 0.05  # of the peak
_CLAIM = frozenset({"the optimizer's temporaries"})  # moving the state steps in pieces too


@dataclass(frozen=True)
class OptimizerFacts:
    name: str
    refusal: str | None  # why it is not stepped in pieces, as the end of "..., since"
    host_refusal: str | None  # why its state cannot move to the host, even if it is stepped in pieces
    is_foreach: bool
    declares_capture: bool  # it has the option `capturable`
    pieces: int
    piece_share: float  # of the largest group, which is what a foreach step takes at once
    movable_bytes: list[int]  # of each parameter's state, as it would be pinned
    piece_state_bytes: int
    trained_bytes: int


def chosen_within(sizes: list[int], room: int) -> list[int]:
    """Return the places of those that move. The largest go first, since a few long copies are the quickest."""
    chosen = []
    for place in sorted(range(len(sizes)), key=lambda each: -sizes[each]):
        if 0 < sizes[place] <= room:
            chosen.append(place)
            room -= sizes[place]
    return chosen


class StepInPieces(Setting):
    key = "step_in_pieces"

    def describe(self, value: Value) -> str:
        return "step the optimizer in pieces"

    def apply(self, value: Value) -> None:
        from inductor_mem.fitting.mechanisms.optimizer_steps import turn_on

        turn_on()

    def observer(self) -> Observer:
        from inductor_mem.fitting.mechanisms.optimizer_facts import OptimizerObserver

        return OptimizerObserver()

    def propose(self, survey: Survey) -> Iterator[Proposal | LeftOut]:
        optimizers = _optimizers_in(survey.facts)
        for each in optimizers:
            if each.refusal and _is_much(survey, _temporaries_of(survey, each)):
                yield LeftOut(None, f"{each.name} is not stepped in pieces, since {each.refusal}.")
        if {self.key, OptimizerStateOnHost.key} & {each.key for each in survey.applied}:
            # The recording does not show what it would take to do without.
            yield from (Proposal(use, NOTHING, 0, claims=_CLAIM) for use in self.leanest(survey.facts, False, 0))
        elif survey.is_worth_proposing(freed := _freed_temporaries(survey, optimizers)):
            yield Proposal(Use(self.key), freed, _cost_of(survey, optimizers, 0), claims=_CLAIM)

    def leanest(self, facts: list[ModuleFacts], is_gpu: bool, host_budget: int) -> list[Use]:
        return [Use(self.key)] if any(map(_gains_from_pieces, _optimizers_in(facts))) else []

    def cost_outside_modules(self, blocks: Blocks, facts: list[ModuleFacts]) -> float:
        optimizers = _optimizers_in(facts)
        return _UPDATE_COST * sum(each.trained_bytes for each in optimizers) * _updates_in_probe(blocks, optimizers)


class OptimizerStateOnHost(Setting):
    key, is_costly, can_be_undone = "optimizer_state_on_host", True, True

    def describe(self, value: Value) -> str:
        return f"keep {format_size(int(value))} of the optimizer's state on the host"

    def check(self, value: object) -> None:
        if type(value) is not int or value <= 0:
            raise ValueError(f"{self.key} must be a number of bytes above 0, without quotes, not {value!r}")

    def apply(self, value: Value) -> None:
        from inductor_mem.fitting.mechanisms.optimizer_steps import turn_on

        turn_on(host_bytes=int(value))

    def propose(self, survey: Survey) -> Iterator[Proposal | LeftOut]:
        is_state, optimizers = survey.blocks.with_role("optimizer_state"), _optimizers_in(survey.facts)
        applied = {int(each.value) for each in survey.applied if each.key == self.key}
        if not survey.is_gpu or not (applied or _is_much(survey, is_state)):
            return
        has_graphs = bool(survey.blocks.spans.pool.any())
        for each in optimizers:
            if refusal := each.refusal or each.host_refusal:
                yield LeftOut(None, f"The state of {each.name} stays on the GPU, since {refusal}.")
            elif has_graphs and each.movable_bytes and not each.declares_capture:
                yield LeftOut(None, f"The state of {each.name} stays on the GPU, since a CUDA graph may have its step.")
                return  # the setting holds for all optimizers
        whole = sum(sum(each.movable_bytes) for each in optimizers)
        if whole > survey.host_budget:
            sizes = f"{format_size(survey.host_budget)} of the optimizer's {format_size(whole)} of state"
            yield LeftOut(None, f"--host-budget lets at most {sizes} wait on the host.")
        most, temporaries = min(whole, survey.host_budget), _freed_temporaries(survey, optimizers)
        rooms = (most * step // _SIZES_PROPOSED for step in range(1, _SIZES_PROPOSED + 1))
        steps = survey.blocks.timeline.rows_with(Action.STEP)
        first = survey.blocks.spans.start[is_state & survey.blocks.was_seen_made][:1]
        for moved in sorted({*applied, *(_moved_within(optimizers, room) for room in rooms)} - {0}):
            if applied:  # the recording lacks that state, which would be there from the first step on
                state = Extents(first, np.full_like(first, survey.blocks.never), np.full(len(first), moved))
            else:
                state = _scaled(survey, is_state, min(moved / _most_of(survey, is_state), 1))
            # Each step has the slots, and the first also has the state that it makes for one piece.
            slots = min((SLOTS + 1) * max(each.piece_state_bytes for each in optimizers), 2 * moved)
            freed = _joined([state, temporaries, Extents(steps, steps + 1, np.full(len(steps), -slots))])
            cost = _cost_of(survey, optimizers, moved)
            yield Proposal(Use(self.key, value=moved), freed, cost, host_bytes=moved, claims=_CLAIM)

    def leanest(self, facts: list[ModuleFacts], is_gpu: bool, host_budget: int) -> list[Use]:
        moved = _moved_within(_optimizers_in(facts), host_budget)
        return [Use(self.key, value=moved)] if is_gpu and moved else []

    def host_bytes_of(self, use: Use, facts: list[ModuleFacts]) -> int:
        return int(use.value)


def _optimizers_in(facts: list[ModuleFacts]) -> list[OptimizerFacts]:
    """Return the optimizers that the probe saw, in the order of their first steps."""
    found = next((each.findings[StepInPieces.key] for each in facts if StepInPieces.key in each.findings), {})
    return [OptimizerFacts(**each) for each in found.get("optimizers", ())]


def _gains_from_pieces(optimizer: OptimizerFacts) -> bool:
    return optimizer.is_foreach and optimizer.refusal is None and optimizer.piece_share < 1


def _moved_within(optimizers: list[OptimizerFacts], room: int) -> int:
    moved = 0
    for each in optimizers:
        moved += sum(each.movable_bytes[place] for place in chosen_within(each.movable_bytes, room - moved))
    return moved


def _temporaries_of(survey: Survey, optimizer: OptimizerFacts) -> Mask:
    return survey.blocks.where(lambda label: is_of_optimizer(label) and label.op == f"{optimizer.name}.step")


def _freed_temporaries(survey: Survey, optimizers: list[OptimizerFacts]) -> Extents:
    """Return the temporaries that stepping in pieces would free.

    A label tells only an optimizer's class, so each class gets the least gain of its optimizers.
    """
    least = {each.name: each for each in sorted(filter(_gains_from_pieces, optimizers), key=lambda it: it.piece_share)}
    return _joined(_scaled(survey, _temporaries_of(survey, each), 1 - each.piece_share) for each in least.values())


def _scaled(survey: Survey, which: Mask, share: float) -> Extents:
    spans = survey.blocks.spans[which]
    return Extents(spans.start, spans.end, (spans.size * share).astype(np.int64))


def _joined(parts: Iterable[Extents]) -> Extents:
    return Extents(*map(np.concatenate, zip(*itertools.chain([NOTHING], parts), strict=True)))


def _most_of(survey: Survey, which: Mask) -> int:
    return int(levels_of([_scaled(survey, which, 1)], survey.blocks.never).max(initial=0))


def _is_much(survey: Survey, which: Mask) -> bool:
    return _most_of(survey, which) > _WORTH_A_REASON * survey.peak_bytes


def _cost_of(survey: Survey, optimizers: list[OptimizerFacts], moved: int) -> float:
    """Return the cost as a share of a step."""
    pieces = sum(each.pieces for each in optimizers if each.is_foreach and each.refusal is None)
    cost = pieces * (_PIECE_COST_ON_GPU if survey.is_gpu else _PIECE_COST_ON_CPU)
    cost += moved * HOST_COPY_COST * _DUPLEX_COST
    return cost * _updates_in_probe(survey.blocks, optimizers) / survey.step_cost


def _updates_in_probe(blocks: Blocks, optimizers: list[OptimizerFacts]) -> float:
    """Return how many updates go with the probe's passes. A job that accumulates gradients has one for several."""
    steps = len(blocks.timeline.rows_with(Action.STEP)) / max(len(optimizers), 1)
    passes = len(blocks.first_after_each_backward(blocks.call_marks))
    return PROBED_PASSES * min(max(steps, 1) / max(passes, 1), 1)


TECHNIQUES = (StepInPieces(), OptimizerStateOnHost())
