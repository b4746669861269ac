"""The graphs of this process, and views of what they did over a stretch of time."""

import math
import os
import threading
from collections.abc import Callable

from inductor_mem.cudagraphs.log import GraphLog, Mark
from inductor_mem.cudagraphs.verdict import decide
from inductor_mem.recording.decisions import Decision

_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

_logs: list[GraphLog] = []
_open: list["Window"] = []


def cudagraph_decisions() -> list[Decision]:
    """One for each graph and direction that our backend compiled and that has run, since torch.compiler.reset()."""
    return [decide(log, Mark()) for log in list(_logs) if log.calls]


class Window:
    """Counts only what happens from now on, so that neither earlier successes nor earlier failures show in it.

    `listener` is given a graph's decision at its first call, as it changes, and as its calls double.
    """

    def __init__(self, listener: Callable[[Decision], None] | None = None) -> None:
        self.listener = listener
        with _lock:
            self.marks = {log: log.mark() for log in _logs}
            _open.append(self)
            for log in _logs:
                log.next_news = 0

    def decisions(self) -> list[Decision]:
        return [decide(log, mark) for log, mark in list(self.marks.items()) if log.calls > mark.calls]

    def close(self) -> None:
        with _lock:
            _open.remove(self)


def add(log: GraphLog) -> None:
    with _lock:
        if log.compile_id is not None and log.graph != "backward":
            function = log.compile_id.rpartition("/")[0]
            for other in _logs:
                if other.compile_id not in (None, log.compile_id) and str(other.compile_id).startswith(f"{function}/"):
                    other.recompiled_at = (other.calls, log.compile_id)
        _logs.append(log)
        for window in _open:
            window.marks[log] = Mark()


def forget_all() -> None:
    """Compile ids start again after a reset. Open windows keep what they have seen."""
    with _lock:
        _logs.clear()


def spread_news(log: GraphLog) -> None:
    with _lock:
        waiting = [(each.listener, each.marks.setdefault(log, Mark())) for each in _open if each.listener is not None]
        log.next_news = min((2 * log.calls - mark.calls for _, mark in waiting), default=math.inf)
    for listener, mark in waiting:
        listener(decide(log, mark))
