"""Finds, in the probe, the products that feed cross-entropy.

Each product's result gets a twin: Deferred logits with no factors. Whatever the job calls on the result is called on
the twin too. So the mechanism itself tells which calls it would put off, take in chunks, or need the values for.
"""

import inspect
import sys
import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from inductor_mem.analysis.advice.loss_head import Head
from inductor_mem.compat import deferred_tensors, dynamo_frames, recomputation
from inductor_mem.fitting.costs import cost_of, elementwise_cost
from inductor_mem.fitting.facts import Findings
from inductor_mem.fitting.mechanisms.loss_chunks import ChunkedLoss, Criterion
from inductor_mem.fitting.mechanisms.loss_graphs import stays_compiled
from inductor_mem.fitting.mechanisms.loss_heads import widest_weight
from inductor_mem.fitting.mechanisms.loss_logits import LOSSES, Deferred, Stock
from inductor_mem.fitting.mechanisms.loss_products import deferred_logits, factors_of
from inductor_mem.fitting.techniques.base import Observer
from inductor_mem.fitting.techniques.chunk_loss import LossFacts

_MOST_HOPS = 8  # operators between a product and a loss, after the first that needs its values


class _NeedsValues(Exception):
    pass


@dataclass(eq=False)
class _Call:
    """One product, which stands for the factors in its twin."""

    head: Head
    cost: float
    context: object  # of the compiled function that it runs in
    spared_cost: float
    cost_in_script: float = 0
    losses: int = 0
    repeats: int = 0
    is_read: bool = False
    has_loss: bool = False  # even one that cannot be taken in chunks
    is_past: bool = False  # an optimizer has stepped, and the module has been called again
    has_stepped: bool = False
    obstacle: str | None = None

    def compute(self) -> Tensor:
        raise _NeedsValues

    def loss(self, logits: Deferred, chunked: ChunkedLoss, criterion: Criterion, stock: Stock) -> Tensor:
        self.losses += torch.is_grad_enabled()
        self.repeats += criterion.reduction == "none"
        if self.losses > 1:
            self.refuse("the same logits go into more than one loss")
        return torch.empty(())

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle


