"""Reads a process's events-N.npy files into one array for each device."""

from collections import Counter
from pathlib import Path

import numpy as np

from inductor_mem.recording import schema
from inductor_mem.recording.contents import RecordingError
from inductor_mem.recording.progress import Progress


def regular_file(path: Path) -> Path:
    if path.exists() and not path.is_file():  # opening a pipe would wait for ever
        raise RecordingError(f"{path} is not a regular file")
    return path


def read_events(folder: Path, progress: Progress) -> tuple[int, dict[int, schema.Events]]:
    """How many there are, and those of each device. A step is an event of every device.

    Counting first means that no event is ever held twice.
    """
    paths = [folder / f"events-{number:06}.npy" for number in range(max(len([*folder.glob(schema.EVENT_FILES)]), 1))]
    written, steps = [], 0
    counts: Counter[int] = Counter()
    for number, path in enumerate(paths):
        progress(number / len(paths) / 2)
        chunk = _open_chunk(path)
        # A row gets its action last, so this takes only whole rows from a running job.
        actions = np.array(chunk["action"])
        written.append(int(np.argmin(np.append(actions, 0) != 0)))
        if written[-1] < len(chunk) and (path != paths[-1] or _has_gap(chunk, actions, written[-1])):
            raise RecordingError(f"{path} is damaged: events are missing from its middle")
        is_step = actions[: written[-1]] == schema.Action.STEP
        steps += int(np.count_nonzero(is_step))
        found = np.bincount(chunk["device"][: written[-1]][~is_step].view(np.uint8))
        counts.update({(each + 128) % 256 - 128: int(found[each]) for each in np.flatnonzero(found).tolist()})

    events = {device: np.empty(count + steps, schema.EVENT) for device, count in counts.items()}
    filled = dict.fromkeys(events, 0)
    for number, (path, count) in enumerate(zip(paths, written, strict=True)):
        progress(0.5 + number / len(paths) / 2)
        chunk = _open_chunk(path)[:count]
        for device, destination in events.items():
            rows = _as_bytes(chunk)
            if len(events) > 1:
                rows = rows[(chunk["device"] == device) | (chunk["action"] == schema.Action.STEP)]
            _as_bytes(destination)[filled[device] : filled[device] + len(rows)] = rows
            filled[device] += len(rows)
    return sum(written), events


def _has_gap(chunk: schema.Events, actions: np.ndarray, first_empty: int) -> bool:
    """A running job may have filled that row since it was read."""
    return bool(actions[first_empty:].any()) and chunk["action"][first_empty] == 0


def _as_bytes(events: schema.Events) -> schema.Events:
    """numpy copies a structured row field by field, and an opaque one in a piece."""
    return events.view(np.dtype((np.void, schema.EVENT.itemsize)))


def _open_chunk(path: Path) -> schema.Events:
    regular_file(path)
    try:
        chunk = np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError as error:
        raise RecordingError(f"{path}: {error.strerror}") from error
    except Exception as error:  # numpy's header parser has many ways to fail
        raise RecordingError(f"{path} is damaged: it is cut short, or is not a .npy file") from error
    if chunk.dtype != schema.EVENT or chunk.ndim != 1:
        raise RecordingError(f"{path} is damaged: its rows are not events")
    return chunk
