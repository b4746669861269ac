"""How a reader tells its caller how far it has got."""

from collections.abc import Callable

Progress = Callable[[float], None]
"""Called now and then with the share that is done."""


def silent(share: float) -> None:
    pass


def part_of(progress: Progress, index: int, parts: int) -> Progress:
    return lambda share: progress((index + share) / parts)
