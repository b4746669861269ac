"""Finds the tensors that a forward graph saves twice: as they are, and as a copy in another layout."""

import torch
from torch.fx import GraphModule, Node

from inductor_mem.backend.provenance import op_of
from inductor_mem.compat.aot_outputs import OutputUse


def originals_of_copies(graph_module: GraphModule, uses: list[OutputUse]) -> dict[int, str]:
    """For each such copy, by its place among the graph's outputs, return the op that made the original."""
    outputs = graph_module.graph.output_node().args[0]
    assert isinstance(outputs, list | tuple)
    saved = {
        place: _base_of(node)
        for place, (node, use) in enumerate(zip(outputs, uses, strict=True))
        if use.kind == "saved" and isinstance(node, Node)
    }
    bases = set(saved.values())
    copied = {
        place: _base_of(node.all_input_nodes[0])
        for place, node in saved.items()
        if node.target is torch.ops.aten.clone.default
    }
    return {
        place: op
        for place, original in copied.items()
        if original in bases and _elements(original) == _elements(saved[place]) and (op := op_of(original))
    }


def _base_of(node: Node) -> Node:
    while getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default:
        node = node.all_input_nodes[0]
    return node


def _elements(node: Node) -> str:
    """As text, since comparing dynamic sizes would add a guard to the user's graph."""
    value = node.meta.get("val")
    return str(value.numel()) if isinstance(value, torch.Tensor) else node.name
