"""Follows the data loaders that have workers: what those hold on the host, and whether their batches are mostly unused.

A loader's batches 1, 2, 4, 8 and so on are looked at. The native library says when to account for the host.
"""

import contextlib
import functools
import gc
import re
import types
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from inductor_mem._problems import contained
from inductor_mem._weak import WeakTable
from inductor_mem.compat import loaders, patches, runtime
from inductor_mem.compat.untraced import never_compiled
from inductor_mem.recording.schema import WorkerBatch
from inductor_mem.tracking.registry import Registry

_ACTIVITY = "watching a data loader"
_LEAST_UNUSED_BYTES = 64 << 10
_MOST_OBJECTS = 1 << 14  # of one batch
_NOT_DATA = (type, types.FunctionType, types.ModuleType)  # through these, a batch refers to the whole process
_SHARED_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) .*/torch_(\d+)_\d+_\d+", re.MULTILINE)


@dataclass
class _Loader:
    """The counts for one loader iterator. This must not keep the iterator alive, or its workers would not end."""

    dataset: str
    workers: Collection[int]
    taken: int = 0
    arrived: int = 0


class LoaderWatch:
    def __init__(self, labels: Registry) -> None:
        self._labels = labels
        self._loaders: WeakTable[Any, _Loader] = WeakTable()
        self._most_unused: Counter[str] = Counter()  # by data set
        self._has_account = False

    def watching(self) -> contextlib.AbstractContextManager[None]:
        self._most_unused, self._has_account = Counter(), False
        return patches.NEXT_BATCH.applied(self._next_batch)

    def account_at_end(self) -> None:
        """Measure the host's memory a last time, and wait for it. Skip a job with no workers and no pinned memory."""
        with contained(_ACTIVITY):
            if self._labels.library is not None and (loaders.pinned_bytes() or self._has_account):
                self._account(waits=True)

    def _account(self, waits: bool) -> None:
        workers = [pid for each in self._loaders for pid in loaders.worker_pids(each)]
        self._labels.native.account_for_host(workers, loaders.pinned_bytes(), waits)

    @never_compiled
    def _next_batch(self, stock: Callable[..., Any], iterator: Any) -> Any:
        if (loader := self._loaders.get(iterator)) is None:
            with contained(_ACTIVITY):
                loader = _Loader(loaders.dataset_name(iterator), loaders.worker_pids(iterator))
                loaders.watch_arrivals(iterator, functools.partial(self._see_arrival, loader))
                self._loaders[iterator] = loader
        batch = stock(iterator)
        if loader is not None and self._labels.recordings:
            loader.taken += 1
            # Accounts are rationed, and the search for leaks has no use for those of workers that still warm up.
            is_useful = loader.taken.bit_count() == 1 or loader.taken > 3 * len(loader.workers)
            if not self._has_account or (is_useful and self._labels.native.is_account_due(loader.taken)):
                with contained(_ACTIVITY):
                    # The job waits only for the first account, so that even a short one has it while its workers live.
                    self._account(waits=not self._has_account)
                self._has_account = True
        return batch

    def _see_arrival(self, loader: _Loader, batch: object) -> None:
        loader.arrived += 1
        if loader.arrived.bit_count() == 1 and self._labels.recordings:
            with contained(_ACTIVITY), runtime.without_torch_function():
                self._note_views(loader, batch)

    def _note_views(self, loader: _Loader, batch: object) -> None:
        sizes, used = _storages_in(batch)
        worth_noting = max(_LEAST_UNUSED_BYTES, 2 * self._most_unused[loader.dataset])
        if sizes.total() - used.total() < worth_noting:
            return
        # A view of what the job itself has shared takes no memory.
        theirs = _made_by(loader.workers, sizes)
        found = WorkerBatch(loader.dataset, sum(sizes[each] for each in theirs), sum(used[each] for each in theirs))
        if found.shared_bytes - found.used_bytes >= worth_noting:
            self._most_unused[loader.dataset] = found.shared_bytes - found.used_bytes
            self._labels.write([found])


def _storages_in(batch: object) -> tuple[Counter[int], Counter[int]]:
    """Return the size of each storage by its address, and how much of that its tensors may cover."""
    sizes: Counter[int] = Counter()
    used: Counter[int] = Counter()
    for tensor in _tensors_in(batch):
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        used[storage.data_ptr()] += tensor.numel() * tensor.itemsize
    return sizes, used & sizes


def _tensors_in(batch: object) -> list[torch.Tensor]:
    """Return a batch's tensors without running its code. Return none for a huge batch, since a part would mislead."""
    seen: dict[int, Any] = {}
    level = [batch]
    while level:
        new = {id(each): each for each in level if id(each) not in seen and not issubclass(type(each), _NOT_DATA)}
        seen |= new
        level = gc.get_referents(*(each for each in new.values() if not issubclass(type(each), torch.Tensor)))
        if len(seen) + len(level) > _MOST_OBJECTS:
            return []
    return [each for each in seen.values() if issubclass(type(each), torch.Tensor) and loaders.is_plain(each)]


def _made_by(workers: Collection[int], addresses: Iterable[int]) -> list[int]:
    """Return those of these storages that a worker has put into shared memory. Torch names each after its maker."""
    with open("/proc/self/maps", "rb") as maps:
        mappings = _SHARED_MAPPING.findall(maps.read())
    ranges = [range(int(start, 16), int(end, 16)) for start, end, maker in mappings if int(maker) in workers]
    return [address for address in addresses if any(address in each for each in ranges)]
