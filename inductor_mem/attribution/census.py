"""Finds the job's models, by going through the garbage collector's objects where nothing else leads to them."""

import gc
from collections.abc import Iterable
from typing import Any

from torch import nn

from inductor_mem.attribution import model_state
from inductor_mem.attribution.models import models
from inductor_mem.compat.untraced import untraced
from inductor_mem.native.api import Native
from inductor_mem.tracking.tracker import tracker

# A search takes tens of milliseconds. A job that makes new modules in every step must not pay that in every step.
_SEARCHES_BETWEEN_COMPILES = 3


class Census:
    def __init__(self) -> None:
        self.allow_searches()

    def allow_searches(self) -> None:
        self.searches_left = _SEARCHES_BETWEEN_COMPILES

    def find_models(self, native: Native | None) -> None:
        """Does nothing once the searches are used up. Only the native library can go through all objects safely."""
        if native is not None and self.searches_left > 0:
            self.searches_left -= 1
            register_all(native, *instances_of(native, nn.Module))

    def introduce(self, native: Native | None, module: nn.Module) -> None:
        """See that a module has a name: its name in a model if one holds it, and else as a model of its own."""
        if models.lookup(module) is None:
            self.find_models(native)
        if models.lookup(module) is None:
            _register(native, module)


census = Census()


@untraced
def name_modules(model: nn.Module) -> None:
    """Take module names from this model, rather than from the largest one that contains them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"name_modules takes a torch.nn.Module, not {type(model).__name__}")
    _register(tracker.tagging, model, is_named_by_user=True)


def instances_of(native: Native, *kinds: type) -> list[list[Any]]:
    """One list for each kind. isinstance() would run the __class__ of proxies."""
    found = native.instances_of(gc.get_objects, kinds)
    return [[each for each in found if issubclass(type(each), kind)] for kind in kinds]


def register_all(native: Native, modules: Iterable[nn.Module]) -> None:
    """Name the models among these modules, and claim the state of every known module."""
    with tracker.lock:
        for root in models.roots_among(modules):
            models.register(root)
        for model in {known.model for _, known in models.known_modules() if known.name == ""}:
            models.members(model)  # a model that is another's child is no root, yet may have gained modules
        model_state.claim_members(native, sorted(models.known_modules(), key=lambda member: member[1].label))


def _register(native: Native | None, module: nn.Module, is_named_by_user: bool = False) -> None:
    members = models.register(module, is_named_by_user)
    if native is not None:
        model_state.claim_members(native, members)
