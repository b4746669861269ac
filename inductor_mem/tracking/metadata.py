"""User metadata: one string for each thread, which tag() scopes extend."""

import contextlib
import functools
import inspect
import json
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import torch

from inductor_mem.compat import runtime
from inductor_mem.recording.tags import join_metadata
from inductor_mem.tracking import definitions, state, task_tags

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _ThreadState(threading.local):
    """The native library holds the metadata once it is loaded. Until then it waits here."""

    def __init__(self) -> None:
        self.waiting = ""
        self.outer_values: list[tuple[str, str | None, task_tags.Open]] = []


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
    return functools.reduce(join_metadata, (text for _, text in task_tags.current.get()), _threads_metadata())


def _threads_metadata() -> str:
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
        self._is_tasks = False

    def __enter__(self) -> None:
        of_task = task_tags.current.get()
        if task_tags.is_coroutines(sys._getframe(1)):
            self._is_tasks = True
            task_tags.current.set((*of_task, (self, self._text)))
            return
        # Until this scope ends no other task can run, so the thread may have the task's tags too.
        text = join_metadata(get_memory_metadata(), self._text)
        _thread.outer_values.append((_threads_metadata(), _inherited.get() if state.native is None else None, of_task))
        if of_task:
            task_tags.current.set(())
        _store(text)

    def __exit__(self, *exception: object) -> None:
        if (of_task := task_tags.current.get()) and of_task[-1][0] is self:
            task_tags.current.set(of_task[:-1])
        # A generator or a coroutine may be closed elsewhere than where it entered its scope.
        elif _thread.outer_values and not self._is_tasks:
            outer, inherited, of_task = _thread.outer_values.pop()
            if of_task:
                task_tags.current.set(of_task)
            # On autograd's threads, what was inherited must not stay behind as the thread's own.
            is_borrowed = state.native is None and inherited and not _thread.outer_values
            _store("" if is_borrowed else outer)
            if inherited is not None:
                _inherited.set(inherited)

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        return decorated(function, tag, self._text)


def decorated(function: Callable[_P, _R], open_scope: Callable[[str], Any], text: str) -> Callable[_P, _R]:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{function.__name__} is a generator: a scope around its call would end before any of it runs")
    if inspect.iscoroutinefunction(function):

        @functools.wraps(function)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with open_scope(text):
                return await function(*args, **kwargs)

        return cast(Callable[_P, _R], awaited)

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
