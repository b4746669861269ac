"""The typed face of csrc/module.cpp."""

from collections.abc import Callable
from typing import Any, Protocol

Items = list[Any] | tuple[Any, ...]  # whatever is not a tensor with memory is passed over
CpuBlock = tuple[int, int, int]  # address, size, requested size (0 when free)
CpuSegment = tuple[int, int, bool, list[CpuBlock]]  # address, size, whether small, blocks


class Native(Protocol):
    def initialize(self, tensor_type: type, probe: Any, probe_impl_address: int, /) -> None:
        """Check how tensor objects are laid out, and install the fork handlers."""

    def set_tracking(self, on: bool, /) -> None: ...

    def set_cpu_allocator(self, on: bool, /) -> bool:
        """Return False if torch's CPU allocator cannot be replaced."""

    def configure_cpu_allocator(
        self,
        max_split_size: int,
        max_non_split_rounding: int,
        divisions: list[int],
        limit: int,
        collect_above: int,
        spare: int,
        huge_pages: bool,
        offer_above: int,
        /,
    ) -> None:
        """The fields of csrc/core/allocator_settings.h."""

    def cpu_statistics(self) -> list[int]: ...

    def reset_cpu_statistics(self, peaks: bool, accumulated: bool, /) -> None: ...

    def empty_cpu_cache(self) -> None: ...

    def allocate_raw(self, size: int, /) -> tuple[int, str | None]:
        """The address, or why there is none."""

    def release_raw(self, address: int, /) -> None: ...

    def observe_cpu_failures(self, callback: Callable[[int, int | None], None], /) -> None:
        """It gets the requested size, and what the limit leaves."""

    def follow_cuda_allocator(self) -> None:
        """CUDA must be initialised. Call again after each set_tracking(True)."""

    def define_context(self, context: int, text: bytes, /) -> None: ...

    def define_site_metadata(self, site: int, text: bytes, replaces: bool, /) -> None: ...

    def set_metadata(self, tag: int, text: bytes, /) -> None: ...

    def metadata_id(self) -> int: ...

    def push_context(self, context: int, site: int, compiling: bool, /) -> int:
        """Return the token for pop_context."""

    def pop_context(self, token: int, /) -> None: ...

    def site_functions(self, first_site: int, /) -> list[Callable[..., None]]:
        """The site, launch, reuse and result calls of a graph whose site 1 has this id."""

    def claim_state(self, tensors: Items, owners: list[int], their_gradients: bool, /) -> bool:
        """Return False if one was left out because it fills only part of its storage."""

    def claim_shared_state(self, tensor: Any, owner: int, /) -> None: ...

    def claim_input(self, tensor: Any, owner: int, /) -> None: ...

    def claim_unowned(self, address: int, owner: int, replaced: int, /) -> None:
        """Only a block that has no owner, or the one to be replaced."""

    def mark_step(self, optimizer: int, count: int, /) -> None: ...

    def adopt(self, tensors: Items, /) -> None:
        """Start counting CPU tensors, and their gradients, that are older than the allocator."""

    def unlabelled(self, tensors: Items, /) -> list[Any]: ...

    def is_claimed_state(self, tensors: Items, /) -> bool:
        """Whether there is nothing to claim. An item that is a list may hide something, so gives False."""

    def sites_of_unclaimed_gradients(self, parameters: Items, /) -> list[int]: ...

    def fills_storage(self, tensor: Any, /) -> bool: ...

    def storage_address(self, tensor: Any, /) -> int: ...

    def instances_of(self, get_objects: Callable[[], list[Any]], types: tuple[type, ...], /) -> list[Any]: ...

    def live_events(self) -> bytes: ...

    def recent_events(self) -> bytes: ...

    def cpu_segments(self) -> list[CpuSegment]: ...

    def start_recording(self, key: int, folder_descriptor: int, most_bytes: int, /) -> int:
        """Return an errno value, or 0."""

    def recording_progress(self, key: int, /) -> tuple[int, int]:
        """What stop_recording would return now."""

    def stop_recording(self, key: int, /) -> tuple[int, int]:
        """Return the number of events written, and an errno value or 0."""
