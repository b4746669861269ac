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
from inductor_mem._version import __version__
from inductor_mem.cudagraphs import windows
from inductor_mem.native.api import Native
from inductor_mem.recording import folders, schema, writer
from inductor_mem.tracking import captured, definitions, out_of_memory, state, switch


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Tag allocations within the block, and write them and CUDA graph decisions to the folder `path` as they happen.

    A recording that is already there is kept, in ``path/earlier-N``.
    """
    run_folder, rank = Path(path).absolute(), current_rank()
    folders.check_destination(run_folder, rank)
    with switch.held_on():
        recorder = _start(run_folder, rank)
        try:
            yield
        finally:
            if recorder is not None:
                recorder.finish()


def current_rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return folders.launched_rank()


def _start(run_folder: Path, rank: int) -> "_Recorder | None":
    switch.label_existing_memory()
    folder = folders.process_folder(run_folder, rank)
    try:
        if folder.exists():
            print(f"inductor_mem: the earlier recording is now in {folders.move_aside(folder)}", file=sys.stderr)
        return _Recorder(state.tagging, folder, rank)
    except OSError as error:
        message = f"nothing is recorded: cannot write to {run_folder} ({error.strerror}). Choose another folder."
        _problems.report_problem(f"recording {run_folder}", message, error)
        return None


def _as_note(topic: str, message: str) -> schema.Note:
    return schema.Note(message, memory_is_missing=topic in ("native", "cpu", "cuda"))


class _Recorder:
    """Without the native library, of which the switch has warned, it still records CUDA graph decisions."""

    def __init__(self, native: Native | None, folder: Path, rank: int) -> None:
        self._native = native
        self._folder = folder
        self._pid = os.getpid()
        self._events = 0
        self._failure: OSError | None = None
        self._metadata = writer.MetadataWriter(folder)
        versions = {"inductor_mem": __version__, "torch": str(torch.__version__), "python": platform.python_version()}
        self._write(
            [schema.Process(schema.FORMAT_VERSION, rank, self._pid, time.time_ns(), time.monotonic_ns(), versions)]
        )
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

    def finish(self) -> None:
        if os.getpid() != self._pid:
            return
        switch.label_existing_memory()
        self._stop_events()
        cut_short = self._failure
        if cut_short is not None:
            self._failure = None
            self._write_line(schema.Note(f"the recording ended before the job did: {cut_short.strerror}.", True))
        with definitions.lock:
            self._write([*self._graphs.decisions(), schema.End(self._events)])
        self._close()
        if cut_short is not None:
            message = f"{self._folder} ends after {self._events} events: {cut_short.strerror}."
            _problems.report_problem(f"recording {self._folder}", message, cut_short)

    def _start_events(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._native is None:
            self._metadata.write_no_events()
            return
        descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if error := self._native.start_recording(id(self), descriptor):
                raise OSError(error, os.strerror(error))
        finally:
            os.close(descriptor)

    def _stop_events(self) -> None:
        events, error = (0, 0) if self._native is None else self._native.stop_recording(id(self))
        self._events += events
        if error:
            self._failure = OSError(error, os.strerror(error))

    def _write(self, records: Sequence[schema.Record]) -> None:
        if self._failure is not None or os.getpid() != self._pid:  # a forked child leaves its parent's files alone
            return
        try:
            self._metadata.write(records)
        except OSError as error:
            self._stop_events()  # later ones would use ids that the file does not define
            self._failure = error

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
