"""Writes a pickled and a precompiled model, as users store them, for later releases to load.

Usage: record_stored_model_fixtures.py FOLDER. A precompiled model loads only under the torch and Python that made it.
"""

import platform
import sys
from pathlib import Path

import torch

import inductor_mem


def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    with inductor_mem.tag("stored"):
        return x @ weight @ weight


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False))
    torch.nn.init.eye_(model[0].weight)
    public = (getattr(inductor_mem, name) for name in inductor_mem.__all__)
    model.functions = [each for each in public if callable(each)]
    model.scopes = [inductor_mem.tag("stored"), inductor_mem.mark_kernels("stored")]
    torch.save(torch.compile(model, backend="inductor_mem"), folder / "pickled.pt")

    arguments = (torch.ones(3, 5), torch.ones(5, 5, requires_grad=True))
    with (
        torch._dynamo.config.patch(enable_aot_compile=True),
        torch._functorch.config.patch(bundled_autograd_cache=True),
    ):
        compiled = torch.compile(product, backend="inductor_mem", fullgraph=True, mode="reduce-overhead")
        name = f"precompiled-{torch.__version__.partition('+')[0]}-python{platform.python_version()}.bin"
        compiled.aot_compile((arguments, {})).save_compiled_function(folder / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
