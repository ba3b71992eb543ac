"""ONNX translations of the PyTorch operators that the models use and `torch.onnx` lacks."""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset20

op: Any = opset20  # its annotations reject Python scalars, which it converts at run time


def translate_stable_sort(
    self: Any, stable: bool = True, dim: int = -1, descending: bool = False
) -> tuple[Any, Any]:
    """Sort with TopK, which is stable: its specification breaks ties by the lower index."""
    size = op.Gather(op.Shape(self), op.Constant(value_ints=[dim]))
    return op.TopK(self, size, axis=dim, largest=descending, sorted=True)


def translate_searchsorted(sorted_sequence: Any, self: Any) -> Any:
    """Count the entries of a fixed 1-D table that are below each key, by a binary search."""
    row_count = sorted_sequence.shape[0]
    counts = op.Sub(self, self)
    for bit in reversed(range(row_count.bit_length())):
        candidates = op.Min(op.Add(counts, 1 << bit), op.Constant(value_int=row_count))
        is_below = op.Less(op.Gather(sorted_sequence, op.Sub(candidates, 1)), self)
        counts = op.Where(is_below, candidates, counts)
    return counts


TRANSLATIONS: dict[Callable[..., Any], Any] = {
    torch.ops.aten.sort.stable: translate_stable_sort,
    torch.ops.aten.searchsorted.Tensor: translate_searchsorted,
}
