"""A stand-in for a GPU, on which tensors really compute, and which refuses what a GPU would.

It takes the name of PyTorch's `meta` device. An operator fails if it mixes its tensors with the CPU's, or
makes float64 there, which Apple's GPUs lack. Its tensors have no `numpy()`.
"""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten


class _Held(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        assert values.dtype != torch.float64, "float64 on the device"
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.held = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("a tensor was left on the device")


class OtherDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()
        """How often each operator ran, by its name and whether that was on the device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_there = any(isinstance(each, _Held) for each in tensors)
        if is_there and func is not aten.copy_.default:
            # As on a GPU, scalars and indices may come from the CPU.
            read = args[:1] if func is aten.index.Tensor else tensors
            assert all(isinstance(x, _Held) or x.ndim == 0 for x in read), f"{func} mixes devices"
        if kwargs.get("device") is not None:
            is_there, kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
        self.counts[func.overloadpacket.__name__, is_there] += 1
        inner, keywords = tree_map_only(_Held, lambda each: each.held, (args, kwargs))
        result = func(*inner, **keywords)
        if func._schema.is_mutable and func._schema.arguments[0].is_write:
            return args[0]
        return tree_map_only(torch.Tensor, _Held, result) if is_there else result
