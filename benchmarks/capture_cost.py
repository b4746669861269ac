"""Capturing a graph with one mark_kernels scope for each node, as a ratio to a plain capture; and replaying it."""

import argparse
import contextlib
import functools
import statistics
import sys
import time

import torch
from common import DEVICE, compare_in_one_process, describe_ratio, machine, shuffled_rounds

from inductor_mem import annotations, mark_kernels


def capture(x: torch.Tensor, nodes: int, is_marked: bool) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with annotations.graph(graph) if is_marked else torch.cuda.graph(graph):
        for number in range(nodes):
            with mark_kernels({"node": number}) if is_marked else contextlib.nullcontext():
                x.add_(1)
    return graph


def seconds_to_capture(x: torch.Tensor, nodes: int, is_marked: bool) -> float:
    annotations.clear_kernel_annotations()
    started = time.perf_counter()
    graph = capture(x, nodes, is_marked)
    seconds = time.perf_counter() - started
    del graph
    return seconds


def seconds_to_launch(graph: torch.cuda.CUDAGraph) -> float:
    """The host's share."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    graph.replay()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    if DEVICE != "cuda":
        sys.exit("this benchmark needs a GPU")
    print(machine())
    x = torch.ones(64, device="cuda")
    for nodes in (1000, 10_000, 20_000):
        trials = {str(marked): functools.partial(seconds_to_capture, x, nodes, marked) for marked in (False, True)}
        plain, marked = shuffled_rounds(trials, rounds).values()
        added = (statistics.median(marked) - statistics.median(plain)) / nodes
        print(f"capture of {nodes} nodes: {describe_ratio(marked, plain)}, {added * 1e6:.0f} us more for each")

    plain_graph, marked_graph = capture(x, 1000, False), capture(x, 1000, True)
    print("replay of 1000 nodes:", compare_in_one_process(marked_graph.replay, plain_graph.replay, 300, steps=1))
    # CUPTI cannot be detached again, so this pair cannot be shuffled.
    before = statistics.median(seconds_to_launch(plain_graph) for _ in range(100))
    annotations.get_kernel_annotations()
    after = statistics.median(seconds_to_launch(plain_graph) for _ in range(100))
    print(
        f"host time of any launch of 1000 nodes: {before * 1e6:.0f} us; once ids were asked for, {after * 1e6:.0f} us"
    )


if __name__ == "__main__":
    main()
