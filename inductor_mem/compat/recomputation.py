"""The private names of torch's that plans rely on."""

import contextlib
import inspect
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.checkpoint import _StopRecomputationError as EarlyStop
from torch.utils.flop_counter import flop_registry

from inductor_mem._import_hook import after_import
from inductor_mem.compat import lasting, patches
from inductor_mem.compat.untraced import never_compiled

__all__ = ["EarlyStop", "StorageWeakRef", "TorchDispatchMode", "tree_leaves"]

REPLICATE = "_replicate_for_data_parallel"  # the method with which DataParallel copies a module for each GPU

_PRODUCTS = ("_grouped_mm", "_scaled_grouped_mm", "_scaled_mm", "_int_mm")
# The first three take (batch, heads, length, width), and the others (batch, length, heads, width).
_HEADS_FIRST = ("_scaled_dot_product_", "_cudnn_attention_forward", "flex_attention")
_ATTENTION = (*_HEADS_FIRST, "_flash_attention_forward", "_efficient_attention_forward", "_varlen_attn")

_SWITCHES = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
_GET_SWITCHES = [getattr(torch._C, f"_get_{each}_sdp_enabled") for each in _SWITCHES] + [
    torch._C._get_sdp_priority_order
]
_SET_SWITCHES = [getattr(torch._C, f"_set_sdp_use_{each}") for each in _SWITCHES] + [torch._C._set_sdp_priority_order]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_plain_call() -> bool:
    """Return whether nothing is tracing or transforming this thread's operators."""
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )


def keeps_statistics(module: nn.Module) -> bool:
    """Return whether it is batch norm or instance norm, whose buffers do not change its result in training."""
    return isinstance(module, _NormBase)


def is_convolution(module_or_op: object) -> bool:
    return isinstance(module_or_op, _ConvNd) or module_or_op is torch.ops.aten.convolution.default


def forward_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def gradient_hooks_of(tensor: torch.Tensor) -> dict[int, Any]:
    return tensor._backward_hooks or {}


def saved_tensor_hooks() -> tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]:
    """Return the innermost pair. Within a checkpoint's function, that is the checkpoint's own."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[no-any-return]


def is_in_checkpoint() -> bool:
    """Return whether what is saved now goes to a checkpoint that is not reentrant, in either of its passes."""
    hooks = saved_tensor_hooks()
    return hooks is not None and getattr(hooks[1], "__module__", None) == "torch.utils.checkpoint"


def checkpoint_restores_draws(has_gpu_input: bool) -> bool:
    """Return whether the checkpoint that is running gives its second pass the random numbers of its first."""
    frame = _enclosed_by(saved_tensor_hooks()[0]).get("frame")
    settings = _enclosed_by(getattr(frame, "recompute_fn", None))
    return bool(settings.get("preserve_rng_state") and (settings.get("fwd_devices") or not has_gpu_input))


def _enclosed_by(function: Any) -> dict[str, Any]:
    """Return a function's closure variables. inspect.getclosurevars would fail if any of them is not set."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True) if function else ()
    return {name: cell.cell_contents for name, cell in cells if not _is_empty(cell)}


def _is_empty(cell: types.CellType) -> bool:
    return cell == types.CellType()  # cells with contents would compare those, but this one has none


def attention_switches() -> list[object]:
    """Return what sdpa_kernel() sets."""
    return [get() for get in _GET_SWITCHES]


def set_attention_switches(values: list[object]) -> None:
    for put, value in zip(_SET_SWITCHES, values, strict=True):
        put(value)


class unobserved:
    """Hides our own operators from the job's modes. A selective checkpoint's would count them."""

    def __enter__(self) -> None:
        self._guards = torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch()  # type: ignore[attr-defined]
        for each in self._guards:
            each.__enter__()

    def __exit__(self, *_: object) -> None:
        for each in reversed(self._guards):
            each.__exit__(None, None, None)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_default_generator(generator: torch.Generator) -> bool:
    """Return whether this is one of the default generators, which are the ones that a checkpoint restores."""
    return any(generator is each for each in (torch.default_generator, *torch.cuda.default_generators))


def random_checksum() -> int:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return zlib.crc32(b"".join(each.numpy().tobytes() for each in states))


