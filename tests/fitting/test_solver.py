"""The solver against a search of every choice."""

import itertools
import random

import numpy as np
import pytest

from inductor_mem.analysis.extents import Extents
from inductor_mem.fitting.facts import ModuleFacts
from inductor_mem.fitting.options import Landscape, Option
from inductor_mem.fitting.solver import Solver

NAMES = [f"layers.{number}{part}" for number in (1, 10, 2) for part in ("", ".attention", ".mlp")]


def is_nested(chosen):
    return any(a.module.name.startswith(f"{b.module.name}.") for a, b in itertools.permutations(chosen, 2))


@pytest.mark.parametrize("seed", range(8))
def test_the_choice_is_the_cheapest_and_the_least_peak_is_the_least(seed):
    draw = random.Random(seed)
    options = []
    for name in NAMES:
        freed = Extents(*(np.array([draw.randrange(*each)]) for each in ((0, 8), (12, 20), (10**7, 10**8))))
        options.append(
            Option(ModuleFacts("Net", name, 0, 0, 0, 0, 0, 0, False, None), "recompute", freed, draw.random() / 10)
        )
    landscape = Landscape(np.array([10**9 - abs(at - 10) * draw.randrange(5 * 10**7) for at in range(20)]), options, [])
    choices = (each for size in range(7) for each in itertools.combinations(options, size) if not is_nested(each))
    outcomes = [(landscape.live_with(each).max(), sum(option.cost for option in each)) for each in choices]
    solver, least = Solver(landscape), min(outcomes)[0]
    assert solver.least_peak == pytest.approx(least, rel=0.005)
    target = (solver.least_peak + 10**9) // 2
    chosen = solver.cheapest(target)
    assert not is_nested(chosen)
    assert solver.peak_of(chosen) <= target
    cheapest = min(cost for peak, cost in outcomes if peak <= target)
    assert sum(each.cost for each in chosen) == pytest.approx(cheapest, rel=0.01)
