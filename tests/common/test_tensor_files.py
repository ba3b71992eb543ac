"""Tensor files: torch's pre-1.6 container, checksums and non-finite weights."""

import io
import os
import pickle
import shutil
import struct
from collections import Counter, OrderedDict

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.utils.serialization import config as serialization_config

import workbench as wb
from tests.support.paths import PARITY_DIRECTORY
from workbench.common import weights
from workbench.common.torch_files import FORMAT_VERSION, MAGIC_NUMBER, STORAGE_DTYPES
from workbench.common.weights import load_weights, read_tensors, write_state, write_weights

LEGACY_HEADER = b"".join(pickle.dumps(value, 2) for value in (MAGIC_NUMBER, FORMAT_VERSION, {}))


def serialize_with_torch(content, is_zip, **options):
    buffer = io.BytesIO()
    torch.save(content, buffer, _use_new_zipfile_serialization=is_zip, **options)
    return buffer.getvalue()


def read_serialized(tmp_path, data):
    (tmp_path / "model.pth").write_bytes(data)
    return read_tensors(tmp_path / "model.pth")


def encode_python2_string(text):
    return b"U" + bytes([len(text)]) + text.encode()


def encode_long(value):
    return b"\x8a\x08" + struct.pack("<q", value)


def build_python2_file(element_count=2, length=2, stride=1, offset=0, storage_keys=("7",)):
    """Serialize OrderedDict(x=a CUDA tensor of 1.5 and 2.5) as torch 0.3 did on Python 2."""
    text = encode_python2_string
    integer = encode_long
    storage = b"(" + text("storage") + b"ctorch\nFloatStorage\n" + text("7") + text("cuda:3")
    storage += integer(element_count) + b"NtQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + integer(offset)
    tensor += integer(length) + b"\x85" + integer(stride) + b"\x85tR"
    content = b"\x80\x02ccollections\nOrderedDict\n]](" + text("x") + tensor + b"ea\x85R."
    keys = pickle.dumps([*storage_keys], 2)
    return LEGACY_HEADER + content + keys + struct.pack("<q2f", 2, 1.5, 2.5)


@pytest.mark.parametrize("is_zip", [False, True])
@pytest.mark.parametrize("protocol", [2, 4])
def test_training_checkpoint_round_trips(tmp_path, protocol, is_zip):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    model(torch.rand(4, 3)).sum().backward()
    optimizer.step()
    matrix = torch.arange(12.0).reshape(3, 4)
    tensors = {
        "model": model.state_dict(),
        "momentum": optimizer.state_dict()["state"],
        "views": [matrix.T, matrix[1:, ::2], matrix[2, 3], matrix[0].expand(2, 4), torch.ones(0)],
        "dtypes": [matrix.to(dtype) for dtype in STORAGE_DTYPES.values()],
        "parameter": model[0].weight,
    }
    values = [optimizer.state_dict()["param_groups"], scheduler.state_dict(), Counter(a=2)]
    values += [OrderedDict(é=None), (2**70, -1, (), float("inf"), True, False)]
    values += [matrix.shape, torch.float16]
    content = read_serialized(
        tmp_path, serialize_with_torch((tensors, values), is_zip, pickle_protocol=protocol)
    )
    torch.testing.assert_close(content[0], tensors, rtol=0, atol=0)
    assert content[1] == values


def test_python2_pickle_with_cuda_storage_loads_on_the_cpu(tmp_path):
    tensor = read_serialized(tmp_path, build_python2_file())["x"]
    assert (tensor.tolist(), tensor.device.type) == ([1.5, 2.5], "cpu")


@pytest.mark.parametrize(
    "sizes",
    [
        {"element_count": 2**40},
        {"element_count": -1},
        {"element_count": 3},
        {"length": 3},
        {"length": 2**40, "stride": 0},
        {"offset": 1},
        {"stride": -1},
        {"storage_keys": ()},
    ],
    ids=str,
)
def test_inconsistent_legacy_sizes_are_rejected(tmp_path, sizes):
    with pytest.raises(wb.WorkbenchError, match=r"model\.pth: it is truncated or damaged"):
        read_serialized(tmp_path, build_python2_file(**sizes))


@pytest.mark.parametrize("is_zip", [False, True])
@pytest.mark.parametrize("protocol", [2, 4])
def test_pickle_with_another_callable_is_rejected(tmp_path, protocol, is_zip):
    class CreateDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    data = serialize_with_torch(
        [torch.ones(1), CreateDirectory()], is_zip, pickle_protocol=protocol
    )
    with pytest.raises(wb.WorkbenchError, match=r"model\.pth.*running its code"):
        read_serialized(tmp_path, data)
    assert not (tmp_path / "created").exists()


