"""Where DDP and FSDP2 allocate, and where FSDP2 and DTensor keep a rank's share of a tensor."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from inductor_mem._import_hook import after_import

Holder = tuple[nn.Module | None, str | None]
"""The module that memory is for, and the name of its parameter if it is for just one."""

Wrap = Callable[[Callable[..., Any], str, str, Callable[[Any], Holder]], Callable[..., Any]]
"""From a function, a role, an op, and what tells the holder from the first argument, to the function's replacement."""

_FSDP_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


def wrap_data_parallel(wrap: Wrap) -> None:
    if not torch.distributed.is_available():
        return
    reducer = torch.distributed.Reducer
    places = ((reducer, "__init__"), (reducer, "_rebuild_buckets"), (torch.distributed, "_broadcast_coalesced"))
    for owner, name in places:
        op = "DDP.buckets" if owner is reducer else "DDP.broadcast"
        setattr(owner, name, wrap(getattr(owner, name), "communication", op, _calling_module))


def _calling_module(_: object) -> Holder:
    """DDP calls these itself, or through a helper. Its reducer does not know it."""
    frame = sys._getframe(2)
    module = frame.f_locals.get("self", frame.f_locals.get("module"))
    if module is None and frame.f_back is not None:
        module = frame.f_back.f_locals.get("module")
    return module if isinstance(module, nn.Module) else None, None


def when_fsdp_loads(callback: Callable[[Any], None]) -> None:
    after_import(_FSDP_GROUP, callback)


def wrap_fsdp(wrap: Wrap, module: Any) -> None:
    def of_group(group: Any) -> Holder:
        return group.modules[0] if len(group.modules) == 1 else None, None

    def of_parameter(parameter: Any) -> Holder:
        return parameter._module_info.module, parameter._module_info.param_name

    group, parameter = module.FSDPParamGroup, module.FSDPParam
    for owner, name, role, op, holder in (
        (group, "unshard", "communication", "FSDP.all_gather", of_group),
        (group, "post_backward", "communication", "FSDP.reduce_scatter", of_group),
        # With one rank, this allocates the gathered parameters itself.
        (group, "wait_for_unshard", "gathered_parameter", "FSDP.all_gather", of_group),
        (parameter, "init_all_gather_outputs", "gathered_parameter", "FSDP.all_gather", of_parameter),
        (parameter, "alloc_all_gather_outputs", "gathered_parameter", "FSDP.all_gather", of_parameter),
    ):
        setattr(owner, name, wrap(getattr(owner, name), role, op, holder))


def sharded_parameters(module: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    """Holder, name and FSDP2's record of each parameter that fully_shard(module) took."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return
    state = module._get_fsdp_state()  # type: ignore[operator]
    for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
        for each in group.fsdp_params:
            info = each._module_info
            holders = zip([info.module, *info.shared_modules], [info.param_name, *info.shared_param_names], strict=True)
            yield from ((holder, name, each) for holder, name in holders)


def shard_of(record: Any) -> torch.Tensor | None:
    """The module itself has the gathered parameter in its place while it runs."""
    return None if record is None else record.sharded_param


def local_part(tensor: Any) -> Any:
    """A DTensor has no memory of its own."""
    return tensor._local_tensor if is_distributed(tensor) else tensor


def is_distributed(tensor: Any) -> bool:
    kind: Any = type(tensor)
    return _is_distributed_type(kind)


@functools.cache
def _is_distributed_type(kind: type) -> bool:
    return any(each.__name__ == "DTensor" and each.__module__.startswith("torch.") for each in kind.__mro__)
