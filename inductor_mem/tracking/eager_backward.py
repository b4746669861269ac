"""Labels what eager autograd nodes have saved, and what they allocate as they run."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from inductor_mem._problems import contained, report_fault
from inductor_mem.compat import autograd, runtime
from inductor_mem.native.api import Native
from inductor_mem.tracking import definitions, models, owners, positions, state

MADE_BY = "inductor_mem"
"""In a node's metadata: the module and line that made it."""

_Nodes = Iterator[tuple[Any, int | None, str | None]]  # each with its module and line

_ACTIVITY = "labelling eager backward"

_is_wrapped = _has_compiled_model = _has_compiled_parts = False
_eager_runs = 0


def around_compiled_code(is_part: bool) -> None:
    """What autograd does after a compiled model, for the loss say, or between its compiled parts, is its root's."""
    global _has_compiled_model, _has_compiled_parts
    _has_compiled_model, _has_compiled_parts = True, _has_compiled_parts or is_part
    _wrap()


@contextlib.contextmanager
def for_all_nodes() -> Iterator[None]:
    global _eager_runs
    _wrap()
    _eager_runs += 1
    try:
        yield
    finally:
        _eager_runs -= 1


def forget_compiled_code() -> None:
    global _has_compiled_model, _has_compiled_parts
    _has_compiled_model = _has_compiled_parts = False


def claim_saved(native: Native, node: Any) -> None:
    for tensor in autograd.saved_by(node):
        if not isinstance(tensor, nn.Parameter) and (address := native.storage_address(tensor)):
            saved = owners.owner_of("saved_activation", None, None, tensor)
            native.claim_unowned(address, saved, definitions.owner_id("output", None))


def _wrap() -> None:
    global _is_wrapped
    if not _is_wrapped:
        _is_wrapped = True
        autograd.wrap_backward(_backward)


def _backward(engine: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
    if (undo := _hook_nodes(roots)) is None:
        return engine(roots, *args, **kwargs)
    try:
        return engine(roots, *args, **kwargs)
    finally:
        _unhook(undo)


def _hook_nodes(roots: Any) -> contextlib.ExitStack | None:
    if (native := state.tagging) is None:
        return None
    try:
        if (find_nodes := _finder_for(roots)) is None:
            return None
    except Exception as error:
        report_fault(_ACTIVITY, error)
        return None
    with contextlib.ExitStack() as undo:
        # A node that raises runs no hook after it.
        undo.callback(native.pop_context, native.push_context(0, 0, False))
        with contained(_ACTIVITY), runtime.without_torch_function():
            for node, module, source in find_nodes(native, roots):
                site = positions.site(native, "temporary", _op_of(node), source)
                undo.enter_context(
                    node.register_prehook(functools.partial(_move, native, positions.context(native, module), site))
                )
                undo.enter_context(node.register_hook(functools.partial(_move, native, 0, 0)))
        if find_nodes is not _nodes_after_model:  # there, compiled code has its own look
            undo.callback(owners.claim_gradients, native)
        return undo.pop_all()


def _unhook(undo: contextlib.ExitStack) -> None:
    with contained(_ACTIVITY):
        undo.close()


def _finder_for(roots: Any) -> Callable[[Native, Any], _Nodes] | None:
    if autograd.is_transforming() or autograd.is_backward_compiled():
        return None
    if _eager_runs:
        return _all_nodes
    if _has_compiled_parts:
        return _nodes_between_parts
    return _nodes_after_model if _has_compiled_model and not autograd.are_compiled(roots) else None


def _op_of(node: Any) -> str:
    return str(node.name()).rpartition("::")[2]


def _move(native: Native, context: int, site: int, *gradients: object) -> None:
    native.push_context(context, site, False)


def _all_nodes(native: Native, roots: Any) -> _Nodes:
    for node in autograd.nodes_behind(roots):
        if (leaf := autograd.leaf_of(node)) is not None:
            yield node, holder.label if (holder := owners.holder_of(leaf)) else None, None
        elif MADE_BY in node.metadata:
            yield node, *node.metadata[MADE_BY]
        else:
            claim_saved(native, node)
            yield node, None, None


def _nodes_between_parts(native: Native, roots: Any) -> _Nodes:
    eager, involved = [], set()
    for node in autograd.nodes_behind(roots):
        if (leaf := autograd.leaf_of(node)) is None:
            eager += [node] * (not autograd.is_compiled(node))
        elif (holder := owners.holder_of(leaf)) is not None:
            involved.add(holder.model)
    involved = involved or models.live_models()  # FSDP's leaves are gathered parameters, which no module keeps
    return _claimed_for_root(native, eager, involved)


def _nodes_after_model(native: Native, roots: Any) -> _Nodes:
    """Looks at few nodes, since a model may have thousands of leaves. Another model could be part of the loss."""
    nodes = list(autograd.nodes_behind(roots, through_compiled=False))
    if not any(map(autograd.is_compiled, nodes)):
        return iter(())
    involved = models.live_models()
    leaves = (leaf for leaf in map(autograd.leaf_of, autograd.nodes_behind(roots)) if leaf is not None)
    if len(involved) == 1 and owners.holder_of(next(leaves, None)) is None:
        involved = set()
    eager = [node for node in nodes if not autograd.is_compiled(node) and autograd.leaf_of(node) is None]
    used = [*map(autograd.leaf_of, nodes), *(autograd.base_of(each) for n in eager for each in autograd.saved_by(n))]
    if any(isinstance(each, nn.Parameter) and owners.slot_of(each) is None for each in used):
        involved = set()  # of a model that has not been seen yet
    return _claimed_for_root(native, eager, involved)


def _claimed_for_root(native: Native, eager: list[Any], involved: set[models.Model]) -> _Nodes:
    root = models.lookup(next(iter(involved)).root()) if len(involved) == 1 else None
    label = root.label if root else None
    for node in eager:
        # The rest may be weights or constants, which outlive the step.
        computed = [tensor for is_computed, tensor in autograd.saved_and_whether_computed(node) if is_computed]
        for tensor in filter(native.fills_storage, native.unlabelled(computed)):
            native.claim_input(tensor, definitions.owner_id("saved_activation", label, f"saved by {_op_of(node)}"))
        yield node, label, None


HOOKS: tuple[Callable[..., Any], ...] = (_hook_nodes, _unhook, _move)
WRAPPERS: tuple[Callable[..., Any], ...] = (_backward,)
