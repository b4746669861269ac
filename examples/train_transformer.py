"""Trains a small transformer, on the GPU if there is one, with a mistake that wastes memory. The report finds it:

inductor-mem run examples/train_transformer.py
inductor-mem report run.imem
"""

import argparse

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.activation = nn.GELU()
        self.down = nn.Linear(hidden, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        hidden = self.activation(self.up(self.mlp_norm(x)))
        return x + self.down(hidden)


class Transformer(nn.Module):
    def __init__(self, hidden_sizes: list[int], vocabulary: int = 512, width: int = 128, heads: int = 4) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, heads, hidden) for hidden in hidden_sizes)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


def validate(model: nn.Module, batches: torch.Tensor) -> float:
    total = 0.0
    for tokens in batches:
        total += model(tokens[:, :-1], tokens[:, 1:])
    return (total / len(batches)).item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small transformer for a few steps.")
    parser.add_argument("--hidden", type=int, nargs="+", default=[512, 4096, 512], help="each block's MLP width")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Transformer(arguments.hidden).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    compiled = torch.compile(model)
    for step in range(arguments.steps):
        tokens = torch.randint(512, (16, 129), device=device)
        loss = compiled(tokens[:, :-1], tokens[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")
    print(f"validation: loss {validate(compiled, torch.randint(512, (8, 16, 129), device=device)):.3f}")


if __name__ == "__main__":
    main()
