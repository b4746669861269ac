"""step(), with which a job says where its steps end."""

from inductor_mem.compat.untraced import untraced
from inductor_mem.tracking.tracker import tracker


@untraced
def step() -> None:
    """Say that a step or a request ends here. It is for loops that have no optimizer.

    It does nothing unless a recording is open. A call in compiled code breaks the graph.
    """
    if (native := tracker.tagging) is not None:
        native.mark_user_step()
    for listener in tracker.step_listeners:
        listener(None)
