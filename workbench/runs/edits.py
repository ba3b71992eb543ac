"""Edits to the objects of one image, and inference on the edited image."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from workbench.common.errors import WorkbenchError, format_list, resolve_choice
from workbench.data.graphs import SceneGraphs
from workbench.evidence.evidence import ALL_BRANCHES, Evidence
from workbench.runs.run import Run

# For each node of the causal graph: the branches that it feeds, and their counterfactual versions.
COUNTERFACTUAL_BRANCHES = {
    "x": {"context": "wiped_context", "gate": "wiped_gate"},
    "z": {"prior": "wiped_prior", "soft_prior": "wiped_prior"},
}


@dataclass(frozen=True)
class Edits:
    """A hashable set of edits to one image.

    Attributes:
        labels: Pairs of a box index and its new class index.
        boxes: Pairs of a box index and its new x1, y1, x2, y2 in image pixels.
        removed: The indices of the removed boxes.
        intervened_nodes: The keys of COUNTERFACTUAL_BRANCHES to intervene on.
    """

    labels: tuple[tuple[int, int], ...] = ()
    boxes: tuple[tuple[int, tuple[float, ...]], ...] = ()
    removed: tuple[int, ...] = ()
    intervened_nodes: tuple[str, ...] = ()

    @classmethod
    def from_arguments(
        cls,
        run: Run,
        box_count: int,
        labels: Mapping[int, str],
        boxes: Mapping[int, Sequence[float]],
        remove: Collection[int],
        wipe: Collection[str],
    ) -> "Edits":
        """Validate the arguments of `Analysis.what_if` for an image with `box_count` boxes."""
        classes = run.vocabulary.classes[1:]
        for box in (*labels, *boxes, *remove):
            if box not in range(box_count):
                raise WorkbenchError(
                    f"There is no box {box!r}. Box indices range from 0 to {box_count - 1}."
                )
        for name in labels.values():
            if name not in classes:
                raise WorkbenchError(
                    f"Unknown class {name!r} in labels. Choose from: {format_list(classes)}."
                )
        for box, corners in boxes.items():
            if np.shape(corners) != (4,):
                raise WorkbenchError(
                    f"boxes[{box}] must be four numbers x1, y1, x2, y2; got {corners!r}."
                )
        removed = tuple(sorted(set(remove)))
        if box_count - len(removed) < 2:
            raise WorkbenchError(
                f"remove= deletes {len(removed)} of {box_count} boxes. At least two boxes must "
                "remain to form a pair."
            )
        if wipe and run.model.fusion is None:
            raise WorkbenchError(f"This model has no causal graph, which wipe={wipe!r} requires.")
        return cls(
            tuple((box, classes.index(name) + 1) for box, name in labels.items()),
            tuple((box, tuple(map(float, corners))) for box, corners in boxes.items()),
            removed,
            tuple(resolve_choice("node", node, COUNTERFACTUAL_BRANCHES) for node in wipe),
        )

    def describe_edits(self, box_names: Sequence[str], classes: Sequence[str]) -> list[str]:
        """Return a phrase for each edit."""
        return [
            *(f"{box_names[box]} relabelled as {classes[label]}" for box, label in self.labels),
            *(f"{box_names[box]} moved" for box, _ in self.boxes),
            *(f"{box_names[box]} removed" for box in self.removed),
            *(f"{node.upper()} wiped" for node in self.intervened_nodes),
        ]


def predict_edited_image(
    run: Run, objects: SceneGraphs, edits: Edits, are_labels_given: bool
) -> Evidence:
    """Run the model on the edited boxes of one image.

    Args:
        run: The model.
        objects: The image's boxes and labels before the edits.
        edits: The edits to apply.
        are_labels_given: Whether the model takes the labels as input, or predicts them.

    Returns:
        Every branch's logits. A removed box keeps its index and is in no pair.
    """
    labels = objects.labels.copy()
    boxes = objects.boxes.copy()
    for box, label in edits.labels:
        labels[box] = label
    for box, corners in edits.boxes:
        boxes[box] = corners
    scores = objects.scores.copy() if are_labels_given else np.ones_like(objects.scores)
    kept = np.delete(np.arange(len(boxes)), edits.removed)

    # The detector is skipped, because it would restore the edited boxes.
    predictor = run.predictor.with_given_boxes(are_labels_given)
    model_inputs = objects.replace_boxes([len(kept)], boxes[kept], labels[kept], scores[kept])
    [evidence] = predictor(model_inputs, ALL_BRANCHES, cache=False)
    if not are_labels_given:
        labels[kept] = evidence.objects.labels
        scores[kept] = evidence.objects.scores

    replacements: dict[str, str] = {}
    for node in edits.intervened_nodes:
        replacements |= COUNTERFACTUAL_BRANCHES[node]
    branches = {name: evidence.branch(replacements.get(name, name)) for name in evidence.branches}
    return replace(
        evidence,
        objects=objects.replace_boxes([len(boxes)], boxes, labels, scores),
        pairs=kept[evidence.pairs],
        branches=branches,
    )
