"""What a search has shown of each card, as a table and as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from inductor_mem._sizes import format_size
from inductor_mem.launch.predict.largest.search import Card, Trial, best_of
from inductor_mem.recording.simulation import STOPPED_EARLY
from inductor_mem.report import tables
from inductor_mem.report.as_json import SCHEMA
from inductor_mem.report.prediction import CANNOT_TELL, DOES_NOT_FIT, FITS, NOT_CHECKED


@dataclass(frozen=True)
class Run:
    trial: Trial
    verdict: str
    conclusion: str  # the last line of `predict`
    reserved_bytes: int = 0

    @property
    def is_stopped_early(self) -> bool:
        return STOPPED_EARLY in self.trial.assumed


@dataclass(frozen=True)
class Answer:
    card: Card
    runs: list[Run]  # in their order

    @property
    def best(self) -> Run | None:
        trial = best_of(self.card, [each.trial for each in self.runs])
        return next((each for each in self.runs if each.trial is trial), None)

    @property
    def beyond(self) -> Run | None:
        """The run that ended the search, which is None if the whole range had room."""
        if self.runs[-1].trial.outcome == "no result":
            return self.runs[-1]
        larger = (each for each in self.runs if self.best is None or each.trial.value > self.best.trial.value)
        return min(larger, key=lambda each: each.trial.value, default=None)

    @property
    def deciding(self) -> Run:
        """The run whose verdict is the card's."""
        best, beyond = self.best, self.beyond
        return beyond if beyond and (best is None or beyond.trial.outcome == "no result") else best or self.runs[-1]

    @property
    def largest(self) -> int | None:
        return self.deciding.trial.value if self.deciding.verdict == FITS else None


def as_json(answers: Sequence[Answer], values: range) -> dict[str, Any]:
    cards = [
        {
            "gpu": each.card.gpu,
            "checked_on_hardware": each.card.is_checked,
            "verdict": each.deciding.verdict,
            "conclusion": each.deciding.conclusion,
            "largest": each.largest,
            "ran_up_to": each.best and each.best.trial.value,
            "next": each.beyond and _run_as_json(each.beyond),
            "runs": list(map(_run_as_json, each.runs)),
        }
        for each in answers
    ]
    return {"schema": SCHEMA, "low": values[0], "high": values[-1], "cards": cards}


def _run_as_json(run: Run) -> dict[str, Any]:
    return {
        "value": run.trial.value,
        "verdict": run.verdict,
        "conclusion": run.conclusion,
        "peak_bytes": run.trial.peak_bytes if run.trial.is_whole else None,
        "peak_reserved_bytes": run.reserved_bytes if run.trial.is_whole else None,
        "stopped_early": run.is_stopped_early,
    }


def outcome_of(run: Run) -> str:
    if run.verdict != CANNOT_TELL:
        return f"{run.trial.value} {run.verdict}"
    words = {"close call": "is a close call", "no result": "gave no result", "ran out": "ran out but is in doubt"}
    return f"{run.trial.value} {words.get(run.trial.outcome, 'ran but is in doubt')}"


def show(answers: Sequence[Answer]) -> None:
    console, table = tables.new_console(), tables.new_table()
    for heading in ("Card", "Largest", "Peak", "Usable", "Next", "Runs"):
        table.add_column(heading, justify="left" if heading in ("Card", "Next") else "right")
    for each in answers:
        cells = (
            each.card.gpu,
            str(each.largest or ("none" if each.deciding.verdict == DOES_NOT_FIT else CANNOT_TELL)),
            format_size(each.deciding.trial.peak_bytes) if each.largest else "",
            format_size(each.card.room),
            outcome_of(each.beyond) if each.beyond else "the range ends",
            str(len(each.runs)),
        )
        table.add_row(*map(tables.plain, cells))
    console.print(table)
    for note in _notes(answers):
        tables.say(console, note)


def _notes(answers: Sequence[Answer]) -> list[str]:
    notes = []
    for each in answers:
        if each.largest is None:
            best, run = each.best, each.deciding
            before = f"{outcome_of(best)}. " if best and best is not run else ""
            notes.append(f"{each.card.gpu}: {before}With {run.trial.value}, {run.conclusion}")
    if any(each.largest and each.beyond and each.beyond.trial.outcome == "close call" for each in answers):
        notes.append("A close call ran, but left less room than the margin for what the simulator has to guess.")
    if unchecked := [each.card.gpu for each in answers if not each.card.is_checked]:
        notes.append(f"{NOT_CHECKED.capitalize()}: {', '.join(unchecked)}.")
    if any(each.largest and each.deciding.is_stopped_early for each in answers):
        notes.append("Only the first steps ran, so a later evaluation was not seen. --steps 0 runs the job to its end.")
    return notes
