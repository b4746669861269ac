"""The private names of eager torch that we rely on. Importing this does not import Dynamo."""

import contextlib
import ctypes
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, Generic, TypeVar

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from inductor_mem._signals import own

_Value = TypeVar("_Value")

_LONGEST_DEMANGLED = 1024  # the profiler leaves longer symbols as they are
_MODULE_CALL = nn.Module._wrapped_call_impl.__code__
_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(abs).__code__
_DATA_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_TRACERS = ("torch._", "torch.export", "torch.fx", "torch.onnx", "torch.jit._trace")
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

is_profiling: Callable[[], bool] = functools.partial(getattr, torch.autograd.profiler, "_is_profiler_enabled")
profiler_range = torch._C._profiler._RecordFunctionFast
without_torch_function = torch._C.DisableTorchFunction
next_sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr


def is_nvidia_build() -> bool:
    return torch.version.cuda is not None


def is_gpu_build() -> bool:
    return is_nvidia_build() or torch.version.hip is not None


def torch_version() -> tuple[int, int]:
    major, minor, *_ = torch.__version__.split(".")
    return int(major), int(minor)


def set_accelerator_settings(text: str) -> None:
    torch._C._accelerator_setAllocatorSettings(text)


def cuda_allocator_settings() -> str:
    """Return the text that the CUDA allocator's settings were last set from. CUDA must be initialised."""
    return str(cuda_snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


def observe_cuda_failures(observer: Callable[[int, int, int, int], None]) -> None:
    """Call `observer` at each CUDA OOM with the device, and the bytes requested, allowed and free."""
    torch._C._cuda_attach_out_of_memory_observer(observer)  # type: ignore[attr-defined]


def tensor_layout_probe() -> tuple[type, torch.Tensor, int]:
    # A mode that the caller has active could return a fake tensor, or log this one as the job's.
    with without_torch_function(), torch.utils._python_dispatch._disable_current_modes():
        probe = torch.empty(0, device="cpu")
        return torch._C.TensorBase, probe, probe._cdata


def when_cuda_starts(callback: Callable[[], None]) -> None:
    """Call now if CUDA is initialised, else when the job initialises it. Doing that ourselves would break fork."""
    torch.cuda._lazy_call(callback)


def is_cuda_running() -> bool:
    return is_nvidia_build() and torch.cuda.is_initialized()


def gpus_with_context() -> list[int]:
    """The GPUs that this process already uses. Asking any other for its memory would create a context on it."""
    return list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))  # type: ignore[attr-defined]


def cuda_statistic(key: str) -> int:
    """Sum a statistic over the GPUs in use. It is 0 under any allocator but torch's own caching allocator."""
    if not is_cuda_running() or torch.cuda.get_allocator_backend() != "native":
        return 0
    return sum(torch.cuda.memory_stats(each).get(key, 0) for each in gpus_with_context())


def current_cuda_stream() -> int:
    return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())


def graph_being_captured() -> torch.cuda.CUDAGraph | None:
    """Return the graph that is being captured, or None. Before torch 2.13 it is always None."""
    try:
        return torch.cuda.CUDAGraph.get_currently_capturing_graph()  # type: ignore[attr-defined,no-any-return,return-value]
    except own(AttributeError, RuntimeError):
        return None


def kernel_name_in_traces(symbol: str) -> str:
    return torch._C._demangle(symbol) if len(symbol) <= _LONGEST_DEMANGLED else symbol


class InheritedLocal(Generic[_Value]):
    """A thread-local that also holds on autograd's threads, for a backward() that the thread calls.

    Torch 2.11 cannot take an object out of its thread state again, and a thread that ends with one there can crash an
    exiting interpreter. So on that release only the main thread's value is inherited.
    """

    def __init__(self, key: str, default: _Value) -> None:
        self._key = key
        self._default = default
        self._private = threading.local()

    def get(self) -> _Value:
        return vars(self._private).get("value", self._inherited())  # type: ignore[no-any-return]

    def set(self, value: _Value) -> None:
        can_remove = hasattr(torch._C, "_remove_obj_from_tls")
        if can_remove and value == self._default:
            torch._C._remove_obj_from_tls(self._key)
        elif can_remove or threading.current_thread() is threading.main_thread():
            box = [value]
            references = sys.getrefcount(box)
            torch._C._stash_obj_in_tls(self._key, box)
            if sys.getrefcount(box) == references:  # torch 2.11 takes no reference, yet later gives one up
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(box))
        elif value == self._inherited():
            vars(self._private).clear()
        else:
            self._private.value = value

    def _inherited(self) -> _Value:
        return torch._C._get_obj_in_tls(self._key)[0] if torch._C._is_key_in_tls(self._key) else self._default


def cuda_snapshot() -> dict[str, Any]:
    return torch.cuda.memory._snapshot()  # type: ignore[no-any-return]


