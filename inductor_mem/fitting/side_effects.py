"""Tells whether a call has changed Python's state, so that making it a second time would change the job."""

import collections
import enum
import inspect
import itertools
import pickle
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from inductor_mem.compat.recomputation import StorageWeakRef

_DEEPEST = 4
_MOST_ITEMS = 256  # of each container; its length is compared in any case
_OPAQUE = (torch.Tensor, nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)
_TORCHS_OWN = vars(nn.Module()).keys() - {"_buffers", "_parameters", "training"} | {"forward"}

_Path = tuple[str | int, ...]  # what the user would call a value, then attributes' names and items' places within it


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

    def change(self, read_by: set[types.CodeType] | None = None) -> str | None:
        """Name the first thing that has changed since this was made.

        With `read_by`, a held object's attribute counts only if that code names it. Many modules share one config.
        """
        now = self._now()
        changed = [path for path in now | self._before if now.get(path) != self._before.get(path)]
        if changed and read_by is not None:
            names = {each for code in read_by for each in (*code.co_names, *code.co_consts) if isinstance(each, str)}
            changed = [path for path in changed if all(isinstance(each, int) or each in names for each in path[1:])]
        return str(changed[0][0]) if changed else None

    def _now(self) -> dict[_Path, object]:
        attributes = {name: each for name, each in vars(self._module).items() if name not in _TORCHS_OWN}
        attributes |= attributes.pop("_buffers", {}) | attributes.pop("_parameters", {})
        state = {f"its argument {name}": each for name, each in self.arguments.items()}
        state |= {f"the attribute {name} of {type(self._module).__name__}": each for name, each in attributes.items()}
        return {path: mark for what, each in state.items() for path, mark in _outline(each, (what,))}


def random_state() -> int:
    """Return a hash of Python's and NumPy's, which a checkpoint does not restore."""
    return hash((random.getstate(), pickle.dumps(np.random.get_state())))


def _can_change(value: object) -> bool:
    return any(map(_can_change, value)) if isinstance(value, tuple) else not isinstance(value, torch.Tensor)


def _outline(value: Any, path: _Path) -> Iterator[tuple[_Path, object]]:
    """For the value and all that it holds, yield something that differs once that has been replaced."""
    if isinstance(value, int | float | str | bytes | None):
        yield path, repr(value)
    elif type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided:
        yield path, (id(value), StorageWeakRef(value.untyped_storage()))  # `.data =` swaps the storage
    elif isinstance(value, _OPAQUE) or len(path) > _DEEPEST:
        yield path, id(value)
    elif isinstance(value, dict | list | tuple | set | collections.deque):
        yield path, (id(value), len(value))
        items = value.values() if isinstance(value, dict) else value
        for place, each in enumerate(itertools.islice(items, _MOST_ITEMS)):
            yield from _outline(each, (*path, place))
    else:
        yield path, id(value)
        for name, each in getattr(value, "__dict__", {}).items():
            yield from _outline(each, (*path, name))
