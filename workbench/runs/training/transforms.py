"""Application of the setting `transforms` to the training images."""

from dataclasses import fields, replace
from functools import partial

import torch

from workbench.common import distributed
from workbench.common.errors import WorkbenchError
from workbench.common.registry import load_registry
from workbench.common.settings import Settings
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary
from workbench.engine.reproducibility import use_seed
from workbench.models.sampling import drop_self_relations
from workbench.runs.storage.metadata import RunMetadata
from workbench.runs.storage.resumption import RETRAIN_HINT


def apply_transforms(
    train: SceneGraphs, metadata: RunMetadata, device: torch.device
) -> SceneGraphs:
    """Return the transformed training images, and record their fingerprint in `metadata`.

    Raises:
        WorkbenchError: If a result is invalid, or differs from that with which the run began.
    """
    settings, vocabulary = metadata.settings, metadata.vocabulary
    if not settings.transforms:
        return train
    for name in settings.transforms:
        train = distributed.run_on_main_process(
            partial(_apply_transform, name, train, vocabulary, settings, device)
        )
    fingerprint = train.compute_fingerprint()
    if metadata.transformed_fingerprint not in (None, fingerprint):
        raise WorkbenchError(
            f"transforms={','.join(settings.transforms)} gives other training data than when the "
            f"run began. A transform may depend only on its arguments and the seed. {RETRAIN_HINT}"
        )
    metadata.transformed_fingerprint = fingerprint
    return train


def _apply_transform(
    name: str, graphs: SceneGraphs, vocabulary: Vocabulary, settings: Settings, device: torch.device
) -> SceneGraphs:
    # The transform gets its own arrays, because the dataset may be used again.
    array_names = [field.name for field in fields(graphs)]
    copied = SceneGraphs(*(getattr(graphs, array_name).copy() for array_name in array_names))
    with use_seed(settings.seed, torch.are_deterministic_algorithms_enabled(), device):
        transform = load_registry("transform").build_entry(
            settings.qualify_name("transforms", name),
            settings.hyperparameters,
            settings,
            device,
            method_name="transform_graphs",
        )
        result = transform(copied, vocabulary)
    subject = f"The transform {name!r}"
    if not isinstance(result, SceneGraphs):
        raise WorkbenchError(f"{subject} must return SceneGraphs; got {type(result).__name__}.")
    try:
        result = replace(result)  # validates in-place edits, and discards cached properties
        Dataset(name, vocabulary, {"train": result})  # validates the ids and the labels
    except WorkbenchError as error:
        raise WorkbenchError(f"{subject} returned invalid graphs: {error}") from None
    if not len(relations := drop_self_relations(result)):
        raise WorkbenchError(f"{subject} returned no relation between two boxes.")
    return result[result.count_pairs(relations) > 0]
