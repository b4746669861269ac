"""Looks through control_deps, which torch puts around a stream's sync and around other ops that must keep their order.

It wraps one op in a subgraph. A sync's subgraph also returns, unchanged, the values that are used after the sync.
"""

import operator
from typing import Any, cast

from torch.fx import Node

_FIRST_OPERAND = 2  # after the dependencies and the subgraph


def unwrapped(node: Node) -> Node:
    """The node that made this value, if it has only been passed through control_deps. Otherwise the node itself."""
    while node.target is operator.getitem and _is_ordering(wrapper := node.args[0]):
        assert isinstance(wrapper, Node)
        body, index = _body_of(wrapper), cast(int, node.args[1])
        results = body.output_node().args[0]
        if not isinstance(results, tuple | list) or results[index].op != "placeholder":
            break
        operand = wrapper.args[_FIRST_OPERAND + body.find_nodes(op="placeholder").index(results[index])]
        if not isinstance(operand, Node):
            break
        node = operand
    return node


def wrapped_op(node: Node) -> Node:
    """The op inside, if this is a call of control_deps. Otherwise the node itself."""
    inner = (each for each in _body_of(node).nodes if each.op == "call_function") if _is_ordering(node) else iter(())
    return next(inner, node)


def _is_ordering(node: Any) -> bool:
    return isinstance(node, Node) and getattr(node.target, "__name__", None) == "control_deps"


def _body_of(wrapper: Any) -> Any:
    return operator.attrgetter(wrapper.args[1].target)(wrapper.graph.owning_module).graph
