"""The private settings that a plan makes, as lines for the user's own script. Importing this imports no torch."""

from collections.abc import Iterator


def setting_lines(expandable_segments: bool, activation_memory_budget: float | None, recomputes: bool) -> Iterator[str]:
    yield "import torch._dynamo"
    if expandable_segments:
        yield "torch._C._accelerator_setAllocatorSettings('expandable_segments:True')  # before CUDA allocates"
    if activation_memory_budget is not None:
        yield f"torch._functorch.config.activation_memory_budget = {activation_memory_budget}"
    if recomputes:
        yield "torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True"
