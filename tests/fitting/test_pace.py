"""A plan cannot make a step shorter than the host takes to launch it."""

import pytest
import torch

import inductor_mem
from inductor_mem.analysis.advice.blocks import Blocks
from inductor_mem.analysis.selection import Selection
from inductor_mem.analysis.views import Viewer
from inductor_mem.fitting.pace import host_cost_of, slowdown_of
from inductor_mem.recording.reader import read_recording


class Chain(torch.nn.Linear):
    def forward(self, x, length):
        x = super().forward(x)
        for _ in range(length):
            x = x.sin()
        return x.sum()


def test_the_hosts_cost_grows_with_the_operators_of_a_pass_and_not_with_their_size_or_the_passes(
    tmp_path, host_tracked
):
    def cost(length, rows=8, passes=4):
        with inductor_mem.record(path := tmp_path / f"{length}-{rows}-{passes}"):
            model = Chain(4, 4)
            for _ in range(passes):
                model(torch.ones(rows, 4), length).backward()
        (view,) = Viewer(Selection(device="cpu")).views_of(read_recording(next(path.glob("rank-*"))))
        return host_cost_of(Blocks(view))

    assert cost(100) == cost(100, rows=800) == cost(100, passes=7) == pytest.approx(cost(200) / 2, rel=0.05)
    assert cost(100, passes=1) == 0


@pytest.mark.parametrize(("hosts", "expected"), [((0, 0), 0.5), ((1e4, 1e4), 1), ((1e4, 2e4), 2), ((0, 1e4), 100)])
def test_the_slower_of_host_and_gpu_sets_the_pace(hosts, expected):
    assert slowdown_of(-0.5, 100, *hosts) == pytest.approx(expected, rel=1e-3)
