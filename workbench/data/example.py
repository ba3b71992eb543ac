"""An example relation table with images, for trying the own-data notebook without any data."""

import csv
from pathlib import Path

from workbench.common.files import PathLike, resolve_path, write_atomically
from workbench.data.parsing.columns import CORNERS, PAIR_ROLES
from workbench.data.synthetic.demo import generate_demo

EXAMPLE_IMAGE_COUNT = 200


def table_or_example(data: PathLike, folder: PathLike) -> Path:
    """Return the path of the user's data, or of a generated example if `data` is "demo".

    Args:
        data: A dataset path, or "demo".
        folder: The directory below which the example is written, on the first call.
    """
    if data != "demo":
        return resolve_path(data)
    example_directory = resolve_path(folder) / "table (generated)"
    if not example_directory.exists():
        with write_atomically(example_directory) as temporary_directory:
            _write_example(temporary_directory)
    return example_directory


def _write_example(directory: Path) -> None:
    demo = generate_demo(train_count=EXAMPLE_IMAGE_COUNT, test_count=1)
    vocabulary = demo.vocabulary
    image_directory = directory / "photos"
    image_directory.mkdir(parents=True)
    with (directory / "relations.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        box_columns = [f"{role}_{corner}" for role in PAIR_ROLES for corner in CORNERS]
        writer.writerow(["image", "subject", "predicate", "object", *box_columns])
        for number, graph in enumerate(demo.stored["train"], 1):
            file_name = f"scene-{number:03}.jpg"
            graph.images[0].open().save(image_directory / file_name, quality=90)
            for *pair, predicate in graph.relations:
                subject_name, object_name = (vocabulary.classes[i] for i in graph.labels[pair])
                predicate_name = vocabulary.predicates[predicate]
                coordinates = graph.boxes[pair].round().astype(int).ravel()
                writer.writerow(
                    [file_name, subject_name, predicate_name, object_name, *coordinates]
                )
