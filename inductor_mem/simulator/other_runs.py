"""Settles whether made-up values matter, by running the job again and comparing what it allocates."""

import dataclasses
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from inductor_mem.analysis.diff.excess import Excess, Footprint
from inductor_mem.recording.reader import read_recording
from inductor_mem.recording.simulation import (
    MADE_UP_VALUE,
    UNMODELLED_CALL,
    VALUE_BELOW_PEAK,
    VALUE_RAN_OUT,
    Assumption,
)
from inductor_mem.report.text import say
from inductor_mem.simulator.comparisons import Comparison, one_sided
from inductor_mem.simulator.variation import (
    COUNT,
    DRAWN,
    FIXED,
    FLAG,
    NOTES,
    NUMBER,
    RECORDING,
    UNSETTLED,
    Read,
    Variation,
    read_notes,
    site_of,
)

_MOST_TRIES = 6  # in one direction


@dataclass(frozen=True)
class Run:
    folder: Path
    footprint: Footprint | None  # None if nothing was recorded
    has_ended_well: bool
    reads: list[Read]
    assumptions: list[Assumption]
    stopped_after: int | None
    comparisons: dict[str, Comparison]
    pinned: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def progress(self) -> int:
        return self.footprint.progress if self.footprint else -1

    @property
    def is_worth_repeating(self) -> bool:
        return self.footprint is not None and (self.has_ended_well or self.footprint.ran_out)


def read_run(folder: Path, status: int | None) -> Run:
    """Read what a run left in its folder. `status` is None if it passed the time limit."""
    notes, recording = read_notes(folder), next(folder.glob(f"{RECORDING}/rank-*"), None)
    footprint = Footprint(read_recording(recording)) if recording and (folder / NOTES).exists() else None
    has_ended_well = status == 0 and footprint is not None
    return Run(
        folder, footprint, has_ended_well, notes.reads, notes.assumptions, notes.stopped_after, notes.comparisons
    )


RunAgain = Callable[[Variation], Run]


def settle_values(first: Run, run_again: RunAgain, restarts: int) -> Run:
    """Return the run that stands for the job, with each read among its assumptions cleared or given what it led to.

    Made-up values may have ended the job early, as in `if loss < 0.01: break` or `1 / loss`. Then it starts again, at
    most `restarts` times, with values that let it go on.
    """
    if restarts and _may_have_failed_on_zeros(first):
        say("the job failed after it had read made-up zeros, so it runs again with other numbers ...")
        again = dataclasses.replace(run_again(Variation(pinned={NUMBER: "middle"})), pinned={NUMBER: "middle"})
        first = again if again.has_ended_well else first
    if first.footprint is None or not first.reads or not first.is_worth_repeating:
        return first
    if first.footprint.ran_out and all(each.is_drawn for each in first.reads):  # a real card could do the same
        return dataclasses.replace(first, assumptions=_settle_failure(first, []))
    say("the job read made-up values, so it runs again with others, to see whether they change its memory ...")
    runs, untried = _vary(first, run_again)
    if first.footprint.ran_out:
        return dataclasses.replace(first, assumptions=_settle_failure(first, runs))
    found: dict[str, Excess] = {}
    for _, run in runs:
        for excess in run.footprint.excess_over(first.footprint) if run.footprint else ():
            # With no read before it, the job differs from run to run by itself, which may hide what values do.
            site = next((each.site for each in reversed(run.reads) if each.time_ns <= excess.time_ns), None)
            site = site or first.reads[0].site
            if site not in found or excess.raises_peak > found[site].raises_peak:
                found[site] = excess
    if restarts and (found or untried) and (pinned := _pinned_to_go_further(first, runs)):
        again = dataclasses.replace(run_again(Variation(pinned=pinned)), pinned=pinned)
        if again.has_ended_well and again.progress > first.progress:
            return settle_values(again, run_again, restarts - 1)
    later = [each for _, run in runs for each in run.assumptions if each.source and each.needs_allowance]
    settled = [_settled(each, found, untried) for each in dict.fromkeys([*first.assumptions, *later])]
    return dataclasses.replace(first, assumptions=settled)


def _may_have_failed_on_zeros(run: Run) -> bool:
    is_refused = any(each.code == UNMODELLED_CALL for each in run.assumptions)
    return not (run.is_worth_repeating or is_refused) and any(each.kind == NUMBER for each in run.reads)


def _vary(first: Run, run_again: RunAgain) -> tuple[list[tuple[Variation, Run]], set[str]]:
    """Return the other runs, and the sites at which they prove nothing."""
    has_a_middle = len(_sites(first)) > 1 or first.reads[0].kind != FLAG
    flags = Counter(each.site for each in first.reads if each.kind == FLAG)
    usual = Variation(
        pinned=first.pinned,
        keeps_drawn=first.footprint is not None and first.footprint.ran_out,
        last_step=first.stopped_after,
        most_reads=4 * max(Counter(each.site for each in first.reads).values()) + 500,
        step_flags=[site for site, count in flags.items() if count == first.stopped_after],
    )
    starts = [dataclasses.replace(usual, direction=each) for each in ("high", "low", "middle")[: 2 + has_a_middle]]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        series = list(pool.map(lambda start: list(_tries(first, start, run_again)), starts))
        runs = [pair for each in series for pair in each]
        missed = one_sided([run.comparisons for _, run in runs])
        # Each is decided the other way in the run that got furthest among those that came to it.
        deciding = [
            dataclasses.replace(
                max((pair for pair in runs if key in pair[1].comparisons), key=_reach)[0], decided={key: result}
            )
            for key, result in itertools.islice(missed.items(), _MOST_TRIES)
        ]
        runs += zip(deciding, pool.map(run_again, deciding), strict=True)
    return runs, _sites(first) if len(missed) > _MOST_TRIES else _untried_sites(first, series)


