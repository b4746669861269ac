"""Searches for a plan: it solves, tries the solution, and corrects its estimates. It names no technique."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from inductor_mem._problems import InductorMemError
from inductor_mem.fitting.corrections import LEAST_WASTE, MARGIN, Aim, with_offences
from inductor_mem.fitting.facts import ModuleFacts, Use
from inductor_mem.fitting.graph_breaks import with_graph_breaks
from inductor_mem.fitting.landscape import Choice, Landscape
from inductor_mem.fitting.pace import host_cost_of, slowdown_of
from inductor_mem.fitting.plan import Plan
from inductor_mem.fitting.survey import Survey, cost_of_a_step
from inductor_mem.fitting.techniques import techniques
from inductor_mem.fitting.techniques.base import LeftOut, Proposal
from inductor_mem.fitting.trial import Trial

MOST_TRIALS = 5  # the probe is one of them

# These are shares of a step's time.
_SLOWDOWN_COST = 0.25  # enough that such a plan is only a last resort
_LEANEST_COST = 1 / 3  # all of forward runs again
_WORTH_A_TRIAL = 0.002


@dataclass(frozen=True)
class Goal:
    budget: int
    kept_back: int = 0  # the part of the user's budget that is not in `budget`, since no plan may count on it
    host_budget: int = 0
    is_exact: bool = False
    wants_speed: bool = False  # The user wants a faster plan, even if the job fits.


@dataclass(frozen=True)
class Outcome:
    first: Trial  # with no plan
    best: Trial  # the cheapest that fits, or else the one that came nearest
    choice: Choice  # of its plan
    left_out: list[LeftOut] = dataclasses.field(default_factory=list)
    facts: list[ModuleFacts] = dataclasses.field(default_factory=list)  # with what the trials have added
    has_failed_cheaper: bool = False  # a plan that costs less than the best one was tried, and did not fit
    faster: Choice | None = None  # for a job that fits, what asking for speed would try
    limited: Trial | None = None  # the best plan once more, if its own trial had no limit or no cudnn.benchmark
    was_benchmark_kept_off: bool = False
    slowdown: float = 1.0  # the estimate for the best plan


RunTrial = Callable[[Plan, int | None], Trial]
"""Runs the job with a plan, and with a limit on what a GPU's allocator may reserve."""


def may_be_to_blame(plan: Plan) -> bool:
    """Return whether the search can go on without a part of a plan under which the job has failed."""
    return any(not techniques()[key].is_exact for key in plan.keys)


class _Attempt(NamedTuple):
    trial: Trial
    choice: Choice

    @property
    def rank(self) -> float:
        """The cost by which attempts are compared. Its penalty is no estimate of time, so the user is not shown it."""
        return self.choice.cost + (_SLOWDOWN_COST if self.trial.is_slowed_by_limit else 0)


