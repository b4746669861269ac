"""Replaces an attribute of torch's for as long as some compile of ours needs that."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any


class ScopedPatch:
    """Calls go to ``replacement(stock, *arguments)``. Other threads' do too, so it must tell whose a call is."""

    def __init__(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self._stock = getattr(owner, name)
        self._lock = threading.Lock()
        self._users = 0

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                stock = self._stock = getattr(self._owner, self._name)
                setattr(self._owner, self._name, lambda *args, **kwargs: self._replacement(stock, *args, **kwargs))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    setattr(self._owner, self._name, self._stock)
