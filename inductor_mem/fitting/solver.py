"""Chooses the cheapest options that keep live memory under a target, as a mixed-integer program for HiGHS.

A job has far too many moments to give each a constraint. So each solution's highest moments are added, until it has
none above the target.
"""

import dataclasses

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp  # type: ignore[import-untyped]

from inductor_mem.fitting.options import Landscape, Option

_SECONDS = 3  # for one solve; like blocks make the proof of an optimum slow, and not the finding of it
_GAP = 0.005
_EARLIER_FIRST = 1e-3  # among like blocks, an earlier one frees memory for longer
_CALL_COST = 1e-5  # of a step, so that a module that is not needed is never chosen
_MOST_ROUNDS = 60


class Solver:
    def __init__(self, landscape: Landscape) -> None:
        self._landscape, options = landscape, landscape.options
        self._unit = max(int(landscape.live.max()), 1) / 1000  # HiGHS's tolerances suit numbers of this size
        self._moments = [int(landscape.live.argmax())]
        lateness = np.array([each.freed.start[0] for each in options]).argsort().argsort() / max(len(options), 1)
        self._costs = (np.array([each.cost for each in options]) + _CALL_COST) * (1 + _EARLIER_FIRST * lateness)
        # At most one module on each path from the root is recomputed.
        paths = np.array([[each.module.is_within(other.module) for other in options] for each in options], bool)
        self._paths = np.unique(paths, axis=0) if options else paths
        self.least_peak = self.peak_of(self._solve(None))

    def with_whole_modules_only(self) -> "Solver":
        """Their gains are read from the recording, while the others' also rest on the probe."""
        whole = [each for each in self._landscape.options if each.mode == "recompute"]
        return Solver(dataclasses.replace(self._landscape, options=whole))

    def peak_of(self, chosen: list[Option]) -> int:
        return int(self._landscape.live_with(chosen).max())

    def cheapest(self, target: int) -> list[Option]:
        """For a target that cannot be reached, return the cheapest choice that comes as near as any."""
        return [] if self.peak_of([]) <= target else self._solve(max(target, self.least_peak))

    def _solve(self, target: int | None) -> list[Option]:
        """With no target, minimise the peak itself. The last variable is the peak's excess over the target."""
        options, live, chosen = self._landscape.options, self._landscape.live, []
        count = len(options)
        for _ in range(_MOST_ROUNDS if options else 0):
            gains = [[_freed_at(each, moment) / self._unit for each in options] + [1] for moment in self._moments]
            constraints = [
                LinearConstraint(gains, lb=(live[self._moments] - (target or 0)) / self._unit),
                LinearConstraint(np.column_stack([self._paths, np.zeros(len(self._paths))]), ub=1),
            ]
            costs = np.append(1000 * self._costs * (target is not None), 1 if target is None else 1000)
            found = milp(
                costs,
                constraints=constraints,
                integrality=[1] * count + [0],
                bounds=Bounds(0, [1] * count + [np.inf]),
                options={"time_limit": _SECONDS, "mip_rel_gap": _GAP},
            )
            if found.x is None:
                break
            chosen = [each for each, taken in zip(options, found.x[:count], strict=True) if taken > 0.5]
            levels = self._landscape.live_with(chosen)
            if levels.max() <= max(target or 0, levels[self._moments].max()):
                break
            self._moments.append(int(levels.argmax()))
        return chosen


def _freed_at(option: Option, moment: int) -> int:
    start, end, size = option.freed
    return int(size[(start <= moment) & (moment < end)].sum())
