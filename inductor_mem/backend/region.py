"""One graph that Dynamo handed us, with its forward and backward: what to push as their compile context."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.fx import GraphModule

from inductor_mem._config import config
from inductor_mem._problems import contained, report_fault, report_problem
from inductor_mem.annotations import automatic, capture
from inductor_mem.backend import provenance
from inductor_mem.backend.scopes import Check, Scopes
from inductor_mem.compat import dynamo, runtime
from inductor_mem.native.api import Native
from inductor_mem.recording.schema import FRAME_SCOPE
from inductor_mem.tracking import census, definitions, metadata, models, owners, state, switch

# How many forward calls may await their backward, and how many autograd nodes one of them may make.
_PENDING_BACKWARDS = 4096
_NODES_PER_CALL = 16


_latest_backward_pass: int | None = None
_being_compiled: contextvars.ContextVar["Region | None"] = contextvars.ContextVar("region", default=None)
being_compiled = _being_compiled.get


class _Binding:
    """The region as run for one set of module instances."""

    def __init__(self, compile_id: str | None, modules: dict[str, int]) -> None:
        self._compile_id = compile_id
        self.modules = modules
        self._contexts: dict[str | None, int] = {}

    def context(self, native: Native, graph: str | None) -> int:
        if graph not in self._contexts:
            self._contexts[graph] = definitions.define_context(native, self._compile_id, graph, self.modules)
        return self._contexts[graph]

    @functools.cached_property
    def input_owner(self) -> int:
        return definitions.owner_id("input", self.modules.get(FRAME_SCOPE))


_Memo = tuple[int, list[Check], _Binding | None]  # the version of the models that it is good for, checks, binding
_NOT_SEEN: _Memo = (-1, [], None)


class Region:
    def __init__(
        self,
        graph_module: GraphModule | None,
        example_inputs: Sequence[Any],
        untaggable_mode: str | None,
        may_capture: bool,
    ) -> None:
        self.untaggable_mode = untaggable_mode
        self.scopes = Scopes(graph_module, example_inputs)
        self._compile_id = dynamo.current_compile_id()
        self._entry_graph: str | None = None
        self._on_cpu = graph_module is not None and _runs_on_cpu(graph_module)
        self.uses_gpu = graph_module is not None and any(
            each.type == "cuda" for each in provenance.devices_of(graph_module)
        )
        self._may_capture = may_capture
        self._code: dict[str, automatic.GeneratedCode] = {}
        self._running = threading.local()  # the binding of this thread's forward call, where kernels may be annotated
        self._is_ready_to_tag = self._has_run_untagged = False
        self._unbound = _Binding(self._compile_id, {})
        self._bindings: dict[tuple[int | None, ...], _Binding] = {}
        self._by_caller: dict[int, _Memo] = {}
        self._only: _Memo | None = None
        self._bound_at_version = models.version
        self._unconnected: list[Callable[[Native], None]] = []
        self._awaiting_backward: dict[int | None, tuple[int, _Binding]] = {}  # sequence number: thread, binding

        census.allow_searches()
        if (native := state.tagging) is not None and graph_module is not None:
            self._bind(native, tuple(example_inputs))  # now, so that the peak while compiling counts the model

    @classmethod
    def anonymous(cls) -> "Region":
        """For generated code that is loaded outside a compile, as a precompiled artifact is."""
        return cls(None, (), None, may_capture=False)

    def add_module(self, graph: str, code: automatic.GeneratedCode, connect: Callable[[Native], None]) -> None:
        """`connect` is called before the module first runs with tagging on."""
        self._unconnected.append(connect)
        self._code[graph] = code
        self._is_ready_to_tag = False
        if graph != "backward":
            self._entry_graph = graph

    @contextlib.contextmanager
    def compiling(self, graph: str | None) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.callback(_being_compiled.reset, _being_compiled.set(self))
            if (native := state.tagging) is not None:
                with contained("labelling a compilation"):
                    # What compiling takes is the module's, unless several instances share the graph.
                    bindings = list(self._bindings.values())
                    context = (bindings[0] if len(bindings) == 1 else self._unbound).context(native, graph)
                    undo.callback(native.pop_context, native.push_context(context, 0, True))
            yield

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap what Dynamo will call, whose arguments say which module instances this call is for."""

        def run(*args: Any) -> Any:
            if (native := state.tagging) is None:
                if (self._may_capture or capture.is_enabled) and config.annotate_kernels:
                    return self._run_untagged(compiled, args)
                return compiled(*args)
            try:
                binding = (self._is_ready_to_tag and self._recall(args)) or self._bind(native, args)
                owners.claim_arguments(native, args, binding.input_owner)
                context = binding.context(native, self._entry_graph)
            except Exception as error:
                report_fault("finding a graph's modules", error)
                binding, context = self._unbound, 0
            if self._may_capture or capture.is_enabled:
                self._running.binding = binding
            first_node = runtime.next_sequence_number()
            token = native.push_context(context, 0, False)
            try:
                return compiled(*args)
            finally:
                native.pop_context(token)
                self._expect_backward(first_node, binding)

        vars(run).update(getattr(compiled, "__dict__", {}))  # torch looks here for `serialize` and calling conventions
        return run

    def _run_untagged(self, compiled: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Any call may turn out to be captured, forward or backward, so each must know its modules."""
        try:
            binding = self._recall(args) or self._bind(None, args)
        except Exception as error:
            report_fault("finding a graph's modules", error)
            binding = self._unbound
        self._running.binding = binding
        first_node = runtime.next_sequence_number()
        try:
            return compiled(*args)
        finally:
            self._expect_backward(first_node, binding)

    def describe_call(self, graph: str) -> automatic.Call:
        """The one that is running on this thread."""
        binding = self._backward_binding() if graph == "backward" else getattr(self._running, "binding", self._unbound)
        modules = {scope: definitions.modules[label] for scope, label in binding.modules.items()}
        return automatic.Call(" ".join(filter(None, (self._compile_id, graph))), self._code.get(graph), modules)

    def _backward_binding(self) -> _Binding:
        expected = self._awaiting_backward.get(runtime.running_backward_sequence_number())
        return expected[1] if expected else self._unbound

    def begin_graph(self, native: Native, graph: str) -> int:
        """Return the context for generated code that wrap() did not call: backward, or that of an anonymous region."""
        global _latest_backward_pass
        self._connect_modules(native)
        if graph != "backward":
            return self._unbound.context(native, graph)
        backward_pass = runtime.running_backward_pass()
        if backward_pass is not None and backward_pass != _latest_backward_pass:
            _latest_backward_pass = backward_pass
            if owners.gradients_need_a_look():
                runtime.call_after_backward(_after_backward)
        return self._backward_binding().context(native, graph)

    def _connect_modules(self, native: Native) -> None:
        while self._unconnected:
            with definitions.lock:
                if self._unconnected:
                    self._unconnected.pop()(native)

    def _recall(self, args: tuple[Any, ...]) -> _Binding | None:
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

    def _prepare_to_tag(self, native: Native) -> None:
        if self.untaggable_mode is not None:
            report_problem(
                self.untaggable_mode,
                f"under {self.untaggable_mode}, allocations in compiled code have no buffer, op, module or line. "
                f"Turn {self.untaggable_mode} off to get them.",
            )
        if self._on_cpu:
            switch.note_cpu_work()
        metadata.hand_over()
        self._connect_modules(native)
        if self._has_run_untagged:  # it named its modules without a search for the models around them
            self._has_run_untagged = False
            census.find_models(native)
        self._is_ready_to_tag = True

    def _bind(self, native: Native | None, args: tuple[Any, ...]) -> _Binding:
        if native is None:
            self._has_run_untagged, self._is_ready_to_tag = True, False
        else:
            self._prepare_to_tag(native)
        instances = self.scopes.instances(native, args)
        if self._bound_at_version != models.version:
            self._bindings, self._by_caller, self._bound_at_version = {}, {}, models.version
        key = tuple([known.label if known else None for known in map(models.lookup, instances)])
        if (binding := self._bindings.get(key)) is None:
            binding = self._bindings[key] = _Binding(self._compile_id, self.scopes.labels(instances))

        self._only = None
        # The id of a known module is safe to keep: the version changes when it goes.
        caller = runtime.calling_module()
        if (caller is None or models.lookup(caller)) and (
            checks := self.scopes.recognizer(instances, args)
        ) is not None:
            self._by_caller[id(caller)] = (self._bound_at_version, checks, binding)
            if len(self._bindings) == 1 and self.scopes.is_told_by_arguments():
                self._only = self._by_caller[id(caller)]
        return binding

    def _expect_backward(self, first_node: int, binding: _Binding) -> None:
        pending, thread = self._awaiting_backward, threading.get_ident()
        for node in range(first_node, runtime.next_sequence_number())[:_NODES_PER_CALL]:
            # Each thread numbers its own nodes. Where two disagree, no module is better than the wrong one.
            other_thread, other = pending.setdefault(node, (thread, binding))
            if other is not binding:
                pending[node] = (thread, binding if other_thread == thread else self._unbound)
        if len(pending) > 2 * _PENDING_BACKWARDS:
            self._awaiting_backward = dict(list(pending.items())[-_PENDING_BACKWARDS:])


def _after_backward() -> None:
    if (native := state.tagging) is not None:
        try:
            owners.claim_gradients(native)
        except Exception as error:
            report_fault("labelling gradients", error)


def _runs_on_cpu(graph_module: GraphModule) -> bool:
    return [each.type for each in provenance.devices_of(graph_module, least_dimensions=1)] == ["cpu"]
