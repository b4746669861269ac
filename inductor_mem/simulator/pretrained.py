"""Lets Transformers' from_pretrained build a model from its config alone, since no prediction needs real weights."""

import contextlib
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from inductor_mem.compat import patches
from inductor_mem.recording.simulation import Assumption
from inductor_mem.tracking.simulated import simulated

_NO_TENSORS = b'{"__metadata__":{"format":"pt"}}'


def without_weights(scratch: Path, is_always: bool) -> contextlib.AbstractContextManager[None]:
    """Unless `is_always`, only for a model whose weights cannot be found."""
    empty = scratch / "no-weights.safetensors"  # written now, since a later file might hold made-up values
    empty.write_bytes(len(_NO_TENSORS).to_bytes(8, "little") + _NO_TENSORS)
    return patches.FIND_CHECKPOINT.applied(functools.partial(_find_checkpoint, empty, is_always))


def _is_no_load_report(record: logging.LogRecord) -> bool:
    return "LOAD REPORT" not in str(record.msg)


def _find_checkpoint(empty: Path, is_always: bool, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    name = args[0] if args else kwargs["pretrained_model_name_or_path"]
    if name is None:  # the caller has given a state dict
        return stock(*args, **kwargs)
    if not is_always:
        with contextlib.suppress(OSError):
            return stock(*args, **kwargs)
    simulated.assume(Assumption("no_weights", f"{name} was built from its config, without its weights."))
    # Transformers would list every weight as missing.
    logging.getLogger("transformers.modeling_utils").addFilter(_is_no_load_report)
    return [str(empty)], None
