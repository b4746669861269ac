"""Where DDP, FSDP2 and ZeRO allocate, and where FSDP2 and DTensor keep a rank's share of a tensor."""

import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from inductor_mem.compat import patches, zero

Holder = tuple[nn.Module | Collection[torch.Tensor] | torch.Tensor | None, str | None]
"""What memory is for, and the name of its parameter if it is for just one.

That is a module, the narrowest module around some parameters, or the whole model that has a parameter.
"""

_CALLERS_SEARCHED = 3


class Allocating(NamedTuple):
    """A function of DDP's, FSDP2's or ZeRO's, and what its allocations are."""

    patch: patches.Patch
    role: str
    op: str
    holder_of: Callable[..., Holder]  # from its arguments
    makes_gradients: bool = False
    takes_gradient: bool = False  # of the parameter that is its second argument


def _calling_module(*_: object) -> Holder:
    """Find DDP's module on the call stack, since the reducer does not know which module it serves."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = (frame for frame in frames if frame.f_globals.get("__name__", "").startswith("torch."))
    for frame in itertools.islice(callers, _CALLERS_SEARCHED):
        if isinstance(module := frame.f_locals.get("self", frame.f_locals.get("module")), nn.Module):
            return module, None
    return None, None


def _of_group(group: Any, *_: object) -> Holder:
    return group.modules[0] if len(group.modules) == 1 else None, None


def _of_parameter(parameter: Any, *_: object) -> Holder:
    return parameter._module_info.module, parameter._module_info.param_name


def _of_zero(optimizer: Any, *_: object) -> Holder:
    return zero.any_parameter_of(optimizer), None


def _of_argument(_: object, parameters: Collection[torch.Tensor], *rest: object) -> Holder:
    return parameters, None


ALLOCATING = [
    Allocating(patches.DDP_BUCKETS, "communication", "DDP.buckets", _calling_module),
    Allocating(patches.DDP_NEW_BUCKETS, "communication", "DDP.buckets", _calling_module),
    Allocating(patches.DDP_BROADCAST, "communication", "DDP.broadcast", _calling_module),
    Allocating(patches.FSDP_UNSHARD, "communication", "FSDP.all_gather", _of_group),
    Allocating(patches.FSDP_POST_BACKWARD, "communication", "FSDP.reduce_scatter", _of_group, makes_gradients=True),
    # With one rank, this allocates the gathered parameters itself.
    Allocating(patches.FSDP_WAIT_FOR_UNSHARD, "gathered_parameter", "FSDP.all_gather", _of_group),
    Allocating(patches.FSDP_INIT_GATHERED, "gathered_parameter", "FSDP.all_gather", _of_parameter),
    Allocating(patches.FSDP_ALLOC_GATHERED, "gathered_parameter", "FSDP.all_gather", _of_parameter),
    Allocating(patches.ZERO_2_BUCKETS, "communication", "ZeRO.buckets", _of_zero),
    Allocating(patches.ZERO_2_GRADIENTS, "gradient", "ZeRO.partition", _of_zero),
    Allocating(patches.ZERO_2_FLAT_GRADIENTS, "gradient", "ZeRO.partition", _of_zero),
    Allocating(patches.ZERO_3_FLAT_GRADIENTS, "gradient", "ZeRO.partition", _of_zero),
    Allocating(patches.ZERO_2_REDUCE, "communication", "ZeRO.reduce", _of_zero, takes_gradient=True),
    Allocating(patches.ZERO_3_REDUCE, "communication", "ZeRO.reduce", _of_zero, takes_gradient=True),
    Allocating(patches.ZERO_2_LAST_REDUCE, "communication", "ZeRO.reduce", _of_zero),
    Allocating(patches.ZERO_3_LAST_REDUCE, "communication", "ZeRO.reduce", _of_zero),
    Allocating(patches.ZERO_3_FETCH, "gathered_parameter", "ZeRO.all_gather", _of_argument),
    Allocating(patches.ZERO_3_GATHER, "gathered_parameter", "ZeRO.all_gather", _of_argument),
    Allocating(patches.ZERO_3_WAIT, "gathered_parameter", "ZeRO.all_gather", lambda handle, *_: (handle.params, None)),
]


def shards_in(group: Any) -> list[torch.Tensor | None]:
    return list(map(shard_of, group.fsdp_params))


def sharded_parameters(module: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    """Yield the module, the name and FSDP2's record of each parameter that fully_shard(module) took."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return
    state = module._get_fsdp_state()  # type: ignore[operator]
    for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
        for each in group.fsdp_params:
            info = each._module_info
            holders = zip([info.module, *info.shared_modules], [info.param_name, *info.shared_param_names], strict=True)
            yield from ((holder, name, each) for holder, name in holders)


def shard_of(record: Any) -> torch.Tensor | None:
    """Return this rank's shard of a parameter. The module holds the gathered parameter instead while it runs."""
    return record if record is None or isinstance(record, torch.Tensor) else record.sharded_param


def local_part(tensor: Any) -> Any:
    """Return a DTensor's local tensor, which holds its memory. Return any other value as it is."""
    return tensor._local_tensor if is_distributed(tensor) else tensor


def is_distributed(tensor: Any) -> bool:
    kind: Any = type(tensor)
    return _is_distributed_type(kind)


@functools.cache
def _is_distributed_type(kind: type) -> bool:
    return any(each.__name__ == "DTensor" and each.__module__.startswith("torch.") for each in kind.__mro__)
