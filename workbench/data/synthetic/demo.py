"""The `demo` dataset: synthetic scenes, annotated with a bias toward coarse predicates."""

from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.synthetic.sprites import (
    HORIZON,
    IMAGE_HEIGHT,
    IMAGE_WIDTH,
    SPRITES,
    Figure,
    SyntheticImage,
)
from workbench.data.vocabulary import Vocabulary

COARSE_PREDICATES = {
    **dict.fromkeys(["riding", "sitting on", "standing on", "lying on"], "on"),
    **dict.fromkeys(["behind", "in front of", "leading", "parked by"], "near"),
    **dict.fromkeys(["wearing", "holding"], "has"),
    "flying over": "above",
}
COARSE_PROBABILITY = 0.65  # that a fine predicate is annotated as its coarse one
OMISSION_PROBABILITY = 0.1  # that a relation is not annotated
VOCABULARY = Vocabulary.from_names(
    sorted({sprite.label for sprite in SPRITES.values()}),
    sorted({*COARSE_PREDICATES, *COARSE_PREDICATES.values()}),
)


class Placement(NamedTuple):
    """A relation between two sprites, and the position of one relative to the other, the anchor.

    Attributes:
        subject: The subject's key in `SPRITES`.
        predicate: The predicate name.
        object: The object's key in `SPRITES`.
        weight: The sampling weight.
        x_offset: The distance between the centers, in anchor widths.
        y_offset: The upward distance between the bottom edges, in anchor heights.
    """

    subject: str
    predicate: str
    object: str
    weight: float
    x_offset: float
    y_offset: float


# The object is the anchor.
PLACEMENTS = (
    Placement("cup", "on", "table", 12, 0.2, 1),
    Placement("cat", "on", "table", 4, 0.2, 1),
    Placement("bird", "on", "tree", 4, 0, 0.9),
    Placement("bird", "on", "house", 3, 0, 0.97),
    Placement("sitting", "riding", "horse", 7, -0.05, 0.42),
    Placement("sitting", "riding", "bike", 5, -0.05, 0.42),
    Placement("sitting", "sitting on", "bench", 5, 0.1, 0.1),
    Placement("sitting", "sitting on", "table", 1.5, 0.35, 0.6),
    Placement("cat", "sitting on", "car", 1.5, 0, 1),
    Placement("standing", "standing on", "bench", 1.5, 0.1, 0.52),
    Placement("dog", "standing on", "table", 1.5, 0, 1),
    Placement("lying", "lying on", "bench", 1.5, 0, 0.52),
    Placement("standing", "near", "tree", 6, 0.8, 0),
    Placement("standing", "near", "car", 4, 0.7, 0),
    Placement("dog", "near", "bench", 3, 0.85, 0),
    Placement("standing", "behind", "car", 3, 0.2, 0.3),
    Placement("tree", "behind", "house", 2, 0.5, 0.12),
    Placement("standing", "in front of", "house", 3, 0.15, -0.15),
    Placement("dog", "in front of", "car", 1.5, 0.1, -0.35),
    Placement("standing", "leading", "horse", 1.5, 0.7, 0),
    Placement("bike", "parked by", "tree", 1.2, 0.6, -0.03),
    Placement("kite", "above", "tree", 3, 0.3, 1.1),
    Placement("bird", "flying over", "house", 1.2, 0.2, 1.25),
    Placement("bird", "flying over", "car", 1, 0.2, 2.2),
)
# The subject is the anchor, and each weight is an independent probability.
ACCESSORY_PLACEMENTS = (
    Placement("standing", "wearing", "hat", 0.35, 0, 0.93),
    Placement("standing", "holding", "cup", 0.15, 0.65, 0.62),
    Placement("standing", "holding", "umbrella", 0.12, -0.55, 0.68),
    Placement("standing", "has", "kite", 0.1, 1.3, 1.15),
    Placement("sitting", "wearing", "hat", 0.35, -0.23, 0.9),
)


@cache
def generate_demo(train_count: int = 800, test_count: int = 200, seed: int = 0) -> Dataset:
    """Generate the `demo` dataset, with `train_count` and `test_count` images.

    Its `truth` holds the same images with every relation, and with the fine predicates.
    """
    rng = np.random.default_rng(seed)
    true_splits = {}
    for split, image_count in ("train", train_count), ("test", test_count):
        scenes = [_generate_scene(f"{split}-{index}", rng) for index in range(image_count)]
        true_splits[split] = SceneGraphs.concat(scenes)
    noisy_splits = {split: _add_label_noise(graphs, rng) for split, graphs in true_splits.items()}
    dataset = Dataset("demo", VOCABULARY, noisy_splits, "generated")
    # Both hold out the same images, although the noise leaves some without a relation.
    truth = Dataset(
        "demo-truth", VOCABULARY, true_splits, "generated", validation_ids=dataset.held_out_ids
    )
    return replace(dataset, truth=truth)


