"""One small dataset in every format, and helpers that write and inspect dataset files.

Each `build_*_files` function returns file contents by relative path, for `write_files`.
"""

import json

import h5py
import numpy as np
from PIL import ExifTags, Image

import workbench as wb
from tests.support.paths import CASES_DIRECTORY

IMAGE_SIZE = 512, 256  # The longer side divides 1024, so VG150 stores the boxes exactly.
MAN_BOX, HORSE_BOX = [20, 10, 40, 50], [5, 30, 70, 90]
CSV_HEADER = (
    "image,subject,predicate,object,subject_x1,subject_y1,subject_x2,subject_y2,"
    "object_x1,object_y1,object_x2,object_y2"
)
CSV_ROWS = [f"7.jpg,man,{predicate},horse,20,10,40,50,5,30,70,90" for predicate in ("ride", "on")]
EXPECTED_RELATIONS = [
    ("man", MAN_BOX, predicate, "horse", HORSE_BOX) for predicate in ("ride", "on")
]


def _convert_to_xywh(box):
    x1, y1, x2, y2 = box
    return {"x": x1, "y": y1, "w": x2 - x1, "h": y2 - y1}


def build_vrd_files():
    def build_object(category, box):
        x1, y1, x2, y2 = box
        return {"category": category, "bbox": [y1, y2, x1, x2]}

    def build_relation(predicate):
        man, horse = build_object(0, MAN_BOX), build_object(1, HORSE_BOX)
        return {"subject": man, "object": horse, "predicate": predicate}

    return {
        "annotations_test.json": {"7.jpg": [build_relation(1), build_relation(0)]},
        "objects.json": ["man", "horse"],
        "predicates.json": ["on", "ride"],
    }


def build_coco_files(size=IMAGE_SIZE):
    content = {
        "images": [{"id": 7, "file_name": "7.jpg", "width": size[0], "height": size[1]}],
        "categories": [{"id": 1, "name": "man"}, {"id": 2, "name": "horse"}],
        "rel_categories": [{"id": 1, "name": "on"}, {"id": 2, "name": "ride"}],
        "annotations": [
            {
                "id": 4 + index,
                "image_id": 7,
                "category_id": index,
                "bbox": [*_convert_to_xywh(box).values()],
            }
            for index, box in enumerate((MAN_BOX, HORSE_BOX), 1)
        ],
        "rel_annotations": [
            {"image_id": 7, "subject_id": 5, "object_id": 6, "predicate_id": index}
            for index in (2, 1)
        ],
    }
    return {"test/_annotations.coco.json": content}


def build_gqa_files():
    relations = [{"name": name, "object": "2"} for name in ("ride", "on")]
    objects = {
        "1": {"name": "man", **_convert_to_xywh(MAN_BOX), "relations": relations},
        "2": {"name": "horse", **_convert_to_xywh(HORSE_BOX), "relations": []},
    }
    return {
        "val_sceneGraphs.json": {
            "7": {"width": IMAGE_SIZE[0], "height": IMAGE_SIZE[1], "objects": objects}
        }
    }


def build_gqa200_files():
    content = {
        "filenames_all": ["7.jpg"],
        "img_info_all": [{"width": IMAGE_SIZE[0], "height": IMAGE_SIZE[1]}],
        "gt_boxes_all": [[[*MAN_BOX], [*HORSE_BOX]]],
        "gt_classes_all": [[1, 2]],
        "relationships_all": [[[0, 1, 2], [0, 1, 1]]],
    }
    names = {
        "ind_to_classes": ["__background__", "man", "horse"],
        "ind_to_predicates": ["__background__", "on", "ride"],
    }
    return {"GQA_200_Test.json": content, "GQA_200_ID_Info.json": names}


def build_open_images_files():
    record = {
        "img_fn": "7",
        "img_size": [*IMAGE_SIZE],
        "bbox": [[*MAN_BOX], [*HORSE_BOX]],
        "det_labels": [0, 1],
        "rel": [[0, 1, 1], [0, 1, 0]],
    }
    return {
        "annotations/vrd-test-anno.json": [record],
        "annotations/categories_dict.json": {"obj": ["man", "horse"], "rel": ["on", "ride"]},
    }


