"""Every attribute of torch's that we replace, and the one way in which we do that. Imports no torch.

Three things are registered with torch rather than replaced. They stay, and are idle while unused:

- The optimizer hook of runtime.call_after_optimizer_steps. A compiled step would recompile as it came and went.
- Dynamo's handlers for tag() and its like, in dynamo_metadata.py.
- The CUDA allocator's tracker and out-of-memory observers, which torch cannot take off again.

Each function that is given to torch.compile gets a hook around its calls, from dynamo_frames.py, which goes with it.

The native library also takes the place of torch's CPU allocator, and of its VariableHooks while tagging.
"""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, cast

from inductor_mem._import_hook import after_import
from inductor_mem._problems import report_fault
from inductor_mem._signals import own

Replacement = Callable[..., Any]
"""Called with the function that it replaces, and then that function's arguments."""

_lock = threading.RLock()


class Patch:
    """One attribute, which is looked up only when the patch is applied."""

    def __init__(self, module: str, path: str, *, awaits_import: bool = False) -> None:
        self.module, self.path = module, path
        self._awaits_import = awaits_import  # importing it ourselves would slow every job
        self._users = 0
        self._replacement: Replacement | None = None
        self._undo = contextlib.ExitStack()
        self.is_in_force = False
        self.is_missing = False  # its module is there, and the target is not

    @contextlib.contextmanager
    def applied(self, replacement: Replacement) -> Iterator[None]:
        """Send the calls of all threads to the replacement, until the last user has left.

        A missing target is a fault of ours, and so is a second user with another replacement.
        """
        try:
            with _lock:
                self._users += 1
                if self._users == 1:
                    self._replacement = replacement
                    self._undo.callback(setattr, self, "_replacement", None)
                if replacement != self._replacement:
                    report_fault(f"wrapping torch's {self.path}", RuntimeError("it already has another replacement"))
                elif self._users == 1 and self._awaits_import:
                    self._undo.callback(after_import(self.module, functools.partial(self._install, replacement)))
                elif self._users == 1:
                    self._install(replacement)
            yield
        finally:
            with _lock:
                self._users -= 1
                if self._users == 0:
                    self._undo.close()

    def target(self, module: ModuleType | None = None) -> tuple[Any, str]:
        """Return the object that has the attribute, and the attribute's name."""
        *owners, name = self.path.split(".")
        return functools.reduce(getattr, owners, module or importlib.import_module(self.module)), name

    def _install(self, replacement: Replacement, module: ModuleType | None = None) -> None:
        try:
            owner, name = self.target(module)
            stock = getattr(owner, name)
        except own(AttributeError, ImportError) as error:
            self.is_missing = True
            report_fault(f"wrapping torch's {self.path}", error)
            return
        own_entry = vars(owner).get(name)  # None if it is inherited; a descriptor must go back as it was
        is_active = self.is_in_force = True

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(stock, *args, **kwargs) if is_active else stock(*args, **kwargs)

        def undo() -> None:
            nonlocal is_active
            is_active = self.is_in_force = False
            # Another library may have wrapped ours in turn. Its patch then stays, and ours only passes calls on.
            if vars(owner).get(name) is patched:
                delattr(owner, name) if own_entry is None else setattr(owner, name, own_entry)

        # Dynamo keeps its verdict on a function with the code object, so each patch needs its own.
        function = cast(FunctionType, patched)
        function.__code__ = function.__code__.replace(co_name=f"patched_{name}")
        self._undo.callback(undo)
        setattr(owner, name, patched)


# While a graph of ours compiles.
INIT_WRAPPER_CODE = Patch("torch._inductor.graph", "GraphLowering.init_wrapper_code")
COMPILED_GRAPH_INIT = Patch("torch._inductor.output_code", "CompiledFxGraph.__init__")
POST_COMPILE = Patch("torch._inductor.output_code", "CompiledFxGraph.post_compile")
PARTITION_CALL = Patch("torch._inductor.codegen.wrapper", "PythonWrapperCodegen.codegen_partition_call")
ALLOCATOR_CHECK = Patch("torch._inductor.cudagraph_utils", "check_caching_allocator_for_cudagraphs")  # from 2.13

# From the first use of our backend, and while recording.
COMPILED_FUNCTION_INIT = Patch("torch._dynamo.eval_frame", "OptimizeContext.__init__", awaits_import=True)
COMPILE_FRAME = Patch("torch._dynamo.convert_frame", "_compile", awaits_import=True)
FAILED_GUARDS = Patch("torch._dynamo.convert_frame", "get_and_maybe_log_recompilation_reasons", awaits_import=True)
GRAPH_BREAK = Patch("torch._dynamo.symbolic_convert", "InstructionTranslatorBase.log_graph_break", awaits_import=True)

# From the first use of our backend.
LAUNCH_TRITON_KERNEL = Patch("triton.backends.nvidia.driver", "CudaLauncher.__call__", awaits_import=True)

# From the first use of our backend, and while tagging.
CAPTURE_BEGIN = Patch("torch.cuda", "CUDAGraph.capture_begin")
CAPTURE_END = Patch("torch.cuda", "CUDAGraph.capture_end")

