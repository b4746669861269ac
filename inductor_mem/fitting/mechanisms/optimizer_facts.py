"""Learns in the probe which optimizers can be stepped in pieces, and how much of their state could move."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from inductor_mem.compat import distributed, optimizers, patches
from inductor_mem.compat.optimizers import Group
from inductor_mem.fitting.facts import Findings
from inductor_mem.fitting.mechanisms import optimizer_host as host
from inductor_mem.fitting.mechanisms import optimizer_pieces as pieces
from inductor_mem.fitting.mechanisms.optimizer_steps import Arguments, refusal
from inductor_mem.fitting.techniques.base import Observer
from inductor_mem.fitting.techniques.optimizer import OptimizerFacts
from inductor_mem.tracking.tracker import tracker

_MOST_COPIES_IN_A_STEP = 4  # of the parameters: AMSGrad's three, and a foreach step's temporaries


class OptimizerObserver(Observer):
    def __init__(self) -> None:
        self._made: list[Optimizer] = []
        self._stepped: dict[Optimizer, OptimizerFacts] = {}
        self._modules: set[nn.Module] = set()
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(patches.PROBED_OPTIMIZER_INIT.applied(self._make))
        self._stack.enter_context(register_optimizer_step_pre_hook(self._skip_if_too_large))
        self._stack.enter_context(register_optimizer_step_post_hook(self._after_step))

    def leave(self, module: nn.Module, result: Any) -> None:
        self._modules.add(module)

    def findings(self) -> dict[nn.Module, Findings]:
        """Return the facts of all optimizers, under each outermost module.

        Each outermost module carries them all. A job that accumulates gradients may not have stepped yet.
        """
        found = list(self._stepped.values()) or [_facts_of(each, lambda it: it.requires_grad) for each in self._made]
        known = {each for each in self._modules if tracker.models.lookup(each) is not None}
        inner = {child for each in known for child in each.modules() if child is not each}
        return {each: {"optimizers": list(map(dataclasses.asdict, found))} for each in known - inner}

    def close(self) -> None:
        self._stack.close()

    def _make(self, stock: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        stock(optimizer, *args, **kwargs)
        self._made.append(optimizer)

    def _skip_if_too_large(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any) -> Arguments | None:
        """Make the step do nothing if its state would not fit on the GPU.

        The probe must run where the state does not fit. Its gradients mean nothing, so it can do without updates.
        """
        if not optimizers.updates_parameters_apart(optimizer) or not optimizers.has_torchs_step(optimizer):
            return None
        trained = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        for device in {each.device for each in trained if each.is_cuda and not optimizer.state}:
            needed = _MOST_COPIES_IN_A_STEP * sum(pieces.bytes_of(each) for each in trained if each.device == device)
            if needed > _room_on(device):
                return (optimizers.without_parameters(optimizer), *args[1:]), kwargs
        return None

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if optimizer not in self._stepped:
            self._stepped[optimizer] = _facts_of(optimizer, lambda it: it.grad is not None)


def _room_on(device: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(device)
    limit = min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))
    return float(limit - torch.cuda.memory_allocated(device))


def _facts_of(optimizer: Optimizer, is_trained: Callable[[torch.Tensor], bool]) -> OptimizerFacts:
    groups = [(group, own) for group in optimizer.param_groups if (own := list(filter(is_trained, group["params"])))]
    why = refusal(optimizer)
    if why is None and all(odd := [pieces.irregularity(optimizer, *each) for each in groups]):
        why = next(iter(odd), "it has no gradients")
    parameters, size = [each for _, own in groups for each in own], pieces.piece_bytes(optimizer)
    is_early = isinstance(optimizer, torch.optim.Adagrad)
    keys = {} if why or is_early else pieces.movable(optimizer, groups, pieces.StateKeys(optimizer))
    uncut = [pieces.bytes_of(each) for each in parameters if not pieces.may_be_cut(optimizer, each)]
    group_bytes = [sum(map(pieces.bytes_of, own)) for _, own in groups]
    return OptimizerFacts(
        type(optimizer).__name__,
        why,
        host_refusal=None if why or keys else _host_refusal(optimizer, parameters),
        is_foreach=any(_is_foreach(optimizer, *each) for each in groups),
        declares_capture="capturable" in optimizer.defaults,
        pieces=sum(math.ceil(each / size) for each in group_bytes),
        piece_share=min(max([size, *uncut]) / max([1, *group_bytes]), 1),
        movable_bytes=[len(own) * host.home_bytes(each) for each, own in keys.items() if own],
        piece_state_bytes=size * max(map(len, keys.values()), default=0),
        trained_bytes=sum(group_bytes),
    )


def _is_foreach(optimizer: Optimizer, group: Group, parameters: list[torch.Tensor]) -> bool:
    if group.get("foreach") is not None or group.get("fused") is not None:
        return bool(group.get("foreach"))
    return optimizers.is_elementwise(optimizer) and all(each.is_cuda for each in parameters)


def _host_refusal(optimizer: Optimizer, parameters: list[torch.Tensor]) -> str | None:
    if not optimizers.is_elementwise(optimizer):
        return "it does not update each element by itself"
    if isinstance(optimizer, torch.optim.Adagrad):
        return "it makes all its state there before its first step"
    if any(group.get("capturable") for group in optimizer.param_groups):
        return "it is capturable"
    return "its parameters are DTensors" if any(map(distributed.is_distributed, parameters)) else None
