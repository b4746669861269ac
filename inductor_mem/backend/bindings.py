"""Which module instances each call of a graph is for, remembered so that a steady step need not work it out."""

import functools
import threading
from collections.abc import Iterator
from typing import Any

from inductor_mem.backend.inputs import Input
from inductor_mem.backend.scopes import Check, Scopes
from inductor_mem.compat import runtime
from inductor_mem.native.api import Native
from inductor_mem.recording.schema import FRAME_SCOPE
from inductor_mem.tracking import definitions, metadata, models

# How many forward calls may await their backward, and how many autograd nodes one of them may make.
_PENDING_BACKWARDS = 4096
_NODES_PER_CALL = 16


class Binding:
    """The graph as run for one set of module instances."""

    def __init__(self, compile_id: str | None, modules: dict[str, int], inputs: dict[int, Input]) -> None:
        self._compile_id = compile_id
        self._inputs = inputs
        self._input_owners: dict[int | None, int] = {}
        self.modules = modules
        self.contexts: dict[str | None, int] = {}
        self.has_second_names: bool | None = None  # known from the first tagged call on

    def context(self, native: Native, graph: str | None) -> int:
        if graph not in self.contexts:
            self.contexts[graph] = definitions.define_context(native, self._compile_id, graph, self.modules)
        return self.contexts[graph]

    def input_owners(self, args: tuple[Any, ...], tensors: list[Any]) -> Iterator[int]:
        """For these among the arguments."""
        places = {id(args[place]): place for place in self._inputs}
        for place in map(places.get, map(id, tensors)):
            if place not in self._input_owners:
                known = Input(None) if place is None else self._inputs[place]
                self._input_owners[place] = definitions.owner_id("input", self.modules.get(FRAME_SCOPE), *known)
            yield self._input_owners[place]

    @functools.cached_property
    def incoming_gradient_owner(self) -> int:
        return definitions.owner_id("temporary", self.modules.get(FRAME_SCOPE), "grad_output")


_Memo = tuple[int, list[Check], Binding | None]  # the version of the models that it is good for, checks, binding
_NOT_SEEN: _Memo = (-1, [], None)


class Bindings:
    def __init__(self, compile_id: str | None, scopes: Scopes, inputs: dict[int, Input]) -> None:
        self.unbound = Binding(compile_id, {}, inputs)
        self._inputs = inputs
        self._compile_id = compile_id
        self._scopes = scopes
        self._by_labels: dict[tuple[int | None, ...], Binding] = {}
        self._by_caller: dict[int, _Memo] = {}
        self._only: _Memo | None = None
        self._bound_at_version = models.version
        self._awaiting_backward: dict[int | None, tuple[int, Binding]] = {}  # sequence number: thread, binding

    def forget_contexts(self) -> None:
        for binding in {
            self.unbound,
            *self._by_labels.values(),
            *(each for _, each in self._awaiting_backward.values()),
        }:
            binding.contexts.clear()

    def sole(self) -> Binding:
        """Unbound if several instances share the graph."""
        found = list(self._by_labels.values())
        return found[0] if len(found) == 1 else self.unbound

    def recall(self, args: tuple[Any, ...]) -> Binding | None:
        """The path of a steady step, where each line runs on a cold cache and counts."""
        # Finding the caller means walking the stack, which a model with one instance can do without.
        version, checks, binding = self._only or self._by_caller.get(id(runtime.calling_module()), _NOT_SEEN)
        if version != models.version:
            return None
        if metadata.has_waited:
            metadata.hand_over()
        for index, holder, name in checks:
            if runtime.state_member(holder(), name) is not args[index]:
                return None
        return binding

    def bind(self, native: Native | None, args: tuple[Any, ...]) -> Binding:
        instances = self._scopes.instances(native, args)
        if self._bound_at_version != models.version:
            self._by_labels, self._by_caller, self._bound_at_version = {}, {}, models.version
        key = tuple([known.label if known else None for known in map(models.lookup, instances)])
        if (binding := self._by_labels.get(key)) is None:
            binding = self._by_labels[key] = Binding(self._compile_id, self._scopes.labels(instances), self._inputs)
        if native is not None and binding.has_second_names is None:
            binding.has_second_names = self._scopes.has_second_names(binding.modules, args)

        self._only = None
        # The id of a known module is safe to keep: the version changes when it goes.
        caller = runtime.calling_module()
        checks = self._scopes.recognizer(instances, args) if caller is None or models.lookup(caller) else None
        if checks is not None:
            self._by_caller[id(caller)] = (self._bound_at_version, checks, binding)
            if len(self._by_labels) == 1 and self._scopes.is_told_by_arguments():
                self._only = self._by_caller[id(caller)]
        return binding

    def expect_backward(self, first_node: int, binding: Binding) -> None:
        """For the autograd nodes that this thread has made since that one."""
        pending, thread = self._awaiting_backward, threading.get_ident()
        for node in range(first_node, runtime.next_sequence_number())[:_NODES_PER_CALL]:
            # Each thread numbers its own nodes. Where two disagree, no module is better than the wrong one.
            other_thread, other = pending.setdefault(node, (thread, binding))
            if other is not binding:
                pending[node] = (thread, binding if other_thread == thread else self.unbound)
        if len(pending) > 2 * _PENDING_BACKWARDS:
            self._awaiting_backward = dict(list(pending.items())[-_PENDING_BACKWARDS:])

    def of_running_backward(self) -> Binding | None:
        expected = self._awaiting_backward.get(runtime.running_backward_sequence_number())
        return expected[1] if expected else None
