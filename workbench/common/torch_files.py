"""A reader for the files of `torch.save` that runs no code, and depends on no torch version.

Since torch 1.6 such a file is a zip archive of a pickle and one record for each storage. Before, it
was five pickles (magic number, format version, platform, content, storage keys), followed by each
storage as an int64 element count and little-endian data. The pickle opcodes are interpreted here,
so no name in the file is ever imported, and memory is bounded by the file size.
"""

import io
import math
import mmap
import pickle
import pickletools
import struct
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

ZIP_SIGNATURE = b"PK\x03\x04"
MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
FORMAT_VERSION = 1001
STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
}
# Values that training scripts save beside a model. Each is read as its first argument.
PASSTHROUGH_CALLABLES = (
    "collections.Counter",  # the milestones of a learning-rate scheduler
    "torch.Size",
    "torch.device",
    "torch._utils._rebuild_parameter",
    "__builtin__.set",
    "_codecs.encode",  # bytes
)
# Opcodes that push their argument. The two BINSTRING opcodes are Python 2's `str`.
LITERAL_OPCODES = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NONE"}
    | {"BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"}
)
TUPLE_LENGTHS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class ChecksumError(Exception):
    """The content of a file differs from its stored checksum."""


def read_torch_file(path: Path) -> Any:
    """Read the dense tensors and plain values of a torch file, on the CPU.

    Raises:
        pickle.UnpicklingError: The file names a callable that does not build such a value.
        ChecksumError: A record of a zip archive is damaged.
        Exception: The file is truncated or malformed. The type depends on the position.
    """
    with path.open("rb") as file:
        # Unlike a file, a memory map does not allocate the requested length of a short read.
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        read = _read_archive if content[:4] == ZIP_SIGNATURE else _read_legacy_container
        return read(file, content)


def _read_legacy_container(file: io.BufferedReader, content: mmap.mmap) -> Any:
    reader = _PickleReader(
        len(content), lambda key, dtype, count: torch.empty(count, dtype=dtype, device="cpu")
    )
    if [reader.read_pickle(content) for _ in range(2)] != [MAGIC_NUMBER, FORMAT_VERSION]:
        raise ValueError("unknown magic number or format version")
    _, value, storage_keys = (reader.read_pickle(content) for _ in range(3))
    file.seek(content.tell())
    for key in storage_keys:  # the data is unaligned, so it is copied and not mapped
        storage = reader.storages.pop(_check_key(key))
        element_count = int.from_bytes(file.read(8), "little")
        buffer = storage.view(torch.uint8).numpy().data
        if element_count != storage.numel() or file.readinto(buffer) != storage.nbytes:
            raise ValueError("a storage has the wrong size")
    if reader.storages:
        raise ValueError("a storage has no data")
    return value


def _read_archive(file: io.BufferedReader, content: mmap.mmap) -> Any:
    """Map the storages of a zip archive, and verify the CRC-32 of each record that is read."""
    with zipfile.ZipFile(file) as archive:
        records = {record.filename.partition("/")[2]: record for record in archive.infolist()}
    # The checksums are all 0 after `torch.serialization.set_crc32_options(False)`.
    has_checksums = any(record.CRC for record in records.values())

    def map_record(name: str) -> memoryview:
        record = records[name]
        if record.compress_type != zipfile.ZIP_STORED:
            raise zipfile.BadZipFile("torch.save does not compress records")
        # The 30-byte local header ends with the lengths of the name and of the padding after it.
        lengths = struct.unpack_from("<2H", content, record.header_offset + 26)
        start = record.header_offset + 30 + sum(lengths)
        data = memoryview(content)[start : start + record.file_size]
        if has_checksums and zlib.crc32(data) != record.CRC:
            raise ChecksumError(f"the checksum of its record {name} does not match")
        return data

    def map_storage(key: str, dtype: torch.dtype, element_count: int) -> Tensor:
        data = map_record(f"data/{key}")
        if len(data) != element_count * dtype.itemsize:
            raise ValueError("a storage has the wrong size")
        if not element_count:
            return torch.empty(0, dtype=dtype, device="cpu")
        storage = torch.frombuffer(data, dtype=dtype)
        return storage.clone() if storage.data_ptr() % dtype.itemsize else storage

    if "byteorder" in records and map_record("byteorder") != b"little":
        raise ValueError("the storages are not little-endian")
    return _PickleReader(len(content), map_storage).read_pickle(io.BytesIO(map_record("data.pkl")))


def _check_key(key: object) -> Any:
    """Reject containers as keys: hashing a nested tuple can overflow the C stack."""
    if not isinstance(key, str | int | float | None):
        raise ValueError(f"a dict key has the type {type(key).__name__}")
    return key


