"""Builds and loads csrc/simulator/values, the part of the simulated GPU that knows torch's tensors."""

import ctypes
from pathlib import Path

import torch

from inductor_mem.native import cache, compiler
from inductor_mem.native.toolchain import find_toolchain
from inductor_mem.simulator import build

_FOLDER = "simulator/values"


def load(driver_folder: Path) -> ctypes.CDLL:
    toolchain = find_toolchain()
    key = cache.key_of((toolchain, torch.version.git_version), (_FOLDER, *build.FOLDERS))

    def make(output: Path) -> None:
        flags = [*toolchain.compile_flags, "-O1", "-fvisibility=default", "-iquote", str(cache.source_folder())]
        command = [*toolchain.compiler, *flags, "-x", "c++", "-", "-o", str(output), *toolchain.link_flags]
        compiler.run(driver_folder / "build.log", command, cache.as_one_unit(cache.sources_in([_FOLDER], "*.cpp")))

    library = cache.cached(driver_folder / f"values-{key}.so", make, "the simulated GPU's arithmetic")
    return ctypes.PyDLL(str(library))
