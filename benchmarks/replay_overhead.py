"""The time of a step that is replayed from CUDA graphs, as a ratio to stock Inductor's."""

import argparse
import contextlib
import itertools
import sys
import tempfile

from common import DEVICE, gpt2, machine, training_step
from step_overhead import compare

import inductor_mem


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000, help="pairs of trials")
    rounds = parser.parse_args().rounds
    if DEVICE != "cuda":
        sys.exit("this benchmark needs a GPU")

    model = gpt2()
    stock, ours = (training_step(model, backend, mode="reduce-overhead") for backend in ("inductor", "inductor_mem"))
    # A control. This setting changes nothing, but makes a backend of its own, with graphs at addresses of their own.
    twin = training_step(model, "inductor", options={"triton.cudagraphs": True, "triton.cudagraph_trees": True})
    for step in (stock, twin, ours) * 3:
        step()
    print(machine())

    compare("stock, compiled again", (twin, contextlib.nullcontext), stock, rounds, steps=1)
    compare("tagging off", (ours, contextlib.nullcontext), stock, rounds, steps=1)
    with tempfile.TemporaryDirectory() as folder:
        paths = (f"{folder}/{number}" for number in itertools.count())
        compare("recording", (ours, lambda: inductor_mem.record(next(paths))), stock, rounds // 20, steps=25)
    if (statuses := {each.status for each in inductor_mem.cudagraph_decisions()}) != {"replayed"}:
        sys.exit(f"the steps were not replays: {statuses}")


if __name__ == "__main__":
    main()
