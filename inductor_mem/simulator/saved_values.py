"""Notices when a job reads back what it saved, since made-up values would return as true ones. Imports no torch.

Values are not followed into files. A file may hold made-up values if it was written after the first such value reached
the host, so a wrong answer can only ask for an allowance that was not needed.
"""

import contextlib
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from inductor_mem._problems import contained
from inductor_mem.compat import patches
from inductor_mem.compat.compiler_modules import FILE_READING_COMPILERS
from inductor_mem.compat.untraced import never_compiled
from inductor_mem.recording.simulation import Assumption
from inductor_mem.simulator.frames import lines_of, module_of, outward, sources_of
from inductor_mem.tracking.simulated import simulated

_READ_BACK = "{} was read back. It may hold made-up values, and they may have decided a size or a branch."
_CLOCK_TICK_NS = 10_000_000  # the kernel stamps files with the time of its last tick
_SYSTEM_FOLDERS = ("/proc/", "/sys/")
# These only pass the contents on to another file, which is then as doubtful, or show them in a traceback.
_COPIERS = ("shutil.", "linecache.")

_Version = tuple[int, int, int]


def _version_of(path: str) -> _Version | None:
    """Return the time of the last change, the size and the inode, or None unless it is a file with contents."""
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode) and status.st_size:
            return status.st_mtime_ns, status.st_size, status.st_ino
    return None


class SavedValues:
    def __init__(self) -> None:
        self._ignored: tuple[str, ...] = ()
        self._copies = ""
        self._written: set[str] = set()
        self._made_up_since_ns: int | None = None
        self._true_versions: set[_Version | None] = set()  # of the written files, before anything was made up
        self._has_serialized = False

    @contextlib.contextmanager
    def watching(self, ignored: Iterable[Path], copies: Path) -> Iterator[None]:
        """`copies` holds what the job wrote to the user's files, and is watched even within an ignored folder."""
        self._copies = os.path.join(os.path.realpath(copies), "")
        self._ignored = (*_SYSTEM_FOLDERS, *(os.path.join(os.path.realpath(each), "") for each in ignored))
        with patches.OPEN_FOR_TORCH_LOAD.applied(self._open_for_torch):
            yield

    def note_made_up(self, is_serialized: bool = False) -> None:
        """The host now has a made-up value. `is_serialized` says that torch.save is what read it."""
        self._has_serialized |= is_serialized
        if self._made_up_since_ns is None:
            self._true_versions = set(map(_version_of, list(self._written)))
            self._made_up_since_ns = time.time_ns() - _CLOCK_TICK_NS

    def before_writing(self, path: str) -> None:
        if self._is_watched(path):
            self._written.add(path)

    @never_compiled
    def before_reading(self, path: str) -> None:
        if self._made_up_since_ns is None or not self._is_watched(path):
            return
        if (version := _version_of(path)) is None or version in self._true_versions:
            return
        # The time reveals writers that we do not see. It is not enough alone, since a file system's clock may lag.
        if path in self._written or self._made_up_since_ns <= version[0] <= time.time_ns():
            _assume_read_back("A file that the job wrote")

    def _is_watched(self, path: str) -> bool:
        return path.startswith(self._copies) or not path.startswith(self._ignored)

    def _open_for_torch(self, stock: Callable[..., Any], source: Any, mode: str) -> Any:
        """Notice torch.load of a buffer, which is also how pickle loads a tensor."""
        is_named = isinstance(source, str | os.PathLike) or isinstance(getattr(source, "name", None), str)
        if self._has_serialized and "r" in mode and not (is_named and getattr(source, "mode", "rb") == "rb"):
            _assume_read_back("A buffer of saved tensors")
        return stock(source, mode)


@never_compiled
def _assume_read_back(what: str) -> None:
    with contained("noting that a saved value was read back"):
        frames = list(outward(sys._getframe(1)))  # our own frame would make a cycle, and keep the job's tensors
        for module in map(module_of, frames):
            if module.startswith(FILE_READING_COMPILERS + _COPIERS):
                return
            if not module.startswith("inductor_mem.") and module.partition(".")[0] not in sys.stdlib_module_names:
                break
        simulated.assume(Assumption("made_up_value", _READ_BACK.format(what), *sources_of(lines_of(frames)), True))
