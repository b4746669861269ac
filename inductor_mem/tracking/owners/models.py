"""Which model each module belongs to, and its name there. Holds only weak references."""

import functools
import heapq
import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from inductor_mem.compat import runtime
from inductor_mem.native.api import shielded
from inductor_mem.tracking.owners.native_names import NativeNames
from inductor_mem.tracking.registry import Registry


@dataclass(eq=False)
class Model:
    root: weakref.ref[nn.Module]
    title: str = ""
    is_named_by_user: bool = False
    is_absorbed: bool = False  # it was a part that passed for a model until its parent was seen
    release_title: Any = None


@dataclass(eq=False)
class KnownModule:
    module: weakref.ref[nn.Module]
    label: int
    model: Model
    name: str
    parent: "KnownModule | None"
    slots: list[Any] = field(default_factory=list)  # model_state.py keeps these, and they go with the module
    shards: dict[str, weakref.ref[Any]] = field(default_factory=dict)  # FSDP2's records, and ZeRO's flat parameters


class _Titles:
    """Gives each model its class name as a title. If that is taken, the next model is Name#2."""

    def __init__(self) -> None:
        self._unused: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        self._released: dict[str, list[int]] = defaultdict(list)

    def give(self, model: Model, class_name: str) -> None:
        released = self._released[class_name]
        number = heapq.heappop(released) if released else next(self._unused[class_name])
        model.title = class_name if number == 1 else f"{class_name}#{number}"
        # A model lives, and keeps its title, for as long as any of its modules does.
        model.release_title = weakref.finalize(model, heapq.heappush, released, number)
        model.release_title.atexit = False


