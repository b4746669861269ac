"""Says whose a card or a sentence is: which run of a diff, which rank, and which device."""

from collections.abc import Sequence
from dataclasses import dataclass

from inductor_mem.analysis.ranks import listed_ranks
from inductor_mem.analysis.runs import Findings
from inductor_mem.analysis.summary import DeviceReport, ProcessReport


@dataclass(frozen=True, eq=False)
class Place:
    """One process of a run, or one of its devices."""

    side: str  # "A: " or "B: " in a diff, and otherwise empty
    run: Findings
    process: ProcessReport
    device: DeviceReport | None = None

    @property
    def name(self) -> str:
        return name_of([self])


def name_of(places: Sequence[Place]) -> str:
    """Name several places at once, as in "B: ranks 0-3 cuda". The only process of a run needs no name."""
    by_side: dict[str, list[Place]] = {}
    for place in places:
        by_side.setdefault(place.side, []).append(place)
    return "; ".join(f"{side}{_within_run(by_side[side])}".rstrip(": ") for side in sorted(by_side))


def _within_run(places: Sequence[Place]) -> str:
    ranks = sorted({place.process.rank for place in places})
    devices = sorted({place.device.device for place in places if place.device})
    if len(ranks) > 1 and len(devices) > 1:  # each rank has a GPU of its own, and the numbers would add nothing
        devices = sorted({name.partition(":")[0] for name in devices})
    needs_rank = len(places[0].run.processes) > 1 or ranks != [0]
    return f"{listed_ranks(ranks) if needs_rank else ''} {', '.join(devices)}".strip()
