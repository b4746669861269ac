"""Growth in a data loader's workers and in their batches, from planted samples, in reports, checks and diffs."""

import json
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import inductor_mem
from inductor_mem.analysis.checks.leak_budget import leaks_within
from inductor_mem.analysis.checks.requirements import Outcome
from inductor_mem.analysis.replayed import GraphPools
from inductor_mem.analysis.selection import Selection
from inductor_mem.analysis.summary import ProcessReport, summarize_device
from inductor_mem.analysis.views import Viewer
from inductor_mem.recording.contents import DeviceLog, Recording
from inductor_mem.recording.labels import Labels
from inductor_mem.recording.schema import CPU_DEVICE, EVENT, UNKNOWN_BYTES, Action, HostPart
from inductor_mem.report.api import Report

MIB = 2**20


class Workers(NamedTuple):
    mib: float | None
    pids: int = 2001
    number: int = 2


class Job:
    """A recording of 100 steps, whose workers are sampled at every few of them."""

    def __init__(
        self,
        workers: Callable[[int], Workers],
        every: int = 5,
        batches: Callable[[int], int] = lambda step: 24 + 6 * (step % 2),
        host: Callable[[int], int] = lambda step: 300,
        device: str = "cpu",
        chosen: str | None = None,
    ) -> None:
        rows = [(Action.SEGMENT_ALLOC, 0, MIB, 4096, 0), (Action.ALLOC, 0, 512, 4096, 0)]
        for step in range(100):
            if step % every == 0:
                mib, pids, number = workers(step)
                rows += [
                    (Action.SAMPLE, HostPart.PINNED, 0, 0, 0),
                    (Action.SAMPLE, HostPart.WORKERS, UNKNOWN_BYTES if mib is None else int(mib * MIB), number, pids),
                    (Action.SAMPLE, HostPart.SHARED, batches(step) * MIB, 0, 0),
                    (Action.SAMPLE, HostPart.PROCESS, 300 * MIB, 0, 0),
                ]
            rows += [(Action.USER_STEP, 0, step + 1, 0, 0), (Action.SAMPLE, CPU_DEVICE, host(step) * MIB, 0, 0)]
            rows += [(Action.SAMPLE, 0, 500 * MIB, 0, 1)] * (device != "cpu")
        events = np.zeros(len(rows), EVENT)
        for name, column in zip(("action", "pool", "size", "address", "stream"), zip(*rows, strict=True), strict=True):
            events[name] = np.array(column, EVENT[name])
        recording = Recording("planted", 0, None, [DeviceLog(device, events, has_marks=True)], Labels([]))
        (self.view,) = Viewer(Selection(chosen, None, None, None, None)).views_of(recording)
        self.device = summarize_device(self.view, None)
        self.report = Report([ProcessReport.of(recording, [self.device])], None)
        self.text = " ".join(str(self.report).split())
        self.growth = {each.memory: each.bytes_per_step for each in self.device.growing_outside}

    def check(self, limit: int = MIB) -> Outcome:
        return leaks_within("planted", self.view, GraphPools(self.view), self.device, limit)


def healthy(step: int) -> Workers:
    return Workers(min(30 + 10 * step, 100))


def caching(step: int) -> Workers:
    return Workers(100 + 6 * step)


