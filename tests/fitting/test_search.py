"""How the search spends its trials on a GPU. The job is a stored recording, with planted answers for each plan."""

import dataclasses

import pytest
from helpers import FIXTURES

import inductor_mem
from inductor_mem.analysis.advice.blocks import Blocks
from inductor_mem.analysis.selection import Selection
from inductor_mem.analysis.views import Viewer
from inductor_mem.fitting import search
from inductor_mem.recording.reader import read_recording

JOB = FIXTURES / "gpu.imem"  # a compiled model, trained with AdamW


def searched(highest_ratio_that_helps):
    """Without a ratio that helps, the job wastes too much for its budget. Return the trials and the outcome."""
    process = inductor_mem.analyze(JOB).processes[0]
    (view,) = Viewer(Selection(device="cuda:0")).views_of(read_recording(next(JOB.glob("rank-*"))))
    recorded, trials = process.devices[0], []
    budget = int(recorded.peak_bytes * 1.003)

    def run_trial(plan, limit):
        trials.append((plan.activation_memory_budget, limit is not None))
        ratio = plan.activation_memory_budget
        peak = recorded.peak_bytes // (2 if ratio is not None and ratio <= highest_ratio_that_helps else 1)
        running = dataclasses.replace(recorded.peak, bytes=peak)
        device = dataclasses.replace(recorded, running=running, compiling=None, peak_reserved_bytes=int(peak * 1.05))
        return search.Trial(plan, process, device, Blocks(view), ran_out=False, step_seconds=None, thrashes=False)

    outcome = search.Search(run_trial, [], budget).run()
    assert outcome.best.fits(budget)
    assert len(trials) < search.MOST_TRIALS  # the probe is one more
    return trials, outcome


@pytest.mark.parametrize("ratio", [0.7, 0.2])
def test_a_peak_that_leaves_no_room_for_waste_is_not_tried_again_under_a_limit(ratio):
    trials, outcome = searched(ratio)
    assert (None, True) not in trials
    assert outcome.best.plan.activation_memory_budget == ratio


def test_the_last_trial_takes_a_ratio_that_is_likely_to_fit(monkeypatch):
    monkeypatch.setattr(search, "MOST_TRIALS", 4)
    assert searched(0.2)[0] == [(None, False), (None, False), (0.2, True)]
