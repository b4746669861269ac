"""User metadata: one string for each thread, which tag() scopes extend."""

import contextlib
import functools
import json
import threading
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import torch

from inductor_mem.compat import runtime
from inductor_mem.recording.tags import join_metadata
from inductor_mem.tracking import definitions, state

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _ThreadState(threading.local):
    """The native library holds the metadata once it is loaded. Until then it waits here."""

    def __init__(self) -> None:
        self.waiting = ""
        self.outer_values: list[tuple[str, str | None]] = []


_thread = _ThreadState()
_inherited = runtime.InheritedLocal("inductor_mem_tags", "")  # open scopes, for backward without the native library

has_waited = False
"""Whether any thread may have something for hand_over()."""


def set_memory_metadata(metadata: str) -> None:
    """Attach a string to this thread's allocations from now on. "" clears it.

    It also holds on autograd's threads for a backward() that this thread calls.
    """
    if not torch.compiler.is_dynamo_compiling():  # only under other backends: ours traces these functions itself
        _store(render(metadata))


def get_memory_metadata() -> str:
    """This thread's metadata, with the open tag() scopes joined by "/"."""
    if torch.compiler.is_dynamo_compiling():
        return ""
    if _thread.waiting or state.native is None:
        return _thread.waiting or _inherited.get()
    return definitions.tag_text(state.native.metadata_id())


def tag(value: str | dict[str, Any]) -> "TagScope":
    """Add to the metadata for a block, or for each call of a decorated function. A dict is stored as JSON."""
    if torch.compiler.is_dynamo_compiling():
        return cast(TagScope, contextlib.nullcontext())
    return TagScope(render(value))


class TagScope:
    def __init__(self, text: str) -> None:
        self._text = text

    def __enter__(self) -> None:
        outer = get_memory_metadata()
        _thread.outer_values.append((outer, _inherited.get() if state.native is None else None))
        _store(join_metadata(outer, self._text))

    def __exit__(self, *exception: object) -> None:
        # A generator may be closed on a thread other than the one that entered its scope.
        if _thread.outer_values:
            outer, inherited = _thread.outer_values.pop()
            # On autograd's threads, what was inherited must not stay behind as the thread's own.
            is_borrowed = state.native is None and inherited and not _thread.outer_values
            _store("" if is_borrowed else outer)
            if inherited is not None:
                _inherited.set(inherited)

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        return decorated(function, tag, self._text)


def decorated(function: Callable[_P, _R], open_scope: Callable[[str], Any], text: str) -> Callable[_P, _R]:
    def tagged(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with open_scope(text):
            return function(*args, **kwargs)

    # Dynamo counts recompiles for each code object, so decorated functions must not share one.
    name = getattr(function, "__name__", "function")
    cast(types.FunctionType, tagged).__code__ = tagged.__code__.replace(co_name=f"tagged_{name}")
    return functools.wraps(function)(tagged)


SCOPE_METHODS: tuple[Callable[..., Any], ...] = (TagScope.__enter__, TagScope.__exit__, TagScope.__call__)


def render(value: Any) -> str:
    if isinstance(value, str):
        return str.__str__(value)
    if not isinstance(value, dict):
        raise TypeError(f"memory metadata must be a str or a dict, not {type(value).__name__}")
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise TypeError(f"a dict of memory metadata must be JSON-serialisable: {error}") from error


def hand_over() -> None:
    """Give the native library what this thread set before it was loaded."""
    if _thread.waiting:
        _store(_thread.waiting)


def _store(text: str) -> None:
    global has_waited
    if state.native is None:
        _thread.waiting = text
        has_waited = True
        if _thread.outer_values:
            _inherited.set(text)
    else:
        _thread.waiting = ""
        state.native.set_metadata(definitions.tag_id(text), definitions.as_native_text(text))
