"""Estimates how long an operator takes, in units of the time to move one byte. The figures are an H100's."""

from typing import Any, NamedTuple

import torch

from inductor_mem.analysis.advice.loss_head import ALIGNMENT
from inductor_mem.compat import recomputation
from inductor_mem.fitting.mechanisms.recomputing import keeps_results
from inductor_mem.tracking.simulated import simulated

# How many operations of a product take as long as moving one byte. On a GPU's tensor cores, by the size of an element.
_FLOPS_PER_BYTE_ON_TENSOR_CORES = {1: 480, 2: 240, 4: 120}
_FLOPS_PER_BYTE_ELSEWHERE = 10

# On a GPU, these take so many times as long as their arithmetic or their bytes would.
_ATTENTION_SLOWNESS = 2
_UNALIGNED_SLOWNESS = 4  # a product of matrices whose rows are not aligned
_STRIDED_SLOWNESS = 2  # any other operator, if it broadcasts or its tensors have gaps


class Cost(NamedTuple):
    products: float = 0.0
    attention: float = 0.0  # a part of the products
    others: float = 0.0


def cost_of(op: Any, args: Any, kwargs: Any, result: Any, made_bytes: int) -> Cost:
    tensors = [each for each in recomputation.tree_leaves(args) if isinstance(each, torch.Tensor)]
    if not (flops := recomputation.flops_of(op, args, kwargs, result, has_values=simulated.gpu is None)):
        return Cost(others=elementwise_cost(tensors, made_bytes))
    speed = _flops_per_byte(op, next(iter(tensors), None))
    cost, is_on_tensor_cores = flops / speed, speed > _FLOPS_PER_BYTE_ELSEWHERE
    if keeps_results("recompute_except_attention", op):
        cost *= _ATTENTION_SLOWNESS if is_on_tensor_cores else 1
        return Cost(cost, cost)
    is_unaligned = any(each.dim() == 2 and max(each.stride()) % ALIGNMENT for each in _matrices(tensors, result))
    return Cost(cost * (_UNALIGNED_SLOWNESS if is_on_tensor_cores and is_unaligned else 1))


def elementwise_cost(operands: list[torch.Tensor], made_bytes: int) -> int:
    plain = [each for each in operands if each.is_cuda and each.layout == torch.strided and not each.is_nested]
    is_strided = len({each.shape for each in plain if each.dim()}) > 1 or not all(it.is_contiguous() for it in plain)
    return 2 * made_bytes * (_STRIDED_SLOWNESS if is_strided else 1)  # about as much is read as is written


def _matrices(operands: list[torch.Tensor], result: Any) -> list[torch.Tensor]:
    return [each for each in (*operands, result) if type(each) is torch.Tensor and each.layout == torch.strided]


def _flops_per_byte(op: object, operand: torch.Tensor | None) -> int:
    """Return how many FLOPs the op does in the time that it takes to move a byte.

    A product of 8-bit operands has a wider result, so it is the operand that tells its speed.
    """
    if operand is None or not operand.is_cuda:
        return _FLOPS_PER_BYTE_ELSEWHERE
    backends: Any = torch.backends
    settings = backends.cudnn.conv if "convolution" in str(op) else backends.cuda.matmul
    if operand.dtype == torch.float32 and settings.fp32_precision != "tf32":
        return _FLOPS_PER_BYTE_ELSEWHERE
    return _FLOPS_PER_BYTE_ON_TENSOR_CORES.get(operand.element_size(), _FLOPS_PER_BYTE_ELSEWHERE)
