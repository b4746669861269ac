"""Trains a language model that does not fit a 24 GB card. docs/guides/out-of-memory.md makes it fit."""

import torch
from torch import nn
from torch.nn import functional as F


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int = 8192, width: int = 1024, depth: int = 16) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 16, 4 * width, activation="gelu", batch_first=True) for _ in range(depth)
        )
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


model = LanguageModel().cuda()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(1000):
    tokens = torch.randint(8192, (32, 1024), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
