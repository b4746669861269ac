"""What this torch has, among the things that differ between the supported releases."""

import torch
from torch._inductor import config, cudagraph_utils


def optional() -> dict[str, bool]:
    return {
        "graph partitions": hasattr(config, "graph_partition"),
        "CUDA graph policies": hasattr(config, "cudagraph_policy"),
        "a bypass check of its own": hasattr(cudagraph_utils, "check_caching_allocator_for_cudagraphs"),
        "scopes inherited by backward from any thread": hasattr(torch._C, "_remove_obj_from_tls"),
    }
