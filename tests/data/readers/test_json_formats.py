"""JSON variants and invalid records, across the JSON-based formats."""

import pytest

import workbench as wb
from tests.support.dataset_files import (
    EXPECTED_RELATIONS,
    build_coco_files,
    build_gqa_files,
    build_vg150_files,
    build_visual_genome_files,
    build_vrd_files,
    is_first_box_red,
    join_notes,
    list_relations,
    write_and_load,
    write_files,
    write_image,
)

JSON_FILE_BUILDERS = (
    build_vrd_files,
    build_coco_files,
    build_gqa_files,
    build_visual_genome_files,
    build_vg150_files,
)


def transform_json(value, transform, key=None):
    """Apply `transform(key, value)` to every value of a JSON document."""
    if isinstance(value, dict):
        value = {name: transform_json(item, transform, name) for name, item in value.items()}
    elif isinstance(value, list):
        value = [transform_json(item, transform) for item in value]
    return transform(key, value)


UPPER_CASE_KEYS = {
    "subject",
    "object",
    "predicate",
    "bbox",
    "images",
    "image_id",
    "objects",
    "x",
    "width",
}


JSON_VARIANTS = {
    "floats": lambda _, value: float(value) if type(value) is int else value,
    "strings": lambda _, value: str(value) if type(value) is int else value,
    "float references": lambda key, value: float(value) if key and key.endswith("_id") else value,
    "nested boxes": lambda key, value: [value[:2], value[2:]] if key == "bbox" else value,
    "batched boxes": lambda key, value: [value] if key == "bbox" else value,
    "capital keys": lambda _, value: (
        {key.upper() if key in UPPER_CASE_KEYS else key: item for key, item in value.items()}
        if isinstance(value, dict)
        else value
    ),
}


@pytest.mark.parametrize("build_files", JSON_FILE_BUILDERS)
@pytest.mark.parametrize("variant", JSON_VARIANTS)
def test_json_variants_load_identically(tmp_path, build_files, variant):
    files = {
        name: transform_json(content, JSON_VARIANTS[variant]) if name.endswith("json") else content
        for name, content in build_files().items()
    }
    write_image(tmp_path / "7.jpg")
    dataset = write_and_load(tmp_path, files)
    assert list_relations(dataset) == EXPECTED_RELATIONS
    assert is_first_box_red(dataset)


@pytest.mark.parametrize(
    ("build_files", "path", "value", "message"),
    [
        (build_vrd_files, ("7.jpg", 1, "predicate"), 2, "Relation 1 of 7.jpg has the predicate 2"),
        (
            build_vrd_files,
            ("7.jpg", 0, "object", "bbox"),
            [9, 1, 1, 9],
            "Image 7 has a box whose width",
        ),
        (
            build_coco_files,
            ("annotations", 1, "category_id"),
            9,
            "annotations > 1 refers to 'category 9'",
        ),
        (build_coco_files, ("annotations", 1, "bbox"), [1, 2, 3], "annotations > 1 > bbox"),
        (build_gqa_files, ("7", "objects", "2", "x"), "left", "7 > objects > 2 > x"),
        (build_coco_files, ("categories", 0, "name"), "\ud800", "categories > 0 > name: .*unicode"),
        (
            build_gqa_files,
            ("7", "width"),
            float("nan"),
            "7 > width: Input should be a finite number",
        ),
        (
            build_visual_genome_files,
            (0, "relationships", 1, "object"),
            None,
            "0 > relationships > 1 > object",
        ),
        (build_vg150_files, ("relationships", 1), [0, 2], "Row 1 of relationships names a box"),
        (
            build_vg150_files,
            ("img_to_last_box", 0),
            10**8,
            "Row 0 of img_to_last_box is past the last",
        ),
        (build_vg150_files, ("labels", 0), 3, "Image 7 of the test split has a class"),
    ],
)
def test_invalid_record_error_names_the_file_and_cause(tmp_path, build_files, path, value, message):
    files = build_files()
    name, record = next(iter(files.items()))
    for key in path[:-1]:
        record = record[key]
    record[path[-1]] = value
    with pytest.raises(wb.WorkbenchError, match=f"{name}.*{message}"):
        write_and_load(tmp_path, files)


def test_gqa_and_visual_genome_count_dropped_records(tmp_path):
    files = build_gqa_files()
    objects = files["val_sceneGraphs.json"]["7"]["objects"]
    objects["2"]["relations"] = [{"name": "near", "object": "99"}, {"name": " ", "object": "1"}]
    objects["3"] = objects["1"] | {"w": -1, "relations": None}
    dataset = write_and_load(tmp_path / "gqa", files)
    assert list_relations(dataset) == EXPECTED_RELATIONS
    for expected_note in "a missing box", "without a predicate", "height is negative":
        assert f"{expected_note}, dropped: 1 (image 7)" in join_notes(dataset)
    files = build_visual_genome_files()
    files["relationships.json"][0]["relationships"][1]["subject"]["x"] += 1
    files["relationships.json"].append({"relationships": []})
    dataset = write_and_load(tmp_path / "genome", files)
    assert list_relations(dataset) == EXPECTED_RELATIONS
    for expected_note in "the first was kept: 1", "without an id", "1 that are listed: 1.":
        assert expected_note in join_notes(dataset)


def build_scene_graphs_file():
    """Return Visual Genome's scene_graphs.json for the shared example."""
    [record] = build_visual_genome_files()["relationships.json"]
    objects = [record["relationships"][0][role] for role in ("subject", "object")]
    relations = [{"subject_id": 1, "object_id": 2, "predicate": name} for name in ("ride", "ON")]
    return {"scene_graphs.json": [{"image_id": 7, "objects": objects, "relationships": relations}]}


@pytest.mark.parametrize("other_files", [{}, build_visual_genome_files()])
@pytest.mark.parametrize("name", [".", "scene_graphs.json"])
def test_visual_genome_scene_graphs_file_is_not_detected_as_gqa(tmp_path, other_files, name):
    dataset = wb.load_dataset(write_files(tmp_path, other_files | build_scene_graphs_file()) / name)
    assert (dataset.format, list_relations(dataset), dataset.warnings) == (
        "Visual Genome",
        EXPECTED_RELATIONS,
        (),
    )


def test_gqa_file_without_a_split_name_is_rejected(tmp_path):
    [content] = build_gqa_files().values()
    write_files(tmp_path, {f"{name}_sceneGraphs.json": content for name in ("train", "dev")})
    with pytest.raises(wb.WorkbenchError, match=r"dev_sceneGraphs\.json gives no split"):
        wb.load_dataset(tmp_path)


def test_second_relationships_file_is_reported(tmp_path):
    files = build_visual_genome_files() | {"relationships_more.json": []}
    assert "skipped: 1 (relationships_more.json)" in join_notes(write_and_load(tmp_path, files))
