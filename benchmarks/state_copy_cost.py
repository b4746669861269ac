"""Times an optimizer's step with all of its state on the host, against bare copies of that state. It needs a GPU."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from language_jobs import llama

import inductor_mem

_COPIED_BYTES = 1 << 30


def least_seconds(action: Callable[[], object]) -> float:
    found = []
    for _ in range(6):
        torch.cuda.synchronize()
        started = time.perf_counter()
        action()
        torch.cuda.synchronize()
        found.append(time.perf_counter() - started)
    return min(found)


def seconds_for_a_byte(is_both_ways: bool) -> float:
    pinned = torch.empty(2, _COPIED_BYTES, dtype=torch.uint8, pin_memory=True)
    on_device, other_stream = pinned.cuda(), torch.cuda.Stream()

    def copy() -> None:
        on_device[0].copy_(pinned[0], non_blocking=True)
        if is_both_ways:
            with torch.cuda.stream(other_stream):
                pinned[1].copy_(on_device[1], non_blocking=True)

    return least_seconds(copy) / _COPIED_BYTES


def main() -> None:
    model = llama(8).model
    for each in model.parameters():
        each.grad = torch.randn_like(each)
    state_bytes = 2 * sum(each.nbytes for each in model.parameters())
    one_way, both_ways = (seconds_for_a_byte(each) * state_bytes for each in (False, True))
    plain = least_seconds(torch.optim.AdamW(model.parameters(), fused=True).step)
    with tempfile.TemporaryDirectory() as folder:
        (plan := Path(folder, "plan.toml")).write_text(f"version = 2\noptimizer_state_on_host = {2 * state_bytes}\n")
        inductor_mem.apply_plan(model, plan)
    added = least_seconds(torch.optim.AdamW(model.parameters(), fused=True).step) - plain
    print(f"Moving {state_bytes >> 20:,} MiB adds {added * 1000:.1f} ms, which is {added / one_way:.2f}x of one copy.")
    print(f"Bare copies in both directions at once take {both_ways / one_way:.2f}x of one.")


if __name__ == "__main__":
    main()
