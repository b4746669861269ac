"""Serves a model whose CUDA graphs do not run. docs/guides/cuda-graphs.md finds both causes."""

import random

import torch
from torch import nn


class Scorer(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.embed = nn.Embedding(1024, width)
        self.scale = torch.linspace(0.5, 1.5, width)
        self.score = nn.Linear(width, 64)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens) * self.scale.to(tokens.device)
        return self.score(x)


model = torch.compile(Scorer().cuda(), mode="reduce-overhead", dynamic=True)


@torch.no_grad()
def serve(tokens: torch.Tensor) -> torch.Tensor:
    length = len(tokens)
    return model(tokens)[:length].clone()


random.seed(0)
for length in random.sample(range(10, 64), 24):
    serve(torch.randint(1024, (length,), device="cuda"))
