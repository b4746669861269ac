"""Type declarations for the native library's functions, which are defined in csrc/python."""

from collections.abc import Callable
from types import CodeType
from typing import Any, Protocol, TypeVar

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])

Line = tuple[str, int]  # path, number
NewSite = tuple[int, str, str, Line | None, Line | None]  # id, role, op, innermost line, user's line
NewOperation = tuple[int, int, str, list[int], str, list[str]]  # site, size, name, shape, dtype, facts
NewOwner = tuple[int, int, int, list[int], str, int]  # id, base, context, shape, dtype, size
NewTag = tuple[int, int, str]  # id, the tag that it extends, text
UnnamedObject = tuple[int, str, int, int]  # address, class, the context that stands in for it, that of its caller
TagOrigin = tuple[int, int]  # a hash of the callers' lines, and the site of the innermost
Items = list[Any] | tuple[Any, ...]  # whatever is not a tensor with memory is passed over
BlockIds = tuple[int, int, int, int]  # device, site, context, owner
CpuBlock = tuple[int, int, int]  # address, size, requested size (0 when free)
CpuSegment = tuple[int, int, bool, list[CpuBlock]]  # address, size, whether small, blocks
RawHop = tuple[int, str, str, str, bool]  # the fields of keepers.paths.Hop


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
        """Apply the settings. The arguments are the fields of csrc/core/allocator_settings.h."""

    def cpu_statistics(self) -> list[int]: ...

    def reset_cpu_statistics(self, peaks: bool, accumulated: bool, /) -> None: ...

    def empty_cpu_cache(self) -> None: ...

    def allocate_raw(self, size: int, /) -> tuple[int, str | None]:
        """Return a new block's address, and an error message if the allocation failed."""

    def release_raw(self, address: int, /) -> None: ...

    def observe_cpu_failures(self, callback: Callable[[int, int | None], None], /) -> None:
        """Call back when a CPU allocation fails, with the requested size and the bytes left under the limit."""

    def follow_cuda_allocator(self) -> None:
        """Start tracking CUDA's allocator, which must be initialised. Call it again after each set_tracking(True)."""

    def take_cuda_rejections(self) -> bytes:
        """Return the events of the requests that throw_on_cudamalloc_oom has rejected since the last call."""

    def define_context(self, context: int, text: bytes, /) -> None: ...

    def define_site_metadata(self, site: int, text: bytes, replaces: bool, /) -> None: ...

    def set_metadata(self, tag: int, text: bytes, /) -> None: ...

    def metadata_id(self) -> int: ...

    def shielded(self, function: _Function, /) -> _Function:
        """Wrap a function or a method, so that signal handlers wait for it and debuggers do not see it."""

    def take_site_ids(self, count: int, /) -> int:
        """Reserve `count` consecutive site ids, and return the first."""

    def take_context_id(self) -> int: ...

    def take_owner_id(self) -> int: ...

    def take_new_labels(self) -> tuple[list[NewSite], list[NewOwner], list[NewTag], list[NewOperation]]:
        """Return the ids made since the last call for eager code, for claims with shapes and for torch's metadata."""

    def forget_shaped_owners(self) -> None: ...

    def forget_tags(self) -> None: ...

    def start_reading_stacks(
        self,
        module_type: type,
        optimizer_type: type,
        hidden_folders: list[str],
        library_folders: list[str],
        known_functions: Items,
        on_update: Callable[[bool], None],
        /,
    ) -> bool:
        """Return False if this Python's frames cannot be read. `on_update` is told whether a model's call has begun."""

    def stop_reading_stacks(self) -> None: ...

    def observe_autograd(self, input_owner: int, saved_owner: int, output_owner: int, /) -> bool: ...

    def stop_observing_autograd(self) -> None: ...

    def name_object(self, instance: object, context: int, op: bytes, /) -> None: ...

    def forget_object(self, address: int, /) -> None: ...

    def pass_over_class_of(self, module: object, /) -> None:
        """Stop reporting unnamed instances of this module's class, and count them as part of their callers."""

    def has_updates(self) -> bool:
        """Return whether there are new labels or unnamed objects to take."""

    def take_unnamed(self) -> list[UnnamedObject]: ...

    def take_changed_state(self) -> tuple[list[int], list[int]]:
        """Return the owners of state that was freed, and the contexts of modules that have moved their state."""

    def running_objects(self) -> list[list[Any]]:
        """Return, for each thread, the modules and optimizers whose methods are running, outermost first."""

    def end_finished_calls(self) -> None:
        """Claim the outputs of the calls whose threads have not allocated or freed anything since."""

    def watch_operators(self, device_type: int, ignored_file: str, /) -> None:
        """Wait for this thread's next operator that computes on such a device, unless that file calls it."""

    def stop_watching_operators(self) -> list[tuple[CodeType, int]] | None:
        """Return that operator's stack, innermost first, or None if there was no such operator."""

    def call_at(self, context: int, site: int, compiling: bool, function: Callable[[], _Result], /) -> _Result: ...

    def call_forward(
        self,
        compiled: Callable[..., _Result],
        args: tuple[Any, ...],
        plans: dict[int | None, Any],
        telling_place: int,
        version: int,
        make_plan: Callable[[int | None, tuple[Any, ...]], Any],
        /,
    ) -> _Result:
        """Follow the plan for the calling module and the argument at `telling_place`, or have one made."""

    def call_backward(
        self,
        compiled: Callable[[list[Any]], _Result],
        args: list[Any],
        plans: dict[int, Any],
        make_plan: Callable[[int], Any],
        /,
    ) -> _Result:
        """Follow the plan for the binding of the running node, or have one made."""

    def binding_of_running_node(self) -> int: ...

    def site_functions(self, first_site: int, /) -> list[Callable[..., None]]:
        """Return the site, launch, reuse and result functions for a graph whose site 1 has this id."""

    def claim_state(self, tensor: Any, owner: int, gradient_owner: int, /) -> bool:
        """Give the tensor's block to `owner`. Do nothing and return False if it fills only part of its storage."""

    def claim_gradient(self, tensor: Any, owner: int, /) -> bool:
        """Claim a gradient's block, as claim_state does for state."""

    def claim_shared_storage(self, tensor: Any, owner: int, is_gradient: bool, /) -> None: ...

    def claim_gradients_of(self, parameters: Items, /) -> list[Any]:
        """Claim these parameters' gradients, and return the parameters for which that failed."""

    def passes_with_claimed_gradients(self) -> int:
        """Return a count of backward passes, or 0 during one and if the latest left a gradient unclaimed."""

    def unclaimed(self, tensors: Items, /) -> list[Any]:
        """Return the tensors that eager code made on a tracked device, and that are not yet claimed as state."""

    def end_step(self) -> bool:
        """Return whether the optimizer's step has left blocks behind, or some state has been freed."""

    def mark_step(self, optimizer: int, count: int, /) -> None: ...

    def mark_user_step(self) -> None: ...

    def tag_origin(self) -> TagOrigin | None:
        """Return where a scope is being entered, or None without a recording or within a model or compiled call."""

    def mark_tag_end(self, origin: TagOrigin, text: str, depth: int, /) -> None: ...

    def mark_compile(self) -> None: ...

    def on_collection(self, phase: str, info: dict[str, int], /) -> None:
        """Mark the start or end of a garbage collection. This goes into gc.callbacks."""

    def take_sample_request(self) -> bool:
        """Return True once after the library has sampled the host. The GPUs are then to be sampled too."""

    def set_label_bytes(self, size: int, /) -> None:
        """Say how much of the host's memory our labels take, so that a reader does not take them for a leak."""

    def write_gpu_sample(self, device: int, used_bytes: int, is_of_process: bool, context_bytes: int, /) -> None: ...

    def is_account_due(self, batch: int, /) -> bool:
        """Return whether to account for the host at this batch of a loader, counted from 1."""

    def account_for_host(self, workers: list[int], pinned_bytes: int, waits: bool, /) -> None:
        """Record the host memory of this process and its workers. Without `waits`, a thread does it, or skips it."""

    def charge_for_sample(self, nanoseconds: int, /) -> None:
        """Count the time that a sample took. Later samples are put off if they take too much of the job's time."""

    def adopt(self, tensors: Items, /) -> None:
        """Start counting CPU tensors, and their gradients, that are older than the allocator."""

    def storage_address(self, tensor: Any, /) -> int: ...

    def instances_of(self, get_objects: Callable[[], list[Any]], types: tuple[type, ...], /) -> list[Any]: ...

    def find_keepers(
        self,
        blocks: bytes,
        allowed_ns: int,
        least_weight_for_deep_search: int,
        context_type: type,
        saved_tensor_type: type,
        array_type: type,
        model_type: type,
        /,
    ) -> tuple[list[RawHop], bytes, int, int, bool] | None:
        """Search as csrc/python/keeper_search.h says. A block is three uint64: address, size and weight.

        Return the hops; two int64 for each block, its last hop and the bytes of the views that alone keep it, or -1;
        the ledger's time at the end; the nanoseconds of the deep search; and whether nothing was left unsearched.
        Return None on a Python whose frames cannot be read.
        """

    def live_events(self) -> bytes: ...

    def bytes_in_blocks_from(self, least_size: int, /) -> list[tuple[int, int]]:
        """Return each device, with the sum of its live blocks that have at least this size."""

    def recent_events(self) -> bytes: ...

    def sum_blocks(self, count: int, restart_peaks: bool, /) -> tuple[list[int], list[tuple[BlockIds, int, int]]]:
        """Return the live bytes and the bytes at the peak, for each of `count` sums and for each unassigned block."""

    def assign_to_sums(self, ids: BlockIds, sums: tuple[int, ...], /) -> None:
        """Add each block with these ids to these three sums from now on: its device's, its role's and its module's."""

    def forget_sums(self) -> None: ...

    def events_of_ended_peak_blocks(self) -> bytes:
        """Return events with just the ids of freed blocks that sum_blocks() may still report as part of a peak."""

    def reserved_on_gpus(self) -> list[tuple[int, int]]:
        """Return each GPU on which the allocator has had a segment, with the bytes that it has there now."""

    def cpu_segments(self) -> list[CpuSegment]: ...

    def start_recording(self, key: int, folder_descriptor: int, most_bytes: int, /) -> int:
        """Start writing events into the folder. Return an errno value, or 0."""

    def recording_progress(self, key: int, /) -> tuple[int, int]:
        """Return what stop_recording would return now."""

    def stop_recording(self, key: int, /) -> tuple[int, int]:
        """Return the number of events written, and an errno value or 0."""


def shielded(native: Native | None, function: _Function) -> _Function:
    """Shield a callback that may also be needed before the library is loaded."""
    return function if native is None else native.shielded(function)
