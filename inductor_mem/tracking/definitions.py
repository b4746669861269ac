"""The meaning of every id that events use. Each definition reaches open recordings before its id is handed out.

Ids are never used twice. A definition is forgotten once nothing can hand out its id, and no live block or recent event
has it.
"""

import itertools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from inductor_mem.native.api import Native
from inductor_mem.recording.schema import EVENT, Action, Context, Definition, Module, Owner, Record, Site, Tag
from inductor_mem.tracking import state

Sink = Callable[[Sequence[Record]], None]
_Ids = dict[type, set[int]]

_SWEPT_FROM_BYTES = 8 << 20
_BYTES_EACH = 400
_LAST_ID = 2**32 - 1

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
_tag_texts = {0: ""}
_new_contexts, _new_owners, _new_tags = itertools.count(1, 2), itertools.count(1), itertools.count(1)
_site_holders: weakref.WeakKeyDictionary["Sites", None] = weakref.WeakKeyDictionary()
_gone_modules: set[int] = set()
_tags_of_threads: dict[int, int] = {}
_weight = 0  # roughly the bytes that the definitions take
_weight_after_sweep = 0


class Sites:
    """Consecutive site ids, which stay defined for as long as this object lives."""

    def __init__(self, ids: range) -> None:
        self.ids = ids
        self.first = ids.start


def everything() -> list[Definition]:
    with lock:
        return list(_definitions)


def add_sink(sink: Sink) -> None:
    """Give it the definitions in use, and each later one."""
    with lock:
        sink(sweep())
        _sinks.append(sink)


def remove_sink(sink: Sink) -> None:
    with lock:
        _sinks.remove(sink)


def _publish(definitions: Sequence[Definition]) -> None:
    global _weight
    if _weight > max(_SWEPT_FROM_BYTES, 2 * _weight_after_sweep):
        sweep()
    tell_sinks(definitions)
    _definitions.extend(definitions)
    _weight += _weigh(definitions)


def _weigh(definitions: Sequence[Definition]) -> int:
    return sum(_BYTES_EACH + (len(each.text) if type(each) is Tag else 0) for each in definitions)


def release_module(label: int) -> None:
    """Takes no lock: the garbage collector calls it."""
    _gone_modules.add(label)


def release_compile_contexts() -> None:
    with lock:
        for key in [key for key in _context_ids if key[:2] != (None, None)]:
            del _context_ids[key]


def sweep() -> list[Definition]:
    """Returns those that later events may refer to. The rest are kept only for the recent ones."""
    global _weight, _weight_after_sweep
    with lock:
        gone = set(_gone_modules)
        for key in [key for key in _context_ids if any(label in gone for _, label in key[2:])]:
            del _context_ids[key]
        for key in [key for key in _owner_ids if key[1] in gone]:
            del _owner_ids[key]
        kept: _Ids = defaultdict(set)
        kept[Site].update(itertools.chain.from_iterable(each.ids for each in list(_site_holders)))
        kept[Context].update(_context_ids.values())
        kept[Owner].update(_owner_ids.values())
        kept[Tag].update(_tags_of_threads.values())
        kept[Module].update(modules.keys() - gone)
        in_use = _keep(kept, b"" if state.native is None else state.native.live_events())
        for tag in _tag_texts.keys() - kept[Tag] - {0}:
            del _tag_ids[_tag_texts.pop(tag)]
        _definitions[:] = _keep(kept, b"" if state.native is None else state.native.recent_events())

        gradient_sites.intersection_update(kept[Site])
        for label in gone - kept[Module]:
            modules.pop(label, None)
            _gone_modules.discard(label)
        _weight = _weight_after_sweep = _weigh(_definitions)
        return in_use


def _keep(kept: _Ids, raw_events: bytes) -> list[Definition]:
    """Add what these events refer to, and return all that is then kept."""
    events = np.frombuffer(raw_events, EVENT)
    is_claim, contexts = events["action"] == Action.CLAIM, events["context"][events["context"] != 0]
    columns = (events["site"][~is_claim], events["site"][is_claim], (contexts - 1) | 1, events["tag"])
    for kind, column in zip((Site, Owner, Context, Tag), columns, strict=True):
        kept[kind].update(np.unique(column).tolist())
    for each in _definitions:
        if isinstance(each, Context | Owner) and each.id in kept[type(each)]:
            kept[Module].update(each.modules.values() if isinstance(each, Context) else [each.module or 0])
    return [each for each in _definitions if each.id in kept[type(each)]]


def tell_sinks(records: Sequence[Record]) -> None:
    """With the lock held."""
    for sink in _sinks:
        sink(records)


def as_native_text(text: str) -> bytes:
    """torch decodes what we put into its history as UTF-8, and would fail on a lone surrogate."""
    return text.encode("utf-8", "backslashreplace")


def define_sites(native: Native, rows: Sequence[Mapping[str, Any]]) -> Sites:
    global _next_site
    with lock:
        sites = [Site(id=site_id, **row) for site_id, row in enumerate(rows, start=_next_site)]
        held = Sites(range(_next_site, _next_site + len(sites)))
        _site_holders[held], _next_site = None, held.ids.stop
        _publish(sites)
    for site in sites:
        if site.role == "gradient" and site.scope is not None:
            gradient_sites.add(site.id)
        if site.metadata or site.replaces_metadata:
            native.define_site_metadata(site.id, as_native_text(site.metadata or ""), site.replaces_metadata)
    return held


def define_context(native: Native, compile_id: str | None, graph: str | None, modules: dict[str, int]) -> int:
    key = (compile_id, graph, *modules.items())
    with lock:
        if key not in _context_ids:
            context = Context(next(_new_contexts), compile_id, graph, modules)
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
            owner = Owner(next(_new_owners), role, module, tensor, None if shape is None else [*shape], dtype, size)
            _publish([owner])
            _owner_ids[key] = owner.id
        return _owner_ids[key]


def tag_id(text: str) -> int:
    """For the calling thread to take as its own."""
    with lock:
        if (tag := _tag_ids.get(text)) is None:
            tag = (next(_new_tags) - 1) % _LAST_ID + 1
            _publish([Tag(tag, text)])
            _tag_ids[text], _tag_texts[tag] = tag, text
        if tag:
            _tags_of_threads[threading.get_ident()] = tag
        else:
            _tags_of_threads.pop(threading.get_ident(), None)
        return tag


def tag_text(tag: int) -> str:
    return _tag_texts.get(tag, "")
