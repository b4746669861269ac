"""Keeps Dynamo out of our functions, which a job may call from code that is being compiled. Imports no Dynamo."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """When eager code calls this within a compiled function, it and its callees run as they are.

    Dynamo may still inline it into a caller, so it must ask torch.compiler.is_dynamo_compiling().
    """
    if (torch := sys.modules.get("torch")) is not None:  # without torch, nothing is being compiled
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def untraced(function: _Function) -> _Function:
    """As torch.compiler.disable, without a wrapper: a call in compiled code breaks the graph, and runs as it is."""
    vars(function)["_torchdynamo_disable"] = True
    return never_compiled(function)
