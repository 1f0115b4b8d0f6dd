"""Counts the tensors that code makes, which the allocator's habits do not blur."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorMeter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest_elements = self.peak_bytes = 0
        self._alive = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not (tensor.is_mkldnn or tensor.is_meta or function.is_view):
                storage = tensor.untyped_storage()
                self.largest_elements = max(self.largest_elements, storage.nbytes() // tensor.element_size())
                if storage.data_ptr() not in self._alive:
                    self._alive[storage.data_ptr()] = storage.nbytes()
                    self.peak_bytes = max(self.peak_bytes, sum(self._alive.values()))
                    weakref.finalize(storage, self._alive.pop, storage.data_ptr(), None)
        return result
