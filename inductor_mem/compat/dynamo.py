"""What Dynamo knows of the graph that it is handing to a backend."""

import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch._dynamo import decorators, eval_frame, lookup_backend
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._guards import CompileContext
from torch.fx import Node

_REGISTRY_ACCESS = re.compile(r"""\._(?:modules|parameters|buffers)\[(['"])([^'"\]]+)\1\]""")

backend_named = lookup_backend


def never_compile_anything() -> None:
    """torch.compile still returns its wrapper, so state dicts keep their keys. Later stances have no effect."""
    decorators.set_stance("force_eager")
    decorators._set_stance = lambda stance: stance


def current_compile_id() -> str | None:
    compile_id = CompileContext.current_compile_id()
    return None if compile_id is None else str(compile_id)


def traced_frame() -> Any | None:
    """Dynamo's record of the frame being compiled; None when a backend is called some other way."""
    try:
        translator = InstructionTranslator.current_tx()
    except AttributeError:
        return None
    return None if translator is None else translator.output


def frame_variables() -> dict[str, dict[str, Any]]:
    """The locals and globals that paths such as ``L['self'].blocks.0`` start from."""
    frame = traced_frame()
    return {"L": frame.local_scope, "G": frame.global_scope} if frame is not None else {"L": {}, "G": {}}


def path_of_input(placeholder: Node) -> str | None:
    """Where a graph input came from, spelt as in ``nn_module_stack``: ``L['self'].up.weight``."""
    source = getattr(placeholder, "_dynamo_source", None)
    return None if source is None else _REGISTRY_ACCESS.sub(r".\2", source.name)


def is_marked_static(placeholder: Node) -> bool:
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def on_next_reset(callback: Callable[[], None]) -> None:
    """A backend's own reset() is called only if torch.compile has been since the last one."""
    eval_frame.cached_backends.setdefault(id(callback), SimpleNamespace(reset=callback))  # type: ignore[arg-type]


def never_compile(function: Callable[..., Any]) -> None:
    """When eager code calls this inside a compiled function, let it and its callees run as they are."""
    eval_frame.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def never_compile_itself(function: Callable[..., Any]) -> None:
    """For a wrapper: what it calls is compiled as it would be without it."""
    eval_frame.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))
