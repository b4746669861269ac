"""Modules and roles for eager code, from hooks around module calls.

No mode is put on the dispatcher, and no saved tensor is packed: both would change what eager code allocates.
"""

import contextlib
import inspect
import itertools
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from inductor_mem._problems import contained
from inductor_mem.compat import autograd, runtime
from inductor_mem.native.api import Native
from inductor_mem.recording.schema import EVENT, Action
from inductor_mem.tracking import (
    census,
    definitions,
    eager_backward,
    metadata,
    models,
    owners,
    positions,
    state,
    switch,
)

_ACTIVITY = "labelling eager code"
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_DEEPEST_NESTING = 6


@dataclass
class _Call:
    module: nn.Module
    label: int | None
    source: str | None
    first_node: int
    token: int


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []


_thread = _Thread()
_threads_in_calls: set[int] = set()
_forward_sites: set[int] = set()


@contextlib.contextmanager
def labelling() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(nn.modules.module.register_module_forward_pre_hook(_enter))
        undo.enter_context(nn.modules.module.register_module_forward_hook(_leave, always_call=True))
        undo.enter_context(eager_backward.for_all_nodes())
        yield


def _enter(module: nn.Module, args: tuple[Any, ...]) -> None:
    if autograd.is_transforming() or (native := state.tagging) is None:
        return
    with contained(_ACTIVITY), runtime.without_torch_function():
        if not _thread.calls:
            _begin_model_call(native, models.unwrap(module), args)
        # One that is made on the spot, a loss say, is part of the module that calls it.
        known = models.lookup(models.unwrap(module))
        label = known.label if known else _thread.calls[-1].label if _thread.calls else None
        source = _calling_line() if _is_torchs_own(module) else None
        site = positions.site(native, "temporary", type(module).__name__, source)
        _forward_sites.add(site)
        token = native.push_context(positions.context(native, label), site, False)
        _thread.calls.append(_Call(module, label, source, runtime.next_sequence_number(), token))
        _threads_in_calls.add(threading.get_ident())


def _begin_model_call(native: Native, module: nn.Module, args: tuple[Any, ...]) -> None:
    metadata.hand_over()
    tensors = list(_tensors_in(args))
    first = None if switch.is_cpu_allocator_on() else next(nn.Module.parameters(module), None)
    if first is not None and all(each.is_cpu for each in (first, *tensors)):
        switch.note_cpu_work()
    if models.lookup(module) is None and models.has_state(module):
        census.introduce(native, module)
    owners.keep_models_claimed(native)
    known = models.lookup(module)
    owner = definitions.owner_id("input", known.label if known else None)
    owners.claim_arguments(native, tuple(tensors), lambda *_: itertools.repeat(owner))


def _is_torchs_own(module: nn.Module) -> bool:
    """A scripted module's forward is a descriptor that raises, and runs the user's code."""
    forward = inspect.getattr_static(type(module), "forward")
    return inspect.isfunction(forward) and (forward.__module__ or "").startswith("torch.")


def _calling_line() -> str | None:
    """For one of torch's own modules, that is the innermost line outside torch of all that it allocates."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.startswith(_TORCH_FOLDER):
        frame = frame.f_back
    return frame and f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"  # type: ignore[return-value]


def _leave(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if autograd.is_transforming() or not _thread.calls or _thread.calls[-1].module is not module:
        return
    call, native = _thread.calls.pop(), state.native
    assert native is not None
    native.pop_context(call.token)
    if not _thread.calls:
        _threads_in_calls.discard(threading.get_ident())
    with contained(_ACTIVITY), runtime.without_torch_function():
        for node in autograd.nodes_behind(_tensors_in(output), since=call.first_node):
            if autograd.leaf_of(node) is None and eager_backward.MADE_BY not in node.metadata:
                node.metadata[eager_backward.MADE_BY] = (call.label, call.source)
                eager_backward.claim_saved(native, node)
        # With no output it has raised. In backward, a checkpoint is running its forward again.
        if not _threads_in_calls and output is not None and runtime.running_backward_pass() is None:
            _claim_survivors(native)


def _tensors_in(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple) and depth < _DEEPEST_NESTING:
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(each, depth + 1)


def _claim_survivors(native: Native) -> None:
    """What outlives the model's call was no temporary."""
    owners.keep_models_claimed(native)
    events = np.frombuffer(native.live_events(), EVENT)
    blocks = events[(events["action"] == Action.EXISTING_BLOCK) & np.isin(events["site"], list(_forward_sites))]
    output = definitions.owner_id("output", None)
    for address in np.setdiff1d(blocks["address"], events["address"][events["action"] == Action.CLAIM]).tolist():
        native.claim_unowned(address, output, 0)
