"""What a recording says of the simulated GPU on which it was made. Imports no numpy."""

import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass

STOPPED_EARLY = "stopped_early"  # the one assumption that is allowed by its code, since it has no line
UNMODELLED_CALL = "unmodelled_call"
STALE_FILE = "stale_file"
GPU_IN_CHILD = "gpu_in_child"


@dataclass(frozen=True)
class SimulatedGpu:
    gpu: str  # as given to --gpu
    name: str
    total_bytes: int
    context_bytes: int


@dataclass(frozen=True)
class Assumption:
    """Something in which a real card may differ."""

    code: str
    message: str
    source: str | None = None
    user_source: str | None = None  # the nearest line of the user's own code, if `source` is a library's
    needs_allowance: bool = False  # the real job may do what the prediction did not see

    def describe(self) -> str:
        caller = f", called from {self.user_source}" if self.user_source else ""
        return f"{self.source}{caller}: {self.message}" if self.source else self.message

    def is_allowed_by(self, allowances: Iterable[str]) -> bool:
        if self.code == STOPPED_EARLY:
            return STOPPED_EARLY in allowances
        lines = [each.rpartition("/")[2] for each in filter(_is_line, allowances)]
        # A caller must be named exactly. A pattern for the user's own file would otherwise allow every library's lines.
        return self.user_source in lines or any(fnmatch.fnmatchcase(self.source or "", each) for each in lines)


@dataclass(frozen=True)
class Simulation(SimulatedGpu):
    assumptions: list[Assumption]


def with_assumptions(gpu: SimulatedGpu | None, assumptions: Iterable[Assumption]) -> Simulation | None:
    return None if gpu is None else Simulation(**vars(gpu), assumptions=list(assumptions))


def is_about_prediction(allowance: str) -> bool:
    """Return whether this value of --allow names an assumption, and not a reason for running without CUDA graphs."""
    return _is_line(allowance) or allowance == STOPPED_EARLY


def _is_line(allowance: str) -> bool:
    return ":" in allowance
