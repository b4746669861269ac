"""Trains a classifier whose memory grows in every step. docs/guides/memory-grows.md finds out why."""

import torch
from torch import nn
from torch.nn import functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 4096)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
history = []


def train_step() -> None:
    features, labels = torch.randn(256, 64, device=device), torch.randint(4096, (256,), device=device)
    scores = model(features)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    history.append({"loss": loss.item(), "sample": scores[0, :5].detach()})


for _ in range(30):
    train_step()
