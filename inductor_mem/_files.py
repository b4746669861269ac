"""Writes an output file whole, or not at all."""

import os
import stat
from pathlib import Path


def write_whole(path: str | os.PathLike[str], contents: bytes) -> None:
    try:
        if os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode):  # /dev/stdout, say, must not be replaced
            Path(path).write_bytes(contents)
            return
        destination = Path(os.path.realpath(path))
        unfinished = destination.with_name(f".{destination.name}.{os.getpid()}.tmp")
        try:
            unfinished.write_bytes(contents)
            unfinished.replace(destination)
        finally:
            if os.path.lexists(unfinished):
                unfinished.unlink()
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