# While recording.
NEXT_BATCH = Patch("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter._next_data")

# While tagging.
DEBUGGER_STOPS = Patch("bdb", "Bdb.stop_here", awaits_import=True)
SWITCH_ALLOCATOR = Patch("torch", "_C._cuda_cudaCachingAllocator_enable")
USE_MEM_POOL = Patch("torch.cuda.memory", "_cuda_beginAllocateCurrentThreadToPool")
_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
DDP_BUCKETS = Patch("torch.distributed", "Reducer.__init__")
DDP_NEW_BUCKETS = Patch("torch.distributed", "Reducer._rebuild_buckets")
DDP_BROADCAST = Patch("torch.distributed", "_broadcast_coalesced")
FSDP_UNSHARD = Patch(_FSDP, "FSDPParamGroup.unshard", awaits_import=True)
FSDP_WAIT_FOR_UNSHARD = Patch(_FSDP, "FSDPParamGroup.wait_for_unshard", awaits_import=True)
FSDP_POST_BACKWARD = Patch(_FSDP, "FSDPParamGroup.post_backward", awaits_import=True)
FSDP_INIT_GATHERED = Patch(_FSDP, "FSDPParam.init_all_gather_outputs", awaits_import=True)
FSDP_ALLOC_GATHERED = Patch(_FSDP, "FSDPParam.alloc_all_gather_outputs", awaits_import=True)
_DEEPSPEED = "deepspeed.runtime.zero"
_of_stage_2 = functools.partial(Patch, f"{_DEEPSPEED}.stage_1_and_2", awaits_import=True)
_of_stage_3 = functools.partial(Patch, f"{_DEEPSPEED}.stage3", awaits_import=True)
ZERO_2_INIT = _of_stage_2("DeepSpeedZeroOptimizer.__init__")
ZERO_2_BUCKETS = _of_stage_2("DeepSpeedZeroOptimizer.setup_buckets")
ZERO_2_REDUCE = _of_stage_2("DeepSpeedZeroOptimizer.reduce_ready_partitions_and_remove_grads")
ZERO_2_LAST_REDUCE = _of_stage_2("DeepSpeedZeroOptimizer.reduce_ipg_grads")
ZERO_2_GRADIENTS = _of_stage_2("DeepSpeedZeroOptimizer.copy_grads_in_partition")
ZERO_2_FLAT_GRADIENTS = _of_stage_2("DeepSpeedZeroOptimizer.get_flat_partition")
ZERO_3_INIT = _of_stage_3("DeepSpeedZeroOptimizer_Stage3.__init__")
ZERO_3_REDUCE = _of_stage_3("DeepSpeedZeroOptimizer_Stage3.reduce_ready_partitions_and_remove_grads")
ZERO_3_LAST_REDUCE = _of_stage_3("DeepSpeedZeroOptimizer_Stage3.independent_gradient_partition_epilogue")
ZERO_3_FLAT_GRADIENTS = _of_stage_3("DeepSpeedZeroOptimizer_Stage3._prepare_fp32_grad_for_sub_group")
ZERO_3_FETCH = Patch(
    f"{_DEEPSPEED}.partitioned_param_coordinator",
    "PartitionedParameterCoordinator._PartitionedParameterCoordinator__all_gather_params",
    awaits_import=True,
)
ZERO_3_GATHER = Patch(f"{_DEEPSPEED}.partition_parameters", "Init._all_gather", awaits_import=True)
ZERO_3_WAIT = Patch(f"{_DEEPSPEED}.partition_parameters", "AllGatherCoalescedHandle.wait", awaits_import=True)

# While record() awaits its rank.
SET_DEFAULT_GROUP = Patch("torch.distributed.distributed_c10d", "_update_default_pg")

# Under `run`, and the first also within in_place_of_inductor().
COMPILE = Patch("torch", "compile")
SET_STANCE = Patch("torch._dynamo.decorators", "_set_stance")
LOADER_WORKERS = Patch("torch.utils.data._utils.signal_handling", "_set_worker_pids")
INIT_PROCESS_GROUP = Patch("torch.distributed", "init_process_group")
C10D_INIT_PROCESS_GROUP = Patch("torch.distributed.distributed_c10d", "init_process_group")

# Under --plan.
OPTIMIZER_INIT = Patch("torch.optim", "Optimizer.__init__")
FIRST_BACKWARD = Patch("torch.autograd", "backward")

# From when a plan is applied.
RUN_BACKWARD = Patch("torch.autograd", "_engine_run_backward")
BEFORE_PARTITIONING = Patch("torch._functorch.partitioners", "force_save_bw_mutation_src", awaits_import=True)
CALL_BACKEND = Patch("torch._dynamo.output_graph", "OutputGraph.call_user_compiler", awaits_import=True)
LOAD_OPTIMIZER_STATE = Patch("torch.optim", "Optimizer.load_state_dict")

