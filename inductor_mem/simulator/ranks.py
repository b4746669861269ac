"""Makes this process rank 0 of a larger job, whose other ranks do not exist. It uses torch's fake process group."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from inductor_mem.compat import fake_group, patches
from inductor_mem.recording.simulation import Assumption
from inductor_mem.simulator.machine import MOST_DEVICES
from inductor_mem.tracking.simulated import simulated

_COMMUNICATION = (
    "Only rank 0 ran, and nothing was sent. NCCL's own buffers, which are outside torch's allocator, are not counted."
)


def environment(ranks: int) -> dict[str, str]:
    """What torchrun would set."""
    places = {"RANK": 0, "LOCAL_RANK": 0, "GROUP_RANK": 0, "WORLD_SIZE": ranks}
    places |= {"LOCAL_WORLD_SIZE": min(ranks, MOST_DEVICES), "MASTER_PORT": 29500}
    return {**{name: str(value) for name, value in places.items()}, "MASTER_ADDR": "localhost"}


@contextlib.contextmanager
def faking_process_groups(ranks: int | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(patches.RENDEZVOUS.applied(functools.partial(_meet_nobody, ranks or 1)))
        stack.enter_context(patches.NEW_PROCESS_GROUP.applied(_new_fake_group))
        stack.enter_context(patches.DDP_PARAMETER_CHECK.applied(lambda *args, **kwargs: None))
        stack.enter_context(fake_group.all_reduce_with_a_result())
        if ranks is not None:
            stack.enter_context(patches.START_PROCESSES.applied(_run_rank_0))
        yield


def _meet_nobody(
    ranks: int, stock: Callable[..., Any], url: str, rank: int = -1, world_size: int = -1, **kwargs: Any
) -> Iterator[tuple[Any, int, int]]:
    yield fake_group.backend().FakeStore(), 0, world_size if world_size > 0 else ranks


def _new_fake_group(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(stock).bind(*args, **kwargs)
    fake_group.backend()
    call.arguments.update(backend="fake", backend_options=None, device_id=None)
    simulated.assume(Assumption("communication", _COMMUNICATION))
    return stock(*call.args, **call.kwargs)


def _run_rank_0(stock: Callable[..., Any], fn: Callable[..., Any], args: Any = (), *rest: Any, **kwargs: Any) -> None:
    fn(0, *args)
