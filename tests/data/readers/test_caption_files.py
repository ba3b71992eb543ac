"""Caption files, and the matching of their records to images."""

import json

import pytest

import workbench as wb
from tests.support.builders import VOCABULARY, build_scene
from workbench.data.readers.captions import load_captions

EXPECTED_CAPTIONS = {
    "train": {"1": ["caption 0"]},
    "val": {"2": ["caption 1"]},
    "test": {"3": ["caption 2"]},
}


def build_dataset(directory, ids=("1", "2", "3")):
    """Build a dataset with one image per split, whose files are a.jpg, b.jpg and c.jpg."""
    stored = {}
    for split, name, stem in zip(("train", "val", "test"), ids, "abc", strict=True):
        image = build_scene([(0, 1, 1)], name)
        image.images[0] = wb.PhotoFile(str(directory / f"{stem}.jpg"))
        stored[split] = image
    return wb.Dataset("mine", VOCABULARY, stored, path=directory)


def build_captions(*ids):
    return [{"image_id": name, "caption": f"caption {index}"} for index, name in enumerate(ids)]


def build_image_records(*ids):
    names = "photos\\A.JPG", "photos/b.png", "c.jpg"
    return [{"id": name, "file_name": file} for name, file in zip(ids, names, strict=True)]


@pytest.mark.parametrize(
    "content",
    [
        {"annotations": build_captions(1, 2, 3, 99)},
        build_captions("1", 2.0, " 3"),
        build_captions("a.jpg", "b", "c.jpg"),
        {"annotations": build_captions(3, 1, 2), "images": build_image_records(3, 1, 2)},
        [{"image_id": n + 1, "caption": [f" caption\n{n}", "", f"caption {n}"]} for n in range(3)],
    ],
    ids=["coco", "results", "file names", "renumbered", "lists"],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_captions_are_matched_to_images(content, encoding, tmp_path):
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations" / "Captions_val.JSON").write_text(json.dumps(content), encoding)
    assert load_captions(build_dataset(tmp_path)) == EXPECTED_CAPTIONS


def test_coco_captions_are_matched_to_visual_genome_by_coco_id(tmp_path):
    images = [
        {"image_id": image_id, "coco_id": coco_id}
        for image_id, coco_id in ((1, 3), (2, 70), (3, 80))
    ]
    (tmp_path / "image_data.json").write_text(json.dumps([*images, {"image_id": 4}]))
    (tmp_path / "coco.json").write_text(json.dumps({"annotations": build_captions(3, 70, 80)}))
    assert load_captions(build_dataset(tmp_path), tmp_path / "coco.json") == EXPECTED_CAPTIONS


@pytest.mark.parametrize("ids", [("clip.001", "clip.002"), ("a/1.jpg", "b/1.jpg")])
def test_images_with_similar_names_keep_their_captions(tmp_path, ids):
    dataset, path = build_dataset(tmp_path), tmp_path / "captions.json"
    dataset.stored["test"] = wb.SceneGraphs.concat([build_scene([(0, 1, 1)], name) for name in ids])
    path.write_text(json.dumps(build_captions(*ids)))
    assert load_captions(dataset)["test"] == {ids[0]: ["caption 0"], ids[1]: ["caption 1"]}


def test_captions_are_matched_by_annotated_file_name_without_image_files(tmp_path):
    stored = {
        split: build_scene([(0, 1, 1)], name)
        for split, name in zip(EXPECTED_CAPTIONS, "123", strict=True)
    }
    files = {("train", "1"): "a.jpg", ("val", "2"): "b.jpg", ("test", "3"): "c.jpg"}
    content = {"annotations": build_captions(3, 1, 2), "images": build_image_records(3, 1, 2)}
    (tmp_path / "captions.json").write_text(json.dumps(content))
    assert (
        load_captions(wb.Dataset("a", VOCABULARY, stored, path=tmp_path, file_names=files))
        == EXPECTED_CAPTIONS
    )


def test_id_in_two_splits_needs_a_file_name(tmp_path):
    dataset, path = build_dataset(tmp_path, ids=("0", "1", "0")), tmp_path / "captions.json"
    path.write_text(json.dumps(build_captions(0)))
    with pytest.raises(wb.WorkbenchError, match="could be the train or the test"):
        load_captions(dataset)
    path.write_text(
        json.dumps({"annotations": build_captions(0), "images": build_image_records(7, 8, 0)})
    )
    assert load_captions(dataset) == {"train": {}, "val": {}, "test": {"0": ["caption 0"]}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No captions of mine were found"),
        ("", "not valid JSON"),
        ('{"images": []}', "at annotations: Field required"),
        ('[{"image_id": 1, "caption": null}]', "annotations > 0 > caption.*valid string"),
        ('{"annotations": [{"image_id": 1, "bbox": []}]}', "caption: Field required"),
    ],
)
def test_invalid_caption_file_is_rejected(text, message, tmp_path):
    if text is not None:
        (tmp_path / "captions.json").write_text(text)
    with pytest.raises(wb.WorkbenchError, match=message):
        load_captions(build_dataset(tmp_path))


def test_captions_of_other_data_are_reported(tmp_path, caplog):
    (tmp_path / "captions.json").write_text(json.dumps(build_captions(41, 42)))
    assert not any(load_captions(build_dataset(tmp_path)).values())
    assert "Its ids are: 41, 42; the data's are: 1, 2, 3" in caplog.text
