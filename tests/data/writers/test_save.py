"""`workbench convert`: round trips, image files, recipes and overwrite protection."""

import json
import os
import re
from dataclasses import replace

import h5py
import numpy as np
import pytest

import workbench as wb
from tests.support.builders import generate_dataset
from tests.support.dataset_files import (
    CSV_ROWS,
    EXPECTED_RELATIONS,
    FILE_BUILDERS,
    IMAGE_SIZE,
    build_coco_files,
    build_table_files,
    build_visual_genome_files,
    is_first_box_red,
    join_notes,
    list_relations,
    write_files,
    write_image,
)
from tests.support.parity import PARITY_DATASET
from workbench.data.readers.captions import load_captions
from workbench.data.synthetic.demo import generate_demo
from workbench.data.writers import annotations

parametrize_formats = pytest.mark.parametrize("format", ["coco-sg", "vg150"])


def convert_and_load(dataset, out, format="coco-sg", **options):
    return wb.load_dataset(wb.save_dataset(dataset, out, format, **options))


@parametrize_formats
@pytest.mark.parametrize("build_files", FILE_BUILDERS)
def test_every_input_format_converts_with_its_images(cli, tmp_path, build_files, format):
    original = write_image(write_files(tmp_path / "in", build_files()) / "images" / "7.png")
    assert "2 relations, 1 image files" in cli(
        "convert", tmp_path / "in", out=tmp_path / "out", to=format
    )
    original.write_bytes(b"")  # a link would propagate this to the output
    dataset = wb.load_dataset((tmp_path / "out").rename(tmp_path / "moved"))
    assert list_relations(dataset) == EXPECTED_RELATIONS
    assert is_first_box_red(dataset)


def test_coco_sg_round_trip_is_lossless(tmp_path):
    dataset = generate_dataset()
    stored = {
        split: replace(graphs, boxes=graphs.boxes / np.float32(7))
        for split, graphs in dataset.stored.items()
    }
    for number, original in enumerate(
        [replace(dataset, stored=stored), wb.load_dataset(PARITY_DATASET)]
    ):
        reloaded = convert_and_load(original, tmp_path / f"copy-{number}")
        assert (reloaded.compute_fingerprint(), reloaded.held_out_ids) == (
            original.compute_fingerprint(),
            original.held_out_ids,
        )


def test_vg150_quantization_error_is_at_most_half_a_step(tmp_path, caplog):
    dataset = generate_dataset()
    reloaded = convert_and_load(dataset, tmp_path / "out", "vg150")
    assert "convert again with --images" in caplog.text
    assert (reloaded.vocabulary, reloaded.held_out_ids) == (
        dataset.vocabulary,
        dataset.held_out_ids,
    )
    for split, before in dataset.stored.items():
        after = reloaded.stored[split]
        for column in "ids", "box_counts", "labels", "relations":
            assert np.array_equal(getattr(after, column), getattr(before, column))
        assert np.abs(after.boxes - before.boxes).max() <= before.box_extents.max() / 2048 + 1e-4


def test_vg150_arrays_have_the_shapes_and_dtypes_of_sgb(tmp_path):
    out = wb.save_dataset(PARITY_DATASET, tmp_path / "out", "vg150")
    with (
        h5py.File(out / "VG-SGG-with-attri.h5") as new,
        h5py.File(next(PARITY_DATASET.glob("*.h5"))) as old,
    ):
        for name in old:
            assert (new[name].shape, new[name].dtype) == (old[name].shape, old[name].dtype)
        assert np.array_equal(new["relationships"], old["relationships"])
    assert {*os.listdir(out / "VG_100K")} == {*os.listdir(PARITY_DATASET / "VG_100K")}


@parametrize_formats
def test_synthetic_images_and_validation_ids_are_kept(tmp_path, format):
    demo = generate_demo(train_count=6, test_count=2)
    demo = replace(demo, validation_ids=tuple(demo.split("train").ids[:2]))
    reloaded = convert_and_load(demo, tmp_path / "out", format)
    assert reloaded.held_out_ids == demo.held_out_ids
    before, after = (
        np.asarray(data.split("test").images[0].open(), int) for data in (demo, reloaded)
    )
    assert np.abs(before - after).mean() < 3


