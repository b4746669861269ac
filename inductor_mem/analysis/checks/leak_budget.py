"""The verdict of --max-leak on one device. What was not searched, and could change the verdict, is no pass."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from inductor_mem._sizes import format_size
from inductor_mem.analysis.checks.requirements import Outcome
from inductor_mem.analysis.leaks.causes import rates_by_loop
from inductor_mem.analysis.leaks.growth import floor_of, later_half
from inductor_mem.analysis.leaks.outside import WORKERS, outside_rates
from inductor_mem.analysis.leaks.wording import leak_line, outside_line, suspect_line, unsampled_line
from inductor_mem.analysis.replayed import GraphPools
from inductor_mem.analysis.steps.loops import FEWEST_STEPS, Loop, origin_of
from inductor_mem.analysis.summary import DeviceReport
from inductor_mem.analysis.views import View

NO_LOOP = (
    f"telling a leak takes {FEWEST_STEPS} steps. In a loop with no optimizer, model or tag, "
    "call inductor_mem.step() at the end of each"
)

_DETAILS = 4


def leaks_within(subject: str, view: View, pools: GraphPools, report: DeviceReport, limit: int) -> Outcome:
    leaks, outside = report.leaks or [], outside_rates(report.outside)
    rates = rates_by_loop(leaks) + outside
    growth, outside_growth = max(((rate, outside[loop]) for loop, rate in rates.items()), default=(0, 0))
    share = f", {format_size(outside_growth)} of it outside torch's allocators" if outside_growth else ""
    summary = f"grows by {format_size(growth)} a step{share}, limit {format_size(limit)}"
    if growth > limit:
        too_fast = [each for each in leaks if rates[origin_of(each.loop)] > limit]
        details = [*map(leak_line, too_fast[:_DETAILS]), *map(outside_line, report.growing_outside)]
        return Outcome("max-leak", subject, False, summary, details=details)

    missing = [*_unsearched(view, report), *_growing_pools(view, pools, limit, rates)]
    most = max((rates + rates_by_loop(report.suspects)).values(), default=0)
    if most > growth:
        summary = f"grows by {format_size(growth)} to {format_size(most)} a step, limit {format_size(limit)}"
    if most > limit:
        missing += map(suspect_line, report.suspects[:_DETAILS])
    if missing:
        return Outcome(
            "max-leak", subject, False, f"cannot tell whether it keeps to {format_size(limit)} a step", [], missing
        )
    if not report.steps_searched:
        return Outcome("max-leak", subject, True, "has no loop, and holds no more than at the start")
    return Outcome("max-leak", subject, True, f"{summary}, in {report.steps_searched} steps; {_extent(report)}")


def _unsearched(view: View, report: DeviceReport) -> Iterator[str]:
    timeline, window = view.whole, view.window
    if report.history == "none":
        yield "The file has no history of this device's allocations."
    elif not report.steps_searched:
        live = timeline.live[
            max(window.start, timeline.first_new_event) - 1 if timeline.first_new_event else 0 : window.stop
        ]
        if len(live) and (gained := int(live[-1] - live[0])) > 0:
            yield f"It gained {format_size(gained)}, and no loop was found in which to search. --device leaves it out."
    if view.is_partial:
        yield view.what_was_dropped()
    yield from (unsampled_line(each) for each in report.outside if each.bytes_per_step is None)


def _growing_pools(view: View, pools: GraphPools, limit: int, rates: Counter[Loop]) -> Iterator[str]:
    """Describe each loop in which the pools of CUDA graphs grow by more than the limit leaves.

    A pool grows with each capture that does not fit into it, although none of its blocks stays live.
    """
    for loop in (each for each in view.loops() if pools and len(each.marks) >= FEWEST_STEPS):
        marks = loop.marks[later_half(len(loop.marks) - 1) :]
        sizes = np.sum([level.at(marks) for level in pools.levels.values()], axis=0)
        rises, gained = np.count_nonzero(np.diff(floor_of(sizes))), int(sizes[-1] - sizes[0])
        # The first graphs take two steps: one to warm up and one to capture.
        if rises > 2 and gained > (limit - rates[origin_of(loop.public())]) * (len(marks) - 1):
            yield (
                f"The pools of CUDA graphs grew by {format_size(gained)} in the last {len(marks) - 1} steps. "
                "`report --cudagraphs` gives the cause of each capture."
            )


def _extent(report: DeviceReport) -> str:
    """Say how much growth outside the allocators a pass may hide."""
    if not report.outside:
        return "memory outside torch's allocators was not sampled"
    own, in_workers = (
        max((each.least_visible_bytes or 0 for each in report.outside if (each.memory == WORKERS) == wanted), default=0)
        for wanted in (False, True)
    )
    extent = f"outside torch's allocators, less than {format_size(own)} a step would not show"
    if in_workers:
        extent += f", nor less than {format_size(in_workers)} in the data loader workers"
    elif any(each.ends_with_workers for each in report.outside):
        extent += "; the data loader workers keep restarting, which frees all that they hold"
    return extent