def _reach(pair: tuple[Variation, Run]) -> tuple[bool, int, bool]:
    """Return a key for how far a run got. Of runs that got equally far, the one with the mildest values is best."""
    return pair[1].has_ended_well, pair[1].progress, pair[0].direction == "middle"


def _pinned_to_go_further(first: Run, runs: list[tuple[Variation, Run]]) -> dict[str, str] | None:
    further = [
        (how, run) for how, run in runs if run.has_ended_well and run.progress > first.progress and not how.decided
    ]
    if not further:
        return None
    how, run = max(further, key=_reach)
    reads = _varied(_before_divergence(run, first), how)
    return {**first.pinned, reads[-1].site: how.direction or ""} if reads else None


def _varied(reads: list[Read], how: Variation) -> list[Read]:
    return [each for each in reads if each.site not in how.held and each.kind in (FLAG, COUNT, NUMBER)]


def _is_whole(run: Run, first: Run) -> bool:
    return run.has_ended_well and run.progress >= first.progress


def _tries(first: Run, variation: Variation, run_again: RunAgain) -> Iterator[tuple[Variation, Run]]:
    """Yield runs with this variation.

    Values that end the job early, or skip a read, hide what comes after. The job then runs again with fewer or milder
    ones.
    """
    for _ in range(_MOST_TRIES):
        yield variation, (run := run_again(variation))
        if run.footprint is None or (run.footprint.ran_out and first.footprint and first.footprint.ran_out):
            return
        if _is_whole(run, first) and _sites(first) <= _sites(run):
            return
        varied = _varied(_before_divergence(first, run) if run.has_ended_well else run.reads, variation)
        if varied and varied[-1].kind == FLAG and _sites(first) | _sites(run) == {varied[-1].site}:
            return  # nothing would be left to vary
        if variation.is_extreme and variation.direction != "middle" and varied and varied[-1].kind == NUMBER:
            variation = dataclasses.replace(variation, is_extreme=False)
        elif varied:
            variation = dataclasses.replace(variation, held=[*variation.held, varied[-1].site])
        elif variation.index_bias:
            variation = dataclasses.replace(variation, keeps_drawn=True)
        else:
            return


def _before_divergence(first: Run, run: Run) -> list[Read]:
    """Return the reads up to the first line that `run` skipped or, failing that, to where the two first differ."""
    reached = _sites(run)
    if _sites(first) - reached:
        return list(itertools.takewhile(lambda each: each.site in reached, first.reads))
    pairs = zip(first.reads, run.reads, strict=False)
    return [own for _, own in itertools.takewhile(lambda pair: pair[0].site == pair[1].site, pairs)]


def _untried_sites(first: Run, series: list[list[tuple[Variation, Run]]]) -> set[str]:
    """Return the sites whose made-up values have not been tested.

    A site is tried if the job got to its end with other values there. For a flag, each way need only be taken.
    """
    runs = [pair for each in series for pair in each]

    def was_varied(site: str, how: Variation, run: Run) -> bool:
        return site in _sites(run) and site not in how.held

    def is_tried(site: str, kind: str) -> bool:
        if kind == FLAG and site in _sites(first):
            return all(any(was_varied(site, *pair) for pair in tries) for tries in series[:2])
        whole = [(how, run) for how, run in runs if _is_whole(run, first)]
        if kind == DRAWN:
            return any(how.index_bias for how, _ in whole)
        # A read that only other values lead to has had other values itself.
        return kind != FIXED and (site not in _sites(first) or any(was_varied(site, *pair) for pair in whole))

    kinds = {(each.site, each.kind) for run in (first, *(run for _, run in runs)) for each in run.reads}
    beyond = {site for _, run in runs if run.progress > first.progress for site in _sites(run) - _sites(first)}
    return beyond | {site for site, kind in kinds if not is_tried(site, kind)}


def _sites(run: Run) -> set[str]:
    return {each.site for each in run.reads}


def _settled(read: Assumption, found: dict[str, Excess], untried: set[str]) -> Assumption:
    if not read.message.endswith(UNSETTLED):
        return read
    start, excess = read.message.removesuffix(UNSETTLED), found.get(site_of(read))
    if site_of(read) in untried and not (excess and excess.raises_peak):
        return dataclasses.replace(read, message=f"{start}, and the job could not be run with other values there.")
    if excess is None:
        return dataclasses.replace(read, message=f"{start}, and other values changed nothing.", needs_allowance=False)
    message = f"{start}. With other values the job then {excess.what}."
    return dataclasses.replace(read, code=MADE_UP_VALUE if excess.raises_peak else VALUE_BELOW_PEAK, message=message)


def _settle_failure(first: Run, runs: list[tuple[Variation, Run]]) -> list[Assumption]:
    if not any(_is_whole(run, first) and run.footprint and not run.footprint.ran_out for _, run in runs):
        return [_settled(each, {}, set()) for each in first.assumptions]
    last = next(each for each in first.assumptions if site_of(each) == first.reads[-1].site)
    message = f"{last.message.removesuffix(UNSETTLED)}. The job then ran out of memory, but not with other values."
    blamed = dataclasses.replace(last, code=VALUE_RAN_OUT, message=message)
    return [blamed if each is last else each for each in first.assumptions]
