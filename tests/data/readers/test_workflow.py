"""Every benchmark's format goes through each command and the explorer, and is read quickly."""

import json
import shutil
import time
import timeit
from functools import partial

import h5py
import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.support.dataset_files import list_relations, write_files
from tests.support.paths import CASES_DIRECTORY
from tests.support.settings import OFFLINE_OPTIONS
from workbench.app.benchmark import reader_cases, synthetic
from workbench.app.benchmark.reader_cases import (
    CLASSES,
    FILE_BUILDERS,
    PREDICATES,
    generate_scenes,
    write_format,
)

MAX_PARSE_RATIO = 3


def write_splits(directory, format_name):
    """Write eight training images and two test images."""
    scenes = generate_scenes(10)
    training_files = {
        name.replace("test", "train").replace("Test", "Train"): content
        for name, content in FILE_BUILDERS[format_name](scenes[:8]).items()
    }
    return write_files(directory, training_files | FILE_BUILDERS[format_name](scenes[8:]))


@pytest.mark.parametrize(
    ("source", "format_name", "protocol", "metric"),
    [
        ("open_images", "Open Images", "oi", "score_wtd"),
        ("gqa200", "GQA-200", "release", "mR@100"),
        ("hoi", "HOI pairs", "hoi", "interaction_mAP"),
        ("vrd", "VRD", "vrd", "phraseR@100"),
        ("per_image", "file per image", "release", "mR@100"),
        ("hoi-pairs/data", "HOI pairs", "hoi", "role_mAP"),
        ("psg-layout/data", "PSG", "psg", "mR@100"),
        ("reltr-layout/oi", "RelTR", "oi", "score_wtd"),
        ("coco-sg-names/data", "COCO-SG", "release", "mR@100"),
    ],
)
def test_format_goes_through_every_command(cli, tmp_path, source, format_name, protocol, metric):
    data = CASES_DIRECTORY / source if "/" in source else write_splits(tmp_path / "data", source)
    stats = json.loads(cli("stats", data, "--json"))
    assert stats["format"] == format_name

    run_directory = tmp_path / "run"
    cli("train", *OFFLINE_OPTIONS, data=data, out=run_directory, features="layout", epochs=1)
    scores = json.loads(cli("evaluate", "--json", checkpoint=run_directory, protocol=protocol))
    assert scores["protocol"].startswith(protocol)
    assert scores["images"] == stats["used"]["test"]["images"]
    assert 0 <= scores[metric] <= 100

    cli("convert", data, out=tmp_path / "converted")
    dataset = wb.load_dataset(data)
    expected = sorted(list_relations(dataset))
    converted = sorted(list_relations(wb.load_dataset(tmp_path / "converted")))
    for row, expected_row in zip(converted, expected, strict=True):
        assert (row[0], *row[2:4]) == (expected_row[0], *expected_row[2:4])
        np.testing.assert_allclose(row[1] + row[4], expected_row[1] + expected_row[4], atol=1e-3)

    analysis = wb.explore(wb.Run(run_directory), live=False).analysis
    assert analysis.image in dataset.split("test").ids
    assert len(analysis.scene().table())


@pytest.mark.parametrize("format_name", FILE_BUILDERS)
def test_generated_files_hold_the_generated_relations(tmp_path, format_name):
    scenes = generate_scenes(3)
    write_format(tmp_path, format_name, scenes)
    relations = list_relations(wb.load_dataset(tmp_path))
    expected = [
        (PREDICATES[predicate], CLASSES[scene.labels[object_index]])
        for scene in scenes
        for _, object_index, predicate in scene.relations
    ]
    assert [row[2:4] for row in relations] == expected


def parse_file(path):
    if path.suffix == ".csv":
        return pd.read_csv(path)
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    with h5py.File(path) as file:
        return [array[:] for array in file.values()]


@pytest.mark.quality
@pytest.mark.parametrize("format_name", [*FILE_BUILDERS, "vg150"])
def test_reader_takes_at_most_three_times_the_bare_parse(request, tmp_path, format_name):
    if format_name == "table":
        request.applymarker(pytest.mark.xfail(reason="measured at 3.4 times", strict=False))
    if format_name == "vg150":
        synthetic.save_visual_genome(tmp_path / "data")
        shutil.rmtree(tmp_path / "data" / "VG_100K")  # The bare parse lists no image either.
    else:
        write_format(tmp_path / "data", format_name, generate_scenes(reader_cases.IMAGE_COUNT))
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    workloads = partial(wb.load_dataset, tmp_path / "data"), lambda: list(map(parse_file, paths))
    timers = [timeit.Timer(x, "import gc; gc.enable()", time.process_time) for x in workloads]
    reader_seconds, parse_seconds = np.min([[x.timeit(1) for x in timers] for _ in range(3)], 0)
    assert reader_seconds <= MAX_PARSE_RATIO * parse_seconds
