"""Finds the compiler, the headers and the flags that match the installed torch."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

from inductor_mem._problems import InductorMemError
from inductor_mem.compat import runtime


class BuildError(InductorMemError):
    """The native library cannot be built or loaded."""


@dataclass(frozen=True)
class Toolchain:
    compiler: tuple[str, ...]
    compiler_version: str
    compile_flags: tuple[str, ...]
    link_flags: tuple[str, ...]


def find_toolchain() -> Toolchain:
    compiler = _find_compiler()
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").is_file():
        raise BuildError(f"Python.h is not in {python_headers}; install Python's headers (apt install python3-dev)")

    torch_folder = Path(torch.__file__).parent
    system_includes = [python_headers, torch_folder / "include"]
    flags = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fno-plt", "-shared", "-fvisibility=hidden", "-pthread"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    libraries = ["-lc10", "-ltorch_cpu"]
    if runtime.is_nvidia_build() and (cuda_includes := find_cuda_includes()):
        system_includes += cuda_includes
        flags.append("-DINDUCTOR_MEM_CUDA")
        libraries.append("-lc10_cuda")
    flags += [f"-isystem{folder}" for folder in system_includes]
    # No rpath: the libraries are the ones that `import torch` has already loaded.
    return Toolchain(compiler, _version_of(compiler), tuple(flags), (f"-L{torch_folder / 'lib'}", *libraries))


def find_cuda_includes() -> list[Path]:
    """Folders that together hold the CUDA runtime's headers, or none.

    The runtime wheel that torch depends on lacks crt/, which Triton's copy supplies, so no toolkit is needed.
    """
    major = str(torch.version.cuda).split(".")[0]
    candidates = [
        *(folder / f"cu{major}" / "include" for folder in _package_folders("nvidia")),
        *(folder / "cuda_runtime" / "include" for folder in _package_folders("nvidia")),
        *(folder / "backends" / "nvidia" / "include" for folder in _package_folders("triton")),
        Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda") / "include",
    ]
    folders: list[Path] = []
    for header in ("cuda_runtime_api.h", "cuda.h", "crt/host_defines.h"):
        found = next((folder for folder in candidates if (folder / header).is_file()), None)
        if found is None:
            return []
        if found not in folders:
            folders.append(found)
    return folders


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def _find_compiler() -> tuple[str, ...]:
    for variable in ("INDUCTOR_MEM_CXX", "CXX"):
        if command := shlex.split(os.environ.get(variable, "")):
            if shutil.which(command[0]) is None:
                raise BuildError(f"{variable} names {command[0]!r}, which was not found; set it to a C++20 compiler")
            return tuple(command)
    for name in ("g++", "c++", "clang++"):
        if path := shutil.which(name):
            return (path,)
    raise BuildError("no C++ compiler was found; install one (apt install g++), or name it in CXX")


def _version_of(compiler: tuple[str, ...]) -> str:
    try:
        return subprocess.run(
            [*compiler, "--version"], capture_output=True, text=True, errors="replace", check=True, timeout=60
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise BuildError(f"{shlex.join(compiler)} does not run ({error}); name a C++20 compiler in CXX") from error
