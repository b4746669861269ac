"""Claims the blocks that hold parameters, buffers, gradients and inputs."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from inductor_mem.compat import distributed, runtime
from inductor_mem.native.api import Native
from inductor_mem.tracking import definitions, models
from inductor_mem.tracking.models import KnownModule

_FIRST_LOOKS = 4
_LATER_LOOKS_EVERY = 61


@dataclass(frozen=True)
class Slot:
    """Where a module keeps a tensor. A weak reference to the tensor itself would make swap_tensors refuse it."""

    module: weakref.ref[nn.Module]
    store: Callable[[nn.Module], Mapping[str, torch.Tensor | None]]
    attribute: str
    known: KnownModule
    role: str
    owner: int

    def tensor(self) -> torch.Tensor | None:
        module = self.module()
        return None if module is None else self.store(module).get(self.attribute)


class _Slots:
    """The state of every known module. A tied tensor goes to the first module that has it."""

    def __init__(self) -> None:
        self.version = models.version
        self.chances = 0  # to look at gradients
        self.found_unlabelled = False
        self.by_tensor_id: dict[int, Slot] = {}
        self.parameters: list[Slot] = []
        self.gradient_owners: list[int] = []
        modules = models.known_modules()
        shards: dict[int, dict[str, weakref.ref[Any]]] = defaultdict(dict)
        self.sharded_modules: set[int] = set()
        for module, _ in modules:
            for holder, name, record in distributed.sharded_parameters(module):
                shards[id(holder)][name] = weakref.ref(record)
                self.sharded_modules.add(id(module))
        for module, known in modules:
            parameters: Any = runtime.parameters_of
            if id(module) in shards:
                parameters = functools.partial(_with_shards, shards[id(module)])
            for role, store in (("parameter", parameters), ("buffer", runtime.buffers_of)):
                for attribute, tensor in list(store(module).items()):
                    if tensor is None or id(tensor) in self.by_tensor_id:
                        continue
                    owner = owner_of(role, known.label, attribute, tensor)
                    slot = self.by_tensor_id[id(tensor)] = Slot(known.module, store, attribute, known, role, owner)
                    if role == "parameter":
                        self.parameters.append(slot)
                        self.gradient_owners.append(owner_of("gradient", known.label, f"{attribute}.grad", tensor))
        self.is_distributed = any(distributed.is_distributed(slot.tensor()) for slot in self.parameters)
        self._parameter_modules = [slot.module for slot in self.parameters]
        self._parameter_names = [slot.attribute for slot in self.parameters]

    def parameter_tensors(self) -> list[torch.Tensor | None]:
        try:
            return runtime.parameters_at(map(weakref.ref.__call__, self._parameter_modules), self._parameter_names)
        except (AttributeError, TypeError):  # a module has gone, or is scripted
            return [slot.tensor() for slot in self.parameters]


def _with_shards(shards: dict[str, weakref.ref[Any]], module: nn.Module) -> dict[str, torch.Tensor | None]:
    return {**runtime.parameters_of(module), **{name: distributed.shard_of(each()) for name, each in shards.items()}}


_slots: _Slots | None = None


def _current_slots(rebuild: bool = False) -> _Slots:
    global _slots
    if _slots is None or _slots.version != models.version or rebuild:
        with definitions.lock:
            _slots = _Slots()
    return _slots


def owner_of(role: str, module: int | None, name: str | None, tensor: torch.Tensor) -> int:
    tensor = distributed.local_part(tensor)
    with runtime.without_torch_function():
        is_plain = tensor.layout == torch.strided and not tensor.is_nested and not nn.parameter.is_lazy(tensor)
        if not is_plain or not all(type(size) is int for size in tensor.shape):
            return definitions.owner_id(role, module, name)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return definitions.owner_id(role, module, name, tuple(tensor.shape), dtype, tensor.numel() * tensor.itemsize)


def slot_of(tensor: Any) -> Slot | None:
    slot = _current_slots().by_tensor_id.get(id(tensor))
    return slot if slot is not None and slot.tensor() is tensor else None


def holder_of(tensor: Any) -> KnownModule | None:
    slot = slot_of(tensor)
    return None if slot is None else slot.known


def claim_models(native: Native) -> None:
    """Look afresh at all the state of all known models."""
    models.refresh()
    slots = list(_current_slots(rebuild=True).by_tensor_id.values())
    tensors = [distributed.local_part(slot.tensor()) for slot in slots]
    if not native.claim_state(tensors, [slot.owner for slot in slots], False):
        claim_shared_storages(native, tensors, [(slot.role, slot.known) for slot in slots])
    claim_gradients(native)
    _current_slots().found_unlabelled = False  # these may be from before tagging began


def keep_models_claimed(native: Native) -> None:
    """Look afresh if some state has moved, as it does in model.to()."""
    if not native.is_claimed_state(
        [distributed.local_part(slot.tensor()) for slot in _current_slots().by_tensor_id.values()]
    ):
        claim_models(native)


def expect_sharding(native: Native, module: nn.Module) -> None:
    """fully_shard replaces a module's parameters, and may come after the last look at them."""
    if id(module) not in _current_slots().sharded_modules and next(distributed.sharded_parameters(module), None):
        claim_models(native)


