"""Watches each module's forward, operator by operator, to learn what recomputing it would save, cost and change.

The job runs uncompiled. Its large saved tensors are dropped, and backward gets zeros in their place. So the probe works
for a job that does not fit, and its gradients are meaningless. The hazards that it finds only spare trials: each plan's
own trial checks the recomputations themselves.
"""

import contextlib
import functools
import operator
import os
import sys
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, MethodType
from typing import Any

import torch
from torch import nn

from inductor_mem.analysis.timeline.owners import any_layer
from inductor_mem.compat import dynamo_frames, known_code, patches, recomputation, runtime
from inductor_mem.compat.recomputation import StorageWeakRef, TorchDispatchMode, tree_leaves
from inductor_mem.fitting.costs import Cost, cost_of
from inductor_mem.fitting.facts import Function, ModuleFacts
from inductor_mem.fitting.mechanisms.keeping import keep
from inductor_mem.fitting.mechanisms.recomputing import keeps_results
from inductor_mem.fitting.state import Marks, State, arguments_of, changed, is_shared
from inductor_mem.fitting.techniques import techniques
from inductor_mem.tracking.tracker import tracker

_LEAST_DROPPED_BYTES = 64 << 10  # smaller ones are means and the like, which backward may divide by
# A model's first calls are watched as they are, since a recomputed module may end up uncompiled, with the side effects
# that it has then. Its later calls take the branches of compiled code, and give its sizes and costs.
_PLAIN_CALLS = 2
_HALVES = (torch.float16, torch.bfloat16)


@dataclass(eq=False)
class _Storage:
    reference: StorageWeakRef
    size: int
    made_at: int  # the number of the operator, or -1 if none that was watched made it
    is_weight: bool = False  # or autocast's copy of one, which autocast keeps
    is_product: bool = False  # the result of a matrix product, a convolution or attention
    is_attention: bool = False
    is_kept_by_probe: bool = False
    latest_save: int = 0  # saves are numbered from 1
    read_by: list["_Call"] = field(default_factory=list)  # the calls that it was an argument of


@dataclass(eq=False)
class _Call:
    module: nn.Module
    first_op: int
    last_op: int = 0
    last_saving_op: int = 0  # recomputing stops there
    saves_until_end: int = 0
    inputs: list[_Storage] = field(default_factory=list)
    made: list[_Storage] = field(default_factory=list)
    inner: list["_Call"] = field(default_factory=list)  # at any depth
    marks_now: Callable[[], Marks] = dict
    marks_at_end: Marks = field(default_factory=dict)
    code: set[CodeType] = field(default_factory=set)  # that ran in it, outside its inner calls
    is_as_if_compiled: bool = False
    draws_random_numbers: bool = False
    has_ended: bool = False
    is_checked: bool = False
    # This is a token for the job's own checkpoint, if no module lies between that and this call.
    checkpoint: object = None
    next_in_checkpoint: "_Call | None" = None
    is_in_compiled_call: bool = False
    hazard: str | None = None


_Packed = tuple[Callable[[], torch.Tensor], list[_Call]]


