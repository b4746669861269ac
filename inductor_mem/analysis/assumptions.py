"""Fails a check of a prediction for each assumption behind which the real job may do something unseen."""

from collections.abc import Iterator, Sequence

from inductor_mem.analysis.requirements import Outcome
from inductor_mem.recording.simulation import STOPPED_EARLY, Assumption, Simulation


def evaluate_assumptions(subject: str, simulation: Simulation, allowed: Sequence[str]) -> Iterator[Outcome]:
    doubts = [each for each in simulation.assumptions if each.needs_allowance and not each.is_allowed_by(allowed)]
    for each in doubts:
        yield Outcome("simulated", subject, False, each.describe(), details=[_way_out(each)])
    if not doubts:
        summary = f"this is a prediction, for a simulated {simulation.name}"
        yield Outcome("simulated", subject, True, summary, details=[each.describe() for each in simulation.assumptions])


def _way_out(assumption: Assumption) -> str:
    if assumption.code == STOPPED_EARLY:
        return f"If the job only goes on repeating these steps, allow {STOPPED_EARLY}."
    return f"If the real value would not change the job's memory or graphs, allow {assumption.source}."
