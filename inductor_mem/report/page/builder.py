"""Fills the page's template, and packs the timelines that its scripts draw."""

import base64
import hashlib
import json
import zlib
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from inductor_mem._sizes import format_change
from inductor_mem._version import __version__
from inductor_mem.analysis.comparison import DeviceDiff
from inductor_mem.analysis.runs import Findings, Run
from inductor_mem.analysis.samples import sample
from inductor_mem.analysis.summary import DeviceReport
from inductor_mem.analysis.views import View
from inductor_mem.recording.decisions import title_of
from inductor_mem.recording.schema import Action
from inductor_mem.report import differences, dynamo, findings, prediction
from inductor_mem.report.text import printable

_MOST_ROWS = 300_000  # about 3 MB, for all timelines together
_SCRIPTS = ("uplot/uPlot.iife.min.js", "model.js", "chart.js", "flame.js", "buffers.js", "main.js")
_STYLES = ("uplot/uPlot.min.css", "page.css")
_LABEL_FIELDS = ("model", "module", "role", "op", "source", "user_source", "buffer", "tensor", "compile_context")


class Page:
    def __init__(self, runs: int = 1) -> None:
        self._runs = runs
        self._devices: list[tuple[str, DeviceReport, str]] = []  # with a title, and a packed timeline

    def read(self, run: Run, prefix: str = "") -> Findings:
        processes, timelines = len(run.readers()), {}

        def add(view: View, report: DeviceReport) -> None:
            rows = _MOST_ROWS // (self._runs * processes * view.devices_in_process)
            timelines[report.rank, report.device] = _packed(_timeline(view, rows))

        found = run.findings(add)
        for report in found.devices:
            title = f"{prefix}{f'rank {report.rank} ' if processes > 1 or report.rank else ''}{report.device}"
            self._devices.append((title, report, timelines[report.rank, report.device]))
        return found

    def render(self, title: str, found: Findings, diffs: Sequence[DeviceDiff] = (), notes: Sequence[str] = ()) -> bytes:
        environment = jinja2.Environment(
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            finalize=lambda value: printable(value) if type(value) is str else value,
        )
        environment.filters.update(size=findings.size_or_unknown, change=format_change)
        script = "\n".join([f"/* uPlot:\n{_asset('uplot/LICENSE')}*/", *map(_asset, _SCRIPTS)])
        # The device that most needs a look comes first. Of two runs, the second does.
        urgency = [(name.startswith("B"), bool(each.ooms), each.peak_bytes or 0) for name, each, _ in self._devices]
        page = environment.from_string(_asset("page.html")).render(
            title=title,
            version=__version__,
            devices=self._devices,
            first=urgency.index(max(urgency)) if urgency else None,
            processes=found.processes,
            ranks=found.ranks,
            diffs=diffs,
            notes=notes,
            findings=findings,
            dynamo=dynamo,
            prediction=prediction,
            diff_headline=differences.headline,
            title_of=title_of,
            style="\n".join(map(_asset, _STYLES)),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
        return page.encode()


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _packed(timeline: dict[str, Any]) -> str:
    return base64.b64encode(zlib.compress(json.dumps(timeline, separators=(",", ":")).encode(), 4)).decode()


def _timeline(view: View, most_rows: int) -> dict[str, Any]:
    samples, timeline = sample(view, most_rows), view.timeline
    moments, seconds = samples.moments, timeline.seconds_at(samples.moments)
    peak = next((moment for moment in view.peak_moments if moment is not None), None)

    def text(value: str | None) -> str | None:
        return value and printable(value)

    return {
        "events": moments.tolist(),
        "seconds": None if seconds is None else np.maximum.accumulate(seconds).round(6).tolist(),
        "steps": list(map(view.steps.number_at, moments.tolist())) if view.steps.count else None,
        "live": timeline.live[moments].tolist(),
        "reserved": view.whole.reserved.at(moments).tolist(),
        "peak": None if peak is None else int(np.searchsorted(moments, peak)),
        "failures": np.flatnonzero(timeline.actions[moments] == Action.OUT_OF_MEMORY).tolist(),
        "rows": {name: getattr(samples, name).tolist() for name in ("first", "end", "size", "blocks", "kind", "tag")},
        "kinds": [
            {
                **{name: text(getattr(label, name)) for name in _LABEL_FIELDS},
                "shape": text(label.shape_text()),
                "stack": label.stack and [printable(frame) for frame in label.stack],
            }
            for label in samples.kinds
        ],
        "tags": list(map(text, samples.tags)),
    }
