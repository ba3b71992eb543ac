"""A simulated GPU, for machines that have none.

Tensors that were sent to the device are marked. As CUDA does, this refuses to mix them with the
host's or to convert them to NumPy, and it counts each call that would block the host.
"""

import sys
from collections import Counter
from weakref import WeakSet

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

SIMULATED_DEVICE = torch.device("cpu", 1)
READ_OPERATIONS = {"item", "tolist", "cpu", "__bool__", "__int__", "__float__", "__index__"}
DYNAMIC_SHAPE_OPERATIONS = {
    "nonzero",
    "unique",
    "bincount",
    "masked_select",
    "nms",
    "repeat_interleave",
}
UPLOAD_OPERATIONS = {"tensor", "as_tensor", "new_tensor", "to"}
# These take arguments on both devices: weights are copied, and an LSTM's lengths stay on the host.
MIXED_DEVICE_OPERATIONS = {"copy_", "to", "lstm", "_has_compatible_shallow_copy_type", "__set__"}


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.memory, self.synchronizations = WeakSet(), Counter()

    def is_on_device(self, tensor):
        return not tensor.is_mkldnn and tensor.untyped_storage() in self.memory

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), options or {}
        if name == "__get__":
            return self._get_attribute(function, *arguments)
        leaves = tree_leaves((arguments, options))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        device_tensors = [x for x in tensors if self.is_on_device(x)]
        requested = [x == SIMULATED_DEVICE for x in leaves if isinstance(x, torch.device)]
        if name == "to":
            requested += [self.is_on_device(x) for x in tensors[1:]]
        is_device_result = name != "cpu" and (requested[0] if requested else bool(device_tensors))
        self._check_call(name, arguments, options, tensors, device_tensors, is_device_result)

        arguments, options = tree_map(_map_to_cpu, (arguments, options))
        result = function(*arguments, **options)
        if name in ("to", "cpu") and is_device_result != self.is_on_device(arguments[0]):
            result = result.clone()
        if is_device_result and name not in ("copy_", "_parse_to"):
            outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            self.memory.update(x.untyped_storage() for x in outputs if not x.is_mkldnn)
        return (
            (SIMULATED_DEVICE, *result[1:]) if name == "_parse_to" and is_device_result else result
        )

    def _get_attribute(self, getter, tensor):
        name, value = getter.__self__.__name__, getter(tensor)
        if not self.is_on_device(tensor):
            return value
        if name == "grad" and value is not None:
            self.memory.add(value.untyped_storage())
        return {"device": SIMULATED_DEVICE, "is_cuda": True, "is_cpu": False}.get(name, value)

    def _check_call(self, name, arguments, options, tensors, device_tensors, is_device_result):
        host_tensors = [x for x in tensors if x.ndim and not self.is_on_device(x)]
        is_blocking = bool(device_tensors) and name in READ_OPERATIONS | DYNAMIC_SHAPE_OPERATIONS
        if name in ("__getitem__", "__setitem__") and device_tensors:
            if not self.is_on_device(arguments[0]):
                raise RuntimeError("A tensor on the host is indexed by one on the device.")
            index = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            is_blocking = any(
                x.dtype == torch.bool or not x.ndim or not self.is_on_device(x)
                if isinstance(x, torch.Tensor)
                else hasattr(x, "__len__")
                for x in index
            )
        elif device_tensors and name in ("numpy", "__array__"):
            raise TypeError("A tensor on the device cannot become a NumPy array.")
        elif device_tensors and host_tensors and name not in MIXED_DEVICE_OPERATIONS:
            raise RuntimeError(f"{name} got tensors from both the host and the device.")
        elif name in UPLOAD_OPERATIONS and not options.get("non_blocking"):
            is_blocking = is_device_result != (name == "to" and self.is_on_device(arguments[0]))
        if is_blocking:
            self.synchronizations[_find_caller()] += 1


def _map_to_cpu(value):
    return (
        torch.device("cpu")
        if isinstance(value, torch.device) and value == SIMULATED_DEVICE
        else value
    )


def _find_caller():
    frame = sys._getframe()
    while frame.f_back and not frame.f_globals["__name__"].startswith("workbench"):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}"
