"""The doctor's child process. It tries each feature, and prints each fact as a line of JSON as soon as it has it."""

import importlib
import json
import warnings
from collections.abc import Callable
from typing import Any

PREFIX = "inductor_mem fact "


def _tell(name: str, find: Callable[[], Any]) -> Any:
    try:
        fact = {"name": name, "value": find()}
    except Exception as error:
        fact = {"name": name, "error": str(error) or type(error).__name__}
    print(f"\n{PREFIX}{json.dumps(fact)}", flush=True)
    return fact.get("value")


def _features() -> dict[str, bool]:
    importlib.import_module("inductor_mem.backend.compiler")  # raises if a private name that we need has gone
    from inductor_mem.compat import features

    return features.optional()


def _graphs_obstacle() -> list[str]:
    import torch

    from inductor_mem.cudagraphs import allocator_check

    cause = allocator_check.obstacle(torch.device("cuda", torch.cuda.current_device()))
    return [] if cause is None else [cause.headline(), cause.fix]


def _node_ids() -> str | None:
    from inductor_mem.annotations import ids

    return None if (source := ids.source()) is None else "the driver" if source.is_free else "CUPTI"


def main() -> None:
    warnings.simplefilter("ignore")
    if not _tell("torch", lambda: str(importlib.import_module("torch").__version__)):
        return
    import torch

    from inductor_mem.compat import runtime
    from inductor_mem.native import build, compiler, toolchain

    _tell("gpu_build", runtime.is_gpu_build)
    _tell("features", _features)
    if _tell("compiler", lambda: toolchain.find_toolchain().compiler_version.partition("\n")[0]):
        _tell("library", lambda: build.load(library := build.build()) and str(library))
    if _tell("gpu", lambda: torch.cuda.get_device_name() if torch.cuda.is_available() else None):
        _tell("backend", torch.cuda.get_allocator_backend)
        _tell(
            "cuda_headers", lambda: runtime.is_nvidia_build() and bool(compiler.find_cuda_includes(torch.version.cuda))
        )
        _tell("obstacle", _graphs_obstacle)
        _tell("node_ids", _node_ids)
        if torch.cuda.get_allocator_backend() == "native":
            _tell("settings", lambda: runtime.cuda_snapshot()["allocator_settings"])


if __name__ == "__main__":
    main()
