"""`load_dataset` in any format: options, splits, vocabulary limits, image sizes and real data."""

import json

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.support.dataset_files import (
    CSV_HEADER,
    CSV_ROWS,
    EXPECTED_RELATIONS,
    FILE_BUILDERS,
    IMAGE_SIZE,
    build_coco_files,
    build_csv_rows,
    build_table_files,
    build_vg150_files,
    is_first_box_red,
    join_notes,
    list_relations,
    write_and_load,
    write_files,
    write_image,
)
from workbench.data.example import table_or_example
from workbench.data.synthetic.demo import COARSE_PREDICATES, generate_demo


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"orientation": "up"}, "'stored' or 'upright'"),
        ({"max_class": 1}, "max_classes"),
        ({"test_share": 20}, "test_share=20"),
    ],
)
def test_invalid_option_error_lists_the_valid_values(tmp_path, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        write_and_load(tmp_path, build_table_files(), **options)


def test_images_option_is_rejected_for_a_loaded_dataset(tmp_path, small_demo):
    with pytest.raises(wb.WorkbenchError, match="images cannot apply"):
        wb.load_dataset(small_demo, images=tmp_path)


@pytest.mark.parametrize("build_files", FILE_BUILDERS)
def test_valid_data_has_no_warning(tmp_path, build_files):
    assert wb.load_dataset(write_files(tmp_path, build_files())).warnings == ()


def test_assigned_splits_do_not_depend_on_row_order(tmp_path):
    first, second = (
        write_and_load(tmp_path, build_table_files(*rows))
        for rows in (build_csv_rows(50), build_csv_rows(50)[::-1])
    )
    assert [len(first.split(split)) for split in ("train", "val", "test")] == [36, 4, 10]
    assert all(
        {*first.split(split).ids} == {*second.split(split).ids}
        for split in ("train", "val", "test")
    )
    assert "10 of 50 images are the test split" in join_notes(first)
    assert [*wb.load_dataset(tmp_path, test_share=1).stored] == ["test"]


@pytest.mark.parametrize("other", ["val", "test"])
def test_annotated_splits_are_kept_and_val_replaces_a_missing_test_split(tmp_path, other):
    parts = {"train": build_csv_rows(3, "a"), other: build_csv_rows(2, "b")}
    files = {
        f"{split}.csv": build_table_files(*rows)["relations.csv"] for split, rows in parts.items()
    }
    rows = [f"{row},{split.upper()}" for split, part in parts.items() for row in part]
    for name, content in (
        ("files", files),
        ("column", build_table_files(*rows, header=CSV_HEADER + ",split")),
    ):
        assert [*write_and_load(tmp_path / name, content).split("test").ids] == ["b0", "b1"]


def test_validation_split_is_a_tenth_of_training_in_any_order(small_demo):
    train = small_demo.stored["train"]
    shuffled = wb.Dataset("x", small_demo.vocabulary, {"train": train[::-1]})
    assert set(shuffled.held_out_ids) == set(small_demo.held_out_ids)
    assert len(small_demo.held_out_ids) == 6
    assert not set(small_demo.held_out_ids) & set(small_demo.split("train").ids)


def test_validation_ids_may_be_numbers(tmp_path):
    rows = [CSV_ROWS[0].replace("7.jpg", str(index)) for index in range(5)]
    data = wb.load_dataset(write_files(tmp_path, build_table_files(*rows)), test_share=0)
    dataset = wb.Dataset("a", data.vocabulary, data.stored, validation_ids=(1, np.float64(3)))
    assert dataset.held_out_ids == ("1", "3")


@pytest.mark.parametrize("prefix", ["", "copy-"])
def test_stats_reports_images_that_are_in_two_splits(cli, tmp_path, prefix):
    rows = [
        f"{index}.jpg,man,on,horse,{index},1{index},140,150,5,30,{70 + 20 * index},90"
        for index in range(3)
    ]
    splits = {"train": rows[:2], "val": rows[2:], "test": [prefix + rows[0]]}
    write_files(
        tmp_path,
        {
            f"{name}.csv": build_table_files(*split_rows)["relations.csv"]
            for name, split_rows in splits.items()
        },
    )
    stats = json.loads(cli("stats", tmp_path, "--json"))
    assert stats["duplicates"] == [{"splits": ["train", "test"], "count": 1, "ids": ["0"]}]
    assert "also in the test split, left out of training: 1 (0)" in cli("stats", tmp_path)


def test_truncation_keeps_the_most_frequent_names(tmp_path):
    rare_rows = ["1.jpg,hat,on,man,1,2,3,4,20,10,40,50", CSV_ROWS[1].replace("7.jpg", "1.jpg")]
    write_files(tmp_path, build_table_files(*rare_rows, *CSV_ROWS))
    dataset = wb.load_dataset(tmp_path, max_classes=2, max_predicates=1, test_share=0)
    assert dataset.vocabulary == wb.Vocabulary.from_names(["horse", "man"], ["on"])
    assert list_relations(dataset) == [EXPECTED_RELATIONS[1]] * 2
    assert "dropped 1 of 5 boxes and 2 of 4 relations" in join_notes(dataset)
    stats = dataset.stats()
    assert [stats[section]["train"]["relations"] for section in ("splits", "used")] == [4, 1]


def test_large_open_vocabulary_is_truncated_by_default(tmp_path, caplog):
    rows = [f"{index},c{index},p{index % 300},c{index},1,2,3,4,5,6,7,8" for index in range(1000)]
    dataset = write_and_load(tmp_path, build_table_files(*rows))
    assert (len(dataset.vocabulary.classes), len(dataset.vocabulary.predicates)) == (151, 51)
    assert "150 of 1,000 classes" in caplog.text
    assert "150 of 1,000 classes" in dataset.warnings[0]
    assert (
        len(wb.load_dataset(tmp_path, max_classes=999, max_predicates=300).vocabulary.classes)
        == 1000
    )


@pytest.mark.parametrize(
    ("build_files", "annotated_size", "size", "box", "expected_note"),
    [
        # A resized copy.
        (build_coco_files, IMAGE_SIZE, (1024, 512), [40, 20, 80, 100], "boxes are rescaled"),
        (build_vg150_files, IMAGE_SIZE, (1024, 512), [40, 20, 80, 100], "boxes are rescaled"),
        # A copy with another aspect ratio.
        (build_coco_files, IMAGE_SIZE, (256, 256), [10, 10, 20, 50], "boxes are rescaled"),
        # Swapped sides.
        (build_coco_files, IMAGE_SIZE[::-1], IMAGE_SIZE, [20, 10, 40, 50], "size was replaced"),
        (build_vg150_files, IMAGE_SIZE[::-1], IMAGE_SIZE, [20, 10, 40, 50], "size was replaced"),
        (build_vg150_files, (800, 30), IMAGE_SIZE, [20, 10, 40, 50], "size was replaced"),
        # Smaller than its boxes.
        (build_coco_files, (30, 30), IMAGE_SIZE, [20, 10, 40, 50], "size was replaced"),
    ],
)
def test_size_mismatch_is_reported_and_boxes_stay_aligned(
    tmp_path, build_files, annotated_size, size, box, expected_note
):
    without_image = write_and_load(tmp_path, build_files(annotated_size))
    write_image(tmp_path / "7.png", size, box=box)
    dataset = wb.load_dataset(tmp_path)
    assert is_first_box_red(dataset)
    assert expected_note in join_notes(dataset)
    assert "7 is {}×{} and not {}×{}".format(*size, *annotated_size) in join_notes(dataset)
    assert dataset.compute_fingerprint() == without_image.compute_fingerprint()


def test_sizes_option_overrides_the_inferred_size(tmp_path):
    write_image(tmp_path / "7.png")
    assert "--sizes photos" in " ".join(
        write_and_load(tmp_path, build_coco_files((70, 90))).stats(True)["notes"]
    )
    assert is_first_box_red(wb.load_dataset(tmp_path, sizes="photos"))
    assert is_first_box_red(write_and_load(tmp_path, build_coco_files((30, 30))))
    assert not is_first_box_red(wb.load_dataset(tmp_path, sizes="stated"))


def test_stats_checks_each_image(cli, tmp_path):
    write_files(
        tmp_path,
        build_table_files(*(CSV_ROWS[0].replace("7.jpg", f"{index}.jpg") for index in range(5))),
    )
    for number in range(5):
        (tmp_path / f"{number}.jpg").touch()
    assert "Unreadable image files: 5 (" in cli("stats", tmp_path)


@pytest.mark.parametrize(
    ("orientation", "options", "size"),
    [
        (8, {}, (20, 40)),
        (8, {"upright": False}, (40, 20)),
        (8, {"upright": False, "stated": (20, 40)}, (20, 40)),
        (0, {}, (40, 20)),
    ],
)
def test_image_file_applies_its_exif_rotation(tmp_path, orientation, options, size):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("L", (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    image = wb.PhotoFile(str(tmp_path / "a.jpg"), **options).open()
    assert (image.size, image.mode) == (size, "RGB")


def test_demo_is_deterministic_and_coarser_than_its_ground_truth():
    demo = wb.load_dataset("demo")
    assert generate_demo.__wrapped__().compute_fingerprint() == demo.compute_fingerprint()
    assert demo.stats()["dataset"] == "demo (generated)"
    fine_predicates = [demo.vocabulary.predicates.index(name) for name in COARSE_PREDICATES]
    annotated_fraction, true_fraction = (
        np.isin(dataset.split("test").relations[:, 2], fine_predicates).mean()
        for dataset in (demo, demo.truth)
    )
    assert annotated_fraction < true_fraction / 2


def test_example_table_can_be_trained_on_and_evaluated(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.data.example.EXAMPLE_IMAGE_COUNT", 20)
    dataset = wb.load_dataset(table_or_example("demo", tmp_path))
    assert (dataset.title, dataset.stats()["photos"]) == (
        "table (generated)",
        {"train": 16, "test": 4},
    )
    run = wb.train(dataset, tmp_path / "run", model="freq", features="layout")
    assert run.evaluate()["R@100"] > 20
    assert table_or_example(dataset.path, tmp_path / "unused") == dataset.path


@pytest.mark.parametrize(
    ("name", "split", "images", "relations"),
    [
        ("vrd", "train", 4000, 30355),
        ("vrd", "test", 1000, 7638),
        ("vrd-photos", "test", 300, 2190),
        ("vg-5k", "val", 353, 3256),
    ],
)
def test_real_data_has_its_published_counts(cli, real_data, name, split, images, relations):
    counts = json.loads(cli("stats", real_data(name), "--json"))["splits"][split]
    assert (counts["images"], counts["relations"]) == (images, relations)


@pytest.mark.parametrize(
    ("name", "split", "images", "count", "expected_note"),
    [
        ("gqa", "val", 270, 15821, "image bounds, not clipped: 41 "),
        ("vg-raw", "train", 50, 1650, "the 460 that are listed"),
        ("open-images", "val", 1537, 3991 - 2573, "`is`, not read as relations: 2,573 "),
    ],
)
def test_real_open_vocabulary_data_loads_unmodified(
    real_data, name, split, images, count, expected_note
):
    dataset = wb.load_dataset(real_data(name))
    graphs = wb.SceneGraphs.concat([*dataset.stored.values()])
    assert (len(graphs), len(graphs.relations)) == (images, count)
    stats = dataset.stats(check_photos=False)
    assert stats["splits"] == {
        split: {"images": images, "boxes": len(graphs.boxes), "relations": count}
    }
    assert [*stats["used"]] == ["train", "val", "test"]
    assert expected_note in join_notes(dataset)