def test_archive_cannot_declare_more_data_than_it_contains(tmp_path):
    class Allocate:
        def __reduce__(self):
            return bytearray, (2**33,)

    for content in Allocate(), torch.ones(1).expand(2**40), torch.empty(2**40, device="meta"):
        with pytest.raises(wb.WorkbenchError, match=r"model\.pth"):
            read_serialized(tmp_path, serialize_with_torch(content, is_zip=True))


@pytest.mark.parametrize(
    ("write", "name"), [(write_weights, "a.safetensors"), (write_state, "checkpoint.pt")]
)
def test_one_flipped_bit_fails_the_checksum(tmp_path, write, name):
    tensors = {
        "matrix": torch.rand(100, 100).T,
        "scalar": torch.tensor(2, dtype=torch.bfloat16),
        "empty": torch.ones(0, 4, dtype=torch.bool),
        "column": torch.rand(1, 5)[:, 0],
    }
    write(tmp_path / name, tensors)
    torch.testing.assert_close(read_tensors(tmp_path / name), tensors, rtol=0, atol=0)
    data = bytearray((tmp_path / name).read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / name).write_bytes(data)
    with pytest.raises(wb.WorkbenchError, match=f"{name}.*checksum"):
        read_tensors(tmp_path / name)


def test_files_without_a_checksum_open(tmp_path):
    save_file({"x": torch.ones(2)}, tmp_path / "a.safetensors")
    with serialization_config.patch("save.compute_crc32", False):
        torch.save({"x": torch.ones(2)}, tmp_path / "a.pth")
    for path in tmp_path.iterdir():
        assert read_tensors(path)["x"].tolist() == [1, 1]


def test_run_with_zeroed_weights_is_rejected(tmp_path, tiny_run):
    path = shutil.copytree(tiny_run().path, tmp_path / "run") / "weights.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(wb.WorkbenchError, match=r"weights\.safetensors.*checksum"):
        wb.Run(path.parent)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize(
    ("open_checkpoint", "name"),
    [
        (wb.Run, "roi_heads.relation.predictor.ctx_compress.weight"),
        (wb.Detector, "rpn.head.conv.weight"),
    ],
)
def test_non_finite_sgb_checkpoint_is_rejected(tmp_path, open_checkpoint, name, value):
    tensors = read_tensors(PARITY_DIRECTORY / "checkpoints" / "motifs-sum.pth")["model"]
    tensors[f"module.{name}"][2, 5] = value
    torch.save({"model": tensors}, tmp_path / "diverged.pth")
    with pytest.raises(wb.WorkbenchError, match=rf"diverged\.pth.*not finite.*{name}"):
        open_checkpoint(tmp_path / "diverged.pth")


@pytest.mark.parametrize("keep_checksum", [False, True])
def test_non_finite_run_is_rejected(tmp_path, keep_checksum):
    wb.Run(PARITY_DIRECTORY / "checkpoints" / "vtranse-gate.pth").save(tmp_path / "diverged")
    path = tmp_path / "diverged" / "weights.safetensors"
    wb.Run(path.parent)
    with safe_open(path, "pt") as file:
        metadata = file.metadata() if keep_checksum else None
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["source.detector.classifier.weight"][0, 0] = torch.nan
    save_file(tensors, path, metadata)
    for open_checkpoint in wb.Run, wb.Detector:
        with pytest.raises(wb.WorkbenchError, match=r"diverged.*NaN"):
            open_checkpoint(path.parent)


def test_constant_infinite_buffer_and_large_weights_load():
    module = torch.nn.Linear(2, 1, bias=False)
    module.register_buffer("mask", torch.tensor([0, -torch.inf]))
    weights = {"weight": torch.full((1, 2), 3e38), "mask": module.mask.clone()}
    load_weights(module, weights, "run")
    assert torch.equal(module.weight, weights["weight"])
    with pytest.raises(wb.WorkbenchError, match=r"not finite.*mask"):
        load_weights(module, weights | {"mask": torch.tensor([0, torch.nan])}, "run")


def test_checksum_is_verified_again_only_after_the_file_changes(tmp_path, monkeypatch):
    path = tmp_path / "a.safetensors"
    write_weights(path, {"a": torch.ones(4)})
    os.utime(path, (0, 0))  # so that the next write changes the modification time
    monkeypatch.setattr(weights, "TIMESTAMP_RESOLUTION_NS", -1)
    read_tensors(path)
    with monkeypatch.context() as patch:
        patch.setattr(weights, "_compute_checksum", None)
        assert read_tensors(path)["a"].tolist() == [1] * 4
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    with pytest.raises(wb.WorkbenchError, match="checksum"):
        read_tensors(path)
