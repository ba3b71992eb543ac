"""Detection of duplicate images by annotation and by file content."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.support.builders import VOCABULARY, build_scene
from workbench.data.duplicates import find_duplicates, find_split_duplicates
from workbench.data.signatures import ImageSignatures
from workbench.data.synthetic.demo import generate_demo
from workbench.data.transforms import truncate_vocabulary

DEMO = generate_demo(train_count=300, test_count=100)


def remove_identifiers(graphs, prefix="copy"):
    """Remove the ids and image files, so that only the annotations identify the images."""
    ids = np.array([f"{prefix}{index}" for index in range(len(graphs))], object)
    return replace(graphs, ids=ids, images=np.full(len(graphs), None))


def rescale_graphs(graphs, x_scale, y_scale, has_sizes, quantize=np.round):
    scales = np.float32([x_scale, y_scale])
    boxes = quantize(graphs.boxes * np.tile(scales, 2))
    return replace(graphs, boxes=boxes, sizes=graphs.sizes * scales * has_sizes)


def reverse_boxes(graphs):
    return wb.SceneGraphs.concat(
        [
            wb.SceneGraphs.single(graph.ids[0], graph.boxes[::-1], graph.labels[::-1])
            for graph in graphs
        ]
    )


def find_matches(query, reference, vocabulary=VOCABULARY, reference_vocabulary=None):
    signatures = ImageSignatures.from_graphs(reference, reference_vocabulary or vocabulary)
    return find_duplicates(query, vocabulary, signatures)[0].tolist()


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda x: x, id="copied"),
        pytest.param(reverse_boxes, id="reordered"),
        pytest.param(lambda x: rescale_graphs(x, 7, 7, has_sizes=False), id="enlarged"),
        pytest.param(lambda x: rescale_graphs(x, 0.7, 0.7, has_sizes=False), id="reduced"),
        pytest.param(lambda x: rescale_graphs(x, 1.3, 0.8, True, np.floor), id="stretched"),
    ],
)
def test_exactly_the_transformed_images_are_found(transform):
    query = transform(remove_identifiers(wb.SceneGraphs.concat([*DEMO.stored.values()])))
    assert (
        find_matches(query, DEMO.stored["train"], DEMO.vocabulary) == [True] * 300 + [False] * 100
    )


@pytest.mark.parametrize("class_count", [3, 8])
def test_duplicates_are_found_after_vocabulary_truncation(class_count):
    reduced = truncate_vocabulary(DEMO, class_count, None, is_open=False)
    has_relations = reduced.stored["train"].relation_counts > 0
    small = remove_identifiers(reduced.stored["train"][has_relations])
    full = DEMO.stored["train"]
    assert all(find_matches(small, full, reduced.vocabulary, DEMO.vocabulary))
    assert find_matches(full, small, DEMO.vocabulary, reduced.vocabulary) == has_relations.tolist()
    assert not any(find_matches(reduced.split("test"), full, reduced.vocabulary, DEMO.vocabulary))


def test_duplicates_are_found_after_vg150_quantization(tmp_path):
    large = rescale_graphs(remove_identifiers(DEMO.stored["train"]), 13, 13, has_sizes=True)
    dataset = wb.Dataset("large", DEMO.vocabulary, {"train": large})
    converted = wb.load_dataset(wb.save_dataset(dataset, tmp_path / "vg", "vg150"))
    query = remove_identifiers(converted.stored["train"], "other")
    assert np.abs(query.boxes - large.boxes).max() > 1
    assert all(find_matches(query, large, DEMO.vocabulary))


def test_rows_of_one_image_in_two_splits_are_found():
    boxes = [[5, 8, 60, 70], [31, 47, 90, 99], [12, 55, 40, 95]]
    first, second = build_scene([], "a", boxes[:2], (1, 2)), build_scene([], "a", boxes[1:], (2, 3))
    assert find_matches(first, second) == [True]
    assert find_matches(remove_identifiers(first), second) == [False]


def test_equal_ids_alone_are_not_duplicates():
    train, test = (remove_identifiers(graphs, "") for graphs in DEMO.stored.values())
    assert not any(find_matches(test, train, DEMO.vocabulary))


def test_recurring_template_boxes_are_not_duplicates():
    images = wb.SceneGraphs.concat([build_scene([(0, 1, 1)], str(index)) for index in range(8)])
    assert not any(find_matches(images[6:], images[:6]))
    assert all(find_matches(images[:2], images[:6]))  # with the id, it is the same record


def test_boxes_that_move_by_one_pixel_are_distinct():
    boxes = np.array([[100, 90, 150, 160], [130, 120, 190, 170]])
    images = wb.SceneGraphs.concat(
        [build_scene([], str(shift), boxes + shift, (1, 2)) for shift in range(40)]
    )
    assert not any(find_matches(images[::2], images[1::2]))


def test_every_repetition_of_an_image_is_found():
    train = DEMO.stored["train"]
    splits = {
        "train": remove_identifiers(train[[0] * 20 + [1]]),
        "test": remove_identifiers(train[0], "test"),
    }
    expected = {("train", "test"): [f"copy{index}" for index in range(20)]}
    assert find_split_duplicates(splits, DEMO.vocabulary) == expected


def test_equal_files_are_duplicates_unless_they_are_blank(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(2, 20, 20, 3), dtype=np.uint8)
    contents = {"a": pixels[0], "copy": pixels[0], "b": pixels[1]}
    contents |= {"blank": pixels[0] * 0, "blank-copy": pixels[0] * 0}
    for name, content in contents.items():
        Image.fromarray(content).save(tmp_path / f"{name}.bmp")
    reference = wb.load_photos(tmp_path / "a.bmp", tmp_path / "blank.bmp")
    query = wb.load_photos(*(tmp_path / f"{name}.bmp" for name in ("copy", "b", "blank-copy")))
    assert find_matches(query, reference) == [True, False, False]


@pytest.mark.parametrize("name", ["vrd", "vg-5k", "vg-photos", "v-coco", "gqa"])
def test_the_splits_of_real_data_are_disjoint(real_data, name):
    dataset = wb.load_dataset(real_data(name))
    assert find_split_duplicates(dataset.stored, dataset.vocabulary) == {}
