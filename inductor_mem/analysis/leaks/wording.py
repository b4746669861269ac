"""The sentences about leaks, which `check`, the terminal and the page share."""

from inductor_mem._sizes import format_size
from inductor_mem.analysis.leaks.causes import Leak
from inductor_mem.analysis.leaks.outside import HOST, WORKERS, Outside
from inductor_mem.analysis.timeline.owners import describe_owner


def leak_line(leak: Leak) -> str:
    what = " ".join(filter(None, (leak.label.op, leak.label.shape_text())))
    owner = describe_owner(leak.label) + (f" ({what})" if what else "")
    if leak.parts:
        owner = f"{len(leak.parts)} owners, the largest being {owner}"
    held = format_size(leak.held_bytes)
    extent = f"up to {held} before it is cleared" if leak.is_cleared else f"{held} by the last step"
    views = f"views of {format_size(leak.view_bytes)} in " if leak.view_bytes else ""
    keeper = f", kept by {views}{leak.kept_by}" if leak.kept_by else ""
    return f"{format_size(leak.bytes_per_step)} a step, {extent}: {owner}{keeper}"


def suspect_line(leak: Leak) -> str:
    return f"{leak_line(leak)}. In a loop of {leak.loop.describe()}, {leak.doubt}"


def outside_line(growth: Outside) -> str:
    size = (
        f"{format_size(growth.bytes_per_step or 0)} a step, {format_size(growth.grown_bytes)} in {growth.steps} steps"
    )
    if growth.memory == WORKERS:
        until = ", until they restart" if growth.ends_with_workers else ""
        return (
            f"{size}: in the data loader workers{until}. Look for a cache or a list that the data set fills, and for a "
            "large list or dict of Python objects, which each worker copies as it reads them."
        )
    if growth.is_shared_memory:
        return (
            f"{size}: on the host, mostly in batches that a data loader's workers put into shared memory. Look for "
            "code that keeps a batch, or a view of one."
        )
    if growth.memory == HOST:
        return (
            f"{size}: on the host, outside the tracked allocators. Look for Python objects, arrays, batches from a "
            "data loader's workers, and autograd graphs that are kept, as by total += loss without .item()."
        )
    return (
        f"{size}: on {growth.memory}, outside torch's allocator. Look for new CUDA graphs, and for libraries with "
        "memory of their own."
    )


def unsampled_line(growth: Outside) -> str:
    """Say why the samples cannot tell."""
    if growth.is_whole_device and growth.grown_bytes:
        return (
            f"The use of {growth.memory} outside torch's allocator grew by {format_size(growth.grown_bytes)} in "
            f"{growth.steps} steps. Only the whole device was sampled, so that may be this process or another."
        )
    if growth.memory == WORKERS and not growth.grown_bytes:
        return (
            f"The data loader workers have too few samples after their warm-up, in a loop of {growth.loop.describe()}. "
            "Record an epoch of at least 10 steps for each worker."
        )
    if growth.memory == WORKERS:
        return (
            f"The data loader workers grew by {format_size(growth.grown_bytes)} in {growth.steps} steps, but have too "
            "few samples to rule out a warm-up. Record more steps."
        )
    place = "on the host" if growth.memory == HOST else f"on {growth.memory}"
    return (
        f"Memory {place} outside torch's allocators has too few samples, apart from compiling and capturing, in a "
        f"loop of {growth.loop.describe()}. Record more steps."
    )
