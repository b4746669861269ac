"""Keeps the weights of a large model from taking RAM on their way to the simulated GPU.

Memory that is never written takes none. So once a job has made many parameters, the large ones are hollow: they are not
initialized, and a copy of one is hollow too.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from inductor_mem.compat.untraced import never_compiled
from inductor_mem.recording.simulation import Assumption
from inductor_mem.tracking.simulated import simulated

_SMALL_MODEL_BYTES = 256 << 20
_SMALL_TENSOR_BYTES = 256 << 10  # the simulated GPU keeps the values of these
# All that torch.nn.init and its like do to a tensor.
_INITIALIZERS = ["uniform_", "normal_", "fill_.Scalar", "zero_", "erfinv_", "mul_.Tensor", "add_.Tensor", "clamp_"]
_HOLLOW = "Large parameters were left uninitialized on the host, so what the job computed from them there is made up."


class HollowWeights:
    def __init__(self) -> None:
        self._parameter_bytes = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._library: torch.library.Library | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with torch.nn.modules.module.register_module_parameter_registration_hook(self._on_parameter):
            yield
        self._library = None  # which takes our kernels away

    @never_compiled
    def _on_parameter(self, module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        is_plain = type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided
        if not (is_plain and parameter.is_cpu and parameter.is_floating_point()):
            return
        self._parameter_bytes += parameter.nbytes
        if self._parameter_bytes > _SMALL_MODEL_BYTES and parameter.nbytes > _SMALL_TENSOR_BYTES:
            self._library = self._library or self._override_kernels()
            self._storages.add(parameter.untyped_storage())

    def _override_kernels(self) -> torch.library.Library:
        library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of overriding a kernel
            for name in _INITIALIZERS:
                stock = torch.library.get_kernel(f"aten::{name}", "CPU")
                library.impl(name, functools.partial(self._initialize, stock), "CPU", with_keyset=True)
            stock = torch.library.get_kernel("aten::copy_", "CPU")
            library.impl("copy_", functools.partial(self._copy, stock), "CPU", with_keyset=True)
        return library

    def _is_hollow(self, tensor: torch.Tensor) -> bool:
        return tensor.nbytes > _SMALL_TENSOR_BYTES and tensor.untyped_storage() in self._storages

    @never_compiled
    def _initialize(self, stock: Any, keys: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._is_hollow(tensor):
            return stock.call_boxed(keys, tensor, *args, **kwargs)
        simulated.assume(Assumption("hollow_weights", _HOLLOW))
        return tensor

    @never_compiled
    def _copy(self, stock: Any, keys: Any, destination: torch.Tensor, source: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(source, torch.Tensor) and self._is_hollow(source):
            self._storages.add(destination.untyped_storage())
        return self._initialize(stock, keys, destination, source, *args, **kwargs)
