"""CUDA's rules on where tensors live, held against a second CPU, so that no GPU is needed.

torch accepts the device cpu:1 and then forgets the index. This mode remembers it, as a mark on
each storage. It sees the calls that Python makes, so DDP and the optimizers run as they are.
"""

import inspect

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)
READS = {"item", "tolist", "numpy", "nonzero", "__bool__", "__float__", "__int__", "__index__"}
MAY_MIX = {"copy_", "__deepcopy__", "__set__", "_has_compatible_shallow_copy_type"}
INDEXING = {"__getitem__", "__setitem__"}


def tensors_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def on_device(tensor):
    return getattr(tensor.untyped_storage(), "on_device", False)


class SecondDevice(TorchFunctionMode):
    """Raises where CUDA would, and lists in `waits` the calls at which the host would wait."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.__name__
        tensors = tensors_in(args, kwargs)
        there = any(map(on_device, tensors))
        if func == torch.Tensor.device.__get__ and there:
            return DEVICE
        if there:
            self.check(name, tensors, kwargs)

        asked = [each for each in (*args, kwargs.get("device")) if isinstance(each, torch.device)]
        wanted = False if name == "cpu" else asked[-1] == DEVICE if asked else there
        if inspect.currentframe().f_back.f_globals["__name__"] == "torch.nn.utils.clip_grad":
            wanted = there  # it has its devices from C++, without the index
        moves = name in ("to", "cpu", "tensor", "as_tensor", "asarray") and wanted != there
        if moves and not kwargs.get("non_blocking"):
            self.waits.append(name)
        if asked and not moves and name in ("to", "as_tensor", "asarray"):  # or it would copy
            args = [torch.device("cpu") if isinstance(a, torch.device) else a for a in args]
            kwargs = kwargs | ({"device": "cpu"} if "device" in kwargs else {})
        result = func(*args, **kwargs)
        result = result.clone() if moves else result
        if wanted and name not in MAY_MIX:
            for tensor in tensors_in(result):
                tensor.untyped_storage().on_device = True
        return result

    def check(self, name, tensors, kwargs):
        if name == "__array__" or (name == "numpy" and not kwargs.get("force")):
            raise TypeError("a tensor on the device cannot become a NumPy array")
        mixed = any(each.ndim and not on_device(each) for each in tensors)
        indexed = name in INDEXING and on_device(tensors[0])
        if mixed and not indexed and name not in MAY_MIX:
            raise RuntimeError(f"{name} mixes tensors of the device and of the host")
        masked = indexed and any(each.dtype == torch.bool for each in tensors[1:])
        if name in READS or mixed or masked:
            self.waits.append(name)
