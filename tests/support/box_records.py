"""Example records for the tests of box files and predictions files."""

import json

BOXES = [[10, 20, 50, 80], [40, 30, 150, 90.5]]
NATIVE_BOXES = {
    "images": [{"id": "17", "boxes": BOXES, "labels": ["man", "horse"], "label_scores": [1, 0.5]}]
}
DETECTIONS = [
    {"image_id": 17, "category_id": 7, "bbox": [10, 20, 40, 60]},
    {"image_id": 17, "category_id": 0, "bbox": [40, 30, 110, 60.5], "score": 0.5},
]
COCO = {
    "images": [{"id": 17, "file_name": "val/000017.jpg", "width": 200, "height": 100}],
    "categories": [{"id": 7, "name": "Man"}, {"id": 0, "name": "horse"}],
}
BOXES_CSV = (
    "image,x1,y1,x2,y2,label,score\n17.png,10,20,50,80,man,\n17.png,40,30,150,90.5,horse,0.5\n"
)
IMAGE_RECORD = {
    "id": "17",
    "boxes": BOXES,
    "labels": [1, 2],
    "label_scores": [1, 0.5],
    "pairs": [[0, 1]],
    "predicate_scores": [[0.1, 0.2, 0.7, 0]],
}


def write_content(path, content):
    path.write_text(
        content if isinstance(content, str) else json.dumps(content), "utf-8", newline=""
    )
    return path
