"""How a label and a step look in the schema of PyTorch's snapshots."""

from typing import Any

from inductor_mem.recording.labels import Label
from inductor_mem.recording.snapshots.conversion import STEP_ANNOTATION, TRACE_ACTIONS

Entry = dict[str, Any]

ACTION_NAMES = {action: name for name, action in TRACE_ACTIONS.items()}
PICKLE_PROTOCOL = 4  # the newest that the viewer's unpickler reads


def label_fields(label: Label) -> Entry:
    frames = []  # innermost first, as in a stack
    if label.stack is not None:
        frames += [_frame(*entry.rpartition(" ")[::2]) for entry in reversed(label.stack)]
    elif label.role != "unknown":
        what = " ".join(filter(None, (label.role, label.tensor or label.op, label.buffer)))
        frames.append(_frame(label.source or "<inductor_mem>", what))
    if label.module is not None:
        frames += [_frame("<module>", name or "") for name in (*reversed(label.module_path()), label.model)]
    return {
        "frames": frames,
        "compile_context": label.compile_context or "N/A",
        "user_metadata": label.user_metadata or "",
        "label": dict(vars(label)),
    }


def step_annotation(optimizer: int, time_us: int) -> Entry:
    return {"stage": "END", "name": f"{STEP_ANNOTATION}{optimizer}", "device": 0, "time_us": time_us}


def _frame(place: str, name: str) -> Entry:
    filename, _, line = place.rpartition(":")
    has_line = line.isascii() and line.isdecimal() and len(line) < 10
    return {"filename": filename if has_line else place, "line": int(line) if has_line else 0, "name": name}
