"""PSG's protocol on masks."""

import json

import numpy as np
import pytest
from faster_coco_eval import mask as coco_mask
from PIL import Image

import workbench as wb
from workbench.metrics.masks import compute_mask_ious

HEIGHT, WIDTH = 20, 30
SEGMENT_IDS = [70_000, 300]
BOXES = [[0, 0, 19, 19], [20, 0, 29, 19]]


def encode_mask(mask):
    encoded = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": list(encoded["size"]), "counts": encoded["counts"].decode()}


@pytest.mark.parametrize("seed", range(5))
def test_mask_ious_equal_those_of_the_pixels(seed):
    rng = np.random.default_rng(seed)
    block = np.ones((rng.integers(1, 40), rng.integers(1, 9)), int)
    pixel_ids = np.kron(rng.integers(4, size=(5, 7)), block)
    masks = [np.kron(rng.random((5, 7)) < density, block) > 0 for density in (0, 0.1, 0.5, 0.9, 1)]
    expected = [
        [(mask & segment).sum() / max((mask | segment).sum(), 1) for mask in masks]
        for segment in (pixel_ids == 3, pixel_ids == 1, pixel_ids == 9)
    ]
    ious = compute_mask_ious(pixel_ids, np.array([3, 1, 9]), [*map(encode_mask, masks)])
    assert ious == pytest.approx(np.array(expected))


def test_uncompressed_counts_are_column_major():
    mask = {"size": [2, 3], "counts": [2, 2, 2]}
    assert compute_mask_ious(np.array([[0, 1, 0], [0, 1, 1]]), np.array([1]), [mask]) == 2 / 3


@pytest.fixture
def segments(tmp_path):
    """Write two images, where a person fills the upper triangle of its box, beside a wall."""
    rows, columns = np.indices((HEIGHT, WIDTH))
    masks = [(columns < 20) & (rows <= columns), columns >= 20]
    pixel_ids = np.select(masks, SEGMENT_IDS)
    colors = np.stack([pixel_ids >> shift & 255 for shift in (0, 8, 16)], 2).astype(np.uint8)
    for name in "coco/panoptic", "psg":
        (tmp_path / name).mkdir(parents=True)
    records = []
    for image_id in "1", "2":
        Image.fromarray(colors).save(tmp_path / f"coco/panoptic/{image_id}0.png")
        records.append(
            {
                "image_id": image_id,
                "file_name": f"val/{image_id}0.jpg",
                "pan_seg_file_name": f"panoptic/{image_id}0.png",
                "segments_info": [{"id": segment_id} for segment_id in SEGMENT_IDS],
                "annotations": [{"bbox": box, "category_id": i} for i, box in enumerate(BOXES)],
                "relations": [[0, 1, 0]],
            }
        )
    names = {"thing_classes": ["person"], "stuff_classes": ["wall"], "predicate_classes": ["near"]}
    content = names | {"data": records, "test_image_ids": ["1", "2"]}
    (tmp_path / "psg/psg.json").write_text(json.dumps(content))
    return masks


def write_predictions(directory, *masks_by_image):
    record = {"boxes": BOXES, "labels": [1, 2], "pairs": [[0, 1]], "predicate_scores": [[0, 1]]}
    images = [record | {"id": i, "masks": masks} for i, masks in enumerate(masks_by_image, 1)]
    path = directory / "predictions.json"
    path.write_text(json.dumps({"images": images}))
    return path


def test_masks_decide_a_match_unless_boxes_are_requested(segments, tmp_path, cli):
    person, wall = segments
    correct, wrong = ([encode_mask(mask), encode_mask(wall)] for mask in (person, ~person & ~wall))
    path = write_predictions(tmp_path, wrong, correct)
    options = {"data": tmp_path / "psg", "predictions": path, "protocol": "psg", "task": "sgdet"}
    result = json.loads(cli("evaluate", "--json", **options))
    names = "protocol", "R@20", "ngR@20", "detector_recall"
    assert [result[name] for name in names] == ["psg (masks)", 50, 50, 75]
    result = json.loads(cli("evaluate", "--json", overlap="boxes", **options))
    assert [result[name] for name in names] == ["psg (boxes)", 100, 100, 100]
    assert wb.evaluate_predictions(path, tmp_path / "psg")["R@20"] == 100


def test_triplets_with_equal_boxes_keep_their_own_masks(segments, tmp_path):
    person, wall = segments
    triplets = [
        {
            "subject": {"box": BOXES[0], "label": "person", "mask": encode_mask(mask)},
            "predicate": "near",
            "object": {"box": BOXES[1], "label": "wall", "mask": encode_mask(wall)},
        }
        for mask in (~person & ~wall, person)
    ]
    path = tmp_path / "triplets.json"
    path.write_text(json.dumps({"images": [{"id": "2", "triplets": triplets}]}))
    scores = wb.evaluate_predictions(path, tmp_path, protocol="psg")
    assert (scores["ngR@1"], scores["ngR@2"]) == (0, 50)  # the file lacks the other image


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([[0, 0, 5, 5, 0, 5]], "mask 1: it must be a COCO RLE"),
        ({"size": [WIDTH, HEIGHT], "counts": [600]}, r"height and width, \[20, 30\]"),
        ({"size": [HEIGHT, WIDTH], "counts": [700, -100]}, "sum to 600 pixels"),
        ({"size": [HEIGHT, WIDTH], "counts": "5é"}, "sum to 600 pixels"),
        ({"size": [HEIGHT, WIDTH], "counts": "oooooooooo0"}, "sum to 600 pixels"),
        (None, "one mask for each of its 2 boxes"),
    ],
)
def test_invalid_mask_is_rejected(segments, tmp_path, mask, message):
    masks = [*map(encode_mask, segments)]
    path = write_predictions(tmp_path, masks, mask and [masks[0], mask])
    with pytest.raises(wb.WorkbenchError, match=f"predictions.json, image 2: .*{message}"):
        wb.evaluate_predictions(path, tmp_path / "psg", protocol="psg")


def test_missing_or_damaged_segmentation_is_rejected(segments, tmp_path):
    path = write_predictions(tmp_path, [*map(encode_mask, segments)])
    png_path = tmp_path / "coco/panoptic/10.png"
    png_path.write_bytes(png_path.read_bytes()[:50])
    with pytest.raises(wb.WorkbenchError, match=r"image 1: cannot read .*10\.png"):
        wb.evaluate_predictions(path, tmp_path / "psg", protocol="psg")
    png_path.unlink()
    with pytest.raises(wb.WorkbenchError, match=r"10\.png is in none of .* --overlap boxes"):
        wb.evaluate_predictions(path, tmp_path / "psg", protocol="psg")