class Probe(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages: dict[StorageWeakRef, _Storage] = {}
        self._made: list[_Storage] = []
        self._calls: list[_Call] = []
        self._running: list[_Call] = []
        self._costs = [Cost()]  # summed up to each operator
        self._saves = 0
        self._checkpoints: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()
        self._last_checkpointed: _Call | None = None
        self._thread: threading.Thread | None = None  # the first to train
        self._watched: set[nn.Module] = set()
        self._outermost_calls: Counter[nn.Module] = Counter()
        self._has_run: set[nn.Module] = set()
        self._observers = {key: found for key, each in techniques().items() if (found := each.observer())}
        self.uses_cudnn_benchmark = False
        self.rounds_coarsely = False  # it computes in half precision, or on a GPU, which may use TF32

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with patches.MODULE_CALL.applied(self._call_module), contextlib.ExitStack() as stack:
            for each in self._observers.values():
                stack.callback(each.close)
            yield

    def facts(self) -> list[ModuleFacts]:
        calls: dict[tuple[str, str], list[_Call]] = defaultdict(list)
        for call in self._calls:
            if call.has_ended and (known := tracker.models.lookup(call.module)) is not None:
                calls[known.model.title.partition("#")[0], known.name].append(call)
        facts = [self._sum_up(model, name, own) for (model, name), own in calls.items()]
        for key, observer in self._observers.items():
            found = observer.findings()
            for each, own in zip(facts, calls.values(), strict=True):
                if own[0].module in found:
                    each.findings[key] = found[own[0].module]
        return facts

    def _sum_up(self, model: str, name: str, all_calls: list[_Call]) -> ModuleFacts:
        calls = [each for each in all_calls if each.is_as_if_compiled] or all_calls
        scale, saved, boundary = len(all_calls) / len(calls), 0, 0
        for call in calls:
            saved += sum(each.size for each in call.made if each.latest_save)
            boundary += sum(each.size for each in call.made if each.latest_save > call.saves_until_end)
            # A mask that every layer takes is kept once, so it counts for the first.
            unsaved = (each for each in call.inputs if not each.latest_save and not each.is_weight)
            boundary += sum(each.size for each in unsaved if self._is_first_among_layers(call, each))
        remade = [each for call in calls for each in call.made if each.made_at <= call.last_saving_op]
        needed = self._cost_of([(call.first_op, call.last_saving_op) for call in calls], scale)
        whole = self._cost_of([(call.first_op, call.last_op) for call in calls], scale)
        code = {each for call in all_calls for inner in (call, *call.inner) for each in inner.code}
        return ModuleFacts(
            model,
            name,
            saved_bytes=saved // len(calls),
            boundary_bytes=boundary // len(calls),
            product_bytes=sum(each.size for each in remade if each.is_product) // len(calls),
            product_cost=needed.products,
            elementwise_cost=needed.others,
            whole_cost=whole.products + whole.others,
            has_statistics=any(map(recomputation.keeps_statistics, calls[0].module.modules())),
            hazard=next(filter(None, (call.hazard for call in all_calls)), None),
            attention_bytes=sum(each.size for each in remade if each.is_attention) // len(calls),
            attention_cost=needed.attention,
            has_product=whole.products > 0,
            draws_random_numbers=any(each.draws_random_numbers for each in all_calls),
            functions=tuple(filter(None, map(_as_function, code))),
            is_checkpointed=all(each.checkpoint is not None for each in all_calls),
            next_in_checkpoint=_name_of(calls[0].next_in_checkpoint),
            is_in_compiled_call=any(each.is_in_compiled_call for each in all_calls),
            kind=runtime.users_class(calls[0].module).__name__,
        )

    def _cost_of(self, operator_ranges: list[tuple[int, int]], scale: float) -> Cost:
        parts = [map(operator.sub, self._costs[end], self._costs[start]) for start, end in operator_ranges]
        return Cost(*(scale * sum(each) for each in zip(*parts, strict=True)))

    @staticmethod
    def _is_first_among_layers(call: _Call, storage: _Storage) -> bool:
        """Return whether this call is the storage's first reader among the modules with its place in any layer.

        Siblings do not count, since a plan may name any one of them.
        """
        return next(each for each in storage.read_by if _place_of(each.module) == _place_of(call.module)) is call

    def _call_module(self, stock: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Watch the module's forward, and call the module.

        A plan wraps forward, and leaves the module's own hooks outside. So forward is what must be watched.
        """
        if module not in self._watched and runtime.wrapped_by(module) is None:
            self._watched.add(module)
            vars(module)["forward"] = self._watching(module, module.forward)
        self._note_cudnn_benchmark(module, args)  # operators are not watched in a frozen model
        return stock(module, *args, **kwargs)

    def _watching(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        if not isinstance(forward, MethodType):
            return functools.wraps(forward)(lambda *a, **k: self._forward(module, forward, a, k))
        # A method stays one, since libraries take its __func__.
        function = functools.wraps(forward.__func__)(lambda _, /, *a, **k: self._forward(module, forward, a, k))
        return MethodType(function, forward.__self__)

    def _note_cudnn_benchmark(self, module_or_op: object, args: Any) -> None:
        if recomputation.is_convolution(module_or_op) and torch.backends.cudnn.benchmark:
            self.uses_cudnn_benchmark |= any(each.is_cuda for each in _tensors_in(args))

    def _forward(self, module: nn.Module, stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_training = torch.is_grad_enabled() and not recomputation.is_in_backward()
        if is_training and self._thread is None:
            self._thread = threading.current_thread()
        if threading.current_thread() is not self._thread or not (is_training or self._running):
            return keep(module, stock, *args, **kwargs)  # a checkpoint's second pass must save what its first did
        call, first_made = _Call(module, self._op_count, last_saving_op=self._op_count), len(self._made)
        with _unprofiled():
            arguments = arguments_of(stock, args, kwargs)
            call.marks_now = functools.partial(State(module).marks, arguments)
            marks = call.marks_now()
            call.checkpoint = self._checkpoint_now()
            call.is_in_compiled_call = dynamo_frames.is_in_compiled_function()
            self._tell("enter", module, args, kwargs)
        for storage in self._storages_in(arguments):
            storage.is_kept_by_probe = True
        for outer in self._running:
            outer.inner.append(call)
        call.inputs = list(dict.fromkeys(self._storages_in((args, kwargs))))
        for each in call.inputs:
            each.read_by.append(call)
        with contextlib.ExitStack() as stack:
            if self._running:
                call.is_as_if_compiled = self._running[0].is_as_if_compiled
            else:
                self._outermost_calls[module] += 1
                if self._outermost_calls[module] > _PLAIN_CALLS:
                    call.is_as_if_compiled = True
                    stack.enter_context(patches.IS_COMPILING.applied(_would_be_compiling))
                stack.enter_context(self)
                stack.callback(sys.setprofile, sys.getprofile())
                sys.setprofile(self._note_code)
            if call.checkpoint is not None or not self._running:  # only the innermost hooks apply
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack))
            saves_before = self._saves
            self._running.append(call)
            stack.callback(self._running.pop)
            result = stock(*args, **kwargs)
            call.last_op, call.saves_until_end, call.made = self._op_count, self._saves, self._made[first_made:]
        with _unprofiled():
            call.marks_at_end = call.marks_now()
            self._tell("leave", module, result)
        # A first call may fill global caches, and import libraries.
        parts = (each for each in changed(marks, call.marks_at_end) if module in self._has_run or not is_shared(each))
        self._blame((what := next(parts, None)) and f"changes {what}", [call])
        self._has_run.add(module)
        call.hazard = call.hazard or self._hazard_in_result(call, (args, kwargs), result)
        if call.checkpoint is not None and call.draws_random_numbers:
            is_restored = recomputation.checkpoint_restores_draws(any(each.is_cuda for each in _tensors_in(result)))
            self._blame(
                None if is_restored else "draws random numbers that the job's checkpoint does not restore", [call]
            )
        call.has_ended = True
        if call.checkpoint is not None and self._saves > saves_before:
            if (last := self._last_checkpointed) is not None and last.checkpoint is call.checkpoint:
                last.next_in_checkpoint = call
            self._last_checkpointed = call
        if is_training:
            self._calls.append(call)
        return result

    def _checkpoint_now(self) -> object:
        """Return a token for the checkpoint that is running, or None. Its own hook would keep its inputs alive."""
        if not recomputation.is_in_checkpoint():
            return None
        return self._checkpoints.setdefault(recomputation.saved_tensor_hooks()[0], object())

    def _tell(self, event: str, *details: object) -> None:
        with _unprofiled(), recomputation.unobserved():
            for each in self._observers.values():
                getattr(each, event)(*details)

    def _note_code(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call" and self._running:
            self._running[-1].code.add(frame.f_code)

    def _hazard_in_result(self, call: _Call, given: object, result: object) -> str | None:
        returned = set(self._storages_in(result))
        for each in call.made:
            if not (each in returned or each.is_weight or each.is_kept_by_probe or each.reference.expired()):
                return "keeps a tensor that it does not return"
        if any(each.is_cuda for each in _tensors_in(result)) and not any(each.is_cuda for each in _tensors_in(given)):
            return "has no argument on its GPU, so its random state there would not be restored"
        return None

    @property
    def _op_count(self) -> int:
        return len(self._costs) - 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        read = list(self._storages_in((args, kwargs)))
        self._note_cudnn_benchmark(op, args)
        if not recomputation.changes_only_shape(op):
            for tensor in _tensors_in(list(recomputation.written_by(op, args, kwargs))):
                self._note_write(tensor)
        self.rounds_coarsely |= any(each.is_cuda or each.dtype in _HALVES for each in _tensors_in(args))
        if recomputation.draws_random_numbers(op, args, kwargs):
            for call in self._running:
                call.draws_random_numbers = True
        result = op(*args, **kwargs)
        self._tell("operator", op, args, kwargs, result)
        made = [each for each in dict.fromkeys(self._storages_in(result, self._op_count + 1)) if each not in read]
        is_product = keeps_results("recompute_elementwise", op)
        is_attention = keeps_results("recompute_except_attention", op)
        for each in made:
            each.is_product, each.is_attention = is_product, is_attention
            each.is_weight = op is torch.ops.aten._to_copy.default and all(source.is_weight for source in read)
        self._made += made
        cost = cost_of(op, args, kwargs, result, sum(each.size for each in made))
        self._costs.append(Cost(*map(operator.add, self._costs[-1], cost)))
        return result

    def _note_write(self, tensor: torch.Tensor) -> None:
        module = self._running[-1].module
        if recomputation.keeps_statistics(module) and any(tensor is each for each in module.buffers()):
            return
        for storage in self._storages_in(tensor):
            for call in self._running:
                if storage.made_at <= call.first_op:
                    self._blame(f"changes {self._name_of(storage, call)} in place", [call])
            ended = [each for each in storage.read_by if each.has_ended and storage.made_at >= 0]
            self._blame("has an input that is later changed in place", ended)

    def _name_of(self, storage: _Storage, call: _Call) -> str:
        state = (*call.module.named_buffers(), *call.module.named_parameters())
        names = (name for name, each in state if storage in self._storages_in(each))
        return "its input" if storage in call.inputs else next(names, "a tensor from outside")

    @staticmethod
    def _blame(hazard: str | None, calls: list[_Call]) -> None:
        for call in calls:
            call.hazard = call.hazard or hazard

    def _pack(self, tensor: torch.Tensor) -> _Packed:
        return self._stand_in_for(tensor), list(self._running)

    def _unpack(self, packed: _Packed) -> torch.Tensor:
        """Unpack a saved tensor. A recomputation would run now, so check that its calls find their state unchanged."""
        remake, calls = packed
        for call in (each for each in calls if each.has_ended and not each.is_checked):
            call.is_checked = True
            # Code may name shared state on a branch that it does not take, so that is left to the plan's trial.
            what = next((each for each in changed(call.marks_at_end, call.marks_now()) if not is_shared(each)), None)
            self._blame(what and f"has {what} changed before backward", [call])
        return remake()

    def _stand_in_for(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        storages = list(self._storages_in(tensor))
        for call in self._running:
            call.last_saving_op = self._op_count
        self._saves += 1
        for each in storages:
            each.latest_save = self._saves
        is_plain = type(tensor) is torch.Tensor and tensor.is_floating_point() and len(storages) == 1
        if is_plain and storages[0].made_at >= 0 and storages[0].size >= _LEAST_DROPPED_BYTES:
            elements, options = (
                storages[0].size // tensor.element_size(),
                {"dtype": tensor.dtype, "device": tensor.device},
            )
            layout = (tensor.shape, tensor.stride(), tensor.storage_offset())
            return lambda: torch.zeros(elements, **options).as_strided(*layout)  # type: ignore[call-overload]
        for each in storages:
            each.is_kept_by_probe = True
        kept = tensor.detach()
        return lambda: kept

    def _storages_in(self, value: object, made_at: int = -1) -> Iterator[_Storage]:
        for tensor in _tensors_in(value):
            if tensor.layout == torch.strided and type(tensor) in (torch.Tensor, nn.Parameter):
                storage = tensor.untyped_storage()
                if (reference := StorageWeakRef(storage)) not in self._storages:
                    self._storages[reference] = _Storage(reference, storage.nbytes(), made_at)
                self._storages[reference].is_weight |= isinstance(tensor, nn.Parameter)
                yield self._storages[reference]


@contextlib.contextmanager
def _unprofiled() -> Iterator[None]:
    """Turn off the profile function for a while, since it makes Python several times slower."""
    profile = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(profile)


def _name_of(call: _Call | None) -> str | None:
    known = None if call is None else tracker.models.lookup(call.module)
    return None if known is None else known.name


def _place_of(module: nn.Module) -> tuple[type, str | None]:
    known = tracker.models.lookup(module)
    return type(module), None if known is None else any_layer(known.name)


def _as_function(code: CodeType) -> Function | None:
    if code.co_filename.startswith((known_code.TORCH + os.sep, known_code.PACKAGE + os.sep)):
        return None
    lines = [line for *_, line in code.co_lines() if line is not None]
    return Function(code.co_filename, code.co_firstlineno, max(lines, default=code.co_firstlineno))


def _would_be_compiling(stock: Callable[[], bool]) -> bool:
    """Answer is_compiling() as it would be answered if the job were compiled.

    A model may do other work when compiled. Transformers then builds a mask, with which attention can cost far more.
    torch and this package are told the truth, since they ask in order to cooperate with a running compiler.
    """
    packages = (each.f_globals.get("__name__", "") for each in runtime.frames())
    asker = next(each for each in packages if each not in (__name__, patches.__name__)).partition(".")[0]
    return stock() or (asker not in ("torch", "inductor_mem") and dynamo_frames.is_in_compiled_function())


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Yield a result's tensors, also from objects that torch cannot flatten, such as a dataclass or a distribution."""
    for leaf in tree_leaves(value):
        members = [leaf] if isinstance(leaf, torch.Tensor | nn.Module) else getattr(leaf, "__dict__", {}).values()
        yield from (each for each in members if isinstance(each, torch.Tensor))