def _build_ordered_dict(items: list | None = None) -> OrderedDict:
    """Python 2 passes `items`. They are consumed, so that the memo cannot multiply them."""
    result = OrderedDict((_check_key(key), value) for key, value in items or [])
    list.clear(items or [])
    return result


class _PickleReader:
    """An interpreter for the pickle opcodes that tensors and plain values need.

    Args:
        file_size: The size of the file in bytes, which bounds its storages and tensors.
        create_storage: Returns the flat tensor for a storage's key, dtype and element count.
    """

    def __init__(
        self, file_size: int, create_storage: Callable[[str, torch.dtype, int], Tensor]
    ) -> None:
        self.file_size = file_size
        self.create_storage = create_storage
        self.storages: dict[str, Tensor] = {}
        self.unallocated_bytes = file_size
        self.globals: dict[str, torch.dtype | Callable[..., Any]] = {
            **STORAGE_DTYPES,
            **{str(dtype): dtype for dtype in STORAGE_DTYPES.values()},
            **dict.fromkeys(PASSTHROUGH_CALLABLES, lambda value, *_: value),
            "collections.OrderedDict": _build_ordered_dict,
            "torch._utils._rebuild_tensor": self._build_tensor,
            "torch._utils._rebuild_tensor_v2": self._build_tensor,
        }

    def read_pickle(self, stream: mmap.mmap | io.BytesIO) -> Any:
        """Read the next pickle of `stream`, and add its storages to `self.storages`."""
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[int, Any] = {}

        def pop_from(start: int) -> list[Any]:
            items = stack[start:]
            del stack[start:]
            return items

        argument: Any
        for opcode, argument, _ in pickletools.genops(stream):  # type: ignore[arg-type]
            match opcode.name:
                case "PROTO" | "FRAME" | "STOP":
                    pass
                case name if name in LITERAL_OPCODES:
                    stack.append(argument)
                case "NEWTRUE" | "NEWFALSE":
                    stack.append(opcode.name == "NEWTRUE")
                case "EMPTY_LIST":
                    stack.append([])
                case "EMPTY_DICT":
                    stack.append({})
                case "MARK":
                    marks.append(len(stack))
                case name if name in TUPLE_LENGTHS:
                    stack.append(tuple(pop_from(len(stack) - TUPLE_LENGTHS[name])))
                case "TUPLE":
                    stack.append(tuple(pop_from(marks.pop())))
                case "APPEND" | "APPENDS":
                    items = pop_from(-1 if opcode.name == "APPEND" else marks.pop())
                    list.extend(stack[-1], items)
                case "SETITEM" | "SETITEMS":
                    items = pop_from(-2 if opcode.name == "SETITEM" else marks.pop())
                    pairs = zip(map(_check_key, items[::2]), items[1::2], strict=True)
                    stack[-1].update(pairs)
                case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                    memo[len(memo) if argument is None else argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case "GLOBAL" | "STACK_GLOBAL":
                    name = ".".join(argument.split(" ") if argument else pop_from(-2))
                    if name not in self.globals:
                        raise pickle.UnpicklingError(name)
                    stack.append(self.globals[name])
                case "REDUCE":  # the only callables on the stack are those of `self.globals`
                    function, arguments = pop_from(-2)
                    stack.append(function(*arguments[:7]))
                case "BUILD":  # only a state dict has an attribute, which lists its modules
                    metadata = dict.get(stack.pop(), "_metadata")
                    if isinstance(stack[-1], OrderedDict) and isinstance(metadata, dict):
                        vars(stack[-1])["_metadata"] = metadata
                case "BINPERSID":
                    stack.append(self._get_storage(*stack.pop()))
                case name:
                    raise pickle.UnpicklingError(name)
        (value,) = stack
        return value

    def _get_storage(
        self,
        kind: str,
        dtype: torch.dtype,
        key: str,
        device: str,
        element_count: int,
        view: tuple[str, int, int] | None = None,
    ) -> Tensor:
        """Resolve a persistent id to a flat tensor. `device` is ignored."""
        if kind != "storage" or type(element_count) is not int or not isinstance(key, str):
            raise ValueError("a persistent id is not a storage")
        if key not in self.storages:
            self.unallocated_bytes -= element_count * dtype.itemsize
            if self.unallocated_bytes < 0:
                raise ValueError("the storages are larger than the file")
            self.storages[key] = self.create_storage(key, dtype, element_count)
        return self.storages[key] if view is None else self.storages[key].narrow(0, *view[1:])

    def _build_tensor(
        self, storage: Tensor, offset: int, shape: tuple[int, ...], stride: tuple[int, ...], *_: Any
    ) -> Tensor:
        # A stride of 0 lets a small storage claim any number of elements.
        if len(shape) > 64 or math.prod(map(int, shape)) > self.file_size:
            raise ValueError("a tensor is larger than the file")
        return storage.as_strided(shape, stride, storage.storage_offset() + offset)
