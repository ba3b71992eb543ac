"""The two presets of Pixels2Graphs. docs/px2graph.md explains their differences."""

from dataclasses import dataclass
from typing import Any

from workbench.common.errors import WorkbenchError
from workbench.features.hourglass import HourglassConfig
from workbench.features.letterbox import Jitter


@dataclass(frozen=True)
class PresetConfig:
    """The hyperparameters that a preset fixes, and that no setting overrides.

    Attributes:
        layers: The layer sizes of the hourglass.
        jitter: The augmentation of training images.
        heatmap_sample_count: The number of cells per image in a heatmap's loss.
        box_weight: The weight of the box offset loss.
        push_margin: The distance below which the tags of two objects have a loss.
        tag_position_scale: The factor by which a cell's column and row are added to its tags.
        match_score_weight: The weight of a slot's score in slot matching.
        match_by_distance: Whether slot matching compares tags by distance, or by dot product.
        relation_threshold: The `threshold` of `SlotHeads.propose_slots` for relations.
    """

    layers: HourglassConfig
    jitter: Jitter
    heatmap_sample_count: int
    box_weight: float
    push_margin: float
    tag_position_scale: float
    match_score_weight: float
    match_by_distance: bool
    relation_threshold: float


PRESET_CONFIGS = {
    "paper": PresetConfig(
        HourglassConfig(
            stem_ratios=(0.25, 1, 1, 1), inner_ratio=2, box_map_kernel_size=3, has_batch_norm=False
        ),
        Jitter(max_shift=0.2, log2_scale_range=(-1, 0.5)),
        heatmap_sample_count=200,
        box_weight=1,
        push_margin=8,
        tag_position_scale=0,
        match_score_weight=0,
        match_by_distance=False,
        relation_threshold=0.03,
    ),
    "small": PresetConfig(
        HourglassConfig(
            stem_ratios=(1 / 3, 2 / 3),
            inner_ratio=4 / 3,
            box_map_kernel_size=1,
            has_batch_norm=True,
        ),
        Jitter(max_shift=0.06, log2_scale_range=(-0.15, 0.15)),
        heatmap_sample_count=48,
        box_weight=10,
        push_margin=4,
        tag_position_scale=1,
        match_score_weight=2,
        match_by_distance=True,
        relation_threshold=0.01,
    ),
}
SHARED_SETTINGS: dict[str, Any] = {
    "features": "hourglass",
    "word_vectors": None,
    "batch_size": 8,
    "mirror": True,
    "select_by": "F@100",
}
PRESET_SETTINGS: dict[str, dict[str, Any]] = {
    "paper": {
        "input_side": 512,
        "stacks": 4,
        "feature_width": 256,
        "hidden_width": 256,
        "epochs": None,
        "steps": 2_000_000,
        "optimizer": "sgd",
        "learning_rate": 3e-3,
        "weight_decay": 0,
        "schedule": "steps",
        "warmup_steps": 5000,
        "clip": None,
        "validate_every": 10_000,
    },
    "small": {
        "input_side": 128,
        "stacks": 1,
        "feature_width": 48,
        "hidden_width": 64,
        "epochs": 20,
        "steps": None,
        "optimizer": "adamw",
        "learning_rate": 4e-3,
        "weight_decay": 0.05,
        "schedule": "cosine",
        "warmup_steps": 50,
        "clip": 5.0,
        "validate_every": 300,
    },
}


def get_default_settings(preset: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the default settings of Pixels2Graphs.

    Args:
        preset: "small" or "paper".
        overrides: The settings that the user gave. With `steps`, there is no default epoch limit.

    Raises:
        WorkbenchError: If `overrides` has an `open_vocabulary` detector.
    """
    if detector_name := overrides.get("open_vocabulary"):
        raise WorkbenchError(
            f"px2graph trains its own detector, so open_vocabulary={detector_name!r} is valid "
            "only when evaluating."
        )
    defaults = SHARED_SETTINGS | PRESET_SETTINGS[preset]
    if overrides.get("steps"):
        defaults["epochs"] = None
    return defaults
