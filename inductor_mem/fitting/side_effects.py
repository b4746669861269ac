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

_DEEPEST = 4
_MOST_ITEMS = 256  # of each container; its length is compared in any case
_OPAQUE = (torch.Tensor, nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)
_TORCHS_OWN = vars(nn.Module()).keys() - {"_buffers", "_parameters"} | {"forward"}


class StateBefore:
    """Make one before a call of a module's forward. A child's own attributes are left to the child's call."""

    def __init__(
        self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        try:
            names = list(inspect.signature(forward).parameters)
        except ValueError:  # a scripted module
            names = []
        self._module = module
        self._arguments = {**dict(zip(itertools.chain(names, map(str, itertools.count())), args)), **kwargs}  # noqa: B905
        self._before = self._now()

    def change(self) -> str | None:
        """Return the first change that there has been since, as the end of a sentence about the module."""
        now = self._now()
        return next((what for what in now | self._before if now.get(what) != self._before.get(what)), None)

    def _now(self) -> dict[str, object]:
        state: dict[str, object] = {}
        for name, each in self._arguments.items():
            state[f"changes its argument {name}"] = _outline(each)
        attributes = {name: each for name, each in vars(self._module).items() if name not in _TORCHS_OWN}
        attributes |= attributes.pop("_buffers", {}) | attributes.pop("_parameters", {})
        for name, each in attributes.items():
            state[f"changes the attribute {name} of {type(self._module).__name__}"] = _outline(each)
        randomness = (random.getstate(), pickle.dumps(np.random.get_state()))
        state["draws from Python's or NumPy's random numbers"] = hash(randomness)
        return state


def _outline(value: object, depth: int = 0) -> object:
    """Return something that differs once the value, or what it holds, has been replaced."""
    if isinstance(value, int | float | str | bytes | None):
        return repr(value)
    if isinstance(value, _OPAQUE) or depth == _DEEPEST:
        return id(value)
    if isinstance(value, dict | list | tuple | set | collections.deque):
        items = value.values() if isinstance(value, dict) else value
    else:
        items = getattr(value, "__dict__", {}).values()
    return id(value), len(items), [_outline(each, depth + 1) for each in itertools.islice(items, _MOST_ITEMS)]
