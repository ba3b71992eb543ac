"""Device and dtype selection, and mixed precision."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from workbench.common import distributed
from workbench.common.errors import WorkbenchError

Device = str | torch.device | None  # a `device` argument, which `select_device` resolves
CPU = torch.device("cpu")
_backends: Any = torch.backends
FP32_SETTINGS = (
    _backends.cudnn.conv,
    _backends.cudnn.rnn,
    _backends.cuda.matmul,
    _backends.mkldnn.conv,
    _backends.mkldnn.rnn,
    _backends.mkldnn.matmul,
)


def select_device(device: Device = None) -> torch.device:
    """Resolve and validate a `device` argument.

    Args:
        device: "cpu", "cuda" or "cuda:N". None selects CUDA if it is available, and else the CPU.
            Under a launcher, CUDA without an index is the GPU of the process's local rank.

    Raises:
        WorkbenchError: If `device` is not such a name, or the machine has no such GPU.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    name = str(device)
    if not re.fullmatch(r"(cpu|cuda)(:(0|[1-9][0-9]?))?", name):
        raise WorkbenchError(f"device must be 'cpu', 'cuda' or 'cuda:N'; got device={name!r}.")
    if name == "cuda" and (local_rank := distributed.get_local_rank()) is not None:
        name = f"cuda:{local_rank}"
    selected = torch.device(name)
    if selected.type == "cuda" and (selected.index or 0) >= (count := torch.cuda.device_count()):
        raise WorkbenchError(
            f"device={name!r} is not available: PyTorch finds {count} CUDA devices on this machine."
        )
    return selected


def get_module_device(module: torch.nn.Module) -> torch.device:
    """Return the device of a module's parameters."""
    return next(module.parameters()).device


def select_compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return float32 for "fp32", and for "auto" the native 16-bit type of `device`, if any."""
    if precision == "fp32":
        return torch.float32
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float16
    capabilities = torch.cpu.get_capabilities()
    has_bf16 = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if has_bf16 else torch.float32


@contextmanager
def autocast(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Compute in `dtype` on `device`. float32 means IEEE float32, because TF32 breaks parity."""
    is_mixed = dtype != torch.float32
    with (
        nullcontext() if is_mixed else _use_ieee_float32(),
        torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed),
    ):
        yield


@contextmanager
def _use_ieee_float32() -> Iterator[None]:
    """Override the settings that let float32 operations round to TF32 or bfloat16."""
    previous = [
        (setting, setting.fp32_precision)
        for setting in FP32_SETTINGS
        if setting.fp32_precision != "ieee"
    ]
    try:
        for setting, _ in previous:
            setting.fp32_precision = "ieee"
        yield
    finally:
        for setting, precision in previous:
            setting.fp32_precision = "none"  # a setting that inherited its value inherits again
            # "tf32" is cuDNN's own default. If it became inherited, a later change of the parent
            # would contradict `cudnn.allow_tf32`, which `torch.export` then fails to read.
            is_cudnn_default = precision == "tf32" and setting in FP32_SETTINGS[:2]
            if is_cudnn_default or setting.fp32_precision != precision:
                setting.fp32_precision = precision


class Float32Linear(torch.nn.Linear):
    """A linear layer that ignores autocast, since an effect is a small difference of logits."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Map (..., in_features) of any floating-point dtype to float32 (..., out_features)."""
        with autocast(torch.float32, features.device):
            return super().forward(features.float())


def cast_weights(module: torch.nn.Module, dtype: torch.dtype) -> None:
    """Cast in place, for inference, the weights that autocast would cast at every call."""
    for layer in module.modules():
        if (
            isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)
            and type(layer) is not Float32Linear
        ):
            layer.to(dtype)