def is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def has_plain_elements(tensor: torch.Tensor) -> bool:
    """Return whether it is a dense, non-empty tensor of numbers. Bytes do not count: kernels use them as workspace."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or not torch._C._has_storage(tensor):
        return False
    is_whole_number = tensor.dtype in (torch.bool, torch.int32, torch.int64)
    is_number = is_whole_number or tensor.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    return is_number and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


def writes_to(tensor: object) -> int | None:
    """Return how often it has been written in place, other than through `.data`."""
    return tensor._version if isinstance(tensor, torch.Tensor) and not tensor.is_inference() else None


def outline_and_storage(tensor: torch.Tensor) -> tuple[object, object]:
    """Return a summary of a tensor and its storage. A weight is known by id alone, as sharding writes and moves it."""
    if isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
        return "weight", id(tensor)
    with torch._C.DisableTorchFunction():
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
        outline = (tensor.shape if is_plain else None, writes_to(tensor), len(gradient_hooks_of(tensor)))
        has_storage = is_plain and torch._C._has_storage(tensor)
        return outline, StorageWeakRef(tensor.untyped_storage()) if has_storage else id(tensor)


def is_stale_tensor_error(error: BaseException, tensor: torch.Tensor | None = None) -> bool:
    """Return whether autograd has refused a tensor that was written after it was saved: `tensor`, if that is given."""
    text = str(error)
    if "modified by an inplace operation" not in text:
        return False
    return tensor is None or (f"{list(tensor.shape)}]" in text and f"is at version {writes_to(tensor)};" in text)


def is_device_error(error: BaseException) -> bool:
    """Return whether it is a GPU or distributed error. Those come late, from any earlier kernel or another rank."""
    return isinstance(error, torch.AcceleratorError | getattr(torch._C, "_DistError", torch.AcceleratorError))


@lasting.once
def call_when_backward_fails(callback: Callable[[RuntimeError], None]) -> None:
    @never_compiled
    def run(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except RuntimeError as error:
            callback(error)
            raise

    lasting.stack.enter_context(patches.RUN_BACKWARD.applied(run))


@lasting.once
def save_overwritten_inputs(on_saving: Callable[[], None]) -> None:
    """Have a compiled backward recompute from a copy of each input that its forward overwrites.

    Torch would recompute from the input itself, which by then has its new value, and would raise no error.
    """

    def before_partitioning(stock: Callable[..., None], joint: torch.fx.GraphModule) -> None:
        from torch._functorch import config, partitioners

        if partitioners.has_recomputable_ops(joint) or config.activation_memory_budget < 1:
            for each in _overwritten_inputs(joint.graph):
                _read_from_a_copy(each)
                on_saving()
        stock(joint)

    lasting.stack.enter_context(patches.BEFORE_PARTITIONING.applied(before_partitioning))


def _is_write(node: torch.fx.Node) -> bool:
    return node.target is torch.ops.aten.copy_.default


def _overwritten_inputs(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """Return the overwritten inputs that a result depends on. Batch norm's statistics, for example, are left out."""
    needed = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in needed and not _is_write(node):
            needed.update(node.all_input_nodes)
    writes = (each for each in graph.nodes if _is_write(each))
    targets = (each.args[0] for each in writes if each.meta.get("partitioner_tag") != "must_be_in_backward")
    return [each for each in dict.fromkeys(targets) if each in needed and each.op == "placeholder"]


def _read_from_a_copy(given: torch.fx.Node) -> None:
    graph, value = given.graph, given.meta["val"]
    with graph.inserting_before(next(each for each in graph.nodes if each.op != "placeholder")):
        copy = graph.call_function(torch.ops.aten.clone.default, (given,))
    with value.fake_mode:
        copy.meta.update(val=value.detach().clone(), recompute=CheckpointPolicy.MUST_SAVE, partitioner_tag="is_forward")
    given.replace_all_uses_with(
        copy, lambda user: user is not copy and user.op != "output" and not (_is_write(user) and user.args[0] is given)
    )


def _set_for_all_threads(config: Any, name: str, value: object) -> None:
    """Set a config value and its default. From torch 2.12 an assignment holds only for the calling thread."""
    entry = config._config[name]
    if entry.default != value:
        lasting.stack.callback(setattr, entry, "default", entry.default)
        entry.default = value
    setattr(config, name, value)


def set_activation_memory_budget(ratio: float) -> None:
    import torch._functorch.config as config

    _set_for_all_threads(config, "activation_memory_budget", ratio)


def allow_side_effects_in_checkpoints() -> None:
    """Let Dynamo trace a checkpointed module that sets and resets a variable, as Transformers' attention does."""
    import torch._dynamo.config as config

    _set_for_all_threads(config, "skip_fwd_side_effects_in_bwd_under_checkpoint", True)


@lasting.once
def call_before_optimizer_steps(hook: Callable[..., None]) -> None:
    lasting.stack.enter_context(register_optimizer_step_pre_hook(hook))


def make_adam_state(optimizer: Any) -> None:
    """Make the state of each parameter that has a gradient, as a step begins by doing."""
    _, *lists_to_fill = inspect.signature(optimizer._init_group).parameters
    for group in optimizer.param_groups:
        optimizer._init_group(group, *([] for _ in lists_to_fill))


def forget_autotuning() -> None:
    """Have this process autotune each kernel, whatever an earlier one has found."""
    after_import("torch._inductor.config", lambda config: _set_for_all_threads(config, "autotune_local_cache", False))


