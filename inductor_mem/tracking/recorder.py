"""record(): ties the event log and the definitions to a folder."""

import contextlib
import os
import platform
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from inductor_mem import _problems
from inductor_mem._config import config, recording_size
from inductor_mem._version import __version__
from inductor_mem.cudagraphs import windows
from inductor_mem.native.api import Native
from inductor_mem.recording import folders, schema, writer
from inductor_mem.tracking import captured, definitions, out_of_memory, state, switch

_LABELS_SHARE = 8  # an eighth of the cap


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Tag allocations within the block, and write them and CUDA graph decisions to the folder `path` as they happen.

    A recording that is already there is kept, in ``path/earlier-N``.
    """
    run_folder, place = Path(path).absolute(), current_place()
    folders.check_destination(run_folder, place.rank)
    with switch.held_on():
        recorder, failure = _start(run_folder, place), None
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            failure = _problems.summary_of(error)
            raise
        except SystemExit as request:
            failure = f"exit status {request.code}"[:300] if request.code else None
            raise
        finally:
            if recorder is not None:
                recorder.finish(failure)


def current_place() -> folders.Place:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return folders.Place(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return folders.launched_place()


def _start(run_folder: Path, place: folders.Place) -> "_Recorder | None":
    switch.label_existing_memory()
    try:
        if (earlier := folders.make_room(run_folder, place)) is not None:
            print(f"inductor-mem: the earlier recording is now in {earlier}", file=sys.stderr)
        return _Recorder(state.tagging, folders.process_folder(run_folder, place.rank), place)
    except OSError as error:
        message = f"nothing is recorded: cannot write to {run_folder} ({error.strerror}). Choose another folder."
        _problems.report_problem(f"recording {run_folder}", message, error)
        return None


def _as_note(topic: str, message: str) -> schema.Note:
    return schema.Note(message, memory_is_missing=topic in ("native", "cpu", "cuda"))


class _Recorder:
    """Without the native library, of which the switch has warned, it still records CUDA graph decisions."""

    def __init__(self, native: Native | None, folder: Path, place: folders.Place) -> None:
        self._native = native
        self._folder = folder
        self._pid = os.getpid()
        self._events = 0
        self._failure: OSError | None = None
        self._is_open = False
        self._capacities: dict[int, schema.Capacity] = {}
        self._most_bytes = recording_size(config.max_recording_size)
        versions = {"inductor_mem": __version__, "torch": str(torch.__version__), "python": platform.python_version()}
        times, job = (time.time_ns(), time.monotonic_ns()), folders.launched_job()
        process = schema.Process(schema.FORMAT_VERSION, place.rank, self._pid, *times, versions, place.world_size, job)
        self._metadata = writer.MetadataWriter(folder, process, self._most_bytes // _LABELS_SHARE)
        self._write([_as_note(*each) for each in _problems.missing_observations().items()])
        with definitions.lock:
            definitions.add_sink(self._write)
            self._write(captured.everything())
        _problems.listeners.append(self._note)
        self._graphs = windows.Window(self._write_line)
        out_of_memory.flushers.append(self._flush)
        try:
            self._start_events()
        except OSError:
            self._close()
            shutil.rmtree(folder, ignore_errors=True)  # ours, made just now, and without an event
            raise
        self._is_open = True

    def finish(self, failure: str | None) -> None:
        if os.getpid() != self._pid:
            return
        self._is_open = False
        switch.label_existing_memory()
        self._stop_events()
        cut_short = self._failure
        if cut_short is not None:
            self._failure = None
            self._write_line(schema.Note(f"the recording ended before the job did: {cut_short.strerror}.", True))
        with definitions.lock:
            self._write([*self._graphs.decisions(), schema.End(self._events, failure)])
        self._close()
        if cut_short is not None:
            self._warn(cut_short)

    def _warn(self, error: OSError) -> None:
        message = f"{self._folder} ends after {self._events} events: {error.strerror}."
        _problems.report_problem(f"recording {self._folder}", message, error)

    def _start_events(self) -> None:
        if self._failure is not None:
            raise self._failure
        for_events = self._most_bytes - self._most_bytes // _LABELS_SHARE
        if self._native is not None and (
            error := self._native.start_recording(id(self), self._metadata.folder_descriptor, for_events)
        ):
            raise OSError(error, os.strerror(error))

    def _events_so_far(self) -> int:
        return 0 if self._native is None else self._native.recording_progress(id(self))[0]

    def _stop_events(self) -> None:
        events, error = (0, 0) if self._native is None else self._native.stop_recording(id(self))
        self._events += events
        if error:
            self._failure = OSError(error, os.strerror(error))

    def _write(self, records: Sequence[schema.Record]) -> None:
        if self._failure is not None or os.getpid() != self._pid:  # a forked child leaves its parent's files alone
            return
        if records and isinstance(capacity := records[0], schema.Capacity):
            if self._capacities.get(capacity.device) == capacity:
                return
            self._capacities[capacity.device] = capacity
        try:
            if self._metadata.has_full_label_file():
                self._metadata.start_label_file(definitions.sweep(), self._events_so_far)
            self._metadata.write(records)
            if self._native is not None and (number := self._native.recording_progress(id(self))[1]):
                raise OSError(number, os.strerror(number))
        except OSError as error:
            self._stop_events()  # later ones would use ids that the file does not define
            self._failure = error
            if self._is_open:
                self._warn(error)

    def _flush(self) -> None:
        """Events and labels are in the files as they happen; only decisions lag."""
        with definitions.lock:
            self._write(self._graphs.decisions())

    def _note(self, topic: str, message: str) -> None:
        self._write_line(_as_note(topic, message))

    def _write_line(self, record: schema.Record) -> None:
        with definitions.lock:
            self._write([record])

    def _close(self) -> None:
        with definitions.lock:
            self._pid = 0  # another thread may still be on its way here with a decision
        self._graphs.close()
        out_of_memory.flushers.remove(self._flush)
        definitions.remove_sink(self._write)
        _problems.listeners.remove(self._note)
        self._metadata.close()
