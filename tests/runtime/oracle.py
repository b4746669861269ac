"""Works out the labels of eager code from a dispatch mode, module hooks and a walk over the autograd graph.

The test loads this under the name of a frozen module, so that its own frames are nobody's line.
"""

import os
import sys
from dataclasses import dataclass

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import inductor_mem

_NOT_LINES = (
    os.path.dirname(torch.__file__) + os.sep,
    "<frozen",
    os.path.join(os.path.dirname(os.__file__), "contextlib"),
)


@dataclass
class Block:
    operator: int  # each runs under its number as a tag, by which the product's label is found
    address: int
    size: int
    storage: StorageWeakRef
    module: str | None
    source: str | None
    role: str


def storages_in(value):
    tensors = (each for each in tree_leaves(value) if isinstance(each, torch.Tensor))
    return {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}


class Oracle(TorchDispatchMode):
    def __init__(self, model):
        super().__init__()
        self.blocks, self._latest, self._running, self._nodes, self._operators = [], {}, [], {}, 0
        for name, module in model.named_modules():
            module.register_forward_pre_hook(lambda *_, name=name: self._running.append(name))
            module.register_forward_hook(lambda *_: self._leave(), always_call=True)

    def _leave(self):
        self._running.pop()
        for block in self._latest.values() if not self._running else ():
            if block.role == "temporary" and not block.storage.expired():
                block.role = "output"

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        node = torch._C._current_autograd_node()
        if node is None:
            frame = sys._getframe()
            while frame.f_code.co_filename.startswith(_NOT_LINES):
                frame = frame.f_back
            source = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
            place = (self._running[-1] if self._running else None, source)
            self._nodes.setdefault(torch.autograd._get_sequence_nr() - 1, place)
        else:
            place = self._nodes.get(node._sequence_nr(), (None, None))
        self._operators += 1
        with inductor_mem.tag(str(self._operators)):
            result = operator(*args, **(kwargs or {}))
        given = storages_in((args, kwargs))
        for address, storage in storages_in(result).items():
            if address not in given and storage.nbytes():
                role = "temporary" if self._running or node is not None else "user_tensor"
                block = Block(self._operators, address, storage.nbytes(), StorageWeakRef(storage), *place, role)
                self.blocks.append(block)
                self._latest[address] = block
        return result

    def _block_of(self, tensor):
        block = self._latest.get(tensor.untyped_storage().data_ptr())
        return None if block is None or block.storage.expired() else block

    def note_saved(self, loss):
        waiting, seen = [loss.grad_fn], set()
        while waiting:
            if (node := waiting.pop()) is None or node in seen:
                continue
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            for saved in tree_leaves([getattr(node, name) for name in dir(node) if name.startswith("_saved_")]):
                if isinstance(saved, torch.Tensor) and (block := self._block_of(saved)):
                    block.role = "saved_activation"

    def note_gradients(self, model):
        for name, parameter in model.named_parameters():
            if parameter.grad is not None and (block := self._block_of(parameter.grad)):
                block.role, block.module = "gradient", name.rpartition(".")[0]