class Search:
    def __init__(
        self, run_trial: RunTrial, facts: list[ModuleFacts], goal: Goal, run_benchmarked: RunTrial | None = None
    ) -> None:
        """`run_benchmarked` is given if `run_trial` turns off the job's cudnn.benchmark."""
        self._run_trial, self._run_benchmarked = run_trial, run_benchmarked
        self._facts, self._goal, self._budget = facts, goal, goal.budget
        self._techniques = {key: each for key, each in techniques().items() if each.is_exact or not goal.is_exact}
        self._attempts: list[_Attempt] = []
        self._trials_left, self._step_cost = MOST_TRIALS - 1, 0.0
        self._ruled_out: list[ModuleFacts] = []  # by trials whose plans changed training
        self._left_out: list[tuple[str, LeftOut]] = []  # with the key of the technique
        self._retired: list[LeftOut] = []  # Trials have shown that these must be left out.
        # No higher peak is likely to run under a GPU's limit.
        self._highest_peak = int(goal.budget * (1 - LEAST_WASTE))

    def run(self) -> Outcome:
        faster, limited = self._search(), None
        best, choice = self._cheapest_that_fits() or self._nearest()
        if self._trials_left and best.fits(self._budget) and self._needs_repeating(best):
            limited = (self._run_benchmarked or self._run_trial)(best.plan, self._budget + self._goal.kept_back)
        offenders = map(LeftOut.for_hazard, self._ruled_out)
        # Why a costly technique was left out is of no use to a job that has a plan without it.
        is_lacking, keys = not best.fits(self._budget), best.plan.keys
        reasons = (each for key, each in self._left_out if is_lacking or key in keys or not techniques()[key].is_costly)
        failed = (each.choice for each in self._attempts[1:] if not each.trial.fits(self._budget))
        return Outcome(
            self._attempts[0].trial,
            best,
            choice,
            list(dict.fromkeys((*reasons, *self._retired, *offenders))),
            self._facts,
            has_failed_cheaper=any(each.cost and each.cost < choice.cost for each in failed),
            faster=faster and dataclasses.replace(faster, cost=self._slowdown(best, faster.cost) - 1),
            limited=limited,
            was_benchmark_kept_off=self._run_benchmarked is not None,
            slowdown=self._slowdown(best, choice.cost),
        )

    def _search(self) -> Choice | None:
        """Return a faster choice that was not tried, since the job fits as it is."""
        first = self._try(Choice(), None)
        if not first.fits(self._budget) and not first.ran_out and first.peak_bytes <= self._highest_peak:
            self._try(Choice(), self._budget)  # it may have reserved more only because nothing stopped it
        self._facts = with_graph_breaks(self._facts, first.process.dynamo_events or ())
        if (reference := self._first_to_run()) is None:
            unsafe = (each for each in self._facts if each.name and each.hazard and each.saved_bytes)
            self._retired += map(LeftOut.for_hazard, unsafe)
            return None
        seen = reference.trial.blocks, self._facts
        self._step_cost = cost_of_a_step(*seen) + sum(it.cost_outside_modules(*seen) for it in techniques().values())
        landscape, aim = self._survey(reference)
        fitting = self._cheapest_that_fits()
        if fitting and not (fitting.choice.uses or fitting.trial.is_slowed_by_limit or self._goal.wants_speed):
            self._left_out = []
            return landscape.base.plus(landscape.solver.cheapest(aim.target(is_last_chance=False)))
        self._improve(landscape, aim)
        while self._trials_left and self._cheapest_that_fits() is None:  # "no plan" must not rest on estimates alone
            leanest, nearest = self._leanest(landscape.base), self._nearest().trial
            if any(leanest.uses <= each.choice.uses for each in self._attempts):
                break
            is_waste_in_the_way = nearest.is_on_gpu and not nearest.ran_out and nearest.peak_bytes <= self._budget
            self._try(leanest, self._budget if is_waste_in_the_way else None)
        return None

    def _first_to_run(self) -> _Attempt | None:
        """Return the first attempt that does not run out of memory, trying leaner plans if need be.

        Proposals need a whole recording. A job that runs out of memory gives one only under a lean plan.
        """
        if not self._attempts[0].trial.ran_out:
            return self._attempts[0]
        while self._trials_left:
            leanest = self._leanest(Choice(), with_costly=len(self._attempts) > 1)
            if any(leanest.uses == each.choice.uses for each in self._attempts):
                leanest = self._leanest(Choice())
            if any(leanest.uses == each.choice.uses for each in self._attempts):
                break
            if not ((trial := self._try(leanest, None)).ran_out or trial.is_rejected):
                return self._attempts[-1]
        return None

    def _improve(self, landscape: Landscape, aim: Aim) -> None:
        while self._trials_left:
            best, is_on_gpu = self._cheapest_that_fits(), self._attempts[0].trial.is_on_gpu
            if self._trials_left == 1 and best is not None and self._needs_repeating(best.trial):
                return  # the last trial is kept for that
            has_run_well = best is not None and (not is_on_gpu or aim.low_enough is not None)
            is_last_chance = self._trials_left == 1 and not has_run_well
            chosen = landscape.solver.cheapest(aim.target(is_last_chance))
            if is_last_chance and any(each.is_last_resort for each in chosen):
                chosen = landscape.solver.cheapest(0)
            # What reshapes the job is tried first, with only what costs nothing, and the rest is proposed anew.
            reshapes = self._trials_left > 2 and any(self._techniques[each.use.key].reshapes for each in chosen)
            if reshapes:
                chosen = [each for each in chosen if self._techniques[each.use.key].reshapes or each.cost == 0]
            choice, estimate = landscape.base.plus(chosen), landscape.solver.peak_of(chosen)
            if is_last_chance and all(each.trial.ran_out for each in self._attempts[-2:]):
                choice = self._leanest(landscape.base, with_costly=False)  # the estimates are off by an unknown amount
            # A trial that runs out of memory shows neither its peak nor its waste. So there is no limit on the first of
            # several, nor on one that is hopeless.
            runs_without_limit = (self._trials_left > 1 and not aim.is_corrected) or estimate > aim.estimate_for(
                self._highest_peak
            )
            limit = self._budget if is_on_gpu and not runs_without_limit else None
            same = [each.trial for each in self._attempts if each.choice.uses == choice.uses]
            if any(each.is_limited or limit is None for each in same):
                return
            if best is not None and not reshapes and choice.cost > best.rank - _WORTH_A_TRIAL:
                return
            trial = self._try(choice, limit)
            if trial.is_rejected:
                landscape.rule_out(self._ruled_out, self._techniques)
            elif reshapes and not trial.ran_out:
                landscape, aim = self._survey(self._attempts[-1], chosen)
            else:
                aim.correct(trial, estimate)

    def _survey(self, reference: _Attempt, proposals: Iterable[Proposal] | None = None) -> tuple[Landscape, Aim]:
        """Gather the proposals from the recording of this attempt.

        `proposals` are those of the reference's plan, unless that is the leanest one or the empty one.
        """
        trial, choice = reference
        if proposals is None:
            base = self._unpriced(each for each in choice.uses if self._stays(each))
        else:
            base = Choice().plus(each for each in proposals if self._stays(each.use))
            base = base.as_measured(self._attempts[0].trial.peak_bytes - trial.peak_bytes, self._techniques)
            self._attempts[-1] = _Attempt(trial, dataclasses.replace(choice, freed_bytes=base.freed_bytes))
        wasted, host_budget = trial.taken_bytes - trial.peak_bytes, self._goal.host_budget
        survey = Survey(trial.blocks, self._facts, self._step_cost, trial.is_on_gpu, choice.uses, wasted, host_budget)
        landscape = Landscape(survey, self._techniques.values(), base, self._goal.is_exact)
        landscape.rule_out(self._ruled_out, self._techniques)
        self._left_out += landscape.left_out
        if proposals is None and choice.uses:  # only now can it be priced, and a setting that proved idle dropped
            priced = base.plus(landscape.taken)
            uses = priced.uses | {each for each in choice.uses if each.model}
            trial = dataclasses.replace(trial, plan=Plan.of(uses, self._facts))
            self._attempts[-1] = _Attempt(trial, dataclasses.replace(priced, uses=uses))
        return landscape, Aim(self._budget, trial, landscape.solver.peak_of(landscape.taken))

    def _stays(self, use: Use) -> bool:
        """Return whether a recording that was made with it cannot tell what the job would be like without it."""
        technique = self._techniques[use.key]
        return technique.reshapes or (technique.is_costly and not technique.can_be_undone)

    def _is_exact(self, use: Use) -> bool:
        module = next((each for each in self._facts if each.under(use.key) == use), None)
        return self._techniques[use.key].is_exact_on(module)

    def _unpriced(self, uses: Iterable[Use]) -> Choice:
        own = frozenset(uses)
        pinned = sum(self._techniques[each.key].host_bytes_of(each, self._facts) for each in own)
        return Choice(own, inexact=frozenset(each.key for each in own if not self._is_exact(each)), host_bytes=pinned)

    def _leanest(self, base: Choice, with_costly: bool = True) -> Choice:
        is_gpu, settled = self._attempts[0].trial.is_on_gpu, {each.key for each in base.uses}
        barred, added = {(each.model, each.name) for each in self._ruled_out}, Choice()
        for technique in self._techniques.values():
            if technique.key not in settled and (with_costly or not technique.is_costly):
                uses = technique.leanest(
                    self._facts, is_gpu, self._goal.host_budget - base.host_bytes - added.host_bytes
                )
                allowed = (each for each in uses if self._is_exact(each) or not self._goal.is_exact)
                added = self._unpriced(
                    [*added.uses, *(each for each in allowed if (each.model, each.name) not in barred)]
                )
        cost = base.cost + (_LEANEST_COST if any(each.model for each in added.uses) else 0)
        return Choice(
            base.uses | added.uses,
            cost,
            base.freed_bytes,
            base.inexact | added.inexact,
            base.host_bytes + added.host_bytes,
        )

    def _try(self, choice: Choice, limit: int | None) -> Trial:
        self._trials_left -= 1
        trial = self._run_trial(Plan.of(choice.uses, self._facts), limit)
        if trial.is_rejected:
            self._blame(trial, choice)
            return trial
        self._attempts.append(_Attempt(trial, choice))
        return trial

    def _slowdown(self, trial: Trial, cost: float) -> float:
        """Estimate a step's time in this trial, against the job with no plan."""
        first = self._attempts[0].trial
        if not (trial.is_on_gpu and self._step_cost) or first.ran_out:
            return 1 + cost
        return slowdown_of(cost, self._step_cost, host_cost_of(first.blocks), host_cost_of(trial.blocks))

    def _blame(self, trial: Trial, choice: Choice) -> None:
        """Rule out the part of the plan that made this trial fail.

        A technique that computes in another way, and has yet to run well, is suspected before any module is.
        """
        proved = {use.key for each in self._attempts for use in each.choice.uses}
        suspects = [each for each in choice.uses if each.key not in proved and not self._techniques[each.key].is_exact]
        if trial.failure:
            keys, why = {each.key for each in suspects}, f"The job failed with it: {trial.cause_of_failure}"
            keys = {key for key in keys if f" {key}," in trial.failure} or keys  # our own errors name their key
            if not keys:
                raise InductorMemError(
                    f"the job failed with a plan, though each of its parts had run: {trial.cause_of_failure}"
                )
        else:  # only a comparison of gradients leaves the cause open
            culprits = {(each.model, each.name) for each in trial.agreement.offences if each in trial.offences}
            keys = {each.key for each in suspects if (each.model, each.name) in culprits}
            why = f"It {trial.offences[0].hazard}."
        for key in sorted(keys):
            del self._techniques[key]
            self._retired.append(LeftOut(None, f"Left out: {key}. {why}"))
        if not keys:
            before, self._facts = self._facts, with_offences(self._facts, trial)
            self._ruled_out += [new for old, new in zip(before, self._facts, strict=True) if new.name and new != old]

    def _needs_repeating(self, best: Trial) -> bool:
        return self._run_benchmarked is not None or best.may_differ_under(self._budget)

    def _cheapest_that_fits(self) -> _Attempt | None:
        fitting = [each for each in self._attempts if each.trial.fits(self._budget)]
        best = min(fitting, key=lambda each: each.rank, default=None)
        if best is None or best.choice.cost >= 0:
            return best
        # It was to be faster. If it is not, as when the host sets the pace, a job that fits is better off without it.
        before, after = self._attempts[0].trial.step_seconds, best.trial.step_seconds
        slowdown = after / before if before and after else self._slowdown(best.trial, best.choice.cost)
        others = (each for each in fitting if each.choice.cost >= 0 and each.rank < slowdown - 1)
        return min(others, key=lambda each: each.rank, default=best)

    def _nearest(self) -> _Attempt:
        """Return the attempt with the lowest peak. Of peaks that hardly differ, take the earlier trial's."""
        finished = [each for each in self._attempts if not each.trial.ran_out] or self._attempts[-1:]
        least = min(each.trial.peak_bytes for each in finished)
        return next(each for each in finished if each.trial.peak_bytes <= least * (1 + MARGIN))