def restarting(epoch: int, rate: int = 6) -> Callable[[int], Workers]:
    return lambda step: Workers(100 + rate * (step % epoch), pids=2001 + step // epoch)


LEAKING = {
    "cache": caching,
    "in a file with no pids": lambda step: caching(step)._replace(pids=0),
    "after another loader": lambda step: caching(step) if step else Workers(900, pids=7),
    "beside an evaluation's workers": lambda step: Workers(2000, 5000 + step, 4) if step % 45 == 0 else caching(step),
    "in the first half only": lambda step: caching(step) if step < 50 else Workers(0, 0, 0),
    "two epochs": restarting(50),
    "a restart near the end": restarting(85),
    "with a failed sample": lambda step: Workers(None) if step == 90 else caching(step),
}


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("case", LEAKING)
def test_workers_that_keep_growing_leak(case, device):
    job = Job(LEAKING[case], device=device)
    assert job.growth == {"workers": pytest.approx(6 * MIB, rel=0.01)}
    assert "Leak: 6.0 MiB a step" in job.text
    assert "in the data loader workers" in job.text
    assert (job.check().passed, job.check(7 * MIB).passed) == (False, True)


def test_choosing_a_gpu_leaves_the_workers_out():
    assert [each.memory for each in Job(caching, device="cuda:0", chosen="cuda:0").device.outside] == ["cuda:0"]


def test_the_growth_of_the_workers_and_of_the_host_add_up():
    job = Job(caching, host=lambda step: 300 + 2 * step)
    assert "grows by 8.0 MiB a step" in job.check(7 * MIB).summary


HEALTHY = {
    "warm-up": healthy,
    "caught in the middle of a batch": lambda step: Workers(100 + 6 * (step // 20)),
    "copy-on-write that ends": lambda step: Workers(100 + 6 * min(step, 75)),
    "copy-on-write that fades": lambda step: Workers(400 - 300 * math.exp(-step / 40)),
    "persistent, and cleared in each epoch": lambda step: Workers(100 + 6 * (step % 25)),
}


@pytest.mark.parametrize("every", [1, 5, 12])
@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_workers_pass_with_a_bound_of_their_own(case, every):
    job = Job(HEALTHY[case], every)
    assert job.check(0).passed
    assert "in the data loader workers" in job.check(0).summary
    assert "no leak in 100 steps" in job.text


@pytest.mark.parametrize("rate", [0.1, 0.3, 0.6, 1, 2])
def test_growth_is_found_unless_it_is_below_the_bound_that_is_claimed(rate):
    measured = Job(lambda step: Workers(100 + rate * step)).device.outside[-1]
    assert bool(measured.bytes_per_step) == (rate * MIB >= measured.least_visible_bytes)


UNSEARCHED = {
    "two samples": (caching, 99),
    "sizes only at the start": (lambda step: healthy(step) if step < 30 else Workers(None), 1),
    "warm only once they are idle": (lambda step: Workers(100 + 6 * min(step, 64), number=18), 1),
    "no sizes": (lambda step: Workers(None), 5),
    "many workers that still warm up": (lambda step: caching(step)._replace(number=32), 5),
    "those beside an evaluation's": (lambda step: Workers(90, 1 if step % 20 else 50 + step, 32), 5),
    "three epochs with evaluations": (
        lambda step: Workers(90, 9000 + step, 32) if step % 34 == 33 else restarting(34)(step)._replace(number=32),
        1,
    ),
    "those in three epochs": (lambda step: restarting(34)(step)._replace(number=32), 1),
}


@pytest.mark.parametrize("case", UNSEARCHED)
def test_workers_that_were_not_searched_are_no_pass(case):
    job = Job(*UNSEARCHED[case])
    assert (job.growth, job.check().passed) == ({}, False)
    assert "Cannot tell: The data loader workers have too few samples" in job.text
    assert "no leak" not in job.text


@pytest.mark.parametrize(("epoch", "every"), [(10, 11), (6, 1)])
def test_workers_that_restart_many_times_before_they_are_warm_hold_nothing_for_long(epoch, every):
    outcome = Job(restarting(epoch), every).check()
    assert outcome.passed
    assert outcome.summary.endswith("keep restarting, which frees all that they hold")


def test_growth_within_an_epoch_is_said_to_end_with_it():
    assert "in the data loader workers, until they restart." in Job(restarting(25), 1).text
    assert "until they restart" not in Job(caching).text


def test_a_loader_that_had_finished_before_the_loop_leaves_no_doubt():
    assert Job(caching, every=100).check().passed


def test_growth_in_too_few_samples_is_no_pass():
    job = Job(caching, every=45)
    assert not job.check().passed
    assert "Cannot tell: The data loader workers grew by 270.0 MiB in 45 steps" in job.text


def test_growth_in_a_few_samples_with_one_pause_is_no_pass():
    assert not Job(lambda step: Workers(100 + 6 * (min(step, 60) + max(step - 75, 0))), every=15).check().passed
    assert not Job(HEALTHY["copy-on-write that ends"], every=19).check().passed  # which so few cannot tell from that


@pytest.mark.parametrize(("jumps", "passes"), [((50, 99), False), ((45, 80), False), ((70,), True), ((30, 40), True)])
def test_workers_that_grow_in_each_evaluation_are_no_pass(jumps, passes):
    assert Job(lambda step: Workers(100 + 160 * sum(step >= each for each in jumps)), every=1).check().passed == passes


def keeping_batches() -> Job:
    return Job(healthy, batches=lambda step: 24 + 6 * step, host=lambda step: 300 + 6 * step)


def test_growth_of_the_host_is_put_down_to_batches_only_if_they_grew_with_it():
    kept, other = keeping_batches(), Job(healthy, host=lambda step: 300 + 6 * step)
    assert kept.growth == other.growth == {"host": 6 * MIB}
    assert ("Look for code that keeps a batch" in kept.text, "Python objects" in kept.text) == (True, False)
    assert ("Look for code that keeps a batch" in other.text, "Python objects" in other.text) == (False, True)


def test_a_diff_gives_what_changed_on_the_host_and_a_new_leak():
    clean = Job(healthy).report
    diff = inductor_mem.diff(clean, Job(caching).report)
    assert "On the host: data loader workers 100.0 MiB -> 670.0 MiB (+570.0 MiB)\n" in str(diff)
    assert "Leak: none found -> 6.0 MiB a step" in str(diff)
    (device,) = json.loads(json.dumps(diff.to_dict()))["devices"]
    assert (device["before_leak_bytes"], device["after_leak_bytes"]) == (0, 6 * MIB)
    assert [device[f"{side}_host_account"]["worker_bytes"] for side in ("before", "after")] == [100 * MIB, 670 * MIB]

    fixed = str(inductor_mem.diff(keeping_batches().report, clean))
    assert "batches in shared memory 594.0 MiB -> 30.0 MiB" in fixed
    assert "Leak: 6.0 MiB a step -> none found" in fixed


def test_a_diff_is_silent_on_noise_and_claims_no_fix_that_it_has_not_seen():
    assert len(str(inductor_mem.diff(Job(healthy).report, Job(lambda step: Workers(120)).report)).splitlines()) == 1
    for unsure in (Job(caching, every=45), Job(caching, every=99)):
        assert "6.0 MiB a step -> cannot tell" in str(inductor_mem.diff(Job(caching).report, unsure.report))
