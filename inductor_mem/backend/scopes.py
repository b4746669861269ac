"""From the scopes that a graph's sites name to the modules that one call of it really runs.

One graph may serve many instances (the blocks of a regionally compiled model, a child with a graph break), so the
modules seen while compiling are only the first guess.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.fx import GraphModule

from inductor_mem.backend import nested, paths, provenance
from inductor_mem.backend.paths import Step
from inductor_mem.compat import dynamo, runtime
from inductor_mem.native.api import Native
from inductor_mem.recording.schema import FRAME_SCOPE
from inductor_mem.tracking import census, models, owners

_REMEMBERED_INSTANCES = 1024

Check = tuple[int, weakref.ref[nn.Module], str]  # that this argument is what this module keeps under this name


@dataclass
class _Root:
    """The first module on some of the graph's paths."""

    kind: type
    first_seen: weakref.ref[nn.Module]
    is_caller: bool
    # The graph's arguments that are its state, with their paths from it. They tell instances apart.
    anchors: list[tuple[int, tuple[Step, ...]]] = field(default_factory=list)
    by_anchors: dict[tuple[int, ...], weakref.ref[nn.Module] | None] = field(default_factory=dict)
    searched_at_version: int = -1

    def instance(self, native: Native | None, args: Sequence[Any], caller: nn.Module | None) -> nn.Module | None:
        if self.is_caller and type(caller) is self.kind and self._holds(caller, args, self.anchors[-1:]):
            return caller
        if self.searched_at_version != models.version or len(self.by_anchors) >= _REMEMBERED_INSTANCES:
            self.by_anchors.clear()
        key = tuple([id(args[index]) for index, _ in self.anchors])
        if key in self.by_anchors:
            if (reference := self.by_anchors[key]) is None:
                return None
            if (module := reference()) is not None and self._holds(module, args, self.anchors[-1:]):
                return module
        found = self._search(native, args)
        self.searched_at_version = models.version
        self.by_anchors[key] = None if found is None else weakref.ref(found)
        return found

    def _search(self, native: Native | None, args: Sequence[Any]) -> nn.Module | None:
        first = self.first_seen()
        if self.anchors and first is not None and self._holds(first, args, self.anchors):
            return first
        matches = self._matches(first, args)
        # Without anchors, one match proves something only if no other instance is waiting to be found.
        if (not matches or not self.anchors) and census.may_search():
            census.find_models(native)
            matches = self._matches(first, args)
        return matches[0] if len(matches) == 1 else None

    def _matches(self, first: nn.Module | None, args: Sequence[Any]) -> list[nn.Module]:
        candidates = [each for each, _ in models.known_modules() if type(each) is self.kind and each is not first]
        return [each for each in (first, *candidates) if each is not None and self._holds(each, args, self.anchors)]

    @staticmethod
    def _holds(module: Any, args: Sequence[Any], anchors: list[tuple[int, tuple[Step, ...]]]) -> bool:
        return all(paths.follow(module, steps) is args[index] for index, steps in anchors)


