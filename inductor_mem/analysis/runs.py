"""Goes through the processes of a run, holding one at a time."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from inductor_mem.analysis.selection import Selection
from inductor_mem.analysis.summary import DeviceReport, ProcessReport, summarize_device
from inductor_mem.analysis.views import View, Viewer
from inductor_mem.recording.contents import Recording
from inductor_mem.recording.progress import Progress, silent
from inductor_mem.recording.reader import process_folders
from inductor_mem.recording.sources import Source, recordings_in


@dataclass(frozen=True)
class Run:
    source: Source
    selection: Selection
    progress: Progress = silent

    @property
    def name(self) -> str:
        return "the snapshot" if isinstance(self.source, dict | list) else os.fspath(self.source)

    def process_count(self) -> int:
        is_folder = not isinstance(self.source, dict | list) and os.path.isdir(self.source)
        return len(process_folders(Path(self.name))) if is_folder else 1

    def processes(self) -> Iterator[tuple[Recording, Iterator[View]]]:
        """Raises at the end if the selection has left nothing."""
        viewer = Viewer(self.selection)
        for recording in recordings_in(self.source, self.progress):
            yield recording, viewer.views_of(recording)
            del recording
        viewer.require_something(self.name)

    def views(self) -> Iterator[View]:
        for _, views in self.processes():
            yield from views

    def reports(self, also: Callable[[View, DeviceReport], None] | None = None) -> list[ProcessReport]:
        """`also` gets each device while its timeline is still in memory."""

        def summarized(view: View) -> DeviceReport:
            report = summarize_device(view, self.selection.device_memory)
            if also is not None:
                also(view, report)
            return report

        processes = []
        for recording, views in self.processes():
            processes.append(ProcessReport.of(recording, list(map(summarized, views))))
            del recording, views
        return processes
