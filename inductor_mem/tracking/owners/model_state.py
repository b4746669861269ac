"""Claims the blocks that hold parameters and buffers, when a model is first seen and when they have changed.

A parameter's claim also names its gradient, which the native library then claims after each backward pass. So a
steady step runs no Python for each parameter.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from inductor_mem.compat import distributed, runtime
from inductor_mem.native.api import Native
from inductor_mem.recording.schema import Owner
from inductor_mem.tracking.owners.models import KnownModule, Model, common_ancestor
from inductor_mem.tracking.tracker import tracker

Members = Sequence[tuple[nn.Module, KnownModule]]
Part = tuple[torch.Tensor, str, KnownModule | None]
"""A tensor that fills only a part of its storage, with its role and its module."""


@dataclass(frozen=True, eq=False)
class Slot:
    """Where a module keeps a tensor. A weak reference to the tensor itself would make swap_tensors refuse it."""

    known: KnownModule
    role: str
    attribute: str
    gradient_owner: int

    def tensor(self) -> torch.Tensor | None:
        module = self.known.module()
        return None if module is None else _store(module, self.known, self.role).get(self.attribute)


def slot_of(tensor: object) -> Slot | None:
    """Return where a module keeps this tensor, or None. A tied tensor has the slot of its first module."""
    slot: Slot | None = tracker.models.slots_by_tensor.get(id(tensor))
    return slot if slot is not None and slot.tensor() is tensor else None


def module_around(parameters: Iterable[object]) -> int | None:
    """Return the label of the narrowest module that contains them all."""
    return common_ancestor(slot.known if slot else None for slot in map(slot_of, parameters))


def owner_of(role: str, module: int | None, name: str | None, tensor: torch.Tensor) -> int:
    return tracker.labels.owner_id(role, module, name, **runtime.outline_of(distributed.local_part(tensor)))


def parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensors that hold this rank's share of its memory."""
    return runtime.tensors_within(distributed.local_part(tensor))


def claim_model(native: Native, model: Model) -> None:
    claim_members(native, tracker.models.members(model))


def claim_members(native: Native, members: Members) -> None:
    """Look afresh at the state of these modules, which must include all that share a storage with them."""
    with tracker.lock:
        for module, _ in members:
            for holder, name, record in distributed.sharded_parameters(module):
                if (known := tracker.models.lookup(holder)) is not None:
                    known.shards[name] = weakref.ref(record)
        claim_shared_storages(native, _claim_whole_tensors(native, members))
        parameters = (slot.tensor() for _, known in members for slot in known.slots if slot.role == "parameter")
        claim_gradients(native, list(parameters))


def claim_changed(native: Native) -> None:
    """Look at the modules whose tensors have been replaced, and at their models if those turn out to share storages."""
    owner_ids, contexts = native.take_changed_state()
    owners = [owner for each in owner_ids if (owner := tracker.labels.find(Owner, each))]
    tracker.models.freed_optimizer_states += any(owner.role == "optimizer_state" for owner in owners)
    changed = {tracker.models.by_label.get(owner.module or 0) for owner in owners if owner.role != "optimizer_state"}
    for label in map(tracker.labels.module_of_context, contexts):
        changed.update(tracker.models.within(tracker.models.by_label.get(label or 0)))
    in_order = sorted(filter(None, changed), key=lambda known: known.label)
    members = [(module, known) for known in in_order if (module := known.module()) is not None]
    for model in {known.model for _, _, known in _claim_whole_tensors(native, members) if known}:
        claim_model(native, model)


def claim_loose_parameter(native: Native, parameter: torch.Tensor) -> None:
    """Claim a parameter that belongs to no module."""
    owner, gradient_owner = (owner_of(role, None, None, parameter) for role in ("parameter", "gradient"))
    if not native.claim_state(distributed.local_part(parameter), owner, gradient_owner):
        native.claim_shared_storage(distributed.local_part(parameter), owner, False)


def claim_gradients(native: Native, parameters: list[torch.Tensor | None]) -> None:
    """Claim the parameters' gradients. One native call does it, except for subclasses and parts of a flat storage."""
    parts: list[Part] = []
    for parameter in native.claim_gradients_of(parameters):
        if (slot := slot_of(parameter)) is not None and (whole := runtime.gradient_of(parameter)) is not None:
            for gradient in parts_of(whole):
                if not native.claim_gradient(gradient, slot.gradient_owner):
                    parts.append((gradient, "gradient", slot.known))
    if parts:
        claim_shared_storages(native, parts)


def claim_shared_storages(native: Native, parts: Iterable[Part]) -> None:
    """Give each of their storages to the narrowest module that contains all its parts."""
    sharers: dict[int, list[Part]] = defaultdict(list)
    for part in parts:
        sharers[native.storage_address(part[0])].append(part)
    for group in sharers.values():
        tensor, role, _ = group[0]
        owner = tracker.labels.owner_id(role, common_ancestor(known for _, _, known in group))
        native.claim_shared_storage(tensor, owner, role == "gradient")


def _claim_whole_tensors(native: Native, members: Members) -> list[Part]:
    """Claim the tensors that fill their storage. Return the partial ones whose storage no other tensor fills."""
    for _, known in members:
        known.slots.clear()
    parts: list[Part] = []
    filled = set()
    for module, known in members:
        tracker.models.native_names.give(
            native, module, tracker.labels.eager_context_id(known.label), type(module).__name__
        )
        for role in ("parameter", "buffer"):
            for attribute, tensor in list(_store(module, known, role).items()):
                if tensor is None or slot_of(tensor) is not None:
                    continue
                has_gradient = role == "parameter"
                gradient_owner = owner_of("gradient", known.label, f"{attribute}.grad", tensor) if has_gradient else 0
                known.slots.append(slot := Slot(known, role, attribute, gradient_owner))
                tracker.models.slots_by_tensor[id(tensor)] = slot
                for local in parts_of(tensor):
                    if native.claim_state(local, owner_of(role, known.label, attribute, local), gradient_owner):
                        filled.add(native.storage_address(local))
                    else:
                        parts.append((local, role, known))
    return [part for part in parts if native.storage_address(part[0]) not in filled]


def _store(module: nn.Module, known: KnownModule, role: str) -> Mapping[str, torch.Tensor | None]:
    if role == "buffer":
        return runtime.buffers_of(module)
    if not known.shards:
        return runtime.parameters_of(module)
    shards = {name: distributed.shard_of(record()) for name, record in known.shards.items()}
    return dict(runtime.parameters_of(module).items()) | shards  # Under ZeRO, indexing that dict gathers a parameter.