@parametrize_formats
@pytest.mark.parametrize("case", ["rotated", "resized"])
def test_boxes_are_in_the_pixels_of_the_written_image(tmp_path, format, case):
    if case == "rotated":
        write_image(tmp_path / "in" / "7.jpg", orientation=3, box=[472, 206, 492, 246])
    else:
        write_image(tmp_path / "in" / "7.jpg", (1024, 512), box=[40, 20, 80, 100])
    dataset = wb.load_dataset(
        write_files(tmp_path / "in", build_coco_files()), orientation="upright"
    )
    reloaded = convert_and_load(dataset, tmp_path / "out", format)
    assert is_first_box_red(reloaded)
    assert not re.search("EXIF|size differs|size was replaced", join_notes(reloaded))


@parametrize_formats
def test_images_with_the_same_file_name_stay_distinct(tmp_path, format):
    sizes = {"a/7.jpg": IMAGE_SIZE, "b/7.jpg": (256, 256)}
    for name, size in sizes.items():
        write_image(tmp_path / "in" / name, size)
    write_files(
        tmp_path / "in", build_table_files(*(CSV_ROWS[0].replace("7.jpg", name) for name in sizes))
    )
    dataset = wb.load_dataset(tmp_path / "in", test_share=0)
    wb.save_dataset(dataset, tmp_path / "bare", format, photos=False)
    assert not [*(tmp_path / "bare").rglob("*.jpg")]
    for reloaded in (
        convert_and_load(dataset, tmp_path / "in" / "inside", format),
        wb.load_dataset(tmp_path / "bare", tmp_path / "in"),
    ):
        graphs = reloaded.stored["train"]
        actual_sizes = [image.open().size for image in graphs.images]
        assert dict(zip(graphs.ids, actual_sizes, strict=True)) == sizes


@parametrize_formats
def test_file_name_of_a_missing_image_is_kept(tmp_path, format):
    files = build_coco_files()
    files["test/_annotations.coco.json"]["images"][0]["file_name"] = "holiday.jpg"
    dataset = wb.load_dataset(write_files(tmp_path / "in", files), test_share=0)
    out = wb.save_dataset(dataset, tmp_path / "out", format)
    assert is_first_box_red(
        wb.load_dataset(out, write_image(tmp_path / "later" / "holiday.jpg").parent)
    )


@parametrize_formats
@pytest.mark.parametrize("photos", [True, False])
def test_captions_stay_with_their_images(tmp_path, format, photos):
    """The captions refer to COCO ids, which the output lacks and which equal other image ids."""
    [record], ids = build_visual_genome_files()["relationships.json"], range(1590, 1600)
    files = {
        "relationships.json": [record | {"image_id": image_id} for image_id in ids],
        "image_data.json": [{"image_id": image_id, "coco_id": image_id + 5} for image_id in ids],
        "my_captions.json": [
            {"image_id": image_id + 5, "caption": f"Of {image_id}."} for image_id in ids
        ],
    }
    for number in ids:
        write_image(tmp_path / "in" / f"{number}.jpg")
    copy = convert_and_load(
        write_files(tmp_path / "in", files), tmp_path / "out", format, photos=photos
    )
    captions = {key: text for split in load_captions(copy).values() for key, text in split.items()}
    assert captions == {str(image_id): [f"Of {image_id}."] for image_id in ids}


def test_malformed_captions_do_not_stop_a_conversion(tmp_path, caplog):
    data = write_files(tmp_path / "in", build_coco_files() | {"captions.json": "{"})
    assert list_relations(convert_and_load(data, tmp_path / "out")) == EXPECTED_RELATIONS
    assert "The captions are left out" in caplog.text


def test_output_inside_the_input_directory_leaves_it_readable(tmp_path):
    write_image(write_files(tmp_path, build_table_files()) / "photos" / "7.jpg")
    before = wb.load_dataset(tmp_path).compute_fingerprint(include_images=True)
    wb.save_dataset(tmp_path, tmp_path / "coco")
    assert wb.load_dataset(tmp_path).compute_fingerprint(include_images=True) == before


def test_only_unedited_conversions_are_overwritten_and_only_on_request(cli, tmp_path):
    source, out = write_files(tmp_path / "in", build_table_files()), tmp_path / "out"
    cli("convert", source, out=out)
    assert "--overwrite" in cli("convert", source, out=out, fails=True)
    assert "being read" in cli("convert", out, "--overwrite", out=out, fails=True)
    assert "did not write" in cli("convert", out, "--overwrite", out=source, fails=True)
    assert "is a directory" in cli("convert", source, out=tmp_path / "a.json", fails=True)
    assert "coco-sg, vg150" in cli("convert", source, out=out, to="yolo", fails=True)
    cli("convert", source, "--overwrite", out=out, to="vg150")
    assert json.loads(cli("stats", out, "--json"))["format"] == "VG150"
    (out / "notes.txt").write_text("mine")
    assert "delete notes.txt" in cli("convert", source, "--overwrite", out=out, fails=True)
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


