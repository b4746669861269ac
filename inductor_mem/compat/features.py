"""What this torch has, among the things that differ between the supported releases."""

import torch
from torch._inductor import config, cudagraph_utils

from inductor_mem._problems import warn
from inductor_mem._version import NEWEST_TESTED_TORCH
from inductor_mem.compat import runtime


def warn_if_untested() -> None:
    if runtime.torch_version() > NEWEST_TESTED_TORCH:
        newest = ".".join(map(str, NEWEST_TESTED_TORCH))
        warn(
            f"torch {torch.__version__} is newer than {newest}, the newest that this release was tested with. "
            "What no longer fits is left out, with a warning; `inductor-mem doctor` checks."
        )


def optional() -> dict[str, bool]:
    return {
        "graph partitions": hasattr(config, "graph_partition"),
        "CUDA graph policies": hasattr(config, "cudagraph_policy"),
        "a bypass check of its own": hasattr(cudagraph_utils, "check_caching_allocator_for_cudagraphs"),
        "scopes inherited by backward from any thread": hasattr(torch._C, "_remove_obj_from_tls"),
    }
