"""The benchmark case of the dataset readers, on generated files of every format.

The files have the keys that the public datasets have, including those that no reader uses.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import workbench as wb
from workbench.app.benchmark import synthetic
from workbench.app.benchmark.synthetic import HEIGHT, WIDTH
from workbench.app.benchmark.workloads import BenchmarkPaths, Workloads
from workbench.data.readers.vg150 import load_standard_vocabulary

IMAGE_COUNT = 20_000
CLASSES = load_standard_vocabulary().classes[1:]
PREDICATES = load_standard_vocabulary().predicates[1:]
SIZE = {"width": WIDTH, "height": HEIGHT}
Files = dict[str, Any]  # Text or JSON content by relative path.


class Scene(NamedTuple):
    """One image, with corners in pixels and indices from 0."""

    number: int
    boxes: list[list[int]]
    labels: list[int]
    relations: list[list[int]]


def generate_scenes(image_count: int) -> list[Scene]:
    """Generate images of Visual Genome's shape, with 12 boxes and 8 relations on average."""
    graphs = synthetic.generate_graphs(np.random.default_rng(0), image_count)
    relations = graphs.relations - [0, 0, 1]
    relations[:, :2] -= graphs.box_offsets[graphs.relation_image_indices, None]
    columns = zip(
        np.split(graphs.boxes.astype(int), graphs.box_offsets[1:]),
        np.split(graphs.labels - 1, graphs.box_offsets[1:]),
        np.split(relations, graphs.relation_counts.cumsum()[:-1]),
        strict=True,
    )
    return [
        Scene(number, boxes.tolist(), labels.tolist(), rows.tolist())
        for number, (boxes, labels, rows) in enumerate(columns, 2_300_000)
    ]


def _convert_to_xywh(box: list[int]) -> dict[str, int]:
    x1, y1, x2, y2 = box
    return {"x": x1, "y": y1, "w": x2 - x1, "h": y2 - y1}


def _build_table_rows(scenes: list[Scene]) -> Files:
    """Return Open Images' relationship table, with its hexadecimal ids and normalized boxes."""
    lines = [
        "ImageID,LabelName1,LabelName2,XMin1,YMin1,XMax1,YMax1,XMin2,YMin2,XMax2,YMax2,"
        "RelationshipLabel"
    ]
    for scene in scenes:
        for subject, target, predicate in scene.relations:
            names = [CLASSES[scene.labels[index]] for index in (subject, target)]
            values = [f"{x / 601:.6f}" for x in scene.boxes[subject] + scene.boxes[target]]
            lines.append(",".join([f"{scene.number:016x}", *names, *values, PREDICATES[predicate]]))
    return {"test-annotations-vrd.csv": "\n".join(lines)}


def _build_coco_instances(scenes: list[Scene]) -> dict[str, Any]:
    return {
        "images": [{"id": x.number, "file_name": f"{x.number}.jpg"} | SIZE for x in scenes],
        "categories": [{"id": index, "name": name} for index, name in enumerate(CLASSES)],
        "annotations": [
            {"id": 100 * scene.number + index, "image_id": scene.number, "category_id": label}
            | {"bbox": [*_convert_to_xywh(box).values()], "area": 5000, "iscrowd": 0}
            for scene in scenes
            for index, (box, label) in enumerate(zip(scene.boxes, scene.labels, strict=True))
        ],
    }


def _build_coco_files(scenes: list[Scene]) -> Files:
    relations = [
        {"id": index, "image_id": scene.number, "predicate_id": predicate + 1}
        | {"subject_id": 100 * scene.number + subject, "object_id": 100 * scene.number + target}
        for scene in scenes
        for index, (subject, target, predicate) in enumerate(scene.relations)
    ]
    content = {"rel_categories": PREDICATES, "rel_annotations": relations}
    return {"test/_annotations.coco.json": _build_coco_instances(scenes) | content}


def _build_reltr_files(scenes: list[Scene]) -> Files:
    relations = {"rel_categories": PREDICATES, "test": {x.number: x.relations for x in scenes}}
    return {"test.json": _build_coco_instances(scenes), "rel.json": relations}


def _build_vrd_files(scenes: list[Scene]) -> Files:
    def build_object(scene: Scene, index: int) -> dict[str, Any]:
        x1, y1, x2, y2 = scene.boxes[index]
        return {"category": scene.labels[index], "bbox": [y1, y2, x1, x2]}

    annotations = {
        f"{scene.number}.jpg": [
            {"predicate": predicate}
            | {"subject": build_object(scene, subject), "object": build_object(scene, target)}
            for subject, target, predicate in scene.relations
        ]
        for scene in scenes
    }
    names = {"objects.json": CLASSES, "predicates.json": PREDICATES}
    return {"annotations_test.json": annotations} | names


def _build_gqa_files(scenes: list[Scene]) -> Files:
    content = {}
    for scene in scenes:
        objects: dict[int, dict[str, Any]] = {
            100 * scene.number + index: _convert_to_xywh(box)
            | {"name": CLASSES[label], "attributes": ["white"], "relations": []}
            for index, (box, label) in enumerate(zip(scene.boxes, scene.labels, strict=True))
        }
        for subject, target, predicate in scene.relations:
            relation = {"name": PREDICATES[predicate], "object": str(100 * scene.number + target)}
            objects[100 * scene.number + subject]["relations"].append(relation)
        content[scene.number] = SIZE | {"objects": objects}
    return {"test_sceneGraphs.json": content}


