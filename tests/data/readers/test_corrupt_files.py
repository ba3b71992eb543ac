"""A randomly corrupted annotation or image file either loads or raises a WorkbenchError."""

import json
import random

import numpy as np
import pytest

import workbench as wb
from tests.support.dataset_files import (
    CSV_HEADER,
    FILE_BUILDERS,
    build_table_files,
    write_files,
    write_image,
)
from tests.support.fuzzing import corrupt_bytes

pytestmark = pytest.mark.filterwarnings("error")


ITERATION_COUNT = 150


JSON_VALUES = [None, True, -1, 0, 1, 2, 7.5, 10**30, 1e300, float("nan"), "", " ", "7", "x", "\0"]
JSON_VALUES += ["\ud800", "a/../b", [], [[]], [1], [None], ["a"], {}, {"id": 1}, [1, 2, 3, 4]]


CSV_CELLS = [
    "",
    "-1",
    "0",
    "0.5",
    "1e999",
    "nan",
    "1,5",
    "1.234",
    '"',
    ";",
    "\t",
    "\n",
    "is",
    "test",
]


HDF5_ARRAYS = [
    [],
    0,
    [-1],
    [5],
    [2**40],
    [np.nan],
    [0.5],
    [b"a"],
    [[0, 1], [1, 9]],
    np.ones((2, 2, 2)),
]


def corrupt_json(node, rng):
    if not isinstance(node, dict | list) or not node or rng.random() < 0.1:
        return rng.choice(JSON_VALUES)
    node, key = node.copy(), rng.choice([*node] if isinstance(node, dict) else range(len(node)))
    if (random_value := rng.random()) < 0.1:
        del node[key]
    elif random_value < 0.2 and isinstance(node, list):
        node.append(node[key])
    else:
        node[key] = corrupt_json(node[key], rng)
    return node


def corrupt_file_content(name, content, rng):
    if name.endswith(".h5"):
        key = rng.choice([*content])
        array = content[key]
        return content | {
            key: rng.choice([*HDF5_ARRAYS, -array, array + 1, array[:1], array / 0.3])
        }
    if rng.random() < 0.2:
        return corrupt_bytes(
            (content if name.endswith(".csv") else json.dumps(content)).encode(), rng
        )
    if name.endswith(".json"):
        return json.dumps(corrupt_json(content, rng))
    cells = content.split(",")
    for _ in range(rng.randint(1, 3)):
        cells[rng.randrange(len(cells))] = rng.choice(CSV_CELLS + cells)
    return ",".join(cells)


def build_table_with_all_columns():
    rows = [f"{name},/m/1,on,/m/2,0.1,0.2,0.3,0.4,0,0,1,1,512,256,train" for name in ("7", "8")]
    return build_table_files(*rows, header=CSV_HEADER + ",width,height,split") | {
        "classes.csv": "/m/1,a\n/m/2,b"
    }


def build_recipe_files():
    content = {"data": "relations.csv", "images": ".", "encoding": "utf-8", "test_share": 0.5}
    return build_table_files() | {
        "a.recipe.json": content | {"orientation": "stored", "max_classes": 2}
    }


@pytest.mark.parametrize(
    "build_files", [*FILE_BUILDERS, build_table_with_all_columns, build_recipe_files]
)
def test_corrupt_annotations_load_or_raise_workbench_error(tmp_path, build_files):
    rng, error_count = random.Random(0), 0
    data = tmp_path / "a.recipe.json" if build_files is build_recipe_files else tmp_path
    write_image(tmp_path / "7.jpg")
    for _ in range(ITERATION_COUNT):
        files = build_files()
        name = rng.choice([*files])
        write_files(tmp_path, files | {name: corrupt_file_content(name, files[name], rng)})
        try:
            json.dumps(wb.load_dataset(data, max_predicates=rng.choice([None, 1])).stats())
        except wb.WorkbenchError as error:
            error_count += 1
            message = str(error)
        else:
            continue
        assert str(tmp_path) in message
    assert 0 < error_count < ITERATION_COUNT


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "gif"])
def test_corrupt_images_decode_or_raise_workbench_error(tmp_path, suffix):
    rng, error_count = random.Random(0), 0
    path = write_image(tmp_path / f"a.{suffix}", (8, 8), 6, [2, 2, 4, 4])
    original = path.read_bytes()
    for _ in range(ITERATION_COUNT // 3):
        path.write_bytes(corrupt_bytes(original, rng))
        try:
            assert wb.PhotoFile(str(path)).open().mode == "RGB"
        except wb.WorkbenchError:
            error_count += 1
    assert error_count
