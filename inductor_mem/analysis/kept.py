"""What keeps blocks alive, as the job's own process found it."""

from dataclasses import dataclass

from inductor_mem.analysis.timeline import Timeline
from inductor_mem.analysis.views import View
from inductor_mem.recording.labels import Label


@dataclass(frozen=True)
class Keeper:
    """What was seen to keep one block."""

    path: str  # such as __main__.features[*]
    view_bytes: int | None = None  # if only views keep the block, how much of it they cover
    through_graph: bool = False  # the path ends at a tensor whose autograd graph saved the block
    is_garbage: bool = False  # only an uncollected reference cycle keeps it


@dataclass(frozen=True)
class Kept:
    """The blocks that one keeper held at one time."""

    bytes: int
    kept_by: str
    label: Label  # of the largest


def keepers_of(timeline: Timeline) -> dict[int, Keeper]:
    """Return the keeper of each span that has one, by the moment at which the span starts."""
    return {}


def find_kept(view: View) -> list[Kept]:
    return []
