"""Labels the buffers that DDP and FSDP2 communicate through, and the parameters that FSDP2 gathers."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from inductor_mem._problems import contained, report_fault
from inductor_mem.compat import distributed
from inductor_mem.native.api import Native
from inductor_mem.tracking import census, models, owners, positions, state

_ACTIVITY = "labelling DDP and FSDP"

_installed = False


def install_wrappers() -> None:
    """They stay, idle while tagging is off. Neither library has a hook around its allocations."""
    global _installed
    if not _installed:
        _installed = True
        with contained(_ACTIVITY):
            distributed.wrap_data_parallel(_labelled)
        distributed.when_fsdp_loads(_wrap_fsdp)


def _wrap_fsdp(module: Any) -> None:
    with contained(_ACTIVITY):
        distributed.wrap_fsdp(_labelled, module)


def _labelled(
    stock: Callable[..., Any], role: str, op: str, holder_of: Callable[[Any], distributed.Holder]
) -> Callable[..., Any]:
    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (native := state.tagging) is None:
            return stock(*args, **kwargs)
        try:
            context, site = _position(native, role, op, *holder_of(args[0] if args else None))
        except Exception as error:
            report_fault(_ACTIVITY, error)
            context = site = 0
        token = native.push_context(context, site, False)
        try:
            return stock(*args, **kwargs)
        finally:
            native.pop_context(token)

    return call


def _position(native: Native, role: str, op: str, module: torch.nn.Module | None, name: str | None) -> tuple[int, int]:
    label = None
    if module is not None:
        census.introduce(native, module := models.unwrap(module))
        label = known.label if (known := models.lookup(module)) else None
        owners.expect_sharding(native, module)
    return positions.context(native, label), positions.site(native, role, op, tensor=name)


HOOKS: tuple[Callable[..., Any], ...] = (_labelled(abs, "", "", lambda _: (None, None)),)  # all share its code
