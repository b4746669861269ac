"""Opens recordings: finished, still being written, or left behind by a killed process."""

import contextlib
import dataclasses
import functools
import json
import types
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from inductor_mem._problems import InductorMemError
from inductor_mem.recording import schema
from inductor_mem.recording.decisions import Decision
from inductor_mem.recording.folders import METADATA_FILE
from inductor_mem.recording.graphs import Graph
from inductor_mem.recording.labels import Labels


class RecordingError(InductorMemError):
    """The recording is missing, damaged, or of a newer format."""


@dataclass(frozen=True)
class Recording:
    """What one process recorded."""

    folder: Path
    process: schema.Process
    events: schema.Events
    labels: Labels
    decisions: list[Decision]
    graphs: list[Graph]
    notes: list[str]
    complete: bool


def process_folders(path: Path) -> list[Path]:
    """The folders of a run's processes, by rank; or `path` itself if it is one."""
    try:
        if not path.exists():
            raise RecordingError(f"{path}: no such recording")
        if not path.is_dir():
            raise RecordingError(f"{path} is a file; a recording is the folder that record() or `run` made")
        if (path / METADATA_FILE).exists():
            return [path]
        folders = [each for each in path.iterdir() if each.name.startswith("rank-") and each.is_dir()]
    except OSError as error:
        raise RecordingError(f"{path}: {error.strerror}") from error
    if not folders:
        raise RecordingError(f"{path} is not a recording: it has no rank-N folder and no {METADATA_FILE}")
    return sorted(folders, key=lambda each: (len(each.name), each.name))


def read_recording(folder: Path) -> Recording:
    metadata = folder / METADATA_FILE
    records = _read_metadata(metadata)
    process = records[0]
    assert isinstance(process, schema.Process)
    end = next((record for record in records if isinstance(record, schema.End)), None)
    events = _read_events(folder)
    if end is None:
        # The job may still be running, and defines each label before an event uses it.
        records = _read_metadata(metadata)
    elif end.events != len(events):
        raise RecordingError(f"{folder} is damaged: it has {len(events)} of the {end.events} events that were written")
    labels = Labels(record for record in records if isinstance(record, schema.Definition))
    notes = [record.message for record in records if isinstance(record, schema.Note)]
    # A later line about a graph replaces the earlier ones.
    latest = {record.id: record for record in records if isinstance(record, Decision)}
    decisions = [latest[key] for key in sorted(latest)]
    graphs = list({record.id: record for record in records if isinstance(record, Graph)}.values())
    return Recording(folder, process, events, labels, decisions, graphs, notes, complete=end is not None)


def _read_metadata(path: Path) -> list[schema.Record]:
    try:
        # What follows the last newline is a line that was being written.
        lines = _regular_file(path).read_bytes().removeprefix(b"\xef\xbb\xbf").split(b"\n")[:-1]
    except OSError as error:
        raise RecordingError(f"{path}: {error.strerror}") from error
    records = []
    for number, line in enumerate(lines, start=1):
        try:
            record = _parse_record(json.loads(line), path) if line.strip() else None
        except (ValueError, TypeError, RecursionError) as error:
            cause = "not JSON" if isinstance(error, json.JSONDecodeError | UnicodeError | RecursionError) else error
            raise RecordingError(f"{path} is damaged at line {number}: {cause}") from error
        if record is not None:
            records.append(record)
    if not records or not isinstance(records[0], schema.Process):
        raise RecordingError(f"{path} is damaged: it does not start with a process line")
    return records


def _parse_record(fields: Any, path: Path) -> schema.Record | None:
    if not isinstance(fields, dict) or not isinstance(fields.get("type"), str):
        raise ValueError("not an object with a type")
    kind = schema.RECORD_TYPES.get(fields["type"])
    if kind is None:  # later writers may add kinds of line, and fields, within one format
        return None
    if kind is schema.Process and isinstance(fields.get("format"), int) and fields["format"] > schema.FORMAT_VERSION:
        raise RecordingError(
            f"{path} has format {fields['format']}, and this release reads up to {schema.FORMAT_VERSION}: "
            "upgrade inductor-mem"
        )
    return _build(kind, fields)  # type: ignore[no-any-return]


def _build(kind: Any, fields: dict[str, Any]) -> Any:
    values = {}
    for name, expected, required in _fields_of(kind):
        if name in fields:
            try:
                values[name] = _converted(fields[name], expected)
            except TypeError:
                raise ValueError(f"{name!r} is of the wrong type") from None
        elif required:
            raise ValueError(f"{name!r} is missing")
    return kind(**values)


@functools.cache
def _fields_of(kind: Any) -> list[tuple[str, Any, bool]]:
    missing = dataclasses.MISSING
    return [(f.name, f.type, f.default is missing and f.default_factory is missing) for f in dataclasses.fields(kind)]


def _converted(value: Any, expected: Any) -> Any:
    """From JSON to a field's declared type, or TypeError."""
    if expected is Any or (type(value) is expected and (expected is not int or abs(value) < 2**64)):
        return value
    origin, parts = typing.get_origin(expected), typing.get_args(expected)
    if origin in (types.UnionType, typing.Union):
        for part in parts:
            with contextlib.suppress(TypeError):
                return _converted(value, part)
    elif origin in (list, tuple) and isinstance(value, list):
        return origin(_converted(item, parts[0]) for item in value)
    elif origin is dict and isinstance(value, dict):
        return {key: _converted(item, parts[1]) for key, item in value.items()}
    elif dataclasses.is_dataclass(expected) and isinstance(value, dict):
        return _build(expected, value)
    raise TypeError


def _regular_file(path: Path) -> Path:
    if path.exists() and not path.is_file():  # opening a pipe would wait for ever
        raise RecordingError(f"{path} is not a regular file")
    return path


def _read_events(folder: Path) -> schema.Events:
    count = len(list(folder.glob(schema.EVENT_FILES)))
    chunks = []
    for number in range(max(count, 1)):
        path = _regular_file(folder / f"events-{number:06}.npy")
        try:
            chunk = np.lib.format.open_memmap(path, mode="r")
        except OSError as error:
            raise RecordingError(f"{path}: {error.strerror}") from error
        except Exception as error:  # numpy's header parser has many ways to fail
            raise RecordingError(f"{path} is damaged: it is cut short, or is not a .npy file") from error
        if chunk.dtype != schema.EVENT or chunk.ndim != 1:
            raise RecordingError(f"{path} is damaged: its rows are not events")
        # A row gets its action last, so counting before copying takes only whole rows from a running job.
        written = int(np.count_nonzero(chunk["action"]))
        rows = np.array(chunk[:written])
        if (written < len(chunk) and number < count - 1) or not rows["action"].all():
            raise RecordingError(f"{path} is damaged: events are missing from its middle")
        chunks.append(rows)
    return np.concatenate(chunks)