class Models:
    def __init__(self, labels: Registry) -> None:
        self.labels = labels
        self.version = 0
        """Changes whenever a module gains a label, changes it or goes."""
        self.freed_optimizer_states = 0  # as by load_state_dict(); optimizers then look again after their next step
        self.by_label: dict[int, KnownModule] = {}
        self._by_id: dict[int, KnownModule] = {}
        self._titles = _Titles()
        self.native_names = NativeNames()
        self.slots_by_tensor: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # as in `slots`
        self.optimizers: dict[weakref.ref[Any], Any] = {}  # optimizers.py keeps these; a WeakTable would slow each step

    def lookup(self, module: nn.Module | None) -> KnownModule | None:
        known = self._by_id.get(id(module))
        return known if known is not None and known.module() is module else None

    def known_modules(self) -> list[tuple[nn.Module, KnownModule]]:
        return [(module, known) for known in list(self._by_id.values()) if (module := known.module()) is not None]

    def within(self, known: KnownModule | None) -> list[KnownModule | None]:
        """Return the module and all that are inside it now. An unknown one is None."""
        module = None if known is None else known.module()
        return [] if module is None else [self.lookup(each) for _, each, _ in _walk(module, "", None, set())]

    def members(self, model: Model) -> list[tuple[nn.Module, KnownModule]]:
        """Return a model's modules, after registering any that it has gained. Return [] once its root is gone."""
        root = None if model.is_absorbed else model.root()
        return [] if root is None else self.register(root)

    def register(self, module: nn.Module, is_named_by_user: bool = False) -> list[tuple[nn.Module, KnownModule]]:
        """Register this module as a model, and return the modules that get their names from it."""
        root = unwrap(module)
        with self.labels.lock:
            members = list(_walk(root, "", None, set()))
            model = self._model_of(root, [each for _, each, _ in members[1:]], is_named_by_user)
            named = []
            for name, each, parent in members:
                known = self.lookup(each)
                define = functools.partial(self.labels.define_module, model.title, name, _checkpointing_of(each))
                if known is None or known.model.root() is None or (known.model is model and known.name != name):
                    known = self._add(each, define(), model, name, parent)
                elif known.model is not model and (is_named_by_user or known.model.is_absorbed):
                    known = self._add(each, define(correcting=known.label), model, name, parent)
                if known.model is model:
                    named.append((each, known))
            return named

    def roots_among(self, modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
        """Yield the modules that hold state and have no parent, largest first. Register each before taking the next."""
        candidates = [
            each for each in modules if runtime.wrapped_by(each) is None and not runtime.is_compilers_own(each)
        ]
        children = {id(unwrap(child)) for each in candidates for child in _children(each)}
        roots = [(count_state(each), each) for each in candidates if id(each) not in children]
        for count, root in sorted(roots, key=lambda pair: -pair[0]):
            # A part that has outlived its model keeps the names that it had there.
            is_part = (known := self.lookup(root)) is not None and known.name != ""
            if count > 0 and not is_part and not self.is_view_of_other_models(root):
                yield root

    def is_view_of_other_models(self, root: nn.Module) -> bool:
        """Return whether it only regroups other models' modules, as a slice such as ``blocks[:2]`` does."""
        if self.lookup(root) is not None or runtime.parameters_of(root) or runtime.buffers_of(root):
            return False
        return all((known := self.lookup(child)) is not None and known.name != "" for child in _children(root))

    def _model_of(self, root: nn.Module, descendants: list[nn.Module], is_named_by_user: bool) -> Model:
        for each in descendants:
            part = known.model if (known := self.lookup(each)) and known.model.root() is each else None
            if part is not None and (is_named_by_user or not part.is_named_by_user):
                part.is_absorbed = True
                part.release_title()
        known = self.lookup(root)
        if known is not None and known.model.root() is root and not known.model.is_absorbed:
            model = known.model
        else:
            self._titles.give(model := Model(weakref.ref(root)), runtime.users_class(root).__name__)
        model.is_named_by_user |= is_named_by_user
        return model

    def _add(self, module: nn.Module, label: int, model: Model, name: str, parent: nn.Module | None) -> KnownModule:
        if (earlier := self.lookup(module)) is not None and earlier.label != label:
            self._forget(id(module), earlier.label)
        reference = weakref.ref(
            module, shielded(self.labels.library, functools.partial(self._forget, id(module), label))
        )
        known = KnownModule(reference, label, model, name, self.lookup(parent))
        self._by_id[id(module)] = self.by_label[label] = known
        self.version += 1
        return known

    def _forget(self, key: int, label: int, _: object = None) -> None:
        """Forget a module. As a weakref callback that may run at exit, this takes no lock and uses no globals."""
        self._by_id.pop(key, None)
        if (known := self.by_label.pop(label, None)) is not None:
            known.slots.clear()
        self.labels.gone_modules.add(label)
        self.version += 1


def unwrap(module: nn.Module) -> nn.Module:
    while (inner := runtime.wrapped_by(module)) is not None:
        module = inner
    return module


def modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    """The user's own modules, without the wrappers around them, by the names that labels give them."""
    return {name: each for name, each, _ in _walk(model, "", None, set())}


def count_state(module: nn.Module, with_buffers: bool = True) -> int:
    """How many parameters and buffers the module and its descendants have."""
    stores = (runtime.parameters_of, runtime.buffers_of) if with_buffers else (runtime.parameters_of,)
    members = (each for _, each, _ in _walk(module, "", None, set()))
    return sum(tensor is not None for each in members for store in stores for tensor in store(each).values())


def ancestors(known: KnownModule | None) -> Iterator[KnownModule]:
    """The module itself, and then each one around it."""
    while known is not None:
        yield known
        known = known.parent


def common_ancestor(modules: Iterable[KnownModule | None]) -> int | None:
    """The label of the narrowest module that contains them all."""
    lines = [[each.label for each in ancestors(known)] for known in set(modules)]
    shared = set.intersection(*map(set, lines)) if lines else set()
    return next((label for label in lines[0] if label in shared), None) if shared else None


def _checkpointing_of(module: nn.Module) -> bool | None:
    """Read the switch that Transformers and Diffusers give their layers, without running the module's own code."""
    switch = vars(module).get("gradient_checkpointing", getattr(type(module), "gradient_checkpointing", None))
    return switch if type(switch) is bool else None


def _children(module: nn.Module) -> list[nn.Module]:
    return [child for child in runtime.children_of(module).values() if child is not None]


def _walk(
    module: nn.Module, name: str, parent: nn.Module | None, seen: set[int]
) -> Iterator[tuple[str, nn.Module, nn.Module | None]]:
    """As named_modules(), except that a wrapper shares the name of what it wraps, and no override is called."""
    if id(module) in seen:
        return
    seen.add(id(module))
    yield name, module, parent
    inner = runtime.wrapped_by(module)
    for key, child in list(runtime.children_of(module).items()):
        if child is not None:
            yield from _walk(child, name if child is inner else f"{name}.{key}" if name else key, module, seen)
