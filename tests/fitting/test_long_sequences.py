"""What the two techniques for long sequences promise, against the peaks of a recorded job."""

import dataclasses

import pytest
import torch
from test_offload_inputs import PAGE, LateLink
from test_probe import probed
from torch import nn

import inductor_mem
from inductor_mem.analysis.advice.blocks import Blocks
from inductor_mem.analysis.selection import Selection
from inductor_mem.analysis.views import Viewer
from inductor_mem.fitting.landscape import Choice, Landscape
from inductor_mem.fitting.mechanisms import offloading
from inductor_mem.fitting.plan import Plan
from inductor_mem.fitting.survey import Survey, cost_of_a_step
from inductor_mem.fitting.techniques import offload_inputs, techniques
from inductor_mem.recording.reader import read_recording

pytestmark = pytest.mark.usefixtures("tagging", "quick_collections")

ROWS, WIDTH, DEPTH = 16384, 4, 5
INPUT = ROWS * WIDTH * 4
KEYS = ("recompute", "split_rows", "offload_inputs")


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 8 * WIDTH), nn.GELU(), nn.Dropout(dropout), nn.Linear(8 * WIDTH, WIDTH)
        )

    def forward(self, x):
        return x + self.mlp(x.sin().flip(0))


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.blocks = nn.Linear(1, WIDTH), nn.Sequential(*(Block(dropout) for _ in range(DEPTH)))

    def forward(self, x):
        return self.blocks(self.first(x)).mean()


@pytest.fixture
def survey_of(tmp_path, monkeypatch):
    """The host stands in for a GPU. Its pages are NumPy's, so that they are not recorded."""
    monkeypatch.setattr(offload_inputs, "LEAST_BYTES", PAGE)
    monkeypatch.setattr(offload_inputs, "PAGE_BYTES", INPUT)
    link = LateLink()
    link.new_page = lambda: torch.frombuffer(bytearray(INPUT), dtype=torch.uint8)
    monkeypatch.setattr(offloading, "host_of", lambda device, host=offloading.Host(link): host)  # noqa: B008

    def survey(facts, uses=frozenset(), dropout=0.0):
        model, path = Net(dropout), tmp_path / f"{len(list(tmp_path.iterdir()))}.imem"
        (tmp_path / "plan.toml").write_text(Plan.of(uses, facts).as_toml())
        inductor_mem.apply_plan(model, tmp_path / "plan.toml")
        with inductor_mem.record(path):
            for _ in range(2):
                model(torch.ones(ROWS, 1)).backward()
        (view,) = Viewer(Selection(device="cpu")).views_of(read_recording(next(path.glob("rank-*"))))
        blocks = Blocks(view)
        return Survey(blocks, facts, cost_of_a_step(blocks, facts), True, frozenset(uses), host_budget=1 << 30)

    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=False):
        yield survey


def facts_of(model):
    return list(probed(model, torch.ones(ROWS, 1)).values())


def landscape_of(survey):
    return Landscape(survey, [techniques()[key] for key in KEYS], Choice(), is_exact=False)


def chosen(landscape, *keys):
    def is_wanted(proposal):
        key, name = proposal.use.key, proposal.use.name
        return (
            key in keys
            and name.count(".") == 1 + (key == "split_rows")
            and (key != "split_rows" or bool(proposal.needs) == ("recompute" in keys))
        )

    return list(filter(is_wanted, landscape._proposals))


def test_estimates_are_near_the_peaks_from_a_plain_or_a_lean_recording(survey_of):
    facts = facts_of(Net())
    plain = landscape_of(survey_of(facts))
    lean = {use for key in ("recompute", "offload_inputs") for use in techniques()[key].leanest(facts, True, 1 << 30)}
    peaks = []
    for keys in (["split_rows"], KEYS[:1], KEYS[:2], KEYS):
        proposals = chosen(plain, *keys)
        assert len(proposals) == DEPTH * len(keys)
        peaks.append(peak := survey_of(facts, {each.use for each in proposals}).peak_bytes)
        for landscape in (plain, landscape_of(survey_of(facts, lean)))[: 1 + ("recompute" in keys)]:
            assert landscape.solver.peak_of(chosen(landscape, *keys)) == pytest.approx(peak, abs=2.5 * INPUT)
    assert peaks[3] + 2 * INPUT < peaks[2] < peaks[1] / 2
    assert sum(each.host_bytes for each in proposals) == DEPTH * INPUT


def test_the_leanest_uses_keep_to_the_host_budget_and_split_the_outermost_module(survey_of):
    facts = facts_of(Net())

    def names(key, is_gpu=True):
        return [each.name for each in techniques()[key].leanest(facts, is_gpu, 2 * INPUT)]

    assert names("split_rows") == [f"blocks.{n}.mlp" for n in range(DEPTH)]
    assert (names("offload_inputs"), names("offload_inputs", is_gpu=False)) == (["blocks.0", "blocks.1"], [])


def test_a_module_with_dropout_is_left_out_with_the_reason(survey_of):
    landscape = landscape_of(survey_of(facts_of(Net(0.1)), dropout=0.1))
    reasons = {each.module.name: each.sentence for _, each in landscape.left_out}
    assert "cannot run in pieces, since it draws random numbers" in reasons["blocks.0.mlp"]
    assert not chosen(landscape, "split_rows")


def test_only_a_module_that_the_compiler_sees_is_recomputed_in_part(survey_of, monkeypatch):
    monkeypatch.setattr("inductor_mem.fitting.survey.Survey.is_compiled", lambda self, module: True)
    facts = facts_of(Net())
    compiled = frozenset(each.under("compile") for each in facts if each.name in ("blocks.0", "blocks.1"))
    survey = dataclasses.replace(survey_of(facts), applied=compiled)
    names = {each.use.name for each in techniques()["recompute_elementwise"].propose(survey)}
    assert names == {f"blocks.{number}{member}" for number in (0, 1) for member in ("", ".mlp")}


def test_a_compiled_module_is_offered_if_it_has_a_product_even_as_its_last_operator(survey_of, monkeypatch):
    monkeypatch.setattr("inductor_mem.fitting.survey.Survey.is_compiled", lambda self, module: True)

    def nested(self, dropout):
        nn.Module.__init__(self)
        acts = nn.Sequential(nn.GELU(), nn.GELU(), nn.GELU())
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 8 * WIDTH), nn.Sequential(acts, nn.Linear(8 * WIDTH, WIDTH)))

    monkeypatch.setattr(Block, "__init__", nested)
    names = {each.use.name for each in techniques()["recompute"].propose(survey_of(facts_of(Net())))}
    assert ("blocks.0.mlp.1" in names, "blocks.0.mlp.1.0" in names) == (True, False)
