"""Functions that keep, split or lose their CUDA graphs. A comment marks the line to blame."""

import torch
from torch import nn


@torch.library.custom_op("cases::unsafe", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def unsafe(x: torch.Tensor) -> torch.Tensor:
    return x + x.sum().item()


unsafe.register_fake(torch.empty_like)


@torch.library.custom_op("cases::bump_both", mutates_args=("a", "b"))
def bump_both(a: torch.Tensor, b: torch.Tensor) -> None:
    a.add_(1)
    b.add_(2)


def plain(x):
    return x.sin() @ x


def assigns_by_mask(x):
    y = x.sin()
    y[y > 0.5] = 0.0
    return y @ x


def scales(x, factor):
    return (x * factor) @ x


def mutates(x):
    y = x @ x
    x.add_(1)  # blame
    return y


def branches(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))  # blame


def loops(x):
    start = torch.zeros((), device=x.device)
    return torch.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, x.sin()), (start, x))[1]  # blame


def hops(x):
    y = x.sin()
    y = (y.cpu() + 1).cuda()  # blame
    return y.cos()


def calls_unsafe(x):
    y = x.sin()
    y = unsafe(y)  # blame
    return y.cos()


def only_unsafe(x):
    return unsafe(x)  # blame


def selects_by_mask(x):
    y = x.sin()
    chosen = y[y > 0]  # blame
    return chosen.cos().sum()


def overwrites_two(x, first, second):
    y = x.sin()
    bump_both(first, second)  # blame
    return y + first + second


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        weight = self.weight.to(x.device)  # blame
        return x @ weight


class LeftOnHost(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8).cuda()
        self.gate = Gate()

    def forward(self, x):
        return self.gate(self.first(x).relu())


@torch.library.custom_op("cases::odd", mutates_args=())
def odd(x: torch.Tensor) -> torch.Tensor:
    """Its kernels, erfc forward and lgamma backward, are found nowhere else."""
    return x.erfc()


@torch.library.custom_op("cases::odd_gradient", mutates_args=())
def odd_gradient(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.lgamma()


odd.register_fake(torch.empty_like)
odd_gradient.register_fake(torch.empty_like)
odd.register_autograd(lambda _, gradient: odd_gradient(gradient))


class Block(nn.Module):
    def __init__(self, is_odd):
        super().__init__()
        self.up, self.activation, self.down = nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)
        self.is_odd = is_odd

    def forward(self, x):
        hidden = self.activation(self.up(x))
        if self.is_odd:
            hidden = odd(hidden)  # blame
        return self.down(hidden)


class Stack(nn.Module):
    def __init__(self, odd_block=None):
        super().__init__()
        self.blocks = nn.ModuleList(Block(number == odd_block) for number in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


class Encoder(nn.Module):
    def __init__(self, width=256, hidden=8192):
        super().__init__()
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, tokens):
        return self.down(self.up(tokens).relu())


def adds_a_fused_mean(x):
    y = x @ x
    mean = y.mean()
    x.add_(mean)  # blame
    return y


def copies_a_fused_sine(x):
    y = x @ x
    sine = y.sin()
    x.copy_(sine)  # blame
    return y
