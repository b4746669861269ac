"""Makes a process's folder and writes its metadata. The events are written by csrc/core/event_file.cpp."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from inductor_mem.recording.folders import METADATA_FILE
from inductor_mem.recording.schema import EVENT, Record


class MetadataWriter:
    """Unbuffered, so that a line is in the file before any event refers to it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self._folder = folder
        self._descriptor = os.open(folder / METADATA_FILE, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def write(self, records: Iterable[Record]) -> None:
        lines = (
            json.dumps({"type": type(record).__name__.lower(), **vars(record)}, default=vars) + "\n"
            for record in records
        )
        pending = memoryview("".join(lines).encode("ascii"))
        while pending:
            pending = pending[os.write(self._descriptor, pending) :]

    def write_no_events(self) -> None:
        """For a process whose memory cannot be tracked."""
        np.save(self._folder / "events-000000.npy", np.empty(0, EVENT))

    def close(self) -> None:
        os.close(self._descriptor)
