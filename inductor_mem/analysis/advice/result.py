"""One piece of advice."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Advice:
    code: str
    saves_bytes: int
    peak_after_bytes: int
    explanation: str
    fix: str
    cost: str
