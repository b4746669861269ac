"""Who needs the memory of CUDA's private pools.

A replay allocates nothing, so the allocator counts a pool as free while graphs use it. What a graph held while it was
warmed up or recorded is what each replay holds.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from inductor_mem.analysis.holders import Peak, peak_among
from inductor_mem.analysis.timeline import Rows, Timeline
from inductor_mem.recording.labels import LabelIds
from inductor_mem.recording.reader import Recording
from inductor_mem.recording.schema import Action, Events


@dataclass(frozen=True)
class Pool:
    id: tuple[int, int]
    reserved: int
    peak_live: int
    needs: list[Peak]  # of each graph, largest first; what was alive from earlier graphs of the step counts


def pools_in(recording: Recording, events: Events) -> Iterator[Pool]:
    """`events` are those of one GPU."""
    for number in np.unique(events["pool"]).tolist():
        if number == 0:
            continue
        timeline = Timeline(events[events["pool"] == number])
        if (reserved := int(timeline.reserved().max())) > 0:
            found = (peak_among(recording, timeline, moments) for moments in _moments_by_graph(recording, timeline))
            needs = sorted(filter(None, found), key=lambda peak: -peak.size)
            peak_live = needs[0].size if needs else int(timeline.requested.max())
            yield Pool((max(number, 0), max(-number, 0)), reserved, peak_live, needs)


def _moments_by_graph(recording: Recording, timeline: Timeline) -> Iterator[Rows]:
    moments = timeline.rows_with(Action.ALLOC)
    # To restore a checkpoint, graph trees briefly allocate the whole pool. That is no graph's need, and has no site.
    if (has_site := timeline.events["site"][moments] != 0).any():
        moments = moments[has_site]
    contexts = timeline.events["context"][moments]
    graphs: dict[str | None, list[int]] = {}  # a graph has a context for each module instance
    for context in np.unique(contexts).tolist():
        graphs.setdefault(recording.labels.describe(LabelIds(context=context), 0).compile_context, []).append(context)
    return (moments[np.isin(contexts, members)] for members in graphs.values())