def running_backward_sequence_number() -> int | None:
    """The number that the autograd node now running was given in forward."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


@functools.cache
def call_after_optimizer_steps(hook: Callable[..., None]) -> None:
    """Register the hook once, and never remove it: each change would make a compiled step recompile."""
    register_optimizer_step_post_hook(hook)


def tensors_within(tensor: torch.Tensor, levels: int = 4) -> list[torch.Tensor]:
    """Return the tensor and those that it wraps, as a quantized weight does. None of a subclass's code is run."""
    kind = type(tensor)
    if levels == 0 or not (hasattr(kind, "__tensor_flatten__") or _is_of_bitsandbytes(tensor)):
        return [tensor]
    return [tensor, *(part for each in _tensors_held_by(tensor) for part in tensors_within(each, levels - 1))]


def _is_of_bitsandbytes(value: object) -> bool:
    """Return whether its class is from bitsandbytes, whose weights keep their scales in attributes."""
    return type(value).__module__.startswith("bitsandbytes.")


def _tensors_held_by(holder: object) -> Iterator[torch.Tensor]:
    for each in object.__getattribute__(holder, "__dict__").values():
        if issubclass(type(each), torch.Tensor):
            yield each
        elif type(each).__name__ == "QuantState" and _is_of_bitsandbytes(each):
            yield from _tensors_held_by(each)


def overrides_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether more than one of its classes has a step() of its own, apart from Optimizer's empty one."""
    kinds = (kind for kind in type(optimizer).__mro__ if kind is not torch.optim.Optimizer and "step" in vars(kind))
    return len({inspect.unwrap(vars(kind)["step"]) for kind in kinds}) > 1  # torch wraps an inherited one in each class


def is_in_nested_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the step whose hook is running was called by another step of the same optimizer."""
    return sum(frame.f_locals.get("self") is optimizer for frame in _frames_running(_HOOKED_STEP)) > 1


def frames() -> Iterator[FrameType]:
    """The frames of this thread, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _frames_running(code: CodeType | None) -> Iterator[FrameType]:
    return (frame for frame in frames() if frame.f_code is code)


def modules_being_called() -> Iterator[nn.Module]:
    """The modules whose __call__ is on this thread's stack, innermost first."""
    # Reading f_locals keeps a frame's locals alive until it returns. These are only the call's own arguments.
    return (frame.f_locals["self"] for frame in list(_frames_running(_MODULE_CALL)))


def locals_of_caller(code: CodeType | None) -> Mapping[str, Any] | None:
    """Return the local variables of the innermost frame that runs this code, or None."""
    return next((frame.f_locals for frame in _frames_running(code)), None)


def store_with(module: nn.Module, name: str, tensor: object) -> str | None:
    """Return "_parameters" or "_buffers", whichever holds this tensor under this name. A scripted module gives None."""
    stores = {store: vars(module).get(store) for store in ("_parameters", "_buffers")}
    return next((store for store, each in stores.items() if isinstance(each, dict) and each.get(name) is tensor), None)


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Hide our reads of tensors from the job's modes and JIT trace. We may run between any two of its instructions."""
    trace = torch._C._get_tracing_state()
    try:
        if trace is not None:
            torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        with without_torch_function():
            yield
    finally:
        if trace is not None:
            torch._C._set_tracing_state(trace)  # type: ignore[attr-defined]


def outline_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Return the tensor's shape, dtype and size in bytes, or an empty dict if it has no plain shape."""
    with _unobserved():
        is_plain = tensor.layout == torch.strided and not tensor.is_nested and not nn.parameter.is_lazy(tensor)
        if not is_plain or not all(type(size) is int for size in tensor.shape):
            return {}
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"shape": list(tensor.shape), "dtype": dtype, "size": tensor.numel() * tensor.itemsize}


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    with _unobserved():
        return parameter.grad if parameter.is_leaf else None


def is_on_cpu(module: nn.Module) -> bool:
    """Return whether the module has parameters, and all of them are on the CPU."""
    with _unobserved():
        return {each.device.type for each in nn.Module.parameters(module)} == {"cpu"}


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    return _registry(module, "_modules")


def parameters_of(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return _registry(module, "_parameters")


def buffers_of(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return _registry(module, "_buffers")


def _registry(module: nn.Module, name: str) -> dict[str, Any]:
    """Return one of a module's dicts. A half-made module lacks it, and a scripted one has only a dict-like object."""
    members = vars(module).get(name, {})
    return members if isinstance(members, dict) else dict(members.items())


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The user's module inside a wrapper that compiling, data parallelism or checkpointing put around it."""
    children = children_of(module)
    if isinstance(module, _DATA_PARALLEL) or type(module).__module__ == "deepspeed.runtime.engine":
        return children.get("module")
    return next((children[name] for name in _WRAPPED if name in children), None)


def is_compilers_own(module: nn.Module) -> bool:
    """Return whether a tracer or exporter made this module. Such modules refer to the user's, but are not models."""
    return isinstance(module, torch.fx.GraphModule) or type(module).__module__.startswith(_TRACERS)


def users_class(module: nn.Module) -> type:
    """Return the class that the user gave the module. fully_shard replaces it with a subclass."""
    bases = type(module).__bases__
    return bases[1] if len(bases) == 2 and bases[0].__name__ in ("FSDPModule", "ReplicateModule") else type(module)
