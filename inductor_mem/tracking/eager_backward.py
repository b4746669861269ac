"""Labels what eager autograd nodes have saved, and what they allocate as they run."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from inductor_mem._problems import contained
from inductor_mem.compat import autograd, runtime
from inductor_mem.native.api import Native
from inductor_mem.tracking import definitions, models, owners, positions, state

MADE_BY = "inductor_mem"
"""In a node's metadata: the module and line that made it."""

_ACTIVITY = "labelling eager backward"

_is_wrapped = _has_compiled_parts = False
_eager_runs = 0


def around_compiled_parts() -> None:
    """A model is compiled only in parts. What autograd does between them, for the loss say, is its root's."""
    global _has_compiled_parts
    _has_compiled_parts = True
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


def forget_compiled_parts() -> None:
    global _has_compiled_parts
    _has_compiled_parts = False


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
    is_wanted = (_eager_runs or _has_compiled_parts) and not autograd.is_backward_compiled()
    if autograd.is_transforming() or not is_wanted or (native := state.tagging) is None:
        return engine(roots, *args, **kwargs)
    with contextlib.ExitStack() as undo:
        # A node that raises runs no hook after it.
        undo.callback(native.pop_context, native.push_context(0, 0, False))
        with contained(_ACTIVITY), runtime.without_torch_function():
            for node, module, source in (_all_nodes if _eager_runs else _nodes_between_parts)(native, roots):
                site = positions.site(native, "temporary", node.name().rpartition("::")[2], source)
                undo.enter_context(
                    node.register_prehook(functools.partial(_move, native, positions.context(native, module), site))
                )
                undo.enter_context(node.register_hook(functools.partial(_move, native, 0, 0)))
        try:
            return engine(roots, *args, **kwargs)
        finally:
            with contained(_ACTIVITY):
                owners.claim_gradients(native)


def _move(native: Native, context: int, site: int, *gradients: object) -> None:
    native.push_context(context, site, False)


def _all_nodes(native: Native, roots: Any) -> Iterator[tuple[Any, int | None, str | None]]:
    for node in autograd.nodes_behind(roots):
        if (leaf := autograd.leaf_of(node)) is not None:
            yield node, holder.label if (holder := owners.holder_of(leaf)) else None, None
        elif MADE_BY in node.metadata:
            yield node, *node.metadata[MADE_BY]
        else:
            claim_saved(native, node)
            yield node, None, None


def _nodes_between_parts(native: Native, roots: Any) -> Iterator[tuple[Any, int | None, str | None]]:
    eager, involved = [], set()
    for node in autograd.nodes_behind(roots):
        if (leaf := autograd.leaf_of(node)) is None:
            eager += [node] * (not autograd.is_compiled(node))
        elif (holder := owners.holder_of(leaf)) is not None:
            involved.add(holder.model)
    involved = involved or models.live_models()  # FSDP's leaves are gathered parameters, which no module keeps
    root = models.lookup(next(iter(involved)).root()) if len(involved) == 1 else None
    label = root.label if root else None
    for node in eager:
        for tensor in native.unlabelled(list(autograd.saved_by(node))):
            if not isinstance(tensor, nn.Parameter) and native.fills_storage(tensor):
                native.claim_input(tensor, definitions.owner_id("saved_activation", label))
        yield node, label, None


HOOKS: tuple[Callable[..., Any], ...] = (_backward, _move)
