"""Lets a job tell that another is still recording into a folder. The kernel drops a claim when its process dies."""

import contextlib
import fcntl
import os
import weakref
from pathlib import Path

from inductor_mem.recording.descriptors import Folder

_held: "weakref.WeakSet[Claim]" = weakref.WeakSet()


class Claim:
    def __init__(self, folder: Path) -> None:
        self._folder = Folder(folder)
        _held.add(self)
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(self._folder.descriptor(), fcntl.LOCK_SH | fcntl.LOCK_NB)

    def close(self) -> None:
        self._folder.close()


def is_claimed(folder: Path) -> bool:
    try:
        with contextlib.closing(Folder(folder)) as opened:
            fcntl.flock(opened.descriptor(), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _close_in_child() -> None:
    """Otherwise a worker that outlives the job would keep its claim."""
    for claim in list(_held):
        claim.close()


os.register_at_fork(after_in_child=_close_in_child)
