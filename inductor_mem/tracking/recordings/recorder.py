"""Writes the event log, the definitions and CUDA graph decisions to one process's folder, as they happen."""

import contextlib
import errno
import os
import platform
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from inductor_mem import _problems
from inductor_mem._settings import recording_size, settings
from inductor_mem._signals import ignoring, own
from inductor_mem._version import __version__
from inductor_mem.compat import cuda_allocator
from inductor_mem.cudagraphs import windows
from inductor_mem.native.api import Native
from inductor_mem.recording import folders, schema, writer
from inductor_mem.recording.children import Child
from inductor_mem.tracking.recordings import allocator_notes, garbage
from inductor_mem.tracking.simulated import simulated
from inductor_mem.tracking.tracker import tracker

_LABELS_SHARE = 8  # an eighth of the cap


def _native_error(number: int) -> OSError:
    return OSError(number, "the folder was too slow" if number == errno.ENOBUFS else os.strerror(number))


class Recorder:
    """Writes one process's recording. Without the native library, it still records CUDA graph decisions."""

    def __init__(self, native: Native | None, folder: Path, place: folders.Place, displaced: str | None) -> None:
        self._native = native
        self._folder = folder
        self._pid = os.getpid()
        self._events = 0
        self._failure: OSError | None = None
        self._is_open = False
        self._compiles_before = tracker.compiles
        self._capacities: dict[int, schema.Capacity] = {}
        self._most_bytes = recording_size(settings.max_recording_size)
        versions = {"inductor_mem": __version__, "torch": str(torch.__version__), "python": platform.python_version()}
        times, job = (time.time_ns(), time.monotonic_ns()), folders.launched_job()
        process = self.process = schema.Process(
            schema.FORMAT_VERSION,
            place.rank,
            self._pid,
            *times,
            versions,
            place.world_size,
            job,
            watches_dynamo=True,
            has_marks=True,
            displaced=displaced,
            simulated=simulated.gpu,
        )
        self._metadata = writer.MetadataWriter(folder, process, self._most_bytes // _LABELS_SHARE)
        self._noted: set[object] = set()
        self._watching = contextlib.ExitStack()
        with tracker.lock:
            self.write(tracker.labels.sweep())
            self.write(tracker.graphs.everything())
            self._graphs = windows.Window(self._write_line)
            tracker.labels.recordings.append(self)
            if cuda_allocator.is_switched_off():
                self.write_once(allocator_notes.SWITCHED_OFF)
        try:
            self._start_events()
        except own(OSError):
            self._close()
            shutil.rmtree(folder, ignore_errors=True)  # ours, made just now, and without an event
            raise
        self._is_open = True
        if native is not None:
            tracker.gpu_sampler.start_recording()
            self._watching.enter_context(tracker.loader_watch.watching())

    def is_writing(self) -> bool:
        """Return False once it has finished, and in a forked child, which leaves its parent's files alone."""
        return os.getpid() == self._pid

    @property
    def path(self) -> Path:
        """The folder may have been renamed since the recording began."""
        return self._metadata.path

    def finish(self, failure: str | None, children: Sequence[Child]) -> None:
        if self._native is not None:
            tracker.gpu_sampler.sample_at_end(self._native)
        self._is_open = False
        self._stop_events()
        has_compiled = tracker.compiles > self._compiles_before
        left_over = garbage.uncollected(self._native) if self._native is not None and has_compiled else []
        cut_short = self._failure
        if cut_short is not None:
            self._failure = None
            self._write_line(schema.Note(f"the recording ended before the job did: {cut_short.strerror}.", True))
        with tracker.lock:
            self.write([event for _, event in self._graphs.standing_events()])
            self.write([*self._graphs.decisions(), *children, *left_over])
            if self._failure is None:
                with ignoring(OSError):  # without its last line, the recording reads as unfinished
                    self._metadata.write_end(self._events, failure)
            self._pid = 0  # another thread may still be on its way here with a decision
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
            raise _native_error(error)

    def _events_so_far(self) -> int:
        return 0 if self._native is None else self._native.recording_progress(id(self))[0]

    def _stop_events(self) -> None:
        events, error = (0, 0) if self._native is None else self._native.stop_recording(id(self))
        self._events += events
        if error:
            self._failure = _native_error(error)

    def write(self, records: Sequence[schema.Record]) -> None:
        if self._failure is not None or not self.is_writing():
            return
        if records and isinstance(capacity := records[0], schema.Capacity):
            if self._capacities.get(capacity.device) == capacity:
                return
            self._capacities[capacity.device] = capacity
        try:
            if self._metadata.has_full_label_file():
                self._metadata.start_label_file(tracker.labels.sweep(), self._events_so_far)
            self._metadata.write(self._new_notes())
            self._metadata.write(records)
            if self._native is not None:
                self._native.set_label_bytes(tracker.labels.weight)
                if number := self._native.recording_progress(id(self))[1]:
                    raise _native_error(number)
        except own(OSError) as error:
            self._stop_events()  # later ones would use ids that the file does not define
            self._failure = error
            if self._is_open:
                self._warn(error)

    def write_once(self, record: schema.Record) -> None:
        if record not in self._noted:
            self._noted.add(record)
            self.write([record])

    def flush(self) -> None:
        """Write the current CUDA graph decisions. Events and labels need no flush: they are written as they happen."""
        with tracker.lock:
            self.write(self._graphs.decisions())

    def _new_notes(self) -> list[schema.Record]:
        """Return what has been assumed or reported since the last write, apart from the problems of recordings."""
        topics = [each for each in list(_problems.reported) if each not in self._noted]
        assumptions: list[schema.Record] = [each for each in list(simulated.assumptions) if each not in self._noted]
        self._noted.update(topics, assumptions)
        return assumptions + [
            schema.Note(_problems.reported[topic], memory_is_missing=topic in ("native", "cpu", "cuda"))
            for topic in topics
            if not topic.startswith("recording ")
        ]

    def _write_line(self, record: schema.Record) -> None:
        with tracker.lock:
            self.write([record])

    def _close(self) -> None:
        with tracker.lock:
            self._pid = 0
            tracker.labels.recordings.remove(self)
        self._watching.close()
        self._graphs.close()
        self._metadata.close()