# While a plan compiles a block.
LOWER_NODE = Patch("torch._inductor.graph", "GraphLowering.run_node")
FIND_DONATED = Patch("torch._functorch._aot_autograd.graph_compile", "collect_bw_donated_buffer_idxs")
MOVE_TO_GPU = Patch("torch._inductor.fx_passes.post_grad", "move_constructors_to_gpu")

# In the trials of `fit`, and the last three only in its probe.
COUNTED_OPTIMIZER_INIT = Patch("torch.optim", "Optimizer.__init__")
COUNTED_BACKWARD = Patch("torch.autograd", "backward")
NUMPY_ENTROPY = Patch("numpy.random.bit_generator", "randbits", awaits_import=True)
PROBED_OPTIMIZER_INIT = Patch("torch.optim", "Optimizer.__init__")
MODULE_CALL = Patch("torch.nn", "Module._call_impl")
IS_COMPILING = Patch("torch.compiler", "is_compiling")

# In the trials of `fit` that keep cudnn.benchmark off.
SET_BACKEND_FLAG = Patch("torch.backends", "ContextProp.__set__")
SET_CUDNN_BENCHMARK = Patch("torch", "_C._set_cudnn_benchmark")

# On the simulated GPU.
RUN_INDUCTOR_KERNEL = Patch("torch._inductor.runtime.triton_heuristics", "CachingAutotuner.run", awaits_import=True)
RUN_TRITON_KERNEL = Patch("triton.runtime.jit", "JITFunction.run", awaits_import=True)
COMPILE_TRITON = Patch("torch._inductor.async_compile", "AsyncCompile.triton", awaits_import=True)
READ_CLOCK_RATE = Patch("torch._utils_internal", "max_clock_rate")

# In the child processes of a job on the simulated GPU, which see no GPU.
START_CUDA = Patch("torch", "_C._cuda_init")
COUNT_GPUS = Patch("torch", "_C._cuda_getDeviceCount")
COUNT_GPUS_BY_NVML = Patch("torch.cuda", "_device_count_nvml")

# In the runs that `predict` makes with other values, to see what those are compared with.
COMPILE_SOURCE = Patch("importlib.machinery", "SourceFileLoader.source_to_code")
FIND_CODE = Patch("importlib.machinery", "SourceFileLoader.get_code")

# Under `predict`, to do without a model's weights.
_MODELING = "transformers.modeling_utils"
FIND_CHECKPOINT = Patch(_MODELING, "_get_resolved_checkpoint_files", awaits_import=True)
FIND_QUANTIZER = Patch(_MODELING, "get_hf_quantizer", awaits_import=True)
FIND_DTYPE = Patch(_MODELING, "_get_dtype", awaits_import=True)
LOAD_WEIGHTS = Patch(_MODELING, "convert_and_load_state_dict_in_model", awaits_import=True)
_DIFFUSERS = "diffusers.models.modeling_utils"
FIND_DIFFUSERS_QUANTIZER = Patch(_DIFFUSERS, "DiffusersAutoQuantizer.from_config", awaits_import=True)
FIND_DIFFUSERS_INDEX = Patch(_DIFFUSERS, "_fetch_index_file", awaits_import=True)
FIND_DIFFUSERS_CHECKPOINT = Patch(_DIFFUSERS, "_get_model_file", awaits_import=True)
RENAME_DIFFUSERS_WEIGHTS = Patch(_DIFFUSERS, "ModelMixin._fix_state_dict_keys_on_load", awaits_import=True)
_PIPELINES = "diffusers.pipelines.pipeline_utils"
DOWNLOAD_PIPELINE = Patch(_PIPELINES, "snapshot_download", awaits_import=True)
FIND_PIPELINE_VARIANTS = Patch(_PIPELINES, "_identify_model_variants", awaits_import=True)

# Under `predict`, to be one rank of many.
RENDEZVOUS = Patch("torch.distributed.distributed_c10d", "rendezvous")
NEW_PROCESS_GROUP = Patch("torch.distributed.distributed_c10d", "_new_process_group_helper")
DDP_PARAMETER_CHECK = Patch("torch.distributed", "_verify_params_across_processes")
START_PROCESSES = Patch("torch.multiprocessing.spawn", "start_processes")
WAIT_FOR_WORK = Patch("torch.distributed", "Work.wait")
CHECK_SAVE_PLANS = Patch("torch.distributed.checkpoint.default_planner", "_validate_global_plan", awaits_import=True)
RECEIVE_SHAPES = Patch("torch.distributed.pipelining.stage", "PipelineStage._recv_meta")  # from 2.13
_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
CONSOLIDATE_STATE = Patch(_ZERO, "ZeroRedundancyOptimizer.consolidate_state_dict", awaits_import=True)
BROADCAST_STATE = Patch(_ZERO, "_broadcast_object")

# In the process in which `predict` asks a launcher what it would start.
TORCHRUN = Patch("torch.distributed.run", "run")
ACCELERATE_SETTINGS = Patch("accelerate.commands.launch", "_validate_launch_command")
ACCELERATE_ONE_PROCESS = Patch("accelerate.commands.launch", "simple_launcher")
ACCELERATE_PORT_CHECK = Patch("accelerate.utils.launch", "is_port_in_use")
