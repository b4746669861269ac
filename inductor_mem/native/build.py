"""One compiler call, cached on disk.

The allocator's vtable differs between torch releases, and a stale binary would load and then call the wrong method.
So the cache key covers the sources, the torch build, the compiler, its flags and the Python ABI.
"""

import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from typing import cast

import filelock
import torch

from inductor_mem.compat import runtime
from inductor_mem.native.api import Native
from inductor_mem.native.toolchain import BuildError, Toolchain, find_toolchain

_MODULE_NAME = "_inductor_mem_native"


def load(library: Path | None = None) -> Native:
    library = library or build()
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, library)
    assert spec is not None
    try:
        native = cast(Native, importlib.util.module_from_spec(spec))
        native.initialize(*runtime.tensor_layout_probe())
    except (ImportError, RuntimeError) as error:
        raise BuildError(f"{library} does not load ({error}); delete it to have it built again") from error
    return native


def build() -> Path:
    """Return the library, compiling it first unless it is cached."""
    toolchain = find_toolchain()
    library = cache_folder() / f"native-{_cache_key(toolchain)}.so"
    try:
        if not library.is_file():
            library.parent.mkdir(parents=True, exist_ok=True)
            # The system drops this lock when its holder dies, so a killed build blocks nobody.
            with filelock.FileLock(library.with_suffix(".lock")):
                if not library.is_file():
                    _compile(toolchain, library)
    except OSError as error:
        raise BuildError(
            f"cannot build in {library.parent} ({error}); set INDUCTOR_MEM_CACHE_DIR to a writable folder"
        ) from error
    return library


def cache_folder() -> Path:
    if chosen := os.environ.get("INDUCTOR_MEM_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "inductor_mem"


def source_folder() -> Path:
    package = Path(__file__).parent.parent
    in_wheel = package / "csrc"
    return in_wheel if in_wheel.is_dir() else package.parent / "csrc"


def _sources(*suffixes: str) -> list[Path]:
    folder = source_folder()
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.suffix in suffixes)


def _cache_key(toolchain: Toolchain) -> str:
    identity = (toolchain, torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI"))
    digest = hashlib.sha256(repr(identity).encode())
    for source in _sources(".cpp", ".h"):
        digest.update(str(source).encode())
        digest.update((source_folder() / source).read_bytes())
    return digest.hexdigest()[:24]


def _compile(toolchain: Toolchain, library: Path) -> None:
    print(f"inductor-mem: building the native library for torch {torch.__version__}, once ...", file=sys.stderr)
    started = time.monotonic()
    unfinished = library.with_suffix(".tmp")
    # A single translation unit parses torch's headers once. Python.h asks to come first.
    sources = sorted(_sources(".cpp"), key=lambda source: source.name != "module.cpp")
    unit = "".join(f'#include "{source}"\n' for source in sources)
    command = [*toolchain.compiler, *toolchain.compile_flags, "-iquote", str(source_folder()), "-x", "c++", "-"]
    command += ["-o", str(unfinished), *toolchain.link_flags]
    # Quoted includes in standard input resolve against the working directory first, so it must not be the user's.
    outcome = subprocess.run(
        command, input=unit, cwd=source_folder(), capture_output=True, text=True, errors="replace", check=False
    )
    if outcome.returncode != 0:
        log = library.with_suffix(".log")
        log.write_text(f"{' '.join(command)}\n{outcome.stdout}{outcome.stderr}")
        raise BuildError(f"{toolchain.compiler[0]} failed (see {log}); it must support C++20, as g++ 11 does")
    unfinished.replace(library)
    print(f"inductor-mem: built in {time.monotonic() - started:.1f} s", file=sys.stderr)
