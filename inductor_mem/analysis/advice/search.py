"""Tries each kind of advice on a run, and keeps those that are worth giving."""

import dataclasses
import itertools

from inductor_mem.analysis.advice import (
    attention,
    batch,
    checkpoint,
    compiled,
    gradients,
    leak,
    loss_head,
    no_grad,
    optimizer,
    plain_attention,
    release,
    reserved,
    weight_copies,
    workspaces,
)
from inductor_mem.analysis.advice.blocks import Blocks
from inductor_mem.analysis.advice.replay import Replay
from inductor_mem.analysis.advice.result import LEAST_SAVING, Advice
from inductor_mem.analysis.keepers.kept import Kept
from inductor_mem.analysis.leaks.causes import Leak
from inductor_mem.analysis.views import View
from inductor_mem.recording.schema import Action

_PROPOSERS = (
    no_grad.propose,
    attention.propose,
    plain_attention.propose,
    gradients.propose,
    weight_copies.propose,
    workspaces.propose,
    optimizer.propose,
    compiled.propose_unused_output,
    compiled.propose_layout_copy,
    checkpoint.propose,
    loss_head.propose,
    batch.propose,
)
_SAME_SAVING = 0.2
_CUT_SHORT = " A step ran out of memory, so these figures cover only the part of it that ran."


def find_advice(view: View, kept: list[Kept], leaks: list[Leak]) -> list[Advice]:
    """Return the most pressing first. One tag's blocks are not the job's peak, so they get no advice."""
    if view.timeline is not view.whole or not view.shows_peak or len(view.whole.spans) == 0:
        return []
    blocks = Blocks(view)
    found = [*lowering_live_peak(blocks, kept, leaks), *reserved.advise(blocks)]
    # Even a step that failed below the peak might have gone on to a higher one.
    if any(each in view.window for each in view.whole.rows_with(Action.OUT_OF_MEMORY).tolist()):
        found = [dataclasses.replace(each, explanation=each.explanation + _CUT_SHORT) for each in found]
    return _in_order(found)


def _in_order(found: list[Advice]) -> list[Advice]:
    """Sort advice by its saving, but put the end of a leak first.

    Any other change only puts off the day on which a leak fills the device. A smaller batch may not even do that.
    """
    found = sorted(found, key=lambda each: -each.saves_bytes)
    if (ending := next((each for each in found if each.code == "end_leak"), None)) is None:
        return found
    others = [each for each in found if each.code not in ("end_leak", "smaller_batch")]
    # Advice that frees as much, and knows the cause, takes its place.
    alike = (each for each in others if each.code in ("release", "no_grad"))
    first = next((each for each in alike if abs(each.saves_bytes / ending.saves_bytes - 1) < _SAME_SAVING), ending)
    return [first, *(each for each in others if each is not first)]


def lowering_live_peak(blocks: Blocks, kept: list[Kept], leaks: list[Leak]) -> list[Advice]:
    replay = Replay(blocks)
    reported = replay.reported_peak_bytes
    best: dict[tuple[str, str], Advice] = {}
    proposals = (leak.propose(replay, leaks), release.propose(replay, kept), *(each(replay) for each in _PROPOSERS))
    for proposal in itertools.chain(*proposals):
        saving = replay.saving(proposal.edits)
        # Each thing to release is a change of its own. Other proposals with one code are alternatives.
        key = (proposal.code, proposal.fix if proposal.code == "release" else "")
        if saving > 0 and saving >= LEAST_SAVING * reported and saving > (best[key].saves_bytes if key in best else 0):
            words = (proposal.explanation, proposal.fix, proposal.cost)
            best[key] = Advice(proposal.code, saving, reported - saving, *words)
    return list(best.values())
