"""Attention that plain operators compute gets advice, and any other softmax gets none."""

import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import line_with
from torch import nn

pytestmark = [
    pytest.mark.usefixtures("unhurried_looks", "quick_collections", "one_thread"),
    pytest.mark.parametrize("device", ["cpu"]),
]

LENGTH, WIDTH, HEADS = 1024, 64, 4
training_and_not = pytest.mark.parametrize("trains", [True, False], ids=["training", "inference"])


def run_steps(layer_of, trains=True):
    model = nn.Sequential(layer_of(), layer_of())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for _ in range(3):
        with torch.set_grad_enabled(trains):
            loss = model(torch.randn(1, LENGTH, WIDTH)).mean()
        if trains:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


class Stock(nn.Module):
    def __init__(self, keys=LENGTH, dropout=0.0, need_weights=True, reads_weights=False):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, dropout, batch_first=True)
        self.keys, self.need_weights, self.reads_weights = keys, need_weights, reads_weights

    def forward(self, x):
        memory = x[:, : self.keys]
        mixed, weights = self.attention(x, memory, memory, need_weights=self.need_weights)
        return mixed + weights.square().mean() if self.reads_weights else mixed


@training_and_not
@pytest.mark.parametrize(("keys", "dropout"), [(LENGTH, 0.0), (768, 0.0), (LENGTH, 0.1)])
def test_multihead_attention_that_returns_its_weights(follow, keys, dropout, trains):
    def job(dropout=dropout, need_weights=True):
        run_steps(lambda: Stock(keys, dropout, need_weights), trains)

    advice = follow("fused_attention", job, dropout=0.0, need_weights=False)
    assert line_with("self.attention(", Stock.forward) in advice.explanation
    assert "need_weights=False" in advice.fix
    assert ("dropout" in advice.fix) == ("changes what the model learns" in advice.cost) == bool(dropout)


class Mixing(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), mix

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.mix(q, k, v).transpose(1, 2).flatten(2)


def in_one_line(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def causal(q, k, v):
    is_hidden = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu_(1)
    scores = q @ k.mT * 0.25
    scores = scores.masked_fill(is_hidden, -torch.inf)
    weights = F.softmax(scores, dim=-1)
    return weights @ v


def by_einsum(q, k, v):
    weights = torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1)
    return torch.einsum("bhij,bhjd->bhid", weights, v)


@training_and_not
@pytest.mark.parametrize("mix", [in_one_line, causal, by_einsum])
def test_attention_that_is_written_by_hand(follow, mix, trains):
    def job(mix=mix):
        run_steps(lambda: Mixing(mix), trains)

    fused = functools.partial(F.scaled_dot_product_attention, is_causal=mix is causal)
    advice = follow("fused_attention", job, mix=fused)
    assert line_with("softmax(", mix) in advice.explanation
    assert "F.scaled_dot_product_attention" in advice.fix


def test_attention_with_one_head_and_no_batch(follow):
    def of_matrices(q, k, v):
        return (torch.softmax(q[0, 0] @ k[0, 0].T, -1) @ v[0, 0]).expand_as(q)

    def fused(q, k, v):
        return F.scaled_dot_product_attention(q[:, :1], k[:, :1], v[:, :1]).expand_as(q)

    follow("fused_attention", lambda mix=of_matrices: run_steps(lambda: Mixing(mix)), mix=fused)


class Classes(nn.Module):
    """There are as many classes as positions, so the probabilities are square."""

    def __init__(self):
        super().__init__()
        self.head, self.embedding = nn.Linear(WIDTH, LENGTH, bias=False), nn.Embedding(LENGTH, WIDTH)

    def forward(self, x):
        return self.head(x).softmax(-1) @ self.embedding.weight


class Router(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.gate, self.experts = nn.Parameter(torch.randn(WIDTH, experts)), nn.Parameter(torch.randn(experts, WIDTH))

    def forward(self, x):
        return (x @ self.gate).softmax(-1) @ self.experts


def contrastive(q, k, v):
    return v + (q @ k.mT).softmax(-1).diagonal(dim1=-2, dim2=-1).log().mean()


def capped(q, k, v):
    return (q @ k.mT).tanh().softmax(-1) @ v


def rectified_in_place(q, k, v):
    return (q @ k.mT).relu_().softmax(-1) @ v


def with_a_loss_on_the_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    mixed = weights @ v
    return mixed + weights.square().mean()


OTHERS = {
    "classes": Classes,
    "router": lambda: Router(512),
    "square_router": lambda: Router(LENGTH),
    "contrastive": lambda: Mixing(contrastive),
    "capped": lambda: Mixing(capped),
    "rectified_in_place": lambda: Mixing(rectified_in_place),
    "over_the_queries": lambda: Mixing(lambda q, k, v: (q @ k.mT).softmax(-2) @ v),
    "pruned_in_place": lambda: Mixing(lambda q, k, v: (q @ k.mT).softmax(-1).data.clamp_(min=0.01) @ v),
}
SHOWN_BY_BACKWARD = {
    "loss_on_weights": lambda: Mixing(with_a_loss_on_the_weights),
    "loss_on_returned_weights": lambda: Stock(reads_weights=True),
}


@pytest.mark.parametrize(
    ("name", "trains"), [*((name, True) for name in OTHERS | SHOWN_BY_BACKWARD), *((name, False) for name in OTHERS)]
)
def test_a_softmax_that_no_fused_kernel_replaces_gets_no_advice(run, name, trains):
    report, _ = run(run_steps, (OTHERS | SHOWN_BY_BACKWARD)[name], trains)
    assert "fused_attention" not in [each.code for each in report.advice]
