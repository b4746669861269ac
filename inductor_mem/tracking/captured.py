"""The annotated CUDA graphs that are in memory. Open recordings get each as it comes, and keep it when it goes."""

import os
import secrets

from inductor_mem.recording.graphs import Graph
from inductor_mem.tracking import definitions

run = secrets.token_hex(6)

_graphs: dict[int, Graph] = {}


def publish(graph: Graph) -> None:
    """A later record with the same id replaces the earlier one."""
    with definitions.lock:
        _graphs[graph.id] = graph
        definitions.tell_sinks([graph])


def find(graph_id: int) -> Graph | None:
    return _graphs.get(graph_id)


def everything() -> list[Graph]:
    return list(_graphs.values())


def forget(graph_id: int) -> None:
    _graphs.pop(graph_id, None)


def forget_all() -> None:
    _graphs.clear()


def _start_afresh() -> None:
    global run
    run = secrets.token_hex(6)
    forget_all()


os.register_at_fork(after_in_child=_start_afresh)