def _build_gqa200_files(scenes: list[Scene]) -> Files:
    names = {
        "ind_to_classes": ["__background__", *CLASSES],
        "ind_to_predicates": ["__background__", *PREDICATES],
    }
    content = {
        "filenames_all": [f"{scene.number}.jpg" for scene in scenes],
        "img_info_all": [SIZE] * len(scenes),
        "gt_boxes_all": [scene.boxes for scene in scenes],
        "gt_classes_all": [[label + 1 for label in scene.labels] for scene in scenes],
        "relationships_all": [[[*row[:2], row[2] + 1] for row in x.relations] for x in scenes],
    }
    return {"GQA_200_ID_Info.json": names, "GQA_200_Test.json": content}


def _build_visual_genome_files(scenes: list[Scene]) -> Files:
    object_records, relation_records = [], []
    for scene in scenes:
        objects = [
            {"object_id": 100 * scene.number + index, "names": [CLASSES[label]]}
            | {"synsets": [f"{CLASSES[label]}.n.01"], **_convert_to_xywh(box)}
            for index, (box, label) in enumerate(zip(scene.boxes, scene.labels, strict=True))
        ]
        relations = [
            {"predicate": PREDICATES[predicate], "subject": objects[subject]}
            | {"object": objects[target], "relationship_id": index, "synsets": ["along.r.01"]}
            for index, (subject, target, predicate) in enumerate(scene.relations)
        ]
        object_records.append({"image_id": scene.number, "objects": objects})
        relation_records.append({"image_id": scene.number, "relationships": relations})
    return {"objects.json": object_records, "relationships.json": relation_records}


def _build_psg_files(scenes: list[Scene]) -> Files:
    records = [
        {"image_id": str(scene.number), "file_name": f"val2017/{scene.number}.jpg"}
        | {"pan_seg_file_name": f"panoptic_val2017/{scene.number}.png", **SIZE}
        | {
            "relations": scene.relations,
            "annotations": [
                {"bbox": list(map(float, box)), "bbox_mode": 0, "category_id": label}
                for box, label in zip(scene.boxes, scene.labels, strict=True)
            ],
            "segments_info": [
                {"id": 65_793 * index, "category_id": label, "isthing": 1, "iscrowd": 0, "area": 50}
                for index, label in enumerate(scene.labels, 1)
            ],
        }
        for scene in scenes
    ]
    names = {"thing_classes": CLASSES, "stuff_classes": [], "predicate_classes": PREDICATES}
    test_ids = [str(scene.number) for scene in scenes]
    return {"psg.json": {"data": records, "test_image_ids": test_ids} | names}


def _build_hico_files(scenes: list[Scene]) -> Files:
    records = [
        {
            "boxes_h": [scene.boxes[subject] for subject, _, _ in scene.relations],
            "boxes_o": [scene.boxes[target] for _, target, _ in scene.relations],
            "object": [scene.labels[target] for _, target, _ in scene.relations],
            "verb": [predicate for _, _, predicate in scene.relations],
            "hoi": [10 * predicate for _, _, predicate in scene.relations],
        }
        for scene in scenes
    ]
    content = {
        "annotation": records,
        "filenames": [f"HICO_test2015_{scene.number:08}.jpg" for scene in scenes],
        "size": [(WIDTH, HEIGHT)] * len(scenes),
    }
    return {"instances_test2015.json": content | {"verbs": PREDICATES, "objects": CLASSES}}


def _build_open_images_files(scenes: list[Scene]) -> Files:
    records = [
        {"img_fn": f"{scene.number:016x}", "img_size": (WIDTH, HEIGHT), "bbox": scene.boxes}
        | {"det_labels": scene.labels, "rel": scene.relations}
        for scene in scenes
    ]
    return {
        "annotations/vrd-test-anno.json": records,
        "annotations/categories_dict.json": {"obj": CLASSES, "rel": PREDICATES},
    }


def _build_per_image_files(scenes: list[Scene]) -> Files:
    files: Files = {
        "labels.json": {name: index for index, name in enumerate(CLASSES)},
        "relationships.json": {name: index for index, name in enumerate(PREDICATES)},
    }
    scale = 1024 / WIDTH
    for scene in scenes:
        files[f"test/{scene.number}.json"] = SIZE | {
            "image-name": f"{scene.number}.jpg",
            "boxes_1024": [
                [scale * value for value in ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1)]
                for x1, y1, x2, y2 in scene.boxes
            ],
            "labels": scene.labels,
            "relationships": [row[:2] for row in scene.relations],
            "predicates": [row[2] for row in scene.relations],
        }
    return files


FILE_BUILDERS: dict[str, Callable[[list[Scene]], Files]] = {  # By the reader's name.
    "table": _build_table_rows,
    "coco_sg": _build_coco_files,
    "reltr": _build_reltr_files,
    "vrd": _build_vrd_files,
    "gqa": _build_gqa_files,
    "gqa200": _build_gqa200_files,
    "visual_genome": _build_visual_genome_files,
    "psg": _build_psg_files,
    "hoi": _build_hico_files,
    "open_images": _build_open_images_files,
    "per_image": _build_per_image_files,
}


def write_format(directory: Path, format_name: str, scenes: list[Scene]) -> None:
    """Write `scenes` as the test split of a dataset in a format of `FILE_BUILDERS`."""
    for name, content in FILE_BUILDERS[format_name](scenes).items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")


def prepare_formats(paths: BenchmarkPaths) -> None:
    """Write the same `IMAGE_COUNT` images in every format."""
    scenes = generate_scenes(IMAGE_COUNT)
    for name in FILE_BUILDERS:
        write_format(paths.temporary_directory / "formats" / name, name, scenes)


def read_formats(paths: BenchmarkPaths) -> Workloads:
    """Load each of those datasets."""
    directory = paths.temporary_directory / "formats"
    return [partial(wb.load_dataset, directory / name) for name in FILE_BUILDERS]
