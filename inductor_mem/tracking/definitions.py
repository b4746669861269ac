"""The meaning of every id that events use. Each definition reaches open recordings before its id is handed out."""

import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from inductor_mem.native.api import Native
from inductor_mem.recording.schema import Context, Definition, Module, Owner, Record, Site, Tag

Sink = Callable[[Sequence[Record]], None]

lock = threading.RLock()
"""Guards all of tracking's slow paths."""
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

gradient_sites: set[int] = set()
"""Those whose blocks need no claim to be known as a module's gradient."""

modules: dict[int, Module] = {}

_definitions: list[Definition] = []
_sinks: list[Sink] = []
_next_site = 1
_context_ids: dict[tuple[Any, ...], int] = {}
_module_ids = itertools.count(1)
_owner_ids: dict[tuple[Any, ...], int] = {}
_tag_ids = {"": 0}
_tag_texts = [""]


def everything() -> list[Definition]:
    with lock:
        return list(_definitions)


def add_sink(sink: Sink) -> None:
    """Give it the definitions so far, and each later one."""
    with lock:
        sink(_definitions)
        _sinks.append(sink)


def remove_sink(sink: Sink) -> None:
    with lock:
        _sinks.remove(sink)


def _publish(definitions: Sequence[Definition]) -> None:
    _definitions.extend(definitions)
    tell_sinks(definitions)


def tell_sinks(records: Sequence[Record]) -> None:
    """With the lock held."""
    for sink in _sinks:
        sink(records)


def as_native_text(text: str) -> bytes:
    """torch decodes what we put into its history as UTF-8, and would fail on a lone surrogate."""
    return text.encode("utf-8", "backslashreplace")


def define_sites(native: Native, rows: Sequence[Mapping[str, Any]]) -> int:
    """Return the id of the first; the others follow it."""
    global _next_site
    with lock:
        sites = [Site(id=site_id, **row) for site_id, row in enumerate(rows, start=_next_site)]
        first, _next_site = _next_site, _next_site + len(sites)
        _publish(sites)
    for site in sites:
        if site.role == "gradient" and site.scope is not None:
            gradient_sites.add(site.id)
        if site.metadata or site.replaces_metadata:
            native.define_site_metadata(site.id, as_native_text(site.metadata or ""), site.replaces_metadata)
    return first


def define_context(native: Native, compile_id: str | None, graph: str | None, modules: dict[str, int]) -> int:
    key = (compile_id, graph, *modules.items())
    with lock:
        if key not in _context_ids:
            context = Context(2 * len(_context_ids) + 1, compile_id, graph, modules)
            _publish([context])
            for compiling in (False, True):
                native.define_context(context.id + compiling, as_native_text(context.text(compiling) or ""))
            _context_ids[key] = context.id
        return _context_ids[key]


def define_module(model: str, name: str, correcting: int | None = None) -> int:
    with lock:
        module = Module(correcting or next(_module_ids), model, name)
        _publish([module])
        modules[module.id] = module
    return module.id


def owner_id(
    role: str,
    module: int | None,
    tensor: str | None = None,
    shape: tuple[int, ...] | None = None,
    dtype: str | None = None,
    size: int | None = None,
) -> int:
    key = (role, module, tensor, shape, dtype, size)
    with lock:
        if key not in _owner_ids:
            owner = Owner(len(_owner_ids) + 1, role, module, tensor, None if shape is None else [*shape], dtype, size)
            _publish([owner])
            _owner_ids[key] = owner.id
        return _owner_ids[key]


def tag_id(text: str) -> int:
    if text not in _tag_ids:
        with lock:
            if text not in _tag_ids:
                _publish([Tag(len(_tag_texts), text)])
                _tag_texts.append(text)
                _tag_ids[text] = len(_tag_texts) - 1
    return _tag_ids[text]


def tag_text(tag: int) -> str:
    return _tag_texts[tag]
