"""Computes cross-entropy of a product, and its gradients, a few rows at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from inductor_mem._problems import warn
from inductor_mem.analysis.advice.loss_head import ALIGNMENT, Head, chunking
from inductor_mem.compat import deferred_tensors, recomputation
from inductor_mem.tracking.simulated import simulated
from inductor_mem.tracking.tracker import tracker

_FLOAT16_RANGE = 2.0**14
_LEAST_SKIPPED = 1 / 16  # If a smaller share of the rows is ignored, it is not worth gathering the others.

Step = tuple[str, Tensor]
"""A pointwise operator between the product and the loss, and its operand: one number, or one for each class."""

# Each step returns its result, and the derivative of that.
STEPS: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, Any]]] = {
    "add": lambda z, operand: (z + operand, 1.0),
    "sub": lambda z, operand: (z - operand, 1.0),
    "mul": lambda z, operand: (z * operand, operand),
    "div": lambda z, operand: (z / operand, 1 / operand),
    "neg": lambda z, _: (-z, -1.0),
    "tanh": lambda z, _: (y := z.tanh(), 1 - y * y),
    "sigmoid": lambda z, _: (y := z.sigmoid(), y * (1 - y)),
}


class Factors(NamedTuple):
    """The logits are linear(x, weight, bias), computed in `dtype`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype

    def cast(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return (
            self.x.to(self.dtype),
            self.weight.to(self.dtype),
            None if self.bias is None else self.bias.to(self.dtype),
        )

    def head(self, is_trained: bool) -> Head:
        classes, features = self.weight.shape
        sizes = self.dtype.itemsize, (self.weight.element_size() if is_trained else 0)
        return Head(self.x.numel() // features, classes, features, *sizes, self.dtype == torch.float16)


class Criterion(NamedTuple):
    """The arguments of cross_entropy, after the logits."""

    target: Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: str
    label_smoothing: float


class Gradients(NamedTuple):
    """The gradients of x, the weight and the bias, which are yet to be multiplied by `factor`."""

    parts: list[Tensor | None]
    factor: Tensor

    def times(self, seed: Tensor | float, factors: Factors) -> list[Tensor | None]:
        """Return the scaled gradients, and use these up.

        Autograd would cast them too, but only once all the wide ones have been returned.
        """
        found, factor = [], self.factor * seed
        for like in factors[:3]:
            part = self.parts.pop(0)
            found.append(None if part is None or not isinstance(like, Tensor) else _scaled(part, factor, like))
        return found


def _scaled(part: Tensor, factor: Tensor, like: Tensor) -> Tensor:
    if part.dtype == torch.bfloat16 and part.is_cuda:  # a factor with no dimensions would be rounded to bfloat16
        factor = factor.reshape(1)
    part = part.mul_(factor).to(like.dtype)
    return part if part.shape == like.shape else part.view(like.shape)  # autograd adds to a view only out of place


class ChunkedLoss:
    """Computes a loss and its gradients from a few rows of logits at a time.

    `rows` has the row of the product for each target, or is None if they match. Only the first `classes` count.
    """

    def __init__(
        self, rows: Tensor | None, classes: int, steps: tuple[Step, ...], adds_bias: bool, criterion: Criterion
    ) -> None:
        self._rows, self._classes, self._steps, self._criterion = rows, classes, steps, criterion
        self._adds_bias = adds_bias  # its gradient is that of the product's own bias

    def run(self, factors: Factors, wanted: tuple[bool, ...], seeds: Tensor | None = None) -> tuple[Tensor, Gradients]:
        """Return the loss, and the wanted gradients. With no reduction, `seeds` has the gradient of each row's loss."""
        with torch.no_grad(), torch.autocast(factors.x.device.type, enabled=False):
            return self._run(factors, wanted, seeds)

    def _run(self, factors: Factors, wanted: tuple[bool, ...], seeds: Tensor | None) -> tuple[Tensor, Gradients]:
        criterion, wide = self._criterion, torch.promote_types(factors.dtype, torch.float32)
        target = criterion.target.reshape(-1)
        counts = target != criterion.ignore_index
        target = target * counts
        deferred_tensors.assert_on_device(((target >= 0) & (target < self._classes)).all(), "A target is out of bounds")
        class_weights, shares = None, counts.to(wide)
        total = shares.sum()
        if criterion.weight is not None:
            class_weights = functional.pad(criterion.weight.to(wide), (0, len(factors.weight) - self._classes))
            total = (class_weights[target] * shares).sum()
        if seeds is not None:
            shares = torch.where(counts, seeds.reshape(-1).to(wide), 0)
        factor = torch.where(total == 0, 0, 1 / total) if criterion.reduction == "mean" else torch.ones_like(total)
        # The job's loss scale is not known yet. So float16 gets a scale of our own, which fills its range.
        # Backward takes ours out and applies the job's, in Gradients.times.
        unit = factor
        if factors.dtype == torch.float16:
            unit = _FLOAT16_RANGE / self._steepest(shares, class_weights)
        losses, parts = self._sum_chunks(factors, wanted, target, counts, shares * unit, class_weights)
        losses = torch.where(counts, losses, 0)
        if criterion.reduction == "none":
            loss = losses.view(criterion.target.shape)
        else:
            loss = losses.sum() / total if criterion.reduction == "mean" else losses.sum()
        return loss, Gradients(parts, torch.where(unit == 0, 0, factor / unit))

    def _steepest(self, shares: Tensor, class_weights: Tensor | None) -> Tensor:
        """Return a bound on the gradient of any logit."""
        slopes = [
            STEPS[name](shares.new_zeros(()), operand)[1] for name, operand in self._steps
        ]  # each is steepest at 0
        sizes = (shares, 1.0 if class_weights is None else class_weights, *slopes)
        bound: Any = math.prod(each.abs().max() if isinstance(each, Tensor) else abs(each) for each in sizes)
        return torch.where(bound == 0, 1, bound)

    def _sum_chunks(
        self,
        factors: Factors,
        wanted: tuple[bool, ...],
        target: Tensor,
        counts: Tensor,
        scales: Tensor,
        class_weights: Tensor | None,
    ) -> tuple[Tensor, list[Tensor | None]]:
        x, weight, bias = factors.cast()
        x, wide = x.reshape(-1, x.shape[-1]), scales.dtype
        plan = chunking(factors.head(wanted[1])._replace(rows=len(target)), x.is_cuda)
        places, rows = _counted_places(counts), self._rows
        if places is not None:
            target, scales, rows = target[places], scales[places], places if rows is None else rows[places]
        of_x = x.new_zeros(x.shape, dtype=wide if x.dtype == torch.float16 else x.dtype) if wanted[0] else None
        of_weight = (
            x.new_zeros(weight.shape, dtype=x.dtype if plan.sum_item_bytes == 2 else wide) if wanted[1] else None
        )
        of_bias = x.new_zeros(len(weight), dtype=wide) if wanted[2] or (self._adds_bias and any(wanted)) else None
        losses = torch.empty_like(scales)
        options = class_weights, self._criterion.label_smoothing, self._classes, self._steps
        sections = _sections_of(weight)
        for start in range(0, len(target), plan.rows):
            chunk = slice(start, start + plan.rows)
            inputs = x[chunk] if rows is None else x[rows[chunk]]
            logits = _product(inputs, weight, bias, sections)
            losses[chunk], at_targets = _kernel(logits, target[chunk], scales[chunk], *options)
            if of_x is not None:
                own = of_x[chunk] if rows is None else of_x.new_zeros(inputs.shape)
                if logits.dtype == torch.bfloat16:
                    # The targets' gradients are large and much alike, so their rounding would add up over the rows.
                    # What each lost in rounding is therefore added back to the gradient of x.
                    lost = at_targets[:, None] - logits.gather(1, target[chunk, None])
                    torch.mul(weight[target[chunk]], lost.to(own.dtype), out=own)
                for each in sections:
                    _add_product(own, logits[:, each], weight[each])
                if rows is not None:
                    of_x.index_add_(0, rows[chunk], own)
            for each in sections:
                if of_weight is not None:
                    _add_product(of_weight[each], logits[:, each].T, inputs)
                if of_bias is not None:
                    _add_product(of_bias[None, each], logits.new_ones(1, len(logits)), logits[:, each])
            del logits  # before the next one is made
        if places is not None:
            losses = losses.new_zeros(len(counts)).index_copy_(0, places, losses)
        return losses, [of_x, of_weight, of_bias]


def _counted_places(counts: Tensor) -> Tensor | None:
    """Return None if all rows are to be computed. A simulated GPU has no values, and a CUDA graph must not read any."""
    if counts.is_cuda and (simulated.gpu is not None or recomputation.is_capturing()):
        return None
    places = counts.nonzero()[:, 0]
    return places if len(places) <= (1 - _LEAST_SKIPPED) * len(counts) else None


def _sections_of(weight: Tensor) -> list[slice]:
    """Return the classes of each product.

    A GPU multiplies up to seven times faster if rows are aligned, so the last few classes of an odd count go apart.
    """
    aligned = len(weight) // ALIGNMENT * ALIGNMENT
    is_odd = weight.is_cuda and weight.is_contiguous() and 0 < aligned < len(weight)
    return [slice(aligned, None), slice(aligned)] if is_odd else [slice(None)]


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None, sections: list[slice]) -> Tensor:
    if len(sections) == 1:
        return functional.linear(inputs, weight, bias)
    logits = inputs.new_empty_strided((len(inputs), len(weight)), (sections[0].start + ALIGNMENT, 1))
    for each in sections:
        if bias is None:
            torch.mm(inputs, weight[each].T, out=logits[:, each])
        else:
            torch.addmm(bias[each], inputs, weight[each].T, out=logits[:, each])
    return logits


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if total.dtype == left.dtype:
        return total.addmm_(left, right)
    if total.is_cuda and torch.cuda.get_device_capability(total.device) >= (8, 0):
        return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    return total.addmm_(left.to(total.dtype), right.to(total.dtype))


def loss_and_gradient(
    logits: Tensor,
    target: Tensor,
    scales: Tensor,
    class_weights: Tensor | None,
    smoothing: float,
    classes: int,
    steps: tuple[Step, ...],
) -> tuple[Tensor, Tensor]:
    """Overwrite the logits with their gradient times each row's scale.

    Return each row's loss, and that gradient at its target before it was rounded.
    """
    z, slope = logits.to(scales.dtype), scales[:, None]
    for name, operand in steps:
        z, factor = STEPS[name](z, operand)
        slope = slope * factor
    columns = torch.arange(logits.shape[1], device=logits.device)
    is_target = columns == target[:, None]
    if classes < logits.shape[1]:
        z = z.masked_fill(columns >= classes, -math.inf)
    highest = z.amax(1, keepdim=True)
    log_sum = (z - highest).exp().sum(1, keepdim=True).log()
    # The loss is the sum of -log(p) over the classes, each with a weight. `mass` is the sum of those weights.
    mass = (1 - smoothing) * (torch.ones_like(highest) if class_weights is None else class_weights[target][:, None])
    losses = mass * (highest - torch.where(is_target, z, 0).sum(1, keepdim=True) + log_sum)
    wanted = torch.where(is_target, mass, 0)
    if smoothing:
        spread = ((columns < classes).to(z.dtype) if class_weights is None else class_weights) * (smoothing / classes)
        losses = losses + torch.where(columns < classes, (highest - z + log_sum) * spread, 0).sum(1, keepdim=True)
        mass, wanted = mass + spread.sum(), wanted + spread
    gradient = ((z - highest - log_sum).exp() * mass - wanted) * slope
    logits.copy_(gradient)
    return losses[:, 0], torch.where(is_target, gradient, 0).sum(1)


@functools.cache
def _fused(is_tagging: bool) -> Callable[..., tuple[Tensor, Tensor]]:
    backend = "inductor_mem" if is_tagging else "inductor"  # a plan alone needs no native build
    return torch.compile(loss_and_gradient, backend=backend, dynamic=False, options={"triton.cudagraphs": False})


class _Kernel:
    """On a GPU, Inductor fuses loss_and_gradient, once for any number of rows."""

    def __init__(self) -> None:
        self._can_compile = True

    def __call__(self, logits: Tensor, target: Tensor, scales: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        if logits.is_cuda and self._can_compile and len(logits) > 1:
            target, scales = target.clone(), scales.clone()  # Dynamo would guard on the base of a view
            deferred_tensors.mark_rows_dynamic(logits, target, scales)
            try:
                return _fused(tracker.tagging is not None)(logits, target, scales, *options)
            except deferred_tensors.compile_errors() as error:
                self._can_compile = False
                reason = str(error).strip().partition("\n")[0]
                warn(f"the loss in chunks is slower and takes more memory, since its kernel did not compile: {reason}")
        return loss_and_gradient(logits, target, scales, *options)


_kernel = _Kernel()
