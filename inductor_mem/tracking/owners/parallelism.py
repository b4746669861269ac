"""Labels the buffers of DDP, FSDP2 and DeepSpeed's ZeRO, and the parameters that the last two gather."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from inductor_mem._problems import contained, report_fault
from inductor_mem._signals import own
from inductor_mem.compat import distributed, patches, zero
from inductor_mem.compat.distributed import Allocating
from inductor_mem.compat.untraced import never_compiled
from inductor_mem.native.api import Native
from inductor_mem.tracking.owners import census, model_state
from inductor_mem.tracking.owners.models import unwrap
from inductor_mem.tracking.tracker import tracker

_ACTIVITY = "labelling DDP, FSDP or ZeRO"


@contextlib.contextmanager
def labelling() -> Iterator[None]:
    """Wrap the functions in which they allocate, since none of them has a hook around its allocations."""
    with contextlib.ExitStack() as undo:
        for each in distributed.ALLOCATING if torch.distributed.is_available() else ():
            undo.enter_context(each.patch.applied(functools.partial(_labelled, each)))
        for patch in (patches.ZERO_2_INIT, patches.ZERO_3_INIT):
            undo.enter_context(patch.applied(_set_up_zero))
        yield


@never_compiled
def _labelled(function: Allocating, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or (native := tracker.tagging) is None:
        return stock(*args, **kwargs)
    try:
        module, tensor = function.holder_of(*args)
        context, site = _context_of(native, module), tracker.labels.site_id(function.role, function.op, tensor)
        if function.takes_gradient:
            model_state.claim_gradients(native, [args[1]])
    except own(Exception) as error:
        report_fault(_ACTIVITY, error)
        context = site = 0
    result = native.call_at(context, site, False, functools.partial(stock, *args, **kwargs))
    if function.makes_gradients:
        with contained(_ACTIVITY), tracker.lock:
            model_state.claim_gradients(native, distributed.shards_in(args[0]))
    return result


def _set_up_zero(stock: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    """Claim ZeRO's lasting buffers. Flat parameters join a module's state, so that Adam's state gets that module."""
    stock(optimizer, *args, **kwargs)
    if (native := tracker.tagging) is None:
        return
    with contained(_ACTIVITY), tracker.lock:
        census.find_models(native)
        for tensor, role, name, parameters in zero.flat_buffers(optimizer):
            known = tracker.models.by_label.get(model_state.module_around(parameters) or 0)
            if tensor is None or known is None:
                continue
            if role == "parameter":
                known.shards[name] = weakref.ref(tensor)
                model_state.claim_model(native, known.model)
            else:
                owner = model_state.owner_of(role, known.label, name, tensor)
                native.claim_shared_storage(tensor, owner, role == "gradient")


def _context_of(native: Native, module: torch.nn.Module | Collection[torch.Tensor] | torch.Tensor | None) -> int:
    if isinstance(module, torch.Tensor):
        slot = model_state.slot_of(module)
        module = slot.known.model.root() if slot else None
    if not isinstance(module, torch.nn.Module):
        return tracker.labels.eager_context_id(model_state.module_around(module or ()))
    with tracker.lock:
        census.introduce(native, module := unwrap(module))
        known = tracker.models.lookup(module)
        assert known is not None
        # fully_shard replaces a module's parameters, and may have come after the last look at them.
        holder, name, _ = next(distributed.sharded_parameters(module), (None, None, None))
        if (sharded := tracker.models.lookup(holder)) is not None and name not in sharded.shards:
            model_state.claim_model(native, known.model)
        return tracker.labels.eager_context_id(known.label)
