"""Files of user-supplied boxes: the formats of other tools, and invalid input."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image

import workbench as wb
from tests.support.box_records import (
    BOXES,
    BOXES_CSV,
    COCO,
    DETECTIONS,
    IMAGE_RECORD,
    NATIVE_BOXES,
    write_content,
)
from tests.support.builders import VOCABULARY
from tests.support.stub_detector import write_stub_image
from workbench.runs.user_boxes import attach_user_boxes

SPREADSHEET_CSV = (
    "\ufeffMy boxes\r\n\r\nScore;Class;XMin;YMin;XMax;YMax\r\n"
    "1;MAN ;10;20;50;80\r\n;;;;;\r\n0,5;2;40;30;150;90,5"
)
DETECTOR_CSV = (  # its class and image ids differ from the dataset's
    "file_name,image_id,name,class,confidence,x1,y1,x2,y2\n"
    "17.png,1,man,3,1,10,20,50,80\n17.png,1,horse,1,0.5,40,30,150,90.5\n"
)


@pytest.fixture
def unannotated_images(tmp_path):
    return wb.load_photos(write_stub_image(tmp_path / "images" / "17.png"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", NATIVE_BOXES),
        ("a.json", NATIVE_BOXES["images"]),
        ("a.json", "\ufeff" + json.dumps(NATIVE_BOXES).upper()),
        ("a.json", {"boxes": [BOXES], "labels": [1.0, "2"], "label_scores": [["1"], [0.5]]}),
        ("a.json", {"classes": ["horse", "man"], "images": [IMAGE_RECORD | {"labels": [2, 1]}]}),
        ("a.json", COCO | {"annotations": DETECTIONS}),
        ("a.json", DETECTIONS),
        ("a.csv", BOXES_CSV),
        ("a.TSV", BOXES_CSV.replace(",", "\t")),
        ("a.csv", SPREADSHEET_CSV),
        ("a.json", {"boxes": BOXES, "labels": [1, 2], "scores": [1, 0.5]}),
        ("a.csv", DETECTOR_CSV),
        (
            "a.csv",
            BOXES_CSV.replace("image,", "Image Path,").replace("label,score", "class_name,conf")
            + "18.png,1,2,3,4,hat,1\n",
        ),
    ],
)
def test_boxes_are_read_as_other_tools_write_them(tmp_path, unannotated_images, name, content):
    categories = write_content(tmp_path / "names.json", COCO)
    image = attach_user_boxes(
        unannotated_images, write_content(tmp_path / name, content), VOCABULARY, categories
    )
    assert (image.boxes.tolist(), image.labels.tolist()) == (BOXES, [1, 2])
    assert image.scores.tolist() == [1, 0.5]


def test_category_ids_are_not_used_as_model_labels(unannotated_images, caplog):
    assert attach_user_boxes(unannotated_images, DETECTIONS, VOCABULARY).labels.tolist() == [0, 0]
    assert "--categories" in caplog.text


def test_decimal_commas_may_outnumber_the_semicolons(tmp_path, unannotated_images):
    path = write_content(tmp_path / "a.csv", "x1;y1;x2;y2\n" + "1,5;2,5;30,5;40,5\n" * 9)
    assert (
        attach_user_boxes(unannotated_images, path, VOCABULARY).boxes.tolist()
        == [[1.5, 2.5, 30.5, 40.5]] * 9
    )


def test_unused_columns_and_categories_are_logged(tmp_path, unannotated_images, caplog):
    path = write_content(tmp_path / "a.csv", BOXES_CSV.replace("label", "thing"))
    attach_user_boxes(
        unannotated_images, path, VOCABULARY, write_content(tmp_path / "names.json", COCO)
    )
    assert "no label column. Ignored columns: thing." in caplog.text
    assert "names.json is ignored" in caplog.text


def test_a_table_of_boxes_must_be_utf_8(tmp_path, unannotated_images):
    (tmp_path / "a.csv").write_text(BOXES_CSV, "utf-16")
    with pytest.raises(wb.WorkbenchError, match=r"Save it as CSV UTF-8\.$"):
        attach_user_boxes(unannotated_images, tmp_path / "a.csv", VOCABULARY)


def test_directories_and_suffixes_distinguish_images_with_one_stem(tmp_path):
    names = "a/1.jpg", "a/1.png", "b/1.png"
    images = wb.load_photos(*(write_stub_image(tmp_path / name) for name in names))
    records = [{"id": name, "boxes": BOXES[:1] * count} for count, name in enumerate(names, 1)]
    assert attach_user_boxes(images, records, VOCABULARY).box_counts.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("annotated_size", "orientation", "upright", "scale"),
    [
        ((200, 100), 1, True, 1),
        ((400, 200), 1, True, 0.5),
        ((200, 100), 3, True, 1),
        ((200, 100), 6, False, 1),
        ((200, 400), 6, True, 0.5),
    ],
)
def test_coco_image_size_determines_rotation_and_scale(
    tmp_path, annotated_size, orientation, upright, scale
):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", (200, 100)).save(tmp_path / "17.jpg", exif=exif)
    records = {"images": [{"id": 17, "width": annotated_size[0], "height": annotated_size[1]}]}
    content = COCO | records | {"annotations": DETECTIONS}
    image = attach_user_boxes(wb.load_photos(tmp_path), content, VOCABULARY)
    assert image.images[0].upright == upright
    np.testing.assert_allclose(image.boxes, np.multiply(BOXES, scale))


def test_image_without_boxes_is_logged(tmp_path, unannotated_images, caplog):
    write_stub_image(tmp_path / "images" / "18.png")
    both = wb.load_photos(tmp_path / "images")
    assert attach_user_boxes(both, NATIVE_BOXES, VOCABULARY).box_counts.tolist() == [2, 0]
    assert "empty graph: 18" in caplog.text
    with pytest.raises(wb.WorkbenchError, match="only one image"):
        attach_user_boxes(both, BOXES, VOCABULARY)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            BOXES_CSV.replace("150", "wide"),
            "line 3, x2: 'wide' is not a valid pixel coordinate",
        ),
        ("a.csv", BOXES_CSV.replace("150", ""), "line 3: a corner is missing"),
        ("a.csv", "x1;y1;x2;y2\n1;2;1,234;50", "line 2, x2: .* ambiguous separator"),
        ("a.csv", BOXES_CSV.replace("90.5", "90,5"), "line 3: it has 8 cells"),
        ("a.csv", "a,b\n1,2", "no header"),
        ("a.csv", BOXES_CSV.replace("17", "18"), "no box for 17. Its images are 18.png"),
        ("a.csv", BOXES_CSV.replace("17.png,40", ",40"), "line 3: it names no image"),
        ("a.json", [[0.1, 0.1, 0.5, 0.9]], "fractions"),
        ("a.json", [[0.1, 0.1, 0.5, 1.002]], "fractions"),
        ("a.json", [[1, 2, 3]], "4 numbers in each row"),
        ("a.json", [[50, 50, 10, 10]], "Image 17 has a box .*negative"),
        ("a.json", {"boxes": BOXES, "labels": [0, 1]}, "from 1 to 3"),
        ("a.json", {"boxes": BOXES, "labels": ["man"]}, "one label"),
        ("a.json", {"boxes": BOXES, "label_scores": [90, 80]}, "percentages"),
        ("a.json", [BOXES[0]] * 1001, "limit of 1,000"),
        ("a.json", [DETECTIONS[0], {"bbox": [1, 2, 3, 4]}], "annotations > 1 > image_id"),
        ("a.json", COCO | {"annotations": [DETECTIONS[0] | {"category_id": 3}]}, "detection 0"),
        ("a.json", "{", "not valid JSON"),
    ],
)
def test_invalid_boxes_are_rejected_with_file_record_and_cause(
    tmp_path, unannotated_images, name, content, message
):
    with pytest.raises(wb.WorkbenchError, match=f"{name}.*{message}"):
        attach_user_boxes(unannotated_images, write_content(tmp_path / name, content), VOCABULARY)