class Scopes:
    def __init__(self, graph_module: GraphModule | None = None, example_inputs: Sequence[Any] = ()) -> None:
        self.parameter_paths: dict[int, str | None] = {}  # by the input's place
        self._roots: dict[tuple[Step, ...], _Root] = {}
        self._located: dict[str, tuple[tuple[Step, ...], tuple[Step, ...]]] = {}  # scope: its root, and the rest
        self._outer: dict[str, str] = {}
        self._self: tuple[Step, ...] | None = None
        if graph_module is not None:
            self._read(graph_module, example_inputs)

    def _read(self, graph_module: GraphModule, example_inputs: Sequence[Any]) -> None:
        variables, caller = dynamo.frame_variables(), next(runtime.modules_being_called(), None)

        def locate(path: str | None) -> tuple[tuple[Step, ...], tuple[Step, ...]] | None:
            steps = (paths.parse(path) if path else None) or ()
            for length in range(2, len(steps) + 1):
                module = paths.follow(variables, steps[:length])
                if issubclass(type(module), nn.Module):
                    is_caller = caller is not None and models.unwrap(caller) is module
                    self._roots.setdefault(steps[:length], _Root(type(module), weakref.ref(module), is_caller))
                    return steps[:length], steps[length:]
            return None

        def add(scope: str, outer: str) -> None:
            if scope not in self._outer:
                self._outer[scope] = outer
                if (location := locate(scope)) is not None:
                    self._located[scope] = location

        for node in provenance.all_nodes(graph_module):
            stack = provenance.scope_stack(node)
            for outer, scope in zip([FRAME_SCOPE, *stack], stack, strict=False):
                add(scope, outer)
            if (renaming := nested.renaming_of(node)) is not None:
                for _, scope in renaming.scopes:
                    add(scope, renaming.own_scope)
        if (own := locate("L['self']")) is not None:
            self._self = own[0]
        placeholders = graph_module.graph.find_nodes(op="placeholder")
        for index, (node, example) in enumerate(zip(placeholders, example_inputs, strict=False)):
            path = dynamo.path_of_input(node)
            location = locate(path)
            if (
                location is not None
                and location[1]
                and paths.follow(variables, (*location[0], *location[1])) is example
            ):
                anchors = self._roots[location[0]].anchors
                # The last is the one checked in every call, and a parameter is the least likely to be shared.
                anchors.insert(len(anchors) if isinstance(example, nn.Parameter) else 0, (index, location[1]))
            if isinstance(example, nn.Parameter):
                self.parameter_paths[index] = None
                if path and location and (holder := path.rpartition(".")[0]):
                    self.parameter_paths[index] = path
                    add(holder, FRAME_SCOPE)

    def instances(self, native: Native | None, args: Sequence[Any]) -> tuple[nn.Module | None, ...]:
        """The module that is calling, then each root. A module without a name, and no way to get one, is None."""
        if native is None:  # no search will find the model around a part, so start from the outside
            for caller in reversed(list(runtime.modules_being_called())):
                _has_name(native, models.unwrap(caller))
        innermost = named = outermost = None
        for outermost in runtime.modules_being_called():
            module = models.unwrap(outermost)
            innermost = module if innermost is None else innermost
            if _has_name(native, module):
                named = module
                break
        if named is None and outermost is not None:
            named = models.unwrap(outermost)
            census.introduce(native, named)
        # Under DDP, stateless wrappers of Dynamo's own stand between a module and the pieces of its graph.
        roots = [
            root.instance(native, args, innermost if type(innermost) is root.kind else named)
            for root in self._roots.values()
        ]
        return (named, *(root if root is not None and _has_name(native, root) else None for root in roots))

    def is_told_by_arguments(self) -> bool:
        """Whether the graph's arguments alone say which instances it runs for, whoever calls it."""
        return self._self is not None and all(root.anchors for root in self._roots.values())

    def recognizer(self, instances: tuple[nn.Module | None, ...], args: Sequence[Any]) -> list[Check] | None:
        """What a later call from the same caller must pass to be for these instances too; None if nothing can tell."""
        checks = []
        for root, module in zip(self._roots.values(), instances[1:], strict=True):
            for index, steps in root.anchors[-1:]:
                holder, name = paths.follow(module, steps[:-1]), str(steps[-1])
                if not isinstance(holder, nn.Module) or runtime.state_member(holder, name) is not args[index]:
                    return None
                checks.append((index, weakref.ref(holder), name))
        return checks

    def labels(self, instances: tuple[nn.Module | None, ...]) -> dict[str, int]:
        """The label of each scope's module; failing that, of the nearest scope around it."""
        caller, *rest = instances
        roots = dict(zip(self._roots, rest, strict=True))
        frame = models.lookup(roots[self._self]) if self._self else None
        frame = frame or models.lookup(caller)
        if frame is None:
            # A function that runs one model: what it does besides, such as the loss, is the whole model's.
            involved = {known.model for known in map(models.lookup, rest) if known is not None}
            frame = models.lookup(involved.pop().root()) if len(involved) == 1 else None

        labels = {FRAME_SCOPE: frame.label} if frame else {}
        for scope, outer in self._outer.items():  # an outer scope comes before its inner ones
            root, steps = self._located.get(scope, ((), ()))
            if (known := models.lookup(paths.follow(roots.get(root), steps))) is not None:
                labels[scope] = known.label
            elif outer in labels:
                labels[scope] = labels[outer]
        return labels

    def has_second_names(self, labels: dict[str, int], args: Sequence[Any]) -> bool:
        """Whether the graph reaches a tied parameter by a name that is not its first."""
        for index, path in self.parameter_paths.items():
            if path is not None and (slot := owners.slot_of(args[index])) is not None:
                holder, _, name = path.rpartition(".")
                if (labels.get(holder), name) != (slot.known.label, slot.attribute):
                    return True
        return False


def _has_name(native: Native | None, module: nn.Module) -> bool:
    """A stray module without state, a loss made in each step say, is not worth a name of its own."""
    if models.lookup(module) is None and models.has_state(module):
        census.introduce(native, module)
    return models.lookup(module) is not None
