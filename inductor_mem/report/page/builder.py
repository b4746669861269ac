"""Reads one run, or the two of a diff, and fills the page's templates."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources

import jinja2

from inductor_mem._sizes import format_change
from inductor_mem._version import __version__
from inductor_mem.analysis.diff.comparison import DeviceDiff
from inductor_mem.analysis.diff.layers import with_layers_joined
from inductor_mem.analysis.ranks import usual_peak
from inductor_mem.analysis.runs import Findings, Run
from inductor_mem.analysis.selection import Moment
from inductor_mem.analysis.summary import DeviceReport
from inductor_mem.analysis.views import View
from inductor_mem.recording.decisions import title_of
from inductor_mem.report import differences, dynamo, findings, prediction
from inductor_mem.report.page.filters import filter_notice
from inductor_mem.report.page.first_screen import merged, topics_of
from inductor_mem.report.page.places import Place, name_of
from inductor_mem.report.page.timelines import packed_timeline, peak_names
from inductor_mem.report.text import printable

_MOST_ROWS = 300_000  # about 3 MB, for all timelines together
_SCRIPTS = (
    "uplot/uPlot.iife.min.js",
    "elements.js",
    "timeline.js",
    "marks.js",
    "chart.js",
    "steps.js",
    "flame.js",
    "sorting.js",
    "search.js",
    "buffers.js",
    "main.js",
)
_STYLES = ("uplot/uPlot.min.css", "page.css")


class Page:
    def __init__(self, runs: int = 1, at: Moment = "peak") -> None:
        self._run_count = runs
        self._at = at  # the moment that the page opens at
        self._runs: dict[str, Findings] = {}  # by side
        self._processes: list[Place] = []
        self._timelines: dict[Place, str] = {}  # packed, for each device
        self._filter_notice: str | None = None

    def read(self, run: Run, side: str = "") -> Findings:
        """Add a run to the page. In a diff, `side` is "A: " or "B: "."""
        process_count, timelines = len(run.readers()), {}

        def add(view: View, report: DeviceReport) -> None:
            rows = _MOST_ROWS // (self._run_count * process_count * view.devices_in_process)
            timelines[report.rank, report.device] = packed_timeline(view, rows)

        found = self._runs[side] = run.findings(add)
        self._filter_notice = filter_notice(run.selection)
        for process in found.processes:
            self._processes.append(Place(side, found, process))
            for device in process.devices:
                self._timelines[Place(side, found, process, device)] = timelines[device.rank, device.device]
        return found

    def render(self, title: str, found: Findings, diffs: Sequence[DeviceDiff] = (), notes: Sequence[str] = ()) -> bytes:
        """Return the HTML. It opens on the most urgent device of `found`, and lists that run's findings first."""

        def is_of_other_run(place: Place) -> bool:
            return place.run.processes is not found.processes

        def urgency(place: Place) -> tuple[bool, bool, int]:
            assert place.device is not None
            return not is_of_other_run(place), bool(place.device.ooms), usual_peak(place.device) or 0

        devices, is_diff = list(self._timelines), self._run_count > 1
        script = "\n".join([f"/* uPlot:\n{_asset('uplot/LICENSE')}*/", *map(_asset, _SCRIPTS)])
        # A diff's own notes have those of both runs. A run of several ranks says how they ended in its own card.
        notices = merged(
            (each, each.process.notes if each.run.ranks else each.process.notices())
            for each in self._processes
            if not is_diff
        )
        template = _environment().get_template("page.html")
        return template.render(
            title=title,
            is_diff=is_diff,
            at=self._at,
            runs=self._runs,
            processes=self._processes,
            devices=devices,
            timelines=self._timelines,
            opens_on=max(devices, key=urgency, default=None),
            needs_names=len(devices) > 1 or len(self._processes) > 1,
            filter_notice=self._filter_notice,
            topics=topics_of(sorted(self._processes, key=is_of_other_run), sorted(devices, key=is_of_other_run)),
            notices=notices,
            diffs=diffs,
            notes=notes,
            style="\n".join(map(_asset, _STYLES)),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        ).encode()


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(size=findings.size_or_unknown, change=format_change)
    environment.globals.update(
        version=__version__,
        findings=findings,
        dynamo=dynamo,
        prediction=prediction,
        diff_headline=differences.headline,
        moved_peak=differences.moved_peak,
        beyond_the_blocks=differences.beyond_the_blocks,
        with_layers_joined=with_layers_joined,
        name_of=name_of,
        peak_names=peak_names,
        title_of=title_of,
        usual_peak=usual_peak,
    )
    return environment


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
