"""One graph that Dynamo handed us, with its forward and backward: what to push as their compile context."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

from torch.fx import GraphModule

from inductor_mem._problems import contained, report_fault, report_problem
from inductor_mem.annotations import automatic
from inductor_mem.backend import provenance
from inductor_mem.backend.bindings import Binding, Bindings
from inductor_mem.backend.inputs import tensor_inputs
from inductor_mem.backend.scopes import Scopes
from inductor_mem.compat import dynamo, runtime
from inductor_mem.native.api import Native
from inductor_mem.recording.schema import FRAME_SCOPE
from inductor_mem.tracking import (
    census,
    definitions,
    eager_backward,
    metadata,
    optimizers,
    owners,
    state,
    switch,
    task_tags,
)

_BINDING = "finding a graph's modules"

_Connect = Callable[[Native], definitions.Sites]

_latest_backward_pass: int | None = None
_pass_to_look_after: int | None = None
_being_compiled: contextvars.ContextVar["Region | None"] = contextvars.ContextVar("region", default=None)
being_compiled = _being_compiled.get
_regions: "weakref.WeakSet[Region]" = weakref.WeakSet()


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
        self._optimizer = optimizers.among(dynamo.frame_variables()["L"].values())
        self._run_code: CodeType | None = None
        self._first_captured: Binding | None = None
        self._is_shared = False
        self._is_ready_to_tag = self._has_run_untagged = False
        self._bindings = Bindings(
            self._compile_id, self.scopes, tensor_inputs(graph_module) if graph_module is not None else {}
        )
        self._unconnected: list[_Connect] = []
        self._connected: list[tuple[_Connect, definitions.Sites]] = []

        _regions.add(self)
        dynamo.on_next_reset(_release_all)
        census.allow_searches()
        if (native := state.tagging) is not None and graph_module is not None:
            self._bind(native, tuple(example_inputs))  # now, so that the peak while compiling counts the model

    @classmethod
    def anonymous(cls) -> "Region":
        """For generated code that is loaded outside a compile, as a precompiled artifact is."""
        return cls(None, (), None, may_capture=False)

    def add_module(self, graph: str, code: automatic.GeneratedCode, connect: _Connect) -> None:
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
                    context = self._bindings.sole().context(native, graph)
                    undo.callback(native.pop_context, native.push_context(context, 0, True))
            yield

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap what Dynamo will call, whose arguments say which module instances this call is for."""

        def run(*args: Any) -> Any:
            if (native := state.tagging) is None:
                return self._run_shared(compiled, args) if self._is_shared else compiled(*args)
            if task_tags.current.get():
                return self._run_for_task(compiled, args)
            try:
                known = self._bindings.recall(args) if self._is_ready_to_tag else None
                binding = known or self._bind(native, args)
                # A claim reaches back in time, so in a steady step it can wait until the GPU has its graph.
                if not (claims_later := known is not None and self._may_capture):
                    owners.claim_arguments(native, args, binding.input_owners)
                context = binding.context(native, self._entry_graph)
            except Exception as error:
                report_fault(_BINDING, error)
                binding, context, claims_later = self._bindings.unbound, 0, False
            first_node = runtime.next_sequence_number()
            token = native.push_context(context, 0, False)
            try:
                return compiled(*args)
            finally:
                native.pop_context(token)
                self._bindings.expect_backward(first_node, binding)
                if claims_later:
                    try:
                        owners.claim_arguments(native, args, binding.input_owners)
                    except Exception as error:
                        report_fault(_BINDING, error)

        self._run_code = run.__code__
        vars(run).update(getattr(compiled, "__dict__", {}))  # torch looks here for `serialize` and calling conventions
        return run

    def _run_for_task(self, compiled: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Wraps anew: a wrapper that called itself would be in a cycle, and keep its graph alive past a reset."""
        with metadata.tag(""):  # which hands the task's tags to the thread
            return self.wrap(compiled)(*args)

    def _run_shared(self, compiled: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Untagged, for one of several instances. A replayed forward may yet have its backward captured."""
        try:
            binding = self._bindings.recall(args) or self._bind(None, args)
        except Exception as error:
            report_fault(_BINDING, error)
            binding = self._bindings.unbound
        first_node = runtime.next_sequence_number()
        try:
            return compiled(*args)
        finally:
            self._bindings.expect_backward(first_node, binding)

    def describe_call(self, graph: str) -> automatic.Call:
        """The one running on this thread. Each instance's first forward is no replay, so must come here."""
        if graph == "backward":
            # Calls are not noted while only one instance is known.
            binding = self._bindings.of_running_backward() or self._first_captured or self._bindings.unbound
        elif (args := self._arguments_of_running_call()) is None:
            binding = self._bindings.unbound
        else:
            binding = self._bindings.recall(args) or self._bind(state.tagging, args)
            self._first_captured = self._first_captured or binding
            self._is_shared |= binding.modules != self._first_captured.modules
            if graph == "forward":  # its autograd node was made just before it began
                self._bindings.expect_backward(runtime.next_sequence_number() - 1, binding)
        modules = {
            scope: known for scope, label in binding.modules.items() if (known := definitions.modules.get(label))
        }
        return automatic.Call(" ".join(filter(None, (self._compile_id, graph))), self._code.get(graph), modules)

    def _arguments_of_running_call(self) -> tuple[Any, ...] | None:
        """Looked up only when needed, so that a replay need not put them anywhere."""
        found = runtime.locals_of_caller(self._run_code)
        return found["args"] if found is not None and found["self"] is self else None

    def begin_graph(self, native: Native, graph: str, gradients: list[Any]) -> int:
        """Return the context for generated code that wrap() did not call: backward, or that of an anonymous region."""
        self._connect_modules(native)
        if graph != "backward":
            return self._bindings.unbound.context(native, graph)
        binding = self._bindings.of_running_backward() or self._bindings.unbound
        _plan_look_at_gradients(binding)
        # Autograd makes zeros for each output that got no gradient, and those of unused logits are large.
        for tensor in native.unlabelled(gradients):
            native.claim_input(tensor, binding.incoming_gradient_owner)
        return binding.context(native, graph)

    def _connect_modules(self, native: Native) -> None:
        while self._unconnected:
            with definitions.lock:
                if self._unconnected:
                    connect = self._unconnected.pop()
                    self._connected.append((connect, connect(native)))

    def release(self) -> None:
        """Let go of all labels. Should the graph run again, it defines them anew."""
        with definitions.lock:
            self._unconnected += [connect for connect, _ in self._connected]
            self._connected, self._is_ready_to_tag = [], False
            self._bindings.forget_contexts()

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

    def _bind(self, native: Native | None, args: tuple[Any, ...]) -> Binding:
        if native is None:
            self._has_run_untagged, self._is_ready_to_tag = True, False
        else:
            self._prepare_to_tag(native)
        binding = self._bindings.bind(native, args)
        # Its hooks do nothing in a compiled step.
        if native is not None and self._optimizer is not None and (optimizer := self._optimizer()) is not None:
            optimizers.claim_state(native, optimizer)
        frame = definitions.modules.get(binding.modules.get(FRAME_SCOPE, 0))
        if native is not None and frame is not None:
            eager_backward.around_compiled_code(is_part=frame.name != "")
        return binding


def _release_all() -> None:
    """Inductor keeps generated modules, and so their regions, past a reset."""
    with contained("freeing labels"):
        for region in list(_regions):
            region.release()
        eager_backward.forget_compiled_code()
        definitions.release_compile_contexts()
        definitions.sweep()


def _plan_look_at_gradients(binding: Binding) -> None:
    """At most one for each backward pass."""
    global _latest_backward_pass, _pass_to_look_after
    if (backward_pass := runtime.running_backward_pass()) in (None, _pass_to_look_after):
        return
    is_new, _latest_backward_pass = backward_pass != _latest_backward_pass, backward_pass
    if binding.has_second_names or (is_new and owners.gradients_need_a_look()):
        _pass_to_look_after = backward_pass
        runtime.call_after_backward(_after_backward)


def _after_backward() -> None:
    if (native := state.tagging) is not None:
        try:
            owners.claim_gradients(native)
        except Exception as error:
            report_fault("labelling gradients", error)


def _runs_on_cpu(graph_module: GraphModule) -> bool:
    return [each.type for each in provenance.devices_of(graph_module, least_dimensions=1)] == ["cpu"]


CALLBACKS: tuple[Callable[..., Any], ...] = (_after_backward,)