def has_distributed_parameters() -> bool:
    return _current_slots().is_distributed


def gradients_need_a_look() -> bool:
    """Autograd may copy or sum a gradient after compiled code has made it, and eager code makes them unlabelled.

    Looking costs 1% of a small step. So once the first few looks find nothing, only an occasional one follows.
    """
    slots = _current_slots()
    slots.chances += 1
    return (
        slots.found_unlabelled
        or slots.is_distributed
        or slots.chances <= _FIRST_LOOKS
        or slots.chances % _LATER_LOOKS_EVERY == 0
    )


def claim_gradients(native: Native) -> None:
    slots = _current_slots()
    if slots.is_distributed:
        gradients = list(map(distributed.local_part, _gradients_of([slot.tensor() for slot in slots.parameters])))
        if not native.claim_state(gradients, slots.gradient_owners, False):
            claim_shared_storages(native, gradients, [("gradient", slot.known) for slot in slots.parameters])
        return
    parameters = slots.parameter_tensors()
    if not slots.found_unlabelled:
        slots.found_unlabelled = not definitions.gradient_sites.issuperset(
            native.sites_of_unclaimed_gradients(parameters)
        )
    if not native.claim_state(parameters, slots.gradient_owners, True):
        claim_shared_storages(
            native, _gradients_of(parameters), [("gradient", slot.known) for slot in slots.parameters]
        )


def _gradients_of(parameters: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    with runtime.without_torch_function():
        return [each.grad if each is not None and each.is_leaf else None for each in parameters]


def claim_shared_storages(
    native: Native, tensors: Sequence[torch.Tensor | None], holders: Sequence[tuple[str, KnownModule | None]]
) -> None:
    """Give each storage that these tensors only have a part of to the narrowest module that contains them all."""
    sharers: dict[int, list[tuple[torch.Tensor, str, KnownModule | None]]] = defaultdict(list)
    for tensor, (role, known) in zip(tensors, holders, strict=True):
        if tensor is not None and (address := native.storage_address(tensor)):
            sharers[address].append((tensor, role, known))
    for group in sharers.values():
        if not any(native.fills_storage(tensor) for tensor, _, _ in group):
            tensor, role, _ = group[0]
            module = models.common_ancestor(known for _, _, known in group)
            native.claim_shared_state(tensor, definitions.owner_id(role, module))


def claim_arguments(
    native: Native, arguments: tuple[Any, ...], input_owners: Callable[[tuple[Any, ...], list[Any]], Iterable[int]]
) -> None:
    """Name those arguments of a graph that nothing has named yet. In a steady step these are the batch alone."""
    refreshed, inputs = False, []
    for tensor in native.unlabelled(arguments):
        slot = slot_of(tensor)
        if slot is not None and native.claim_state([tensor], [slot.owner], False):
            continue
        if slot is None and not isinstance(tensor, nn.Parameter):
            inputs.append(tensor)
            continue
        if not refreshed:
            claim_models(native)
            refreshed = True
        if slot_of(tensor) is None:  # a parameter of no module
            native.claim_shared_state(tensor, owner_of("parameter", None, None, tensor))
    for tensor, owner in zip(inputs, input_owners(arguments, inputs), strict=False):
        native.claim_input(tensor, owner)