@contextlib.contextmanager
def cudnn_benchmark_kept_off() -> Iterator[None]:
    """Keep cudnn.benchmark off. The property and `cudnn.flags` reach the setter separately, so both are patched."""

    def set_flag(stock: Callable[..., None], *args: Any) -> None:
        stock(*args)
        torch._C._set_cudnn_benchmark(False)

    with patches.SET_BACKEND_FLAG.applied(set_flag), patches.SET_CUDNN_BENCHMARK.applied(lambda stock, _: stock(False)):
        yield


def before_each_compile(callback: Callable[[Any], None]) -> None:
    after_import("torch._dynamo", lambda dynamo: dynamo.on_compile_start(callback))


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """Yield the arguments that an operator changes in place."""
    given = arguments_by_name(op, args, kwargs)
    for each in _parameters_of(op):
        # The schemas of batch norm do not declare their writes.
        is_statistic = each.name in ("running_mean", "running_var") and given.get("training", True)
        if is_statistic or (each.alias_info is not None and each.alias_info.is_write):
            yield given.get(each.name)


def draws_random_numbers(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether this call draws random numbers. Attention is tagged as random, but draws only with dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    is_attention = any(each.name == "dropout_p" for each in _parameters_of(op))
    return not is_attention or bool(arguments_by_name(op, args, kwargs).get("dropout_p"))


def _parameters_of(op: Any) -> list[Any]:
    return op._schema.arguments if hasattr(op, "_schema") else []  # type: ignore[no-any-return]


def arguments_by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all of an operator's arguments, with the defaults that the dispatcher leaves out."""
    defaults = {each.name: each.default_value for each in _parameters_of(op)}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def changes_only_shape(op: Any) -> bool:
    return torch.Tag.inplace_view in getattr(op, "tags", ())


def flops_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, has_values: bool = True) -> int:
    """Return the FLOPs of an operator's call, or 0 if no formula covers the operator and these shapes.

    Torch's formulas for attention miss several kernels, count what a causal mask skips, and may read the device.
    Without `has_values`, work that depends on a tensor's values is taken at its most.
    """
    name = getattr(op, "__name__", "")
    try:
        if name.startswith(_PRODUCTS):
            left, right = args[:2]  # offsets divide one dimension among the groups, unless both have a batch
            groups = left.size(0) if left.dim() == right.dim() == 3 else 1
            return int(2 * groups * left.size(-2) * left.size(-1) * right.size(-1))
        if name == "flex_attention":
            return int(_flops_of_flex_attention(args, has_values))
        if name.startswith(_ATTENTION) and "backward" not in name:
            return int(
                _flops_of_attention(arguments_by_name(op, args, kwargs), name.startswith(_HEADS_FIRST), has_values)
            )
        return int(flop_registry[op.overloadpacket](*args, **kwargs, out_val=result))
    except Exception:
        return 0


def _flops_of_attention(given: dict[str, Any], has_heads_first: bool, has_values: bool) -> float:
    def first_of(*names: str) -> Any:
        return next((given[each] for each in names if given.get(each) is not None), None)

    query, key, value = given["query"], given["key"], given["value"]
    starts = [first_of(f"cum_seq_{each}", f"cu_seq_{each}", f"cu_seqlens_{each}") for each in "qk"]
    is_packed = starts[0] is not None  # its sequences lie end to end
    heads_at, length_at = (-3, -2) if has_heads_first and not is_packed else (-2, -3)
    if not is_packed:
        sequences = [(query.size(0), query.size(length_at), key.size(length_at))]
    elif has_values and starts[1] is not None:
        sequences = [(1, *each) for each in zip(starts[0].diff().tolist(), starts[1].diff().tolist(), strict=True)]
    else:
        queries, keys = first_of("max_q", "max_seqlen_q"), first_of("max_k", "max_seqlen_k")
        sequences = [(query.size(-3) / queries, queries, keys)]
    is_causal = bool(first_of("is_causal", "custom_mask_type"))
    pairs = sum(
        count * (queries * keys - is_causal * min(queries, keys) ** 2 / 2) for count, queries, keys in sequences
    )
    return float(2 * pairs * query.size(heads_at) * (query.size(-1) + value.size(-1)))


def _flops_of_flex_attention(args: tuple[Any, ...], has_values: bool) -> float:
    query, key, value, _, (_, _, partial_counts, columns, full_counts, *_) = args[:5]
    share = 1.0  # of the blocks that its mask does not skip
    if has_values:
        counts = partial_counts if full_counts is None else partial_counts + full_counts
        share = counts.float().mean().item() / columns.size(-1)
    return float(2 * share * query.shape[:-1].numel() * key.size(-2) * (query.size(-1) + value.size(-1)))