def test_write_error_leaves_the_previous_output_intact(tmp_path, monkeypatch):
    out = wb.save_dataset(write_files(tmp_path / "in", build_table_files()), tmp_path / "out")

    def raise_disk_full(corners):
        raise OSError("No space left on device")

    monkeypatch.setattr(annotations, "_convert_to_center_size", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        wb.save_dataset(tmp_path / "in", out, "vg150", overwrite=True)
    assert list_relations(wb.load_dataset(out)) == EXPECTED_RELATIONS
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


def write_cp1252_table(directory):
    """Write a table that is not UTF-8 and has a rare class, so that it requires read options."""
    rows = [
        row.replace("7.jpg", f"{index}.jpg").replace("horse", "élan")
        for index in range(20)
        for row in CSV_ROWS
    ]
    return write_files(
        directory, build_table_files(*rows, "0.jpg,hat,on,man,1,2,3,4,20,10,40,50"), "cp1252"
    )


def test_recipe_options_apply_to_every_command(cli, tmp_path):
    data, recipe, run = (
        write_cp1252_table(tmp_path / "in"),
        tmp_path / "mine.recipe.json",
        tmp_path / "run",
    )
    assert "NAME.recipe.json" in cli("train", data=data, out=run, model="freq", fails=True)
    cli("convert", data, out=recipe, encoding="cp1252", max_classes=2, test_share=0.5)
    cli("train", data=recipe, out=run, model="freq")
    scores = json.loads(cli("evaluate", "--json", data=recipe, checkpoint=run))
    assert (scores["dataset"], scores["images"], scores["R@100"]) == ("mine", 10, 50)
    cli("predict", data=recipe, checkpoint=run, out=tmp_path / "graphs.json")
    assert len(json.loads((tmp_path / "graphs.json").read_bytes())["images"]) == 10
    assert len(wb.load_dataset(recipe, test_share=0.25).split("test")) == 5


@pytest.mark.parametrize("use_recipe", [False, True])
def test_a_run_reopens_its_data_with_the_options_it_was_trained_with(tmp_path, use_recipe):
    project = tmp_path / "project"
    dataset = wb.load_dataset(write_cp1252_table(project / "in"), encoding="cp1252", max_classes=2)
    recipe = wb.save_dataset(dataset, project / "in" / "mine.recipe.json")
    wb.train(recipe if use_recipe else dataset, project / "run", model="freq")
    recipe.write_text(json.dumps({"data": ".", "test_share": 0.5}))
    reopened = wb.Run(project.rename(tmp_path / "moved") / "run").dataset
    assert reopened.vocabulary.classes[1:] == ("man", "élan")
    assert reopened.compute_fingerprint() == dataset.compute_fingerprint()


def test_recipe_stores_the_image_directory_and_requires_overwrite(cli, tmp_path):
    data = write_files(tmp_path / "in", build_visual_genome_files())
    recipe = data / "relationships-few.recipe.json"  # named like a file of the format
    cli("convert", data, out=recipe, images=write_image(tmp_path / "images" / "7.jpg").parent)
    assert json.loads(recipe.read_bytes()) == {"data": ".", "images": "../images"}
    assert is_first_box_red(wb.load_dataset(recipe))
    assert "--overwrite" in cli("convert", data, out=recipe, fails=True)
    cli("convert", recipe, "--overwrite", out=recipe, max_predicates=1)
    assert list_relations(wb.load_dataset(recipe)) == EXPECTED_RELATIONS[1:]
    assert list_relations(wb.load_dataset(data)) == EXPECTED_RELATIONS
    assert "ends in .recipe.json" in cli("convert", data, out=data / "a", to="recipe", fails=True)
    out = wb.save_dataset(data, tmp_path / "out")
    output_recipe = wb.save_dataset(out, tmp_path / "out.recipe.json")
    assert "being read" in cli("convert", output_recipe, "--overwrite", out=out, fails=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({}, "data: Field required"),
        ({"data": "gone"}, "data: there is nothing at"),
        ({"data": "\0"}, "data: there is nothing at"),
        ({"data": "a.recipe.json"}, "data: name the data itself"),
        ({"data": ".", "max_class": 3}, "max_class: Extra inputs"),
    ],
)
def test_invalid_recipe_error_names_the_key(tmp_path, content, message):
    write_files(tmp_path, build_table_files() | {"a.recipe.json": content})
    with pytest.raises(wb.WorkbenchError, match=f"a.recipe.json, at {message}"):
        wb.load_dataset(tmp_path / "a.recipe.json")
