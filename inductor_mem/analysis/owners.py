"""Says in a few words whose a block is."""

from inductor_mem.recording.labels import Label


def owner_of(label: Label) -> str:
    module = None if label.module is None else f"of {label.module or label.model}"
    lines = (label.source and f"at {label.source}", label.user_source and f"from {label.user_source}")
    return " ".join(filter(None, (label.role, module, *lines)))


def describe_owner(label: Label) -> str:
    """Without a module, the innermost frame says most."""
    words = owner_of(label)
    if label.module is None and label.stack and not label.stack[-1].startswith(f"{label.source} "):
        words += f", in {label.stack[-1]}"
    if label.module is None and label.user_metadata:
        words += f", tag {label.user_metadata}"
    return words.removeprefix("unknown ")
