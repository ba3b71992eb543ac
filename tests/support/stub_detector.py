"""A stub for the open-vocabulary detector, which needs no download, and its input images."""

import numpy as np
from PIL import Image

# Class, score, and corners as fractions of the image size.
STUB_DETECTIONS = [
    ("person", 0.6, [0.30, 0.10, 0.60, 0.70]),
    ("horse", 0.5, [0.15, 0.40, 0.85, 0.99]),
    ("hat", 0.4, [0.40, 0.08, 0.52, 0.18]),
    ("sky", 0.3, [0.00, 0.00, 0.99, 0.30]),
]


def detect_objects(detector, images):
    """Replace `OpenVocabularyDetector._detect_batch`. An image's red value is its object count."""
    return [_detect_in_image(detector, image, size) for image, size in images]


def _detect_in_image(detector, image, size):
    names, scores, boxes = [], [], []
    for name, score, box in STUB_DETECTIONS[: image.getpixel((0, 0))[0]]:
        names.append(name)
        scores.append(score)
        boxes.append(box)
    prompts = detector.prompts
    labels = [
        prompts.index(name) + 1 if name in prompts else index + 1
        for index, name in enumerate(names)
    ]
    corners = np.reshape(boxes, (-1, 4)) * np.tile(size, 2)
    return {
        "boxes": corners.astype(np.float32),
        "labels": np.array(labels, np.int64),
        "scores": np.array(scores, np.float32),
    }


def write_stub_image(path, objects=200, size=(200, 100)):
    """Write an image in which the stub detects at most `objects` objects."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (objects, 150, 190)).save(path)
    return path
