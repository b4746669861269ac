"""Has torch.compile use our backend where it would use Inductor."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def in_place_of_inductor() -> Iterator[None]:
    """Within the block, calls of torch.compile and module.compile() that would use Inductor use our backend.

    For libraries that compile for you, and take only torch's own backends. What was compiled keeps its backend.
    """
    import torch

    stock, is_active = torch.compile, True

    @functools.wraps(stock)
    def compile(*args: Any, **kwargs: Any) -> Any:
        default = getattr(torch.compiler, "get_default_backend", lambda: "inductor")()
        if is_active and (kwargs.get("backend") or default) == "inductor":
            kwargs["backend"] = "inductor_mem"
        return stock(*args, **kwargs)

    torch.compile = compile
    try:
        yield
    finally:
        is_active = False  # a library may have kept ours, or wrapped it in turn
        if torch.compile is compile:
            torch.compile = stock
