"""A Llama-style model of 1.1B parameters in bfloat16 under reduce-overhead, as a ratio to stock Inductor.

With --out-of-memory FOLDER it records a batch that does not fit instead, and prints the report.
"""

import argparse
import contextlib
import itertools
import sys
import tempfile
from collections.abc import Callable

import torch
import transformers
from common import DEVICE, compare_in_one_process, machine

import inductor_mem


def llama() -> torch.nn.Module:
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=32000, use_cache=False, **shape)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def step_of(model: torch.nn.Module, optimizer: torch.optim.Optimizer, backend: str, batch: int) -> Callable[[], None]:
    compiled = torch.compile(model, backend=backend, mode="reduce-overhead", fullgraph=True)
    tokens = torch.randint(32000, (batch, 1024), device=DEVICE)

    def step() -> None:
        with inductor_mem.tag("train") if backend == "inductor_mem" else contextlib.nullcontext():
            compiled(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="pairs of trials")
    parser.add_argument("--out-of-memory", metavar="FOLDER")
    arguments = parser.parse_args()
    if DEVICE != "cuda":
        sys.exit("this benchmark needs a GPU")
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    print(f"{machine()}; {sum(each.numel() for each in model.parameters()) / 1e9:.2f}B parameters", flush=True)

    if arguments.out_of_memory:
        with inductor_mem.record(arguments.out_of_memory), contextlib.suppress(torch.OutOfMemoryError):
            step_of(model, optimizer, "inductor_mem", batch=96)()
        print(inductor_mem.analyze(arguments.out_of_memory))
        return

    stock, ours = (step_of(model, optimizer, backend, batch=4) for backend in ("inductor", "inductor_mem"))
    with tempfile.TemporaryDirectory() as folder:
        paths = (f"{folder}/{number}" for number in itertools.count())
        with inductor_mem.record(next(paths)):
            for step in (ours, stock) * 3:
                step()
        ratio = compare_in_one_process(ours, stock, arguments.rounds, 3, lambda: inductor_mem.record(next(paths)))
    print(f"recording: {ratio}")
    if (statuses := {each.status for each in inductor_mem.cudagraph_decisions()}) != {"replayed"}:
        sys.exit(f"the steps were not replays: {statuses}")
    print(f"{len(inductor_mem.annotations.get_kernel_annotations())} nodes are annotated")


if __name__ == "__main__":
    main()
