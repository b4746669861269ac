"""Times matrix products with and without Inductor's padding, and compares the choices with an H100's.

Run it under `inductor-mem predict` to test the simulator's clock. With `--measure FILE` on a real card, it writes the
speed-up from padding for each product. A product's name is its type, batch x M x K x N, and T for a transposed operand.
"""

import argparse
import json
from pathlib import Path

import torch
from torch._inductor.fx_passes import pad_mm
from torch._inductor.runtime.benchmarking import benchmarker

REAL_SPEEDUPS = Path(__file__).parent.parent / "tests" / "fixtures" / "real_padding.json"
THRESHOLD = 1.1  # Inductor pads if that is this much faster
CLEAR = 1.5  # a choice is clear if the speed-up is this many times above or below the threshold


def speedup_of(product: str) -> float:
    kind, sizes, layouts = product.split()
    batch, m, k, n = map(int, sizes.split("x"))
    dtype = torch.bfloat16 if kind == "bfloat16" else torch.float32

    def matrix(rows: int, columns: int, layout: str) -> torch.Tensor:
        if layout == "T":
            return matrix(columns, rows, "N").mT
        return torch.randn(*filter(None, (batch, rows, columns)), device="cuda", dtype=dtype)

    a, b = matrix(m, k, layouts[0]), matrix(k, n, layouts[1])
    pad, lengths = pad_mm.pad_bmm if batch else pad_mm.pad_mm, [-size % (16 // dtype.itemsize) for size in (m, k, n)]
    plain, padded = (
        benchmarker.benchmark_gpu(each, warmup=5, benchmark_iters=15)
        for each in (lambda: a @ b, lambda: pad(a, b, *lengths))
    )
    return plain / padded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    torch.set_float32_matmul_precision("high")
    real = json.loads(REAL_SPEEDUPS.read_text())
    here = {product: round(speedup_of(product), 2) for product in real}
    if arguments.measure:
        arguments.measure.write_text(json.dumps(here, indent=1) + "\n")
    clear = [each for each in real if not 1 / CLEAR < real[each] / THRESHOLD < CLEAR]
    for label, products in (("all", real), ("clear", clear)):
        wrong = [each for each in products if (here[each] > THRESHOLD) != (real[each] > THRESHOLD)]
        print(f"{label}: {len(products) - len(wrong)} of {len(products)} agree", *wrong, sep="; ")


if __name__ == "__main__":
    main()
