"""The private settings that a plan makes, as lines for the user's own script. Importing this imports no torch."""

from collections.abc import Iterator

SEPARATE_STATE_LINES = (
    "from torch.optim.optimizer import register_optimizer_step_pre_hook",
    "def make_state_apart(optimizer, *_):  # the allocator keeps each stream's memory apart",
    "    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and not optimizer.state:",
    "        with torch.cuda.stream(torch.cuda.Stream()):",
    "            for group in optimizer.param_groups:",
    "                optimizer._init_group(group, [], [], [], [], [], [])",
    "        torch.cuda.synchronize()",
    "register_optimizer_step_pre_hook(make_state_apart)",
)


def setting_lines(expandable_segments: bool, activation_memory_budget: float | None, recomputes: bool) -> Iterator[str]:
    yield "import torch._dynamo"
    if expandable_segments:
        yield "torch._C._accelerator_setAllocatorSettings('expandable_segments:True')  # before CUDA allocates"
    if activation_memory_budget is not None:
        yield f"torch._functorch.config.activation_memory_budget = {activation_memory_budget}"
    if recomputes:
        yield "torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True"
