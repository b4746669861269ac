"""The state of tagging in this process, as one object. switch.py turns it on and off."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from inductor_mem.native.api import Native
from inductor_mem.tracking.captured import CapturedGraphs
from inductor_mem.tracking.cpu_settings import CpuSettings
from inductor_mem.tracking.keepers.looker import Looker
from inductor_mem.tracking.owners.models import Models
from inductor_mem.tracking.recordings.gpu_samples import GpuSampler
from inductor_mem.tracking.recordings.loaders import LoaderWatch
from inductor_mem.tracking.registry import Registry
from inductor_mem.tracking.sums import Sums


@dataclass
class Searches:
    """How often the heap may still be searched for models before the next compile.

    A search takes tens of milliseconds. A job that makes new modules in every step must not pay that in every step.
    """

    left: int = 3
    left_for_ended_calls: int = 3
    # Each thread of a pool may have a model of its own, and only a search can name one whose call has already ended.
    refunds_left: int = 64


class Tracker:
    def __init__(self, models: Models) -> None:
        """Take the models and labels from outside, because the native library and generated code hold their ids."""
        self.models, self.labels = models, models.labels
        self.lock = self.labels.lock
        self.native = self.labels.library
        """The native library, or None until it is first needed."""
        self.tagging: Native | None = None
        """The native library while tagging is on, and otherwise None. Hot paths look at nothing else."""
        self.while_tagging = contextlib.ExitStack()

        self.graphs = CapturedGraphs(self.labels)
        self.cpu_settings = CpuSettings()
        self.searches = Searches()
        self.looker = Looker(self.labels)
        self.gpu_sampler = GpuSampler(self.labels)
        self.loader_watch = LoaderWatch(self.labels)
        self.sums: Sums | None = None  # from the first call of metrics()

        # Each gets the optimizer's id, or None from step(). It may raise, to stop the job.
        self.step_listeners: list[Callable[[int | None], object]] = []
        self.failure_observers: list[tuple[str, Callable[[Any], object]]] = []  # each with its device, or type of one
        self.failure_explained_at = float("-inf")
        self.warned_of: set[str] = set()
        self.build_error: Exception | None = None
        self.open_recordings = 0  # each keeps tagging on, whatever the config says
        self.compiles = 0  # of frames by Dynamo, while tagging
        self.has_seen_cpu_work = False
        self.is_cpu_allocator_on = False
        self.threads_with_waiting_metadata: set[int] = set()  # which they set before the library was loaded

    def _after_fork_in_child(self) -> None:
        self.lock.release()
        self.graphs.start_afresh()


tracker = Tracker(Models(Registry()))
os.register_at_fork(
    before=tracker.lock.acquire, after_in_parent=tracker.lock.release, after_in_child=tracker._after_fork_in_child
)
