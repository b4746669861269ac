"""Which model each module belongs to, and its name there. Holds only weak references."""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import nn

from inductor_mem.compat import runtime
from inductor_mem.tracking import definitions


@dataclass(eq=False)
class Model:
    root: weakref.ref[nn.Module]
    title: str
    named_by_user: bool


@dataclass(eq=False)
class KnownModule:
    module: weakref.ref[nn.Module]
    label: int
    model: Model
    name: str


_known: dict[int, KnownModule] = {}
_models: list[Model] = []

version = 0
"""Changes whenever a module gains a label, changes it or goes."""


def name_modules(model: nn.Module) -> None:
    """Take module names from this model, rather than from the largest one that contains them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"name_modules takes a torch.nn.Module, not {type(model).__name__}")
    register(model, named_by_user=True)


def lookup(module: nn.Module | None) -> KnownModule | None:
    known = _known.get(id(module))
    return known if known is not None and known.module() is module else None


def known_modules() -> list[tuple[nn.Module, KnownModule]]:
    return [(module, known) for known in list(_known.values()) if (module := known.module()) is not None]


def live_models() -> set[Model]:
    return {model for model in _models if model.root() is not None}


def has_state(module: nn.Module) -> bool:
    return _state_count(module) > 0


def unwrap(module: nn.Module) -> nn.Module:
    while (inner := runtime.wrapped_by(module)) is not None:
        module = inner
    return module


def common_ancestor(modules: Iterable[KnownModule | None]) -> int | None:
    """The label of the narrowest module that contains them all."""
    members = set(modules)
    known = [each for each in members if each is not None]
    if not known or len(known) < len(members) or len({each.model for each in known}) > 1:
        return None
    ancestor = known[0].model.root()
    for parts in zip(*(each.name.split(".") for each in known), strict=False):
        children = runtime.children_of(unwrap(ancestor)) if ancestor is not None else {}
        if len(set(parts)) > 1 or parts[0] not in children:
            break
        ancestor = children[parts[0]]
    found = lookup(ancestor)
    return found.label if found else None


def register_roots_among(modules: Iterable[nn.Module]) -> None:
    """Register, largest first, those that hold state and are nobody's child."""
    candidates = [each for each in modules if runtime.wrapped_by(each) is None and not runtime.is_compilers_own(each)]
    children = {id(unwrap(child)) for each in candidates for child in _children(each)}
    roots = [(_state_count(each), each) for each in candidates if id(each) not in children]
    for count, root in sorted(roots, key=lambda pair: -pair[0]):
        # A part that has outlived its model keeps the names that it had there.
        is_part = (known := lookup(root)) is not None and known.name != ""
        if count > 0 and not is_part and not _is_view_of_other_models(root):
            register(root)


def refresh() -> None:
    """Take in the modules that known models have gained since."""
    for model in list(_models):
        if (root := model.root()) is not None:
            register(root)


def register(module: nn.Module, named_by_user: bool = False) -> None:
    global version
    root = unwrap(module)
    with definitions.lock:
        _models[:] = [each for each in _models if each.root() is not None]
        members = list(_walk(root, "", set()))
        inside = {id(each) for _, each in members}
        model = next((each for each in _models if each.root() is root), None)
        # Parts that passed for models until their parent was seen.
        parts = [m for m in _models if m is not model and id(m.root()) in inside]
        parts = [m for m in parts if named_by_user or not m.named_by_user]
        _models[:] = [each for each in _models if each not in parts]
        if model is None:
            model = Model(weakref.ref(root), _unused_title(runtime.users_class(root).__name__), named_by_user)
            _models.append(model)
        model.named_by_user |= named_by_user

        for name, each in members:
            known = lookup(each)
            is_orphan = known is not None and known.model.root() is None
            if known is None or is_orphan or (known.model is model and known.name != name):
                label = definitions.define_module(model.title, name)
                if known is not None:
                    definitions.release_module(known.label)
            elif known.model is not model and (named_by_user or known.model not in _models):
                label = definitions.define_module(model.title, name, correcting=known.label)
            else:
                continue
            _known[id(each)] = KnownModule(_reference(each, label), label, model, name)
            version += 1


def _reference(module: nn.Module, label: int) -> weakref.ref[nn.Module]:
    release = definitions.release_module  # globals may be gone when the interpreter ends

    def forget(_: object, key: int = id(module), table: dict[int, KnownModule] = _known) -> None:
        global version
        table.pop(key, None)
        release(label)
        version += 1

    return weakref.ref(module, forget)


def _unused_title(class_name: str) -> str:
    taken = {model.title for model in _models}
    taken |= {known.model.title for known in list(_known.values()) if known.model.root() is None}  # parts live on
    titles = itertools.chain([class_name], (f"{class_name}#{number}" for number in itertools.count(2)))
    return next(title for title in titles if title not in taken)


def _children(module: nn.Module) -> list[nn.Module]:
    return [child for _, child in runtime.children_of(module).items() if child is not None]


def _walk(module: nn.Module, name: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """As named_modules(), except that a wrapper shares the name of what it wraps, and no override is called."""
    if id(module) in seen:
        return
    seen.add(id(module))
    yield name, module
    inner = runtime.wrapped_by(module)
    for key, child in list(runtime.children_of(module).items()):
        if child is not None:
            yield from _walk(child, name if child is inner else f"{name}.{key}" if name else key, seen)


def _state_count(module: nn.Module) -> int:
    members = (each for _, each in _walk(module, "", set()))
    return sum(len(runtime.parameters_of(each)) + len(runtime.buffers_of(each)) for each in members)


def _is_view_of_other_models(root: nn.Module) -> bool:
    """A slice such as ``blocks[:2]`` is a module with no parent, and nothing of its own."""
    if lookup(root) is not None or runtime.parameters_of(root) or runtime.buffers_of(root):
        return False
    return all((known := lookup(child)) is not None and known.name != "" for child in _children(root))