class LossObserver(Observer, TorchFunctionMode):
    """It stays on as a mode after the model's forward, since the loss may be in the script."""

    def __init__(self) -> None:
        super().__init__()
        self._is_closed = False
        self._running: list[nn.Module] = []
        self._checkpointed: set[nn.Module] = set()
        self._calls: dict[nn.Module, list[_Call]] = defaultdict(list)
        self._twins = WeakIdKeyDictionary()
        # This maps each tensor that was computed from logits to their call, and the number of operators since.
        self._descendants = WeakIdKeyDictionary()
        self._thread: threading.Thread | None = None
        self._in_compiled_call: _Call | None = None  # the latest in this call of the model

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._thread is None:
            self._thread = threading.current_thread()
            deferred_tensors.add_outermost_mode(self)
            self._remove_step_hook = register_optimizer_step_post_hook(self._after_optimizer_step).remove
        if not self._running:
            self._in_compiled_call = None
        if recomputation.is_in_checkpoint():
            self._checkpointed.add(module)
        self._running.append(module)

    def leave(self, module: nn.Module, result: Any) -> None:
        while self._running and self._running.pop() is not module:  # a forward that raised has not left
            pass

    def close(self) -> None:
        if self._thread is not None:
            self._remove_step_hook()
        if self._thread is threading.current_thread():
            deferred_tensors.remove_mode(self)
        self._is_closed = True  # A mode can be removed only by its own thread.

    def _after_optimizer_step(self, *_: object) -> None:
        for call in (each for calls in self._calls.values() for each in calls):
            call.has_stepped = True

    def findings(self) -> Mapping[nn.Module, Findings]:
        found = {}
        for module, every in self._calls.items():
            if calls := [each for each in every if each.has_loss]:
                found[module] = LossFacts(
                    max(each.head for each in calls),
                    min(each.head.rows for each in calls),
                    sum(each.head.rows * each.head.classes for each in calls),
                    sum(each.cost * (each.repeats + each.is_read) for each in calls),
                    sum(each.spared_cost for each in calls),
                    sum(each.cost_in_script for each in calls),
                    any(each.is_read for each in calls),
                    next(filter(None, (each.obstacle for each in calls)), None),
                )._asdict()
        return found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.backward:  # the call has been through our patches of it, which count the passes
            func = inspect.unwrap(func)
        result = func(*args, **kwargs)
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("inductor_mem.")
        if is_ours or self._is_closed or recomputation.is_in_backward():
            return result
        given = [each for each in _flattened((*args, *kwargs.values())) if isinstance(each, Tensor)]
        latest, name = self._in_compiled_call, getattr(func, "__name__", "")
        if latest and self._running and stays_compiled(name) and latest.context is _compiled_context():
            latest.refuse(f"{name} follows the product in the same compiled function")
        with deferred_tensors.without_dispatch_modes():
            if twins := [self._twins[each] for each in given if each in self._twins]:
                self._follow(func, args, kwargs, result, twins)
            for call, hops in [self._descendants[each] for each in given if each in self._descendants]:
                self._descend(call, func, result, hops + 1)
            if self._running and (factors := factors_of(func, args, kwargs, 0)) is not None:
                self._note_product(self._running[-1], factors, result)
        return result

    def _note_product(self, module: nn.Module, factors: Any, result: Tensor) -> None:
        head = factors.head(factors.weight.requires_grad)
        if head.classes < widest_weight(module):
            return
        for each in self._calls[module]:
            each.is_past = each.has_stepped and bool(head.gradient_item_bytes)
        # The first operand's device and dtype set the price.
        shapes = result.new_empty(()).expand(head.rows, head.features), factors.weight.T
        cost, stock_cost = (
            cost_of(torch.ops.aten.mm.default, shapes, {}, logits, 0).products
            for logits in (None, result.detach().view(head.rows, head.classes))
        )
        call = _Call(head, cost, _compiled_context(), stock_cost - cost)
        if call.context is not None:
            self._in_compiled_call = call
            if self._checkpointed.intersection(self._running):
                call.refuse("the job compiles a checkpoint around the product")
        self._calls[module].append(call)
        with deferred_tensors.without_subclass_functions():
            self._twins[result] = deferred_logits(call, factors).requires_grad_().clone(), call

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Any, twins: list[tuple[Deferred, _Call]]) -> None:
        calls = list(dict.fromkeys(call for _, call in twins))
        if func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            return
        if _compiled_context() not in (None, calls[0].context):
            calls[0].refuse("the job passes the logits to a function that it compiles apart from the product")
        cost = _cost_of_call(func, [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)], result)
        args, kwargs = deferred_tensors.tree_map_only(Tensor, lambda it: self._twins.get(it, (it,))[0], (args, kwargs))
        try:
            with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(())):
                twin = func(*args, **kwargs) if _may_repeat(func, args) else calls[0].compute()
        except Exception:  # whatever else goes wrong with a twin would need the values too
            for call in calls:
                self._note_read(call, func, result)
            return
        if isinstance(twin, Deferred) and isinstance(result, Tensor):
            self._twins[result] = twin, calls[0]
        calls[0].has_loss |= func in LOSSES
        calls[0].spared_cost += cost
        calls[0].cost_in_script += 0 if self._running else cost

    def _note_read(self, call: _Call, func: Any, result: Any) -> None:
        name = getattr(func, "__name__", "an operator").strip("_")
        if call.is_past and not call.is_read:
            call.refuse("the job reads the logits of an earlier step")
        call.is_read = True
        if func in LOSSES:
            call.refuse(f"{name} has soft targets or an unusual layout, or its logits were edited in place")
        for each in _flattened((result,)):
            if isinstance(each, Tensor) and each.grad_fn is not None:  # a metric gets no gradient
                each.grad_fn.register_prehook(
                    lambda _: call.refuse(f"the logits go into {name}, whose gradient needs all of them")
                )
        self._descend(call, func, result, 0)

    def _descend(self, call: _Call, func: Any, result: Any, hops: int) -> None:
        """Follow the tensors that are computed from the logits, to see whether they reach a loss.

        The user is told of an obstacle only if it lies between a product and a loss.
        """
        call.has_loss |= func in LOSSES
        for each in _flattened((result,)):
            is_wide = isinstance(each, Tensor) and each.requires_grad and call.head.classes in each.shape
            if is_wide and hops < _MOST_HOPS and each not in self._twins:
                self._descendants[each] = call, hops


def _cost_of_call(func: Any, given: list[Tensor], result: Any) -> int:
    if not given or not isinstance(result, Tensor) or result is given[0] or recomputation.is_view(result):
        return 0
    # A loss makes log-probabilities of all the logits, in its result's dtype.
    return elementwise_cost(given[:1], (given[0] if func in LOSSES else result).numel() * result.element_size())


def _compiled_context() -> object:
    return dynamo_frames.running_context() if dynamo_frames.is_in_compiled_function() else None


def _may_repeat(func: Any, args: Any) -> bool:
    """Return whether the call can safely be made a second time.

    A call on another tensor, with logits as a later argument, may write to that tensor.
    """
    is_first = bool(args) and isinstance(args[0], Deferred)
    return is_first or getattr(func, "__name__", "") in ("to", "type_as", "view_as")


def _flattened(values: tuple[Any, ...]) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, list | tuple) else (value,))]
