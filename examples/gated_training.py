"""A training job with a memory budget. docs/guides/pull-request-gate.md checks changes to it without a GPU."""

import torch
from torch import nn
from torch.nn import functional as F


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int = 32768, width: int = 1024) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.mix = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.mix(self.embed(tokens)))
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


model = LanguageModel().to("cuda", torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(1000):
    loss = model(torch.randint(32768, (16, 2048), device="cuda"))
    if loss.isnan():
        raise RuntimeError("the loss has diverged")
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
