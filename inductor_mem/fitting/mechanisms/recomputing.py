"""Has a module recompute its activations in backward."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from inductor_mem._problems import warn
from inductor_mem.compat import recomputation, runtime
from inductor_mem.fitting.checking import Check, Guard, checks, explain_failed_backward
from inductor_mem.fitting.facts import Entry
from inductor_mem.fitting.mechanisms.wrapping import Wrapper, wrap
from inductor_mem.fitting.state import GUARD
from inductor_mem.fitting.techniques.recompute import KEPT_WORDS


def keeps_results(mode: str, op: object) -> bool:
    return any(word in KEPT_WORDS[mode] for word in str(op).replace(".", "_").split("_"))


def recompute(module: nn.Module, mode: str, entry: Entry) -> None:
    # An inner technique refuses more, so if one has set a guard, errors name its line of the plan.
    if vars(module).get(GUARD) is None:
        vars(module)[GUARD] = Guard(module, entry)
    prepare_compiler()
    recomputation.allow_side_effects_in_checkpoints()
    wrap(module, mode, WRAPPERS[mode])


def prepare_compiler() -> None:
    recomputation.save_overwritten_inputs(_note_fixed_side_effect)
    recomputation.call_when_backward_fails(explain_failed_backward)


def _note_fixed_side_effect() -> None:
    checks.note_fixed_side_effect()


def _call(mode: str, module: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return stock(*args, **kwargs)
    if mode == "recompute_elementwise" and not torch.compiler.is_compiling():
        _warn_of_no_effect(type(module).__name__)
        return stock(*args, **kwargs)
    count, names = len(args), tuple(kwargs)
    eager: list[_EagerCall] = []  # a graph break makes the call eager, even if Dynamo has traced it up to here
    errors: list[BaseException] = []

    def run(*values: Any) -> Any:
        named = dict(zip(names, values[count:]))  # noqa: B905
        if torch.compiler.is_compiling():
            return stock(*values[:count], **named)
        if eager:
            return eager[0].recompute(stock, values[:count], named)
        eager.append(_EagerCall(module))
        try:
            return eager[0].forward(stock, values[:count], named)
        except BaseException as error:  # torch 2.11 would leave its checkpoint's hooks on while the job holds this
            errors.append(error)
            return None

    # checkpoint finds the GPU whose random state to keep among its positional arguments alone.
    values = (*args, *kwargs.values())
    # Naming the default keeps torch's caches from giving us a graph made without save_overwritten_inputs().
    options: dict[str, Any] = {"use_reentrant": False, "determinism_check": "default"}
    if mode != "recompute" and torch.compiler.is_compiling():  # in eager code a policy runs Python for each operator
        options["context_fn"] = _keeping_products if mode == "recompute_elementwise" else _keeping_attention
    result = checkpoint(run, *values, **options)
    if errors:
        raise errors.pop()
    return result


@functools.cache
def _warn_of_no_effect(kind: str) -> None:
    warn(f"{kind} runs uncompiled, so recompute_elementwise saves nothing there. List its block under compile too.")


WRAPPERS: dict[str, Wrapper] = {mode: functools.partial(_call, mode) for mode in KEPT_WORDS}


class _EagerCall:
    """In eager code the module's Python runs twice. A compiled graph runs it once, and needs none of this."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._attention: list[object] | None = None
        self._check = Check(module) if checks.is_on else None

    def forward(self, stock: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = stock(*args, **kwargs) if self._check is None else self._check.forward(stock, args, kwargs)
        self._attention = recomputation.attention_switches()  # only now, since torch's first attention reorders them
        return result

    def recompute(self, stock: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        def run() -> Any:
            inputs = [*args, *kwargs.values()]
            with _sparing_statistics(self._module), _sparing_hooks(inputs), _with_attention(self._attention):
                return stock(*args, **kwargs)

        return run() if self._check is None else self._check.recompute(run)


def _policy(mode: str, context: object, op: object, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.PREFER_SAVE if keeps_results(mode, op) else CheckpointPolicy.PREFER_RECOMPUTE


def _keeping_products() -> Any:
    return create_selective_checkpoint_contexts(functools.partial(_policy, "recompute_elementwise"))


def _keeping_attention() -> Any:
    return create_selective_checkpoint_contexts(functools.partial(_policy, "recompute_except_attention"))


@contextlib.contextmanager
def _sparing_statistics(module: nn.Module) -> Iterator[None]:
    """Give batch norms copies of their statistics for a recomputation, or they would count the batch twice."""
    norms = [each for each in module.modules() if recomputation.keeps_statistics(each) and each.training]
    originals = [(norm, name, each) for norm in norms for name, each in runtime.buffers_of(norm).items()]
    try:
        for norm, name, each in originals:
            setattr(norm, name, None if each is None else each.clone())
        yield
    finally:
        for norm, name, each in originals:
            setattr(norm, name, each)


@contextlib.contextmanager
def _sparing_hooks(inputs: list[object]) -> Iterator[None]:
    """Remove the hooks that a recomputation puts on its inputs' gradients, or each would be there twice."""
    counts = [(each, len(recomputation.gradient_hooks_of(each))) for each in inputs if isinstance(each, torch.Tensor)]
    try:
        yield
    finally:
        for tensor, count in counts:
            hooks = recomputation.gradient_hooks_of(tensor)
            for key in list(hooks)[count:]:
                del hooks[key]
                checks.note_fixed_side_effect()


@contextlib.contextmanager
def _with_attention(switches: list[object] | None) -> Iterator[None]:
    """Recompute with forward's attention kernels. A job may use sdpa_kernel() around forward alone."""
    if switches is None or (current := recomputation.attention_switches()) == switches:
        yield
        return
    checks.note_fixed_side_effect()
    recomputation.set_attention_switches(switches)
    try:
        yield
    finally:
        recomputation.set_attention_switches(current)
