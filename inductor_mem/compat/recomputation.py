"""The private names of torch's that plans rely on."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from inductor_mem._import_hook import after_import
from inductor_mem.compat import patches

__all__ = ["StorageWeakRef", "TorchDispatchMode", "tree_leaves"]

# Torch has no formula for the CPU's attention, and that of 2.11 refuses heads which share their keys.
_ATTENTION = {
    getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}")
    for kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
}


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def keeps_statistics(module: nn.Module) -> bool:
    """Return whether it is batch norm or instance norm, whose buffers do not change its result in training."""
    return isinstance(module, _NormBase)


def is_convolution(module_or_op: object) -> bool:
    return isinstance(module_or_op, _ConvNd) or module_or_op is torch.ops.aten.convolution.default


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def set_activation_memory_budget(ratio: float) -> None:
    import torch._functorch.config as config

    config.activation_memory_budget = ratio


def allow_side_effects_in_checkpoints() -> None:
    """Otherwise a module that sets a variable and resets it, as Transformers' attention does, breaks the graph."""
    import torch._dynamo.config as config

    config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


@functools.cache
def call_before_optimizer_steps(hook: Callable[..., None]) -> None:
    register_optimizer_step_pre_hook(hook)


def make_adam_state(optimizer: Any) -> None:
    """Make the state of each parameter that has a gradient, as a step begins by doing."""
    _, *lists_to_fill = inspect.signature(optimizer._init_group).parameters
    for group in optimizer.param_groups:
        optimizer._init_group(group, *([] for _ in lists_to_fill))


def forget_autotuning() -> None:
    """Have this process autotune each kernel, whatever an earlier one has found."""
    after_import("torch._inductor.config", lambda config: setattr(config, "autotune_local_cache", False))


@contextlib.contextmanager
def cudnn_benchmark_kept_off() -> Iterator[None]:
    """The property holds its own reference to the setter that `cudnn.flags` looks up, so both are patched."""

    def set_flag(stock: Callable[..., None], *args: Any) -> None:
        stock(*args)
        torch._C._set_cudnn_benchmark(False)

    with patches.SET_BACKEND_FLAG.applied(set_flag), patches.SET_CUDNN_BENCHMARK.applied(lambda stock, _: stock(False)):
        yield


def before_each_compile(callback: Callable[[Any], None]) -> None:
    after_import("torch._dynamo", lambda dynamo: dynamo.on_compile_start(callback))


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """Yield the arguments that an operator changes in place."""
    given = _by_name(op, args, kwargs)
    for each in _parameters_of(op):
        # The schemas of batch norm do not declare their writes.
        is_statistic = each.name in ("running_mean", "running_var") and given.get("training", True)
        if is_statistic or (each.alias_info is not None and each.alias_info.is_write):
            yield given.get(each.name)


def draws_random_numbers(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Attention has the tag whether or not it is asked for dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    is_attention = any(each.name == "dropout_p" for each in _parameters_of(op))
    return not is_attention or bool(_by_name(op, args, kwargs).get("dropout_p"))


def _parameters_of(op: Any) -> list[Any]:
    return op._schema.arguments if hasattr(op, "_schema") else []  # type: ignore[no-any-return]


def _by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip((each.name for each in _parameters_of(op)), args, strict=False)), **kwargs}


def changes_only_shape(op: Any) -> bool:
    return torch.Tag.inplace_view in getattr(op, "tags", ())


def flops_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """Return 0 where there is no formula, or torch's does not take these shapes."""
    packet = getattr(op, "overloadpacket", None)
    if packet in _ATTENTION:
        queries, keys = args[:2]
        return int(4 * queries.numel() * keys.size(-2))
    try:
        return int(flop_registry[packet](*args, **kwargs, out_val=result))
    except Exception:
        return 0
