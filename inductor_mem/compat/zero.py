"""The private parts of DeepSpeed's ZeRO optimizers. Stages 1 and 2 share one class, and stage 3 has another."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from inductor_mem.compat import runtime

_PACKAGE = "deepspeed.runtime.zero.stage"


class FlatBuffer(NamedTuple):
    tensor: torch.Tensor
    role: str
    name: str
    parameters: Sequence[torch.Tensor]  # that it serves


def groups_of(zero: Any) -> list[list[torch.Tensor]]:
    groups: list[list[torch.Tensor]] = zero.fp16_groups if hasattr(zero, "fp16_groups") else zero.bit16_groups
    return groups


def parameters_of(zero: Any) -> list[torch.Tensor]:
    return [parameter for group in groups_of(zero) for parameter in group]


def any_parameter_of(zero: Any) -> torch.Tensor | None:
    return next((group[0] for group in groups_of(zero) if group), None)


def flat_buffers(zero: Any) -> Iterator[FlatBuffer]:
    """Yield the buffers that last for the whole job. Before stage 3, a module's own parameters are views of one."""
    kinds = {
        "single_partition_of_fp32_groups": "master_weights",
        "fp32_partitioned_groups_flat": "master_weights",
        "fp16_partitioned_groups_flat": "partition",
    }
    for attribute, name in kinds.items():
        for number, (tensor, group) in enumerate(zip(getattr(zero, attribute, ()), groups_of(zero), strict=False)):
            yield FlatBuffer(tensor, "parameter", f"{name}_{number}", group)
    if hasattr(zero, "grad_partitions_flat_buffer"):
        yield FlatBuffer(zero.grad_partitions_flat_buffer, "gradient", "partition.grad", parameters_of(zero))
        for bucket in zero.ipg_buckets.values():
            yield FlatBuffer(bucket.buffer, "communication", "bucket", parameters_of(zero))


def has_groups_left() -> bool:
    """Return whether ZeRO is partway through a step, in which it steps the job's optimizer once for each group."""
    return any(group < len(groups_of(zero)) - 1 for zero, group in _running_steps())


def parameters_being_stepped() -> list[torch.Tensor]:
    """Return those of all groups if ZeRO is stepping the job's optimizer, to which it shows only one at a time."""
    return [parameter for zero, _ in _running_steps() for parameter in parameters_of(zero)]


def _running_steps() -> Iterator[tuple[Any, int]]:
    for frame in runtime.frames() if "deepspeed" in sys.modules else ():
        if frame.f_code.co_name == "_optimizer_step" and frame.f_globals["__name__"].startswith(_PACKAGE):
            zero, group = (frame.f_locals[name] for name in frame.f_code.co_varnames[:2])
            yield zero, group
