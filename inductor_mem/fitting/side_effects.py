"""Tells whether a call has changed Python's state, so that making it a second time would change the job."""

import collections
import enum
import inspect
import itertools
import pickle
import random
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from inductor_mem.compat.recomputation import StorageWeakRef

_DEEPEST = 4
_MOST_ITEMS = 256  # of each container; its length is compared in any case
_OPAQUE = (torch.Tensor, nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)
_TORCHS_OWN = vars(nn.Module()).keys() - {"_buffers", "_parameters", "training"} | {"forward"}


class CallState:
    """What one call of a module's forward can see. A child's own attributes are left to the child's call."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        try:
            names = list(inspect.signature(forward).parameters)
        except ValueError:  # a scripted module
            names = []
        given = {**dict(zip(itertools.chain(names, map(str, itertools.count())), args, strict=False)), **kwargs}
        self._module = module
        self.arguments = {name: each for name, each in given.items() if _can_change(each)}
        self._before = self._now()

    def change(self) -> str | None:
        """Name the first thing that has changed since this was made."""
        now = self._now()
        return next((what for what in now | self._before if now.get(what) != self._before.get(what)), None)

    def _now(self) -> dict[str, object]:
        state = {f"its argument {name}": _outline(each) for name, each in self.arguments.items()}
        attributes = {name: each for name, each in vars(self._module).items() if name not in _TORCHS_OWN}
        attributes |= attributes.pop("_buffers", {}) | attributes.pop("_parameters", {})
        owner = type(self._module).__name__
        return state | {f"the attribute {name} of {owner}": _outline(each) for name, each in attributes.items()}


def random_state() -> int:
    """Return a hash of Python's and NumPy's, which a checkpoint does not restore."""
    return hash((random.getstate(), pickle.dumps(np.random.get_state())))


def _can_change(value: object) -> bool:
    return any(map(_can_change, value)) if isinstance(value, tuple) else not isinstance(value, torch.Tensor)


def _outline(value: object, depth: int = 0) -> object:
    """Return something that differs once the value, or what it holds, has been replaced."""
    if isinstance(value, int | float | str | bytes | None):
        return repr(value)
    if type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided:  # type: ignore[attr-defined]
        return id(value), StorageWeakRef(value.untyped_storage())  # type: ignore[attr-defined]  # `.data =` swaps it
    if isinstance(value, _OPAQUE) or depth == _DEEPEST:
        return id(value)
    if isinstance(value, dict | list | tuple | set | collections.deque):
        items = value.values() if isinstance(value, dict) else value
    else:
        items = getattr(value, "__dict__", {}).values()
    return id(value), len(items), [_outline(each, depth + 1) for each in itertools.islice(items, _MOST_ITEMS)]