def build_visual_genome_files():
    def build_pair():
        man = {"object_id": 1, "name": "man", **_convert_to_xywh(MAN_BOX)}
        return {
            "subject": man,
            "object": {"object_id": 2, "names": ["horse"], **_convert_to_xywh(HORSE_BOX)},
        }

    relations = [build_pair() | {"predicate": name} for name in ("ride", "ON")]
    return {
        "relationships.json": [{"image_id": 7, "relationships": relations}],
        "objects.json": [{"image_id": 7, "objects": [build_pair()["subject"]]}],
        "image_data.json": [{"image_id": 7, "width": IMAGE_SIZE[0], "height": IMAGE_SIZE[1]}],
    }


def build_vg150_files(size=IMAGE_SIZE):
    arrays = {
        "split": [2],
        "img_to_first_box": [0],
        "img_to_last_box": [1],
        "img_to_first_rel": [0],
        "img_to_last_rel": [1],
        "boxes_1024": [[60, 60, 40, 80], [75, 120, 130, 120]],
        "labels": [[1], [2]],
        "relationships": [[0, 1], [0, 1]],
        "predicates": [[2], [1]],
    }
    names = {"label_to_idx": {"man": 1, "horse": 2}, "predicate_to_idx": {"on": 1, "ride": 2}}
    return {
        "VG-SGG.h5": {name: np.array(values) for name, values in arrays.items()},
        "VG-SGG-dicts.json": names,
        "image_data.json": [{"image_id": 7, "width": size[0], "height": size[1]}],
    }


def build_table_files(*rows, header=CSV_HEADER):
    return {"relations.csv": "\n".join([header, *(rows or CSV_ROWS)]) + "\n"}


def build_csv_rows(image_count, prefix=""):
    """Return `CSV_ROWS` for each of `image_count` images, named by `prefix` and their index."""
    return [
        row.replace("7.jpg", f"{prefix}{index}.jpg")
        for index in range(image_count)
        for row in CSV_ROWS
    ]


FILE_BUILDERS = (
    build_vrd_files,
    build_coco_files,
    build_gqa_files,
    build_gqa200_files,
    build_open_images_files,
    build_visual_genome_files,
    build_vg150_files,
    build_table_files,
)


def write_files(directory, files, encoding="utf-8"):
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif name.lower().endswith(".h5"):
            with h5py.File(path, "w") as file:
                file.update(content)
        else:
            text = content if isinstance(content, str) else json.dumps(content)
            path.write_text(text, encoding, newline="")
    return directory


def write_and_load(directory, files, **options):
    return wb.load_dataset(write_files(directory, files), **options)


def read_case_expectations(case):
    """Return the content of expected.json of a directory in tests/cases."""
    return json.loads((CASES_DIRECTORY / case / "expected.json").read_text())


def write_image(path, size=IMAGE_SIZE, orientation=None, box=MAN_BOX):
    """Write a white image with a red `box`. `size` and `box` refer to the stored pixels."""
    image = Image.new("RGB", size, "white")
    image.paste("red", box)
    exif = Image.Exif()
    if orientation:
        exif[ExifTags.Base.Orientation] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, exif=exif)
    return path


def list_relations(dataset):
    """Return every relation as names and boxes, which depend on neither indices nor splits."""
    vocabulary = dataset.vocabulary
    relations = []
    for graphs in dataset.stored.values():
        classes = [vocabulary.classes[label] for label in graphs.labels]
        objects = list(zip(classes, graphs.boxes.tolist(), strict=True))
        for subject_index, object_index, predicate in graphs.relations:
            predicate_name = vocabulary.predicates[predicate]
            relations.append((*objects[subject_index], predicate_name, *objects[object_index]))
    return relations


def is_first_box_red(dataset):
    """Return whether the first box, scaled to its image file, covers `write_image`'s red box."""
    graphs = next(iter(dataset.stored.values()))[0]
    image = graphs.images[0].open()
    scale = np.divide(image.size, graphs.sizes[0]) if graphs.sizes.all() else (1, 1)
    crop = image.crop(tuple(graphs.boxes[0] * np.tile(scale, 2)))
    is_red = np.asarray(image)[..., 1] < 128
    is_red_in_box = np.asarray(crop)[..., 1] < 128
    return is_red_in_box.mean() > 0.85 and is_red_in_box.sum() > 0.85 * is_red.sum()


def join_notes(dataset):
    return " ".join(dataset.stats()["notes"])
