"""Has a module recompute its activations in backward. Its class, hooks and state_dict stay as they are."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from inductor_mem.compat import recomputation, runtime
from inductor_mem.fitting.plan import KEPT_WORDS, Mode

_MODE = "_inductor_mem_mode"  # an attribute of each forward that is made here


def keeps_results(mode: Mode, op: object) -> bool:
    return any(word in KEPT_WORDS[mode] for word in str(op).replace(".", "_").split("_"))


def mode_of(module: nn.Module) -> Mode | None:
    return getattr(vars(module).get("forward"), _MODE, None)


def recompute(module: nn.Module, mode: Mode) -> None:
    recomputation.allow_side_effects_in_checkpoints()
    if (own := vars(module).get("forward")) is None:
        # A bound method goes to the copy in copy.deepcopy, and a pickle has only its name.
        module.forward = types.MethodType(_method_for(type(module).forward, mode), module)
    else:
        module.forward = functools.update_wrapper(functools.partial(_call, mode, module, own), own)
        setattr(module.forward, _MODE, mode)


@functools.cache
def _method_for(stock: Callable[..., Any], mode: Mode) -> Callable[..., Any]:
    """Instances of one class share it, so that blocks which are compiled one by one still share their graphs."""

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _call(mode, self, functools.partial(stock, self), *args, **kwargs)

    functools.update_wrapper(forward, stock, ("__doc__",), ())  # libraries read the signature
    # Dynamo counts recompiles for each code object.
    forward.__code__ = forward.__code__.replace(co_name=f"{mode}_{getattr(stock, '__qualname__', 'forward')}")
    setattr(forward, _MODE, mode)
    return forward


def _call(mode: Mode, module: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled() or (mode == "recompute_elementwise" and not torch.compiler.is_compiling()):
        return stock(*args, **kwargs)
    count, names = len(args), tuple(kwargs)

    def run(*values: Any) -> Any:
        named = dict(zip(names, values[count:]))  # noqa: B905
        if torch.compiler.is_compiling() or not recomputation.is_in_backward():
            return stock(*values[:count], **named)
        with _sparing_statistics(module):
            return stock(*values[:count], **named)

    # checkpoint finds the GPU whose random state to keep among its positional arguments alone.
    values = (*args, *kwargs.values())
    if mode == "recompute" or not torch.compiler.is_compiling():  # in eager code a policy runs Python for each operator
        return checkpoint(run, *values, use_reentrant=False)
    contexts = _keeping_products if mode == "recompute_elementwise" else _keeping_attention
    return checkpoint(run, *values, use_reentrant=False, context_fn=contexts)


def _policy(mode: Mode, context: object, op: object, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.PREFER_SAVE if keeps_results(mode, op) else CheckpointPolicy.PREFER_RECOMPUTE


def _keeping_products() -> Any:
    return create_selective_checkpoint_contexts(functools.partial(_policy, "recompute_elementwise"))


def _keeping_attention() -> Any:
    return create_selective_checkpoint_contexts(functools.partial(_policy, "recompute_except_attention"))


@contextlib.contextmanager
def _sparing_statistics(module: nn.Module) -> Iterator[None]:
    """Batch norm would count the batch twice, so it gets copies. A compiled graph updates them once by itself."""
    norms = [each for each in module.modules() if recomputation.keeps_statistics(each) and each.training]
    originals = [(norm, name, each) for norm in norms for name, each in runtime.buffers_of(norm).items()]
    try:
        for norm, name, each in originals:
            setattr(norm, name, None if each is None else each.clone())
        yield
    finally:
        for norm, name, each in originals:
            setattr(norm, name, each)
