"""Turns tagging on and off, as the config and the open recordings ask."""

import contextlib
import os
from collections.abc import Iterator

import torch

from inductor_mem._config import config
from inductor_mem._problems import contained, report_problem
from inductor_mem.compat import runtime
from inductor_mem.native import build
from inductor_mem.native.api import Native
from inductor_mem.native.toolchain import BuildError, find_cuda_includes
from inductor_mem.recording.reasons import CACHING_SWITCHES
from inductor_mem.tracking import (
    census,
    cpu_settings,
    definitions,
    metadata,
    models,
    optimizers,
    out_of_memory,
    owners,
    parallelism,
    state,
)

_holders = 0
_build_error: BuildError | None = None
_cpu_work_seen = False
_cpu_allocator_on = False


def apply_config() -> None:
    with definitions.lock:
        wanted = config.tag_allocations or _holders > 0
        native = load() if wanted or _is_asked_for() else state.native
        if native is None:
            return
        changed = wanted != (state.tagging is not None)
        native.set_tracking(wanted)
        state.tagging = native if wanted else None
        _apply_cpu_allocator(native, changed)
    if wanted and changed:
        metadata.hand_over()
        optimizers.install_hooks()
        parallelism.install_wrappers()
        if runtime.is_gpu_build():
            runtime.when_cuda_starts(_follow_cuda)


@contextlib.contextmanager
def held_on() -> Iterator[None]:
    """Tag within this block, whatever the config says."""
    global _holders
    with definitions.lock:
        _holders += 1
    try:
        apply_config()
        yield
    finally:
        with definitions.lock:
            _holders -= 1
        apply_config()


def note_cpu_work() -> None:
    """A graph has run with all its tensors on the CPU."""
    global _cpu_work_seen
    if not _cpu_work_seen:
        _cpu_work_seen = True
        apply_config()
        label_existing_memory()


def label_existing_memory() -> None:
    """Count and name the tensors, models and optimizers that are there already."""
    if (native := state.tagging) is None:
        return
    with contained("finding existing tensors"):
        tensors, modules, steppers = census.instances_of(native, torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
        native.adopt(tensors)
        models.register_roots_among(modules)
        owners.claim_models(native)
        census.allow_searches()
        for optimizer in steppers:
            if {"state", "param_groups"} <= vars(optimizer).keys():  # wrappers and half-made ones have neither
                optimizers.claim_state(native, optimizer)


def load() -> Native | None:
    global _build_error
    if state.native is None and _build_error is None:
        try:
            state.native = build.load()
        except BuildError as error:
            _build_error = error
        else:
            state.native.observe_cpu_failures(out_of_memory.on_cpu_failure)
            out_of_memory.flushers.insert(0, label_existing_memory)
            cpu_settings.send(state.native)
    if state.native is None:
        report_problem("native", f"allocations are not tagged, because {_build_error}.", _build_error)
    return state.native


def is_cpu_allocator_on() -> bool:
    return _cpu_allocator_on


def _is_asked_for() -> bool:
    return config.cpu_allocator == "always" or (config.cpu_allocator == "auto" and cpu_settings.has_limit())


def _apply_cpu_allocator(native: Native, tracking_changed: bool) -> None:
    global _cpu_allocator_on
    # device_count() asks NVML; is_available() would initialise the driver, and break a later fork.
    wanted = _is_asked_for() or (
        config.cpu_allocator == "auto"
        and state.tagging is not None
        and (_cpu_work_seen or _cpu_allocator_on or torch.cuda.device_count() == 0)
    )
    if wanted != _cpu_allocator_on or tracking_changed:
        _cpu_allocator_on = native.set_cpu_allocator(wanted) and wanted
        if wanted and not _cpu_allocator_on:
            report_problem("cpu", "host memory is not tagged: another library has taken over torch's CPU allocator.")


def _follow_cuda() -> None:
    if (native := state.tagging) is None:
        return
    try:
        native.follow_cuda_allocator()
        out_of_memory.follow_cuda()
    except RuntimeError as error:
        if not runtime.is_nvidia_build():
            reason = "ROCm is not supported"
        elif not find_cuda_includes():
            reason = "CUDA's headers were not found; pip install triton, or set CUDA_HOME to a toolkit"
        else:
            reason = "PyTorch's native caching allocator is not in use; remove backend:cudaMallocAsync from the "
            reason += "allocator settings, or the pluggable allocator"
        report_problem("cuda", f"GPU memory is not tagged: {reason}.", error)
    for variable in CACHING_SWITCHES:
        if os.environ.get(variable) == "1":
            report_problem("cuda", f"GPU memory is not tagged: it bypasses the caching allocator; unset {variable}.")
