"""Fails a check of a prediction for each line at which a made-up value may have changed the job."""

from collections.abc import Iterator, Sequence

from inductor_mem.analysis.requirements import Outcome
from inductor_mem.recording.simulation import Simulation


def evaluate_assumptions(subject: str, simulation: Simulation, allowed: Sequence[str]) -> Iterator[Outcome]:
    doubts = [each for each in simulation.assumptions if each.needs_allowance and not each.is_allowed_by(allowed)]
    for each in doubts:
        advice = f"If the real value would not change the job's memory or graphs, allow {each.source}."
        yield Outcome("simulated", subject, False, each.describe(), details=[advice])
    if not doubts:
        summary = f"this is a prediction, for a simulated {simulation.name}"
        yield Outcome("simulated", subject, True, summary, details=[each.describe() for each in simulation.assumptions])
