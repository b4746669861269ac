"""Marks the end of each optimizer step, and claims an optimizer's state when it has changed."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from inductor_mem._problems import report_fault
from inductor_mem._signals import own
from inductor_mem.compat import runtime, zero
from inductor_mem.compat.untraced import never_compiled
from inductor_mem.native.api import Native
from inductor_mem.tracking import metadata
from inductor_mem.tracking.owners import census, model_state
from inductor_mem.tracking.owners.model_state import Part, Slot
from inductor_mem.tracking.tracker import tracker

_STEPS_BETWEEN_WRITES = 64


@dataclass
class _Progress:
    may_step_in_parts: bool  # Its step() may call its base class's, or ZeRO may call it for each group.
    steps: int = 0
    passes: int = 0  # backward passes before its latest step
    claimed_at: tuple[int, int] | None = None  # the version of the models, and their count of freed states


@never_compiled
def after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_dynamo_compiling() or (native := tracker.tagging) is None:
        return
    is_whole_step = True
    try:
        if tracker.threads_with_waiting_metadata:
            metadata.hand_over()
        with tracker.lock:
            is_whole_step = native.shielded(_end_step)(native, optimizer)
    except own(Exception) as error:
        report_fault("labelling optimizer state", error)
    for listener in tracker.step_listeners if is_whole_step else ():
        listener(id(optimizer))


def _end_step(native: Native, optimizer: Optimizer) -> bool:
    """Return whether this ends a step of the job, and is not one part of a larger step."""
    known: dict[weakref.ref[Optimizer], _Progress] = tracker.models.optimizers
    if (progress := known.get(weakref.ref(optimizer))) is None:
        progress = known[weakref.ref(optimizer, known.pop)] = _Progress(
            runtime.overrides_step(optimizer) or bool(zero.parameters_being_stepped())
        )
    if has_changed := native.end_step():
        model_state.claim_changed(native)
    if has_changed or progress.claimed_at != (tracker.models.version, tracker.models.freed_optimizer_states):
        claim(native, optimizer)
        progress.claimed_at = (tracker.models.version, tracker.models.freed_optimizer_states)
    # Backward has claimed them, unless they were set by hand, are DTensors, or the step is within backward.
    progress.passes, earlier_passes = native.passes_with_claimed_gradients(), progress.passes
    if progress.passes in (0, earlier_passes):
        for group in optimizer.param_groups:
            model_state.claim_gradients(native, group["params"])
    if progress.may_step_in_parts and (runtime.is_in_nested_step(optimizer) or zero.has_groups_left()):
        return False
    progress.steps += 1
    native.mark_step(id(optimizer), progress.steps)
    if progress.steps % _STEPS_BETWEEN_WRITES == 0:
        tracker.labels.write([])  # a recording then notices that its disk is full
    return True


def among(values: Iterable[Any]) -> Callable[[], Optimizer | None]:
    """Return a weak reference to the first optimizer, or a function that returns None."""
    return next((weakref.ref(each) for each in values if issubclass(type(each), Optimizer)), lambda: None)


def claim(native: Native, optimizer: Optimizer) -> None:
    """Claim an optimizer's state. Its temporaries go to the innermost module that contains all its parameters."""
    if not {"state", "param_groups"} <= vars(optimizer).keys():  # wrappers and half-made ones have neither
        return
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if native.unclaimed([each for each in parameters if model_state.slot_of(each) is None]):
        census.find_models(native)
    context = tracker.labels.eager_context_id(model_state.module_around(zero.parameters_being_stepped() or parameters))
    tracker.models.native_names.give(native, optimizer, context, f"{type(optimizer).__name__}.step")
    for parameter in parameters:
        if (slot := model_state.slot_of(parameter)) is None:
            model_state.claim_loose_parameter(native, parameter)
        else:
            tracker.labels.note_optimized(slot.known.label, slot.attribute)
    model_state.claim_gradients(native, parameters)

    parts: list[Part] = []
    for parameter, entries in list(optimizer.state.items()):
        slot = model_state.slot_of(parameter)
        for key, value in list(entries.items()) if isinstance(entries, dict) else ():
            for tensor in value if type(value) is list else (value,):
                for local in model_state.parts_of(tensor) if isinstance(tensor, torch.Tensor) else ():
                    if not native.claim_state(local, _state_owner(slot, key, local), 0):
                        parts.append((local, "optimizer_state", slot.known if slot else None))
    model_state.claim_shared_storages(native, parts)


def _state_owner(slot: Slot | None, key: Any, tensor: torch.Tensor) -> int:
    if slot is None:
        return model_state.owner_of("optimizer_state", None, str(key), tensor)
    return model_state.owner_of("optimizer_state", slot.known.label, f"{slot.attribute}.{key}", tensor)
