"""Reads eager autograd's graph without running any of it."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.autograd.graph import Node

_saved_names: dict[type, list[str]] = {}


def nodes_behind(tensors: Iterable[Any], since: int = 0, through_compiled: bool = True) -> Iterator[Any]:
    """Those made from that sequence number on. The nodes that accumulate gradients count as made last of all."""
    waiting: list[Any] = [each.grad_fn for each in tensors if isinstance(each, torch.Tensor)]
    seen: set[Node] = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node._sequence_nr() >= since:
            seen.add(node)
            yield node
            if through_compiled or not is_compiled(node):
                waiting += [each for each, _ in node.next_functions]


def saved_by(node: Node) -> Iterator[torch.Tensor]:
    return (tensor for _, tensor in saved_and_whether_computed(node))


def saved_and_whether_computed(node: Node) -> Iterator[tuple[bool, torch.Tensor]]:
    """Reading a saved tensor the public way would run its unpack hook, and so a checkpoint's recomputation."""
    kind = type(node)
    if kind not in _saved_names:
        _saved_names[kind] = [name for name in dir(kind) if name.startswith("_raw_saved_")]
    for name in _saved_names[kind]:
        try:
            found = getattr(node, name)
            contents = [each.data for each in (found if isinstance(found, tuple) else (found,)) if each is not None]
        except RuntimeError:  # an earlier backward has freed them
            continue
        for each in contents:
            if isinstance(each, torch.Tensor):  # a node keeps its own results without their history
                yield name.startswith("_raw_saved_result") or base_of(each).grad_fn is not None, each


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def leaf_of(node: Node) -> torch.Tensor | None:
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]


def is_compiled(node: Node) -> bool:
    return node.name() == "CompiledFunctionBackward"


def are_compiled(tensors: Iterable[Any]) -> bool:
    """Whether each came straight from a compiled graph."""
    with torch._C.DisableTorchFunction():
        return all((node := getattr(each, "grad_fn", None)) is not None and is_compiled(node) for each in tensors)


def wrap_backward(wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the engine's entry and its arguments, of which the first is the roots."""
    torch.autograd._engine_run_backward = functools.partial(wrapper, torch.autograd._engine_run_backward)


def is_backward_compiled() -> bool:
    """Compiled autograd would take hooks on nodes into its graph."""
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def is_transforming() -> bool:
    """Under torch.func or a tracer, tensors and their graphs are not the job's own."""
    return torch._C._are_functorch_transforms_active() or torch.compiler.is_compiling() or torch.jit.is_tracing()
