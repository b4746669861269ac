"""Compiles the native library, and caches it on disk.

The allocator's vtable differs between torch releases, and a stale binary would load and then call the wrong method.
So the cache key covers the sources, the torch build, the compiler, its flags and the Python ABI.
"""

import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

import filelock
import torch

from inductor_mem.compat import runtime
from inductor_mem.native.api import Native
from inductor_mem.native.toolchain import BuildError, Toolchain, find_toolchain

_MODULE_NAME = "_inductor_mem_native"
# These are compiled beside the rest, which is one translation unit so that torch's headers are parsed once.
_OWN_UNITS = (
    (Path("torch/autograd_observer.cpp"), Path("torch/operator_watch.cpp")),
    (Path("python/stack_reader.cpp"),),
)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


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
        if not _is_whole(library):
            library.parent.mkdir(parents=True, exist_ok=True)
            # The system drops this lock when its holder dies, so a killed build blocks nobody.
            with filelock.FileLock(library.with_suffix(".lock")):
                if not _is_whole(library):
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


def _is_whole(library: Path) -> bool:
    """Loading a library that was cut short would kill the process, so each ends with a checksum of the rest."""
    contents = library.read_bytes() if library.is_file() else b""
    return hashlib.sha256(contents[:-_CHECKSUM_BYTES]).digest() == contents[-_CHECKSUM_BYTES:]


def _sources(*suffixes: str) -> list[Path]:
    folder = source_folder()
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.suffix in suffixes)


def _cache_key(toolchain: Toolchain) -> str:
    identity = (toolchain, torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI"), sys.version)
    digest = hashlib.sha256(repr(identity).encode())
    for source in _sources(".cpp", ".h"):
        digest.update(str(source).encode())
        digest.update((source_folder() / source).read_bytes())
    return digest.hexdigest()[:24]


def _compile(toolchain: Toolchain, library: Path) -> None:
    print(f"inductor-mem: building the native library for torch {torch.__version__}, once ...", file=sys.stderr)
    started = time.monotonic()
    # Python.h asks to come first.
    shared = sorted(
        set(_sources(".cpp")).difference(*_OWN_UNITS), key=lambda source: (source.name != "module.cpp", source)
    )
    units = ["".join(f'#include "{source}"\n' for source in each) for each in (shared, *_OWN_UNITS)]
    compiler = [*toolchain.compiler, *toolchain.compile_flags]
    with tempfile.TemporaryDirectory(dir=library.parent) as folder, ThreadPoolExecutor(2) as pool:
        objects, unfinished = [f"{folder}/{number}.o" for number in range(len(units))], Path(folder, library.name)
        commands = [
            [*compiler, "-iquote", str(source_folder()), "-c", "-x", "c++", "-", "-o", each] for each in objects
        ]
        list(pool.map(functools.partial(_run, library.with_suffix(".log")), commands, units))
        _run(library.with_suffix(".log"), [*compiler, *objects, "-o", str(unfinished), *toolchain.link_flags])
        contents = unfinished.read_bytes()
        unfinished.write_bytes(contents + hashlib.sha256(contents).digest())
        unfinished.replace(library)
    print(f"inductor-mem: built in {time.monotonic() - started:.1f} s", file=sys.stderr)


def _run(log: Path, command: list[str], source: str = "") -> None:
    # Quoted includes in standard input resolve against the working directory first, so it must not be the user's.
    outcome = subprocess.run(
        command, input=source, cwd=source_folder(), capture_output=True, text=True, errors="replace", check=False
    )
    if outcome.returncode != 0:
        log.write_text(f"{' '.join(command)}\n{outcome.stdout}{outcome.stderr}")
        raise BuildError(f"{command[0]} failed (see {log}); it must support C++20, as g++ 11 does")
