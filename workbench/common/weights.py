"""Tensor files: reading without running code, atomic writing, and strict loading into modules."""

import os
import pickle
import re
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import write_atomically
from workbench.common.fingerprints import TIMESTAMP_RESOLUTION_NS
from workbench.common.torch_files import ChecksumError, read_torch_file

Weights = dict[str, Tensor]
CHECKSUM_KEY = "workbench_crc32"  # in the metadata of a safetensors file
_verified_versions: set[tuple[int, ...]] = set()  # identified by inode, size and timestamps


def read_tensors(path: Path) -> Any:
    """Read a safetensors or torch file on the CPU, and verify its checksum if it has one.

    Returns:
        The content of the file. Only tensors and plain values are accepted.

    Raises:
        WorkbenchError: The file is missing or damaged, or its pickle names other callables.
    """
    if not (path.is_file() and os.access(path, os.R_OK)):
        raise WorkbenchError(f"There is no file {path}, or it is not readable.")
    try:
        if path.suffix.lower() == ".safetensors":
            return _read_safetensors(path)
        return read_torch_file(path)
    except ChecksumError as error:
        cause = f"it is damaged: {error}"
    except pickle.UnpicklingError:
        cause = "it is damaged, or holds objects that only running its code could rebuild"
    except Exception as error:  # a truncated pickle raises many exception types
        cause = f"it is truncated or damaged ({type(error).__name__})"
    raise WorkbenchError(f"Cannot read tensors from {path}: {cause}.")


def _read_safetensors(path: Path) -> Weights:
    """Read a file. The checksum of an unchanged file is verified once in each process."""
    status = path.stat()
    version = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    is_version_unique = time.time_ns() - status.st_ctime_ns > TIMESTAMP_RESOLUTION_NS
    with safetensors.safe_open(path, framework="pt") as file:
        expected = (file.metadata() or {}).get(CHECKSUM_KEY)
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    if version in _verified_versions:
        return tensors
    if expected is not None and _compute_checksum(tensors) != expected:
        names = _find_non_finite(tensors)
        detail = f", and {format_list(names, 3)} have NaN or infinite values" if names else ""
        raise ChecksumError(f"its checksum does not match{detail}")
    if is_version_unique:
        _verified_versions.add(version)
    return tensors


def _compute_checksum(tensors: Mapping[str, Tensor]) -> str:
    """Compute the CRC-32 of the names, dtypes, shapes and bytes of contiguous CPU tensors."""
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {[*tensor.shape]}".encode(), checksum)
        flat = tensor.as_strided([tensor.numel()], [1])
        checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def check_finite(weights: Mapping[str, Tensor], source: object) -> None:
    """Raise a WorkbenchError that names `source` if a tensor has a NaN or infinite value.

    A `*.mean` buffer that is NaN throughout has not been measured yet, and is accepted.
    """
    if names := _find_non_finite(weights):
        raise WorkbenchError(
            f"{source} has weights that are not finite (NaN or infinity) in "
            f"{format_list(names, 3)}. Its training diverged, or the file is damaged."
        )


def _find_non_finite(weights: Mapping[str, Tensor]) -> list[str]:
    return [
        name
        for name, tensor in weights.items()
        # The sum is faster than the exact test, and is finite only if every element is.
        if tensor.is_floating_point()
        and not (tensor.sum().isfinite() or tensor.isfinite().all())
        and not (name.endswith(".mean") and tensor.isnan().all())
    ]


@dataclass(frozen=True)
class NamedTensors:
    """A view of an external state dict that records which tensors have been read.

    Attributes:
        tensors: The whole state dict.
        source: The file that error messages name.
        prefix: What is prepended to every requested name.
        used_names: The full names that have been read, shared with the views of `with_prefix`.
    """

    tensors: Mapping[str, Tensor]
    source: object
    prefix: str = ""
    used_names: set[str] = field(default_factory=set)

    def __getitem__(self, name: str) -> Tensor:
        full_name = self.prefix + name
        if full_name not in self.tensors:
            raise WorkbenchError(f"{self.source} lacks the tensor {full_name}.")
        self.used_names.add(full_name)
        return self.tensors[full_name]

    def get_tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Return a tensor, or raise a `WorkbenchError` unless it exists and has `shape`."""
        tensor = self[name]
        if tuple(tensor.shape) != tuple(shape):
            raise WorkbenchError(
                f"In {self.source}, {self.prefix}{name} has the shape {tuple(tensor.shape)}, "
                f"but the other tensors require {tuple(shape)}."
            )
        return tensor

    def with_prefix(self, prefix: str) -> "NamedTensors":
        """Return a view whose prefix is extended by `prefix`."""
        return replace(self, prefix=self.prefix + prefix)

    def list_names(self) -> list[str]:
        """Return the names that start with the prefix, with the prefix removed."""
        return [
            name.removeprefix(self.prefix) for name in self.tensors if name.startswith(self.prefix)
        ]


def write_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    """Write a safetensors file atomically, with the checksum that `read_tensors` verifies."""
    with write_atomically(path) as temporary_path:
        tensors = {name: tensor.detach().contiguous().cpu() for name, tensor in weights.items()}
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode  # safetensors restricts it to the owner
        try:
            safetensors.torch.save_file(
                tensors, temporary_path, {CHECKSUM_KEY: _compute_checksum(tensors)}
            )
        except safetensors.SafetensorError as error:
            match = re.search(r"os error (\d+)", str(error))
            if not match:
                raise
            error_number = int(match[1])
            raise OSError(error_number, os.strerror(error_number), path) from None
        temporary_path.chmod(default_mode)


def write_state(path: Path, state: Mapping[str, Any]) -> None:
    """Write nested tensors and plain values atomically and durably, as a checksummed archive."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # closing the archive hides why a write failed
            raise error.__context__ or error from None
        file.flush()
        os.fsync(file.fileno())


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """Load a state dict strictly, casting each tensor to the module's dtype.

    Args:
        module: The target. On the meta device, it is assigned the tensors instead of copies.
        weights: The state dict.
        source: The file that error messages name.

    Raises:
        WorkbenchError: If a tensor is missing, unexpected, of the wrong shape or not finite.
    """
    expected = module.state_dict()
    mismatches = {
        "lacks the tensors": [name for name in expected if name not in weights],
        "has the unexpected tensors": [name for name in weights if name not in expected],
        "has the wrong shape for the tensors": [
            f"{name} ({tuple(weights[name].shape)}, not {tuple(tensor.shape)})"
            for name, tensor in expected.items()
            if name in weights and weights[name].shape != tensor.shape
        ],
    }
    for description, names in mismatches.items():
        if names:
            raise WorkbenchError(f"{source} {description} {format_list(names)}.")
    converted = {name: weights[name].to(tensor.dtype) for name, tensor in expected.items()}
    # A registered module may be built with non-finite constants, such as a mask of -inf.
    constants = {
        name
        for name, buffer in module.named_buffers(remove_duplicate=False)
        if name in converted
        and not buffer.is_meta
        and torch.equal(buffer.cpu(), converted[name].cpu())
    }
    check_finite(
        {name: tensor for name, tensor in converted.items() if name not in constants}, source
    )
    module.load_state_dict(converted, assign=any(tensor.is_meta for tensor in expected.values()))
