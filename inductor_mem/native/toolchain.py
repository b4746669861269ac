"""Finds the compiler, the headers and the flags that match the installed torch."""

import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

from inductor_mem.compat import runtime
from inductor_mem.native.compiler import BuildError, find_compiler, find_cuda_includes, version_of


@dataclass(frozen=True)
class Toolchain:
    compiler: tuple[str, ...]
    compiler_version: str
    compile_flags: tuple[str, ...]
    link_flags: tuple[str, ...]


def find_toolchain() -> Toolchain:
    compiler = find_compiler()
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").is_file():
        raise BuildError(f"Python.h is not in {python_headers}; install Python's headers (apt install python3-dev)")

    torch_folder = Path(torch.__file__).parent
    system_includes = [python_headers, torch_folder / "include"]
    flags = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fno-plt", "-shared", "-fvisibility=hidden", "-pthread"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    libraries = ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    if runtime.is_nvidia_build() and (cuda_includes := find_cuda_includes(torch.version.cuda)):
        system_includes += cuda_includes
        flags.append("-DINDUCTOR_MEM_CUDA")
        libraries.append("-lc10_cuda")
    flags += [f"-isystem{folder}" for folder in system_includes]
    # No rpath: the libraries are the ones that `import torch` has already loaded.
    return Toolchain(compiler, version_of(compiler), tuple(flags), (f"-L{torch_folder / 'lib'}", *libraries))
