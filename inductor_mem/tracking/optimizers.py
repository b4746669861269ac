"""Labels optimizer state and what an optimizer's step allocates along the way, and marks the end of each step."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from inductor_mem._problems import report_fault
from inductor_mem.compat import distributed
from inductor_mem.native.api import Native
from inductor_mem.recording.schema import FRAME_SCOPE
from inductor_mem.tracking import census, definitions, metadata, models, owners, state

_STEPS_BETWEEN_LOOKS = 64


class _Labels:
    """A step's temporaries go to the narrowest module that contains all the parameters."""

    def __init__(self, native: Native, optimizer: Optimizer) -> None:
        parameters = _parameters_of(optimizer)
        if any(owners.slot_of(parameter) is None for parameter in parameters):
            census.find_models(native)
        self.identity = _identity(optimizer)
        module = models.common_ancestor(map(owners.holder_of, parameters))
        step = {"role": "temporary", "op": f"{type(optimizer).__name__}.step", "scope": FRAME_SCOPE}
        self.sites = definitions.define_sites(native, [step])
        self.context = definitions.define_context(native, None, None, {} if module is None else {FRAME_SCOPE: module})
        # The places of the parameters that are in no module, so that nothing else names them or their gradients.
        self._loose = [place for place, parameter in enumerate(parameters) if owners.slot_of(parameter) is None]
        self._loose_owners = [
            [owners.owner_of(role, None, None, parameters[place]) for place in self._loose]
            for role in ("parameter", "gradient")
        ]
        self.state_owners: dict[tuple[int, Any], int] = {}

    def claim_loose_parameters(self, native: Native, optimizer: Optimizer) -> None:
        if self._loose:
            parameters = _parameters_of(optimizer)
            for are_gradients, owner_ids in zip((False, True), self._loose_owners, strict=True):
                native.claim_state([parameters[place] for place in self._loose], owner_ids, are_gradients)


def _parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


_labels: weakref.WeakKeyDictionary[Optimizer, _Labels] = weakref.WeakKeyDictionary()
_steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
_installed = False


def install_hooks() -> None:
    """They stay, idle while tagging is off: a compiled step would recompile each time they came or went."""
    global _installed
    if not _installed:
        register_optimizer_step_pre_hook(before_step)
        register_optimizer_step_post_hook(after_step)
        _installed = True


def among(values: Iterable[Any]) -> weakref.ref[Optimizer] | None:
    return next((weakref.ref(each) for each in values if issubclass(type(each), Optimizer)), None)


def _identity(optimizer: Optimizer) -> tuple[int, ...]:
    return (models.version, *(len(group["params"]) for group in optimizer.param_groups))


def _labels_of(native: Native, optimizer: Optimizer) -> _Labels:
    labels = _labels.get(optimizer)
    if labels is None or labels.identity != _identity(optimizer):
        labels = _labels[optimizer] = _Labels(native, optimizer)
    return labels


def claim_state(native: Native, optimizer: Optimizer) -> None:
    with contextlib.suppress(TypeError):  # some optimizers keep more than dicts there
        values: Any = itertools.chain.from_iterable(map(dict.values, optimizer.state.values()))
        if owners.has_distributed_parameters():
            values = map(distributed.local_part, values)
        if native.is_claimed_state(list(values)):
            return
    known_owners = _labels_of(native, optimizer).state_owners
    tensors, owner_ids, parameters = [], [], []
    for parameter, entries in list(optimizer.state.items()):
        for key, value in list(entries.items()) if isinstance(entries, dict) else ():
            for tensor in value if type(value) is list else (value,):
                if isinstance(tensor, torch.Tensor):
                    owner = known_owners.get((id(parameter), key))
                    if owner is None:
                        owner = known_owners[id(parameter), key] = _state_owner(parameter, key, tensor)
                    tensors.append(distributed.local_part(tensor))
                    owner_ids.append(owner)
                    parameters.append(parameter)
    if not native.claim_state(tensors, owner_ids, False):
        holders = [("optimizer_state", owners.holder_of(parameter)) for parameter in parameters]
        owners.claim_shared_storages(native, tensors, holders)


def _state_owner(parameter: Any, key: Any, tensor: torch.Tensor) -> int:
    if (slot := owners.slot_of(parameter)) is None:
        return owners.owner_of("optimizer_state", None, str(key), tensor)
    return owners.owner_of("optimizer_state", slot.known.label, f"{slot.attribute}.{key}", tensor)


class _Step(dict[str, Any]):
    """The step's keyword arguments. No hook runs when a step raises, but these then go with its frame."""

    def __init__(self, kwargs: dict[str, Any], native: Native, labels: _Labels, earlier_steps: int) -> None:
        super().__init__(kwargs)
        self.earlier_steps = earlier_steps
        self._native = native
        self._thread = threading.get_ident()
        self._token: int | None = native.push_context(labels.context, labels.sites.first, False)

    def finish(self) -> None:
        if self._token is not None and self._thread == threading.get_ident():
            self._native.pop_context(self._token)
        self._token = None

    __del__ = finish


def _outside_step(native: Native, closure: Callable[[], Any]) -> Callable[[], Any]:
    """A closure runs the model, whose memory is not the optimizer's."""

    def call(*args: Any, **kwargs: Any) -> Any:
        token = native.push_context(0, 0, False)
        try:
            return closure(*args, **kwargs)
        finally:
            native.pop_context(token)

    return call


def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling() or (native := state.tagging) is None:
        return None
    try:
        metadata.hand_over()
        labels = _labels_of(native, optimizer)
        if owners.gradients_need_a_look():
            owners.claim_gradients(native)
        labels.claim_loose_parameters(native, optimizer)
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": _outside_step(native, kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], _outside_step(native, args[1]), *args[2:])
        return args, _Step(kwargs, native, labels, _steps.get(optimizer, 0))
    except Exception as error:
        report_fault("labelling an optimizer's step", error)
        return None


def after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    if isinstance(kwargs, _Step):
        kwargs.finish()
    if (native := state.tagging) is not None:
        try:
            claim_state(native, optimizer)
            if isinstance(kwargs, _Step) and kwargs.earlier_steps != _steps.get(optimizer, 0):
                return  # it called its base class's step, which ran these hooks too
            _steps[optimizer] = count = _steps.get(optimizer, 0) + 1
            native.mark_step(id(optimizer), count)
            if count % _STEPS_BETWEEN_LOOKS == 0:
                with definitions.lock:
                    definitions.tell_sinks([])  # a recording then notices that its disk is full
        except Exception as error:
            report_fault("labelling optimizer state", error)


HOOKS: tuple[Callable[..., Any], ...] = (before_step, after_step, _Step.finish)
