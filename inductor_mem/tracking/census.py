"""Finds what the job made before we looked, by going through the garbage collector's objects."""

import gc
from typing import Any

from torch import nn

from inductor_mem.native.api import Native
from inductor_mem.tracking import models, owners

# A search takes tens of milliseconds. A job that makes new modules in every step must not pay that in every step.
_SEARCHES_BETWEEN_COMPILES = 3
_searches_left = _SEARCHES_BETWEEN_COMPILES


def instances_of(native: Native, *kinds: type) -> list[list[Any]]:
    """One list for each kind. isinstance() would run the __class__ of proxies."""
    found = native.instances_of(gc.get_objects, kinds)
    return [[each for each in found if issubclass(type(each), kind)] for kind in kinds]


def allow_searches() -> None:
    global _searches_left
    _searches_left = _SEARCHES_BETWEEN_COMPILES


def may_search() -> bool:
    return _searches_left > 0


def find_models(native: Native | None) -> None:
    """Only the native library can go through all objects safely."""
    global _searches_left
    if native is None:
        return
    if may_search():
        _searches_left -= 1
        models.register_roots_among(*instances_of(native, nn.Module))
    owners.claim_models(native)


def introduce(native: Native | None, module: nn.Module) -> None:
    """See that a module has a name: its name in a model if one holds it, else as a model of its own."""
    if models.lookup(module) is None:
        find_models(native)
    if models.lookup(module) is None:
        models.register(module)
        if native is not None:
            owners.claim_models(native)