class _SceneLayout:
    """The figures of one scene, with a depth order in which larger values are in front."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.figures: list[Figure] = []
        self.depths: list[float] = []

    def add_figure(
        self, sprite: str, bottom_center: np.ndarray, scale: float, faces_left: bool, depth: float
    ) -> int:
        """Add a figure of jittered size inside the image, and return its index."""
        width, height = scale * self.rng.uniform(0.93, 1.07, 2) * SPRITES[sprite].size
        x = np.clip(bottom_center[0], width / 2, IMAGE_WIDTH - 1 - width / 2)
        y = np.clip(bottom_center[1], height, IMAGE_HEIGHT - 1)
        box = tuple(round(float(edge)) for edge in (x - width / 2, y - height, x + width / 2, y))
        color = str(self.rng.choice(SPRITES[sprite].colours.split()))
        self.figures.append(Figure(sprite, box, color, faces_left))
        self.depths.append(depth)
        return len(self.figures) - 1

    def attach_figure(
        self, sprite: str, placement: Placement, anchor_index: int, scale: float
    ) -> int:
        """Add a figure at a jittered offset from another, and return its index."""
        anchor = self.figures[anchor_index]
        x1, y1, x2, y2 = anchor.box
        x_offset, y_offset = self.rng.normal(
            (placement.x_offset, placement.y_offset), (0.05, 0.015)
        )
        if anchor.faces_left:
            x_offset = -x_offset
        bottom_center = np.array([(x1 + x2) / 2 + x_offset * (x2 - x1), y2 - y_offset * (y2 - y1)])
        depth = self.depths[anchor_index] + (-1 if placement.predicate == "behind" else 1)
        return self.add_figure(sprite, bottom_center, scale, anchor.faces_left, depth)


def _generate_scene(image_id: str, rng: np.random.Generator) -> SceneGraphs:
    """Generate one image with two or three groups of related objects, side by side."""
    layout = _SceneLayout(rng)
    relations: list[tuple[int, int, str]] = []
    anchor_indices = []
    weights = np.array([placement.weight for placement in PLACEMENTS])
    group_count = rng.integers(2, 4)
    for group_index in range(group_count):
        placement = PLACEMENTS[rng.choice(len(PLACEMENTS), p=weights / weights.sum())]
        x = (group_index + rng.uniform(0.4, 0.6)) * IMAGE_WIDTH / group_count
        y = rng.uniform(HORIZON + 70, IMAGE_HEIGHT - 25)
        scale = rng.uniform(0.9, 1.1) * (1.2 if group_count == 2 else 0.95)
        faces_left = bool(rng.integers(2))
        anchor_index = layout.add_figure(placement.object, np.array([x, y]), scale, faces_left, y)
        anchor_indices.append(anchor_index)
        subject_index = layout.attach_figure(placement.subject, placement, anchor_index, scale)
        relations.append((subject_index, anchor_index, placement.predicate))
        for accessory in ACCESSORY_PLACEMENTS:
            if accessory.subject == placement.subject and rng.random() < accessory.weight:
                index = layout.attach_figure(accessory.object, accessory, subject_index, scale)
                relations.append((subject_index, index, accessory.predicate))
    for left, right in pairwise(anchor_indices):
        if abs(layout.depths[left] - layout.depths[right]) < 25:
            relations.append((left, right, "near"))

    figures = layout.figures
    drawing_order = np.argsort(layout.depths, kind="stable")
    return SceneGraphs.single(
        image_id,
        boxes=[figure.box for figure in figures],
        labels=[VOCABULARY.classes.index(SPRITES[figure.sprite].label) for figure in figures],
        relations=[(*pair, VOCABULARY.predicates.index(name)) for *pair, name in relations],
        size=(IMAGE_WIDTH, IMAGE_HEIGHT),
        photo=SyntheticImage(tuple(figures[index] for index in drawing_order)),
    )


def _add_label_noise(graphs: SceneGraphs, rng: np.random.Generator) -> SceneGraphs:
    """Simulate an annotator who omits some relations and coarsens the predicates of others."""
    names = VOCABULARY.predicates
    coarse_map = np.array([names.index(COARSE_PREDICATES.get(name, name)) for name in names])
    is_kept = rng.random(len(graphs.relations)) >= OMISSION_PROBABILITY
    relations = graphs.relations[is_kept]
    is_coarsened = rng.random(len(relations)) < COARSE_PROBABILITY
    relations[is_coarsened, 2] = coarse_map[relations[is_coarsened, 2]]
    return replace(graphs, relations=relations)
