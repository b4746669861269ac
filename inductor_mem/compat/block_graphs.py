"""Compiles one graph of a block so that it behaves as eager code does. Other compiles keep the job's settings."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch._dynamo import config as dynamo_config
from torch._dynamo import eval_frame
from torch._functorch import config as autograd_config
from torch._inductor import ir, lowering
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._prims import rng_prims
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils._ordered_set import OrderedSet

from inductor_mem.compat import patches
from inductor_mem.compat.long_sequences import has_hooks

without_compiling: Callable[[Callable[..., Any]], Callable[..., Any]] = eval_frame.RunOnlyContext()
"""Wraps a function so that it runs a graph that it already has, or else its own Python."""

_DYNAMO = {
    "optimize_ddp": False,  # DDP's buckets fill between the blocks as it is
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would never run
    "use_numpy_random_stream": True,  # or torch would draw in NumPy's place
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # a block may have the job's checkpoint inside its forward
    "automatic_dynamic_shapes": True,
    "suppress_errors": False,
}
_AUTOGRAD = {
    "force_non_lazy_backward_lowering": True,  # so that backward gets these settings, and fails before anything has run
    "backward_pass_autocast": "off",
    "donated_buffer": True,  # none is donated, but torch refuses retain_graph unless it has looked for some
}
_INDUCTOR = {"fallback_random": True, "reorder_for_locality": False, "triton.cudagraphs": False}
# Torch dispatches a recomputed draw in Python, which takes longer than many of a block's kernels together.
_WITHOUT_DISPATCH = ".py_kernels[torch._C.DispatchKey.BackendSelect]"


class _Thread(threading.local):
    is_compiling = False


_thread = _Thread()


def may_compile() -> bool:
    return eval_frame._stance.stance == "default" and not dynamo_config.disable


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


def has_hooks_within(module: nn.Module) -> bool:
    """Return whether a submodule has hooks, or there are global ones. The module's own run outside its forward."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    members = [each for each in module.modules() if each is not module]
    is_global = any(getattr(nn.modules.module, f"_global{kind}") for kind in kinds)
    return is_global or any(map(has_hooks, members))


def has_attention(graph_module: GraphModule) -> bool:
    graphs = (each.graph for each in graph_module.modules() if isinstance(each, GraphModule))
    return any("attention" in str(node.target) for graph in graphs for node in graph.nodes if node.op != "placeholder")


def inductor_options(cache_key: str) -> dict[str, Any]:
    """Return Inductor's options for a block. `cache_key` must cover whatever else the graph depends on."""
    return {**_INDUCTOR, "post_grad_custom_pre_pass": _CacheKey(cache_key)}


class _CacheKey(CustomGraphPass):
    def __init__(self, key: str) -> None:
        self._key = key

    def __call__(self, graph: Graph) -> None:
        pass

    def uuid(self) -> str:
        return self._key


@contextlib.contextmanager
def compiling() -> Iterator[Callable[[], None]]:
    """Yield a function that ends these settings early, for when the graph is about to run."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(dynamo_config.patch(_DYNAMO))
        stack.enter_context(autograd_config.patch(_AUTOGRAD))
        stack.enter_context(patches.LOWER_NODE.applied(_lower))
        stack.enter_context(patches.FIND_DONATED.applied(_find_donated))
        stack.enter_context(patches.MOVE_TO_GPU.applied(_move_to_gpu))
        stack.callback(setattr, _thread, "is_compiling", _thread.is_compiling)
        _thread.is_compiling = True
        yield stack.close


def _find_donated(stock: Callable[..., list[int]], *args: Any, **kwargs: Any) -> list[int]:
    """Donate no buffers, because a backward that overwrites its saved tensors cannot run twice."""
    return [] if _thread.is_compiling else stock(*args, **kwargs)


def _move_to_gpu(stock: Callable[[Graph], None], graph: Graph) -> None:
    """Skip this pass if the graph draws random numbers. Torch 2.11 would move randperm(n) to the GPU's generator."""
    if not (_thread.is_compiling and any(map(_draw_in, graph.nodes))):
        stock(graph)


def _lower(stock: Callable[..., Any], graph: Any, node: Node) -> Any:
    """Lower a random operator with eager code's input layouts and order of draws, which its results depend on.

    Later releases see to that themselves, but not for an operator that is recomputed.
    """
    if not _thread.is_compiling or (draw := _draw_in(node)) is None:
        return stock(graph, node)
    inputs = {each: graph.env[each] for each in node.all_input_nodes}
    if not draw.target._schema.is_mutable:  # a write must not go to a copy
        with ir.IRNode.current_origins(OrderedSet([node])), graph.set_current_node(node):
            graph.env.update(_laid_out_as_in_eager_code(draw, inputs))
    count, result = len(graph.operations), stock(graph, node)
    graph.env.update(inputs)
    earlier = vars(graph).setdefault("_inductor_mem_draws", [])
    for each in graph.operations[count:]:
        if getattr(each, "fx_node", None) is node and not isinstance(each, ir.MultiOutput):
            if node.target in (rng_prims.run_and_save_rng_state, rng_prims.run_with_rng_state):
                each.python_kernel_name += _WITHOUT_DISPATCH
            if not graph.is_backward:  # which restores the generator for each operator
                graph.additional_buffer_deps[each.get_operation_name()].update(earlier)
                earlier.append(each.get_name())
    return result


def _laid_out_as_in_eager_code(draw: Any, inputs: dict[Node, Any]) -> Iterator[tuple[Node, Any]]:
    """Yield a random operator's inputs with eager strides. Attention's own rule also keeps its mask aligned."""
    is_attention = "attention" in str(draw.target)
    constrain: Any = lowering.sdpa_constraint if is_attention else lowering.constrain_to_fx_strides
    args, kwargs = map_arg((draw.args, draw.kwargs), inputs.__getitem__)
    for given, laid_out in zip(draw.args, constrain(draw, *args, **kwargs)[0], strict=True):
        if isinstance(given, Node) and isinstance(inputs[given], ir.TensorBox):
            box = ir.TensorBox if isinstance(laid_out, ir.StorageBox | ir.BaseView) else ir.TensorBox.create
            yield given, laid_out if isinstance(laid_out, ir.TensorBox) else box(laid_out)


def _draw_in(node: Node) -> Any:
    """Return the node's call of a random operator, or None. It may be within a call that saves or restores the RNG."""
    parts = (node.target, *node.args)
    for number, each in enumerate(parts[:3]):
        if torch.Tag.nondeterministic_seeded in getattr(each, "tags", ()):
            return SimpleNamespace(target=each, args=parts[number + 1 :], kwargs=node.kwargs, meta=node.meta)
    return None
