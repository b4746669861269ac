"""Tries each kind of advice on a run, and keeps those that are worth giving."""

from inductor_mem.analysis.advice.result import Advice

from inductor_mem.analysis.views import View


def find_advice(view: View) -> list[Advice]:
    return []
