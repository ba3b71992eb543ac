"""The streaming JSON reader, against `json.loads`."""

import json
import random

import pytest

import workbench as wb
from tests.support.fuzzing import corrupt_bytes
from workbench.common import json_stream

DOCUMENT = {
    "count": -12345.678e-9,
    "images": [
        {"id": 'a } and a " in é😀', "scores": [[0.25, 1e-30], [-float("inf"), None]]},
        {"file": "caf\udce9", "inner": {"deep": [{}]}},
        123456789,
        [],
    ],
    "empty": {},
    "last": True,
}


def read_document(path):
    document = {}
    for key, position, value in json_stream.iterate_json_members(path, "images"):
        document[key] = value if position is None else [*document[key], value]
    return document


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("indent", [None, 2])
def test_chunk_boundary_can_be_anywhere(tmp_path, monkeypatch, encoding, indent):
    (path := tmp_path / "a.json").write_text(json.dumps(DOCUMENT, indent=indent), encoding)
    for chunk_size in range(1, 80):
        monkeypatch.setattr(json_stream, "CHUNK_SIZE", chunk_size)
        assert read_document(path) == DOCUMENT


def test_invalid_json_is_rejected_at_the_same_position_as_by_the_standard_library(
    tmp_path, monkeypatch
):
    rng, path, text = random.Random(0), tmp_path / "a.json", json.dumps(DOCUMENT, indent=1)
    for _ in range(400):
        monkeypatch.setattr(json_stream, "CHUNK_SIZE", rng.randint(1, 200))
        path.write_bytes(b"{\n" + corrupt_bytes(text[2:].encode(), rng))
        try:
            expected = json.loads(path.read_bytes())
        except ValueError as error:
            # Newer Pythons name a trailing comma's own line.
            has_position = hasattr(error, "lineno") and "trailing" not in str(error)
            position = f"line {error.lineno} column {error.colno}" if has_position else ""
            with pytest.raises(wb.WorkbenchError, match=f"not valid JSON: .*{position}"):
                read_document(path)
        else:
            assert read_document(path) == expected
