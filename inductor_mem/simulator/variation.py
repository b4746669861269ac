"""Gives a job other values in place of the made-up ones that it reads, and logs each read. Imports no torch."""

import ctypes
import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from inductor_mem.recording.records import build
from inductor_mem.recording.simulation import Assumption
from inductor_mem.simulator.comparisons import Comparison

VARIABLE = "INDUCTOR_MEM_VARIATION"  # gives a run its Variation
RECORDING, NOTES = "trial.imem", "notes.json"  # in the folder of each run
UNSETTLED = ", and may have decided a size or a branch."

# The kinds of read. A flag is one boolean, and a count is that of the elements which a mask selects, or which differ.
FLAG, COUNT, NUMBER, DRAWN, FIXED = "flag", "count", "number", "drawn", "fixed"

_FLOATS = {"Float": "f4", "Double": "f8", "Half": "f2", "BFloat16": "f4"}
_INTEGERS = {"Long": "i8", "Int": "i4", "Short": "i2"}


@dataclass(frozen=True)
class Variation:
    """How one run differs from the first."""

    direction: str | None = None  # "high", "low" or "middle"
    is_extreme: bool = True
    held: list[str] = field(default_factory=list)  # the sites that keep the first run's values
    pinned: dict[str, str] = field(default_factory=dict)  # by site or kind, the direction of those values
    decided: dict[str, bool] = field(default_factory=dict)  # the results of these comparisons
    keeps_drawn: bool = False
    rank: int = 0
    last_step: int | None = None
    most_reads: int | None = None  # at one site; other values may keep a loop from ending
    step_flags: list[str] = field(default_factory=list)  # the sites of flags that the first run read once in each step

    @property
    def watches_comparisons(self) -> bool:
        """Whether the run watches comparisons. Only a first try does, in case the job cannot bear it, as with Numba."""
        return bool(self.decided) or (self.direction is not None and self.is_extreme and not self.held)

    @property
    def index_bias(self) -> int:
        """Whether the simulator draws high indices (1), low ones (-1) or its usual ones (0)."""
        return 0 if self.keeps_drawn else {"high": 1, "low": -1}.get(self.direction or "", 0)


class Reading(NamedTuple):
    type: str  # of its elements, by torch's name
    address: int | None  # None if it cannot be changed
    size: int
    most: int


@dataclass(frozen=True)
class Read:
    time_ns: int
    site: str
    kind: str
    is_drawn: bool = False


@dataclass(frozen=True)
class Notes:
    """What a run leaves for its parent, beside its recording."""

    reads: list[Read] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)
    stopped_after: int | None = None  # steps
    refusal: str | None = None
    comparisons: dict[str, Comparison] = field(default_factory=dict)


def read_notes(folder: Path) -> Notes:
    try:
        return build(Notes, json.loads((folder / NOTES).read_bytes()))  # type: ignore[no-any-return]
    except (OSError, ValueError):  # it was killed
        return Notes()


def site_of(assumption: Assumption) -> str:
    return f"{assumption.source} {assumption.user_source}"


class Reads:
    def __init__(self, variation: Variation) -> None:
        self.variation = variation
        self.log: list[Read] = []
        self.on_endless: Callable[[], None] = lambda: None
        self._counts: Counter[str] = Counter()

    def note(self, site: str, reading: Reading, is_drawn: bool) -> None:
        is_flag = reading.type == "Flag" or (reading.type in ("Bool", "Byte") and reading.size == 1)
        kind = FLAG if is_flag else DRAWN if is_drawn else COUNT if reading.most else NUMBER
        kind = kind if reading.address and (reading.type or is_drawn) else FIXED
        self.log.append(Read(time.monotonic_ns(), site, kind, is_drawn))
        self._counts[site] += 1
        how = self.variation
        # Such a flag may skip the step, as an overflow does. The job would then never come to its last step.
        most = how.last_step if site in how.step_flags else how.most_reads
        if most is not None and self._counts[site] > most:
            self.on_endless()
        is_kept = site in how.held or kind in (DRAWN, FIXED) or (is_drawn and how.keeps_drawn)
        if (pin := how.pinned.get(site) or how.pinned.get(kind)) and (is_kept or how.direction is None):
            how, is_kept = Variation(pin, is_extreme=False), kind in (DRAWN, FIXED)
        if how.direction is not None and not is_kept:
            # In the middle, flags take turns with each other too, so that one is set where the next is not.
            turn = self._counts[site] + (list(self._counts).index(site) if kind == FLAG else 0)
            values = _values_for(reading, kind, how, turn).tobytes()
            ctypes.memmove(reading.address or 0, values, reading.size)


def _values_for(reading: Reading, kind: str, how: Variation, turn: int) -> Any:
    """Make up the values for one read.

    High values rise from each turn at a site to the next, and low ones fall. Those in the middle wander.
    """
    import numpy as np

    dtype = np.dtype({**_FLOATS, **_INTEGERS}.get(reading.type, "u1"))
    length = reading.size // (2 if reading.type == "BFloat16" else dtype.itemsize)
    # Elements differ, so that a spread or a count of distinct ones is not zero.
    places = (np.arange(min(length, 1 << 16)) * 0.618 + 0.5) % 1
    wandering = (places + (turn - 1) * 0.382) % 1
    is_high, is_middle = how.direction == "high", how.direction == "middle"
    values: Any
    if kind == FLAG:  # all of its bytes are set alike
        most = 255 if reading.type == "Byte" else 1  # A single byte is nearly always a flag, but it may be a size.
        values = np.full_like(places, most * (turn % 2 if is_middle else is_high))
    elif reading.type == "Bool":
        values = wandering >= 0.5 if is_middle else np.full_like(places, is_high)
    elif kind == COUNT:
        inward = min(turn - 1, reading.most // 2)  # so that one series falls and the other rises
        values = (
            wandering * reading.most
            if is_middle
            else np.full_like(places, reading.most - inward if is_high else inward)
        )
    # These may be the bytes of saved tensors. Read as floats, they are about 50,000, -50,000 and 1.
    elif dtype.itemsize == 1:
        values = np.full_like(places, 0x3F if is_middle else 0x47 if is_high else 0xC7)
    elif is_middle:
        values = 30 ** (2 * wandering - 1) * (1 if dtype.kind == "f" else 30)
    elif how.is_extreme:
        values = (1 if is_high else -1) * 1e6 * (1 + places) * 1.5 ** min(turn, 30) * turn
    else:  # these survive exp() and log()
        values = (1 + places) * (40 - 20 / turn if is_high else 1e-4 / turn) + (dtype.kind == "i")
    limit = np.finfo(dtype).max if dtype.kind == "f" else np.iinfo(dtype).max
    values = np.resize(np.clip(values.astype(float), -limit, limit).astype(dtype), length)
    return (values.view("u4") >> 16).astype("u2") if reading.type == "BFloat16" else values
