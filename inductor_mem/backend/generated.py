"""What generated modules import. Inductor caches them under a key that covers this file."""

import operator
from collections.abc import Callable
from typing import Any

from inductor_mem._problems import report_fault, report_problem
from inductor_mem.backend import region as regions
from inductor_mem.compat.wrapper import EDITING
from inductor_mem.native.api import Native
from inductor_mem.tracking import definitions, state

# Until tagging is first switched on, site calls go to the cheapest built-ins that take such arguments.
_imem_site = _imem_launch = abs  # not id(), which raises an audit event
_imem_reuse = operator.is_
_imem_result = slice

_SITE_FUNCTIONS = ("_imem_site", "_imem_launch", "_imem_reuse", "_imem_result")


def _imem_attach(
    namespace: dict[str, Any],
    call: Callable[[list[Any]], Any],
    graph: str,
    sites: list[dict[str, Any]],
    incomplete: bool = False,
) -> Callable[[list[Any]], Any]:
    """Wrap a module's entry point. The region is found now, as the module loads: the code may be from a cache."""
    if incomplete:
        report_problem(
            EDITING,
            "a cached graph lacks labels, because adding them failed when it was compiled. "
            "Set TORCHINDUCTOR_FORCE_DISABLE_CACHES=1 and INDUCTOR_MEM_STRICT=1 for the traceback.",
        )

    def connect(native: Native) -> None:
        functions = native.site_functions(definitions.define_sites(native, sites))
        namespace.update(zip(_SITE_FUNCTIONS, functions, strict=True))

    compiled_for = regions.being_compiled()
    region = compiled_for or regions.Region.anonymous()
    region.add_module(graph, connect)
    if compiled_for is not None and graph != "backward":
        return call  # the region's own wrapper pushes its context

    def call_with_context(args: list[Any]) -> Any:
        if (native := state.tagging) is None:
            return call(args)
        try:
            context = region.begin_graph(native, graph)
        except Exception as error:
            report_fault("labelling a compiled graph", error)
            context = 0
        token = native.push_context(context, 0, False)
        try:
            return call(args)
        finally:
            native.pop_context(token)

    return call_with_context
