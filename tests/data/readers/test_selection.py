"""Format detection: which reader and which files are used for a directory or a file."""

import pytest

import workbench as wb
from tests.support.builders import VOCABULARY
from tests.support.dataset_files import (
    EXPECTED_RELATIONS,
    FILE_BUILDERS,
    build_coco_files,
    build_table_files,
    build_vg150_files,
    build_visual_genome_files,
    build_vrd_files,
    is_first_box_red,
    list_relations,
    write_files,
    write_image,
)
from workbench.data.readers.base import READERS, DatasetReader


@pytest.mark.parametrize("build_files", FILE_BUILDERS)
@pytest.mark.parametrize(("case", "encoding"), [(str, "utf-8"), (str.upper, "utf-8-sig")])
def test_every_format_loads_from_its_directory_or_its_file(tmp_path, build_files, case, encoding):
    files = {case(name): content for name, content in build_files().items()}
    first = write_files(tmp_path / "data", files, encoding) / next(iter(files))
    write_image(tmp_path / "elsewhere" / "deep" / "7.PNG")
    for path in tmp_path / "data", first:
        dataset = wb.load_dataset(path, tmp_path / "elsewhere")
        assert list_relations(dataset) == EXPECTED_RELATIONS
        assert is_first_box_red(dataset)


def test_selected_file_decides_between_formats(tmp_path):
    (coco_content,) = build_coco_files().values()
    write_files(
        tmp_path,
        build_visual_genome_files()
        | build_vg150_files()
        | build_table_files()
        | {"coco/scene_graphs.json": coco_content},
    )
    for name, format_name in {
        ".": "VG150",
        "image_data.json": "VG150",
        "relationships.json": "Visual Genome",
        "relations.csv": "table",
        "coco/scene_graphs.json": "COCO-SG",
    }.items():
        assert wb.load_dataset(tmp_path / name).format == format_name


@pytest.mark.parametrize("build_files", FILE_BUILDERS)
def test_any_file_of_a_format_selects_the_dataset(tmp_path, build_files):
    for name in build_files():
        assert (
            list_relations(wb.load_dataset(write_files(tmp_path, build_files()) / name))
            == EXPECTED_RELATIONS
        )


@pytest.mark.parametrize("build_files", FILE_BUILDERS)
@pytest.mark.parametrize("name", ["other.json", "other.h5", "cut.yaml", "7.jpg", ".hidden.csv"])
def test_unrecognized_file_does_not_fall_back_to_its_directory(tmp_path, build_files, name):
    write_files(tmp_path, build_files() | {name: b"{}"})
    with pytest.raises(wb.WorkbenchError, match=name):
        wb.load_dataset(tmp_path / name)


@pytest.mark.parametrize("build_files", FILE_BUILDERS)
@pytest.mark.parametrize("name", ["recipe.json", "cut.recipe", "objects_cut.json"])
def test_misnamed_recipe_is_rejected(tmp_path, build_files, name):
    write_files(tmp_path, build_files() | {name: {"data": ".", "max_classes": 1}})
    with pytest.raises(wb.WorkbenchError, match=rf"{name}.*ends in \.recipe\.json"):
        wb.load_dataset(tmp_path / name)


def test_unknown_format_error_lists_the_known_formats(cli, tmp_path):
    assert "VG150" in cli("stats", tmp_path, fails=True)
    assert "no dataset" in cli("stats", tmp_path / "typo", fails=True)


def test_unrelated_relations_json_does_not_shadow_a_table(tmp_path):
    assert (
        list_relations(
            wb.load_dataset(write_files(tmp_path, build_table_files() | {"relations.json": []}))
        )
        == EXPECTED_RELATIONS
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [("factual", "not a table of relations"), ("vg150-vocabulary", "only a vocabulary")],
)
def test_real_directories_without_scene_graphs_are_rejected(cli, real_data, name, message):
    assert message in cli("stats", real_data(name), fails=True)


@pytest.mark.parametrize(("priority", "expected_format"), [(95, "custom"), (85, "VRD")])
def test_registered_reader_is_selected_by_priority(
    tmp_path, monkeypatch, priority, expected_format
):
    monkeypatch.setattr(READERS, "builtin_entries", dict(READERS.builtin_entries))

    @READERS.register_entry("custom")
    class CustomReader(DatasetReader):
        expected_files = "graphs.custom"

        def detect_format(self, directory):
            return directory.find_entry("graphs.custom") is not None

        def read_dataset(self, directory, image_index, options):
            graphs = wb.SceneGraphs.single("a", [[0, 0, 9, 9]] * 2, [1, 2], [(0, 1, 1)])
            return wb.Dataset(directory.name, VOCABULARY, {"test": graphs}, "custom")

    CustomReader.priority = priority
    with pytest.raises(wb.WorkbenchError, match=r"no known format.*graphs\.custom"):
        wb.load_dataset(tmp_path)
    write_files(tmp_path, build_vrd_files() | {"graphs.custom": ""})
    assert wb.load_dataset(tmp_path).format == expected_format
