"""Any input to the project's own parsers gives a result or a WorkbenchError.

Set FUZZ_ROUNDS to a multiple of the default, and FUZZ_SEED, for a longer search.
"""

import json
import os
import random

import pytest
import torch

import workbench as wb
from tests.support.fuzzing import (
    build_checkpoint_seeds,
    generate_caption,
    generate_json,
    mutate_bytes,
)
from tests.support.markers import requires_parser
from tests.support.paths import PARITY_DIRECTORY
from workbench.common import json_stream
from workbench.common.weights import read_tensors, write_weights
from workbench.retrieval import parser
from workbench.runs.storage.sgb_import import import_sgb_checkpoint

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))


@pytest.fixture
def rng():
    return random.Random(int(os.environ.get("FUZZ_SEED", "0")))


def test_mutated_checkpoint_loads_or_names_its_file(tmp_path, rng):
    write_weights(tmp_path / "a.safetensors", {"x": torch.ones(2, 3), "y": torch.arange(4)})
    seeds = [*build_checkpoint_seeds(), (".safetensors", (tmp_path / "a.safetensors").read_bytes())]
    messages, round_count = [], 600 * ROUNDS
    for _ in range(round_count):
        suffix, data = rng.choice(seeds)
        path = tmp_path / f"mutated{suffix}"
        path.unlink(missing_ok=True)
        path.write_bytes(mutate_bytes(data, rng))
        try:
            read_tensors(path)
        except wb.WorkbenchError as error:
            messages.append(str(error))
    assert all("mutated" in message and "MemoryError" not in message for message in messages)
    assert 0 < len(messages) < round_count


def test_sgb_checkpoint_with_a_malformed_tensor_imports_or_names_its_file(tmp_path, rng):
    source = read_tensors(PARITY_DIRECTORY / "checkpoints/vctree-sum.pth")["model"]
    # The importer reads the model's sizes from these.
    markers = (
        "layer1.0.conv",
        "stem.conv1",
        "inner1",
        "fc6",
        "fc7",
        "cls_score",
        "emb",
        "compress",
    )
    names = [name for name in source if any(marker in name for marker in markers)]
    messages = []
    for _ in range(8 * ROUNDS):
        name = rng.choice(names)
        shape = [rng.choice([0, 1, 2, 3]) for _ in range(rng.randrange(5))]
        tensor = torch.ones(shape, dtype=rng.choice([torch.float32, torch.int64, torch.bool]))
        name = name.replace(".0.", rng.choice([".0.", ".0.", ".x.", ".99999999."]))
        torch.save({"model": source | {name: tensor}}, tmp_path / "malformed.pth")
        try:
            import_sgb_checkpoint(tmp_path / "malformed.pth", None)
        except wb.WorkbenchError as error:
            messages.append(str(error))
    assert messages
    assert [message for message in messages if "malformed.pth" not in message] == []


def test_json_stream_agrees_with_the_standard_library(tmp_path, monkeypatch, rng):
    def read_document():
        document = {}
        for key, index, value in json_stream.iterate_json_members(path, "images"):
            document[key] = value if index is None else [*document[key], value]
        return document

    path, accepted_count = tmp_path / "a.json", 0
    for _ in range(600 * ROUNDS):
        monkeypatch.setattr(json_stream, "CHUNK_SIZE", rng.choice([1, 7, 50, 1 << 22]))
        path.write_bytes(data := generate_json(rng))
        try:
            expected = json.loads(data)
        except (ValueError, RecursionError):
            expected = None
        if isinstance(expected, dict):
            assert repr(read_document()) == repr(expected), data
            accepted_count += 1
        else:
            with pytest.raises(wb.WorkbenchError, match=r"a\.json"):
                read_document()
    assert accepted_count


def test_json_stream_reads_a_long_float_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "CHUNK_SIZE", 4500)
    path = tmp_path / "a.json"
    path.write_text('{"a": ' + "9" * 5000 + "e-5000}")
    assert list(json_stream.iterate_json_members(path)) == [("a", None, 1.0)]


@requires_parser
def test_any_caption_gives_a_valid_graph_or_exceeds_the_limit(rng):
    messages, relation_count = [], 0
    for _ in range(100 * ROUNDS):
        caption = generate_caption(rng)
        try:
            graph = parser.parse_caption(caption)
        except wb.WorkbenchError as error:
            messages.append(str(error))
            continue
        assert all(graph.entities), caption
        for subject, target, predicate in graph.relations:
            assert subject != target, caption
            assert max(subject, target) < len(graph.entities), caption
            assert predicate, caption
        relation_count += len(graph.relations)
    assert relation_count
    assert all("longer than the limit" in message for message in messages)


@pytest.mark.parametrize("caption", ["cat," * 1000, "!" * 5000, "a" * 10**6], ids=len)
def test_long_caption_without_spaces_is_rejected(caption):
    with pytest.raises(wb.WorkbenchError, match="longer than the limit"):
        parser._normalize_caption(caption)
