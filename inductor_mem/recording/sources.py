"""Opens whatever a reading command is given: a run's folder, one rank's, or a snapshot."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inductor_mem.recording.contents import Recording, RecordingError
from inductor_mem.recording.folders import METADATA_FILE
from inductor_mem.recording.progress import Progress, part_of, silent
from inductor_mem.recording.reader import process_folders, read_recording
from inductor_mem.recording.snapshots.conversion import convert
from inductor_mem.recording.snapshots.loading import load_snapshot

Source = str | os.PathLike[str] | dict[str, Any] | list[Any]
"""A path, or a snapshot that is already in memory."""


def recordings_in(source: Source, progress: Progress = silent, with_events: bool = True) -> Iterator[Recording]:
    """One for each process, by rank, read only as it is asked for."""
    if isinstance(source, dict | list):
        yield convert(source, "the snapshot")
        return
    path = Path(source)
    if os.path.exists(path) and not os.path.isdir(path):
        if path.name == METADATA_FILE or (path.suffix == ".npy" and (path.parent / METADATA_FILE).exists()):
            raise RecordingError(f"{path} is a part of a recording; give its folder, {path.parent}")
        yield load_snapshot(path, progress)
        return
    folders, ranks = process_folders(path), set()
    for index, folder in enumerate(folders):
        recording = read_recording(folder, part_of(progress, index, len(folders)), with_events)
        if recording.rank in ranks:
            raise RecordingError(f"{path} holds two recordings of rank {recording.rank}")
        ranks.add(recording.rank)
        yield recording
        del recording
