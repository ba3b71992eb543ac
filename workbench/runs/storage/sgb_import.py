"""Conversion of Scene-Graph-Benchmark.pytorch (SGB) checkpoints to run metadata and weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.settings import DetectorSettings
from workbench.common.weights import NamedTensors, Weights, check_finite, read_tensors
from workbench.data.dataset import Dataset
from workbench.data.readers.vg150 import load_standard_vocabulary
from workbench.data.vocabulary import Vocabulary
from workbench.detection.backbone import fold_resnet, read_stages
from workbench.detection.config import DetectorShape, Stage
from workbench.detection.faster_rcnn import FasterRCNN
from workbench.runs.storage import sgb_predictors
from workbench.runs.storage.metadata import DetectorMetadata, RunMetadata
from workbench.runs.storage.sgb_config import SgbConfig, read_sgb_config
from workbench.runs.storage.sgb_keys import (
    BODY_PREFIX,
    BOX_PREFIX,
    DETECTOR_KEY_MAP,
    RELATION_PREFIX,
    UNION_PREFIX,
    UNUSED_TENSORS,
    map_weights,
)


def import_sgb_checkpoint(
    path: Path, dataset: Dataset | None
) -> tuple[RunMetadata | DetectorMetadata, Weights]:
    """Convert an SGB checkpoint, inferring the architecture from the shapes of its tensors.

    Args:
        path: The .pth file of a relation model or a detector.
        dataset: May supply the class and predicate names, which the file does not store.

    Returns:
        The metadata, and the state dict under the workbench's keys.

    Raises:
        WorkbenchError: If a tensor is missing, unknown, not finite or of an unexpected shape.
    """
    checkpoint, config = _read_state_dict(path), read_sgb_config(path)
    try:
        return _convert_checkpoint(path, checkpoint, config, dataset)
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        # Sizes are read from the tensors, which may have any rank and any name.
        cause = " ".join(str(error).split())[:200]
        raise WorkbenchError(f"{path} has tensors of unexpected shapes: {cause}") from error


def _convert_checkpoint(
    path: Path, checkpoint: NamedTensors, config: SgbConfig, dataset: Dataset | None
) -> tuple[RunMetadata | DetectorMetadata, Weights]:
    body = checkpoint.with_prefix(BODY_PREFIX)
    shape = DetectorShape(
        stem=len(body["stem.conv1.weight"]),
        stages=_read_backbone_stages(body, config),
        pyramid=len(checkpoint["backbone.fpn.fpn_inner1.weight"]),
        head=len(checkpoint[BOX_PREFIX + "feature_extractor.fc6.weight"]),
        twin_extractors=bool(
            checkpoint.with_prefix(RELATION_PREFIX + "att_feature_extractor.").list_names()
        ),
    )
    if 2 * len(checkpoint[BOX_PREFIX + "feature_extractor.fc7.weight"]) == shape.head:
        checkpoint = _widen_box_head(checkpoint)
    if shape.twin_extractors:
        checkpoint = _merge_union_convolutions(checkpoint)
    class_count = len(checkpoint[BOX_PREFIX + "predictor.cls_score.weight"])
    with torch.device("meta"):
        weights = _convert_detector_weights(FasterRCNN(shape, class_count), checkpoint)
    common_fields: dict[str, Any] = {
        "status": "finished",
        "reason": f"Imported from {path.name}.",
        "imported": True,
        "shape": shape,
    }
    metadata: RunMetadata | DetectorMetadata
    if checkpoint.with_prefix(RELATION_PREFIX).list_names():
        settings, warnings = sgb_predictors.infer_settings(checkpoint, config)
        predicate_count = sgb_predictors.count_predicates(checkpoint, settings)
        metadata = RunMetadata(
            settings=settings,
            vocabulary=_select_vocabulary(path, dataset, class_count, predicate_count),
            warnings=warnings,
            **common_fields,
        )
        weights = {f"source.detector.{name}": tensor for name, tensor in weights.items()}
        weights |= sgb_predictors.convert_relation_weights(metadata, checkpoint)
        task = "predcls" if sgb_predictors.has_untrained_decoder(weights, settings) else config.task
        metadata.settings = settings.model_copy(update={"task": task or "predcls"})
        metadata.labels_boxes = task != "predcls"
    else:
        detector_settings = DetectorSettings.create(preset="paper")
        metadata = DetectorMetadata(
            settings=detector_settings,
            vocabulary=_select_vocabulary(path, dataset, class_count, None),
            **common_fields,
        )
    unread_names = [name for name in checkpoint.list_names() if name not in checkpoint.used_names]
    if unknown_names := [name for name in unread_names if not UNUSED_TENSORS.search(name)]:
        raise WorkbenchError(
            f"{path} has tensors that the paper's models do not: {format_list(unknown_names)}."
        )
    check_finite(
        {
            name: tensor
            for name, tensor in checkpoint.tensors.items()
            if name in checkpoint.used_names
        },
        path,
    )
    return metadata, weights


def _read_backbone_stages(body: NamedTensors, config: SgbConfig) -> tuple[Stage, ...]:
    """Read the stages, and locate the stride, which no tensor shape reveals.

    SGB's ResNet configurations keep its default of `STRIDE_IN_1X1 = True`, and its ResNeXt
    configurations turn it off.
    """
    stages = read_stages(body)
    if (block_count := sum(stage.depth for stage in stages)) > len(body.list_names()):
        raise WorkbenchError(f"{body.source} lacks most of its {block_count:,} backbone blocks.")
    stride_in_1x1 = stages[0].groups == 1
    if config.stride_in_1x1 is not None and config.group_count in (None, stages[0].groups):
        stride_in_1x1 = config.stride_in_1x1
    return tuple(stage.model_copy(update={"stride_in_1x1": stride_in_1x1}) for stage in stages)


def _widen_box_head(checkpoint: NamedTensors) -> NamedTensors:
    """Restore the full width of fc7, which `MODEL.ATTRIBUTE_ON` halves, with equal outputs.

    The added units copy the others, so that a relation head initialized from fc7 has no dead unit.
    """
    tensors = dict(checkpoint.tensors)
    for name in (
        BOX_PREFIX + "feature_extractor.fc7.weight",
        BOX_PREFIX + "feature_extractor.fc7.bias",
    ):
        tensors[name] = torch.cat([checkpoint[name], checkpoint[name]])
    for name in (
        BOX_PREFIX + "predictor.cls_score.weight",
        BOX_PREFIX + "predictor.bbox_pred.weight",
    ):
        tensors[name] = torch.cat([checkpoint[name], torch.zeros_like(checkpoint[name])], dim=1)
    return replace(checkpoint, tensors=tensors)


def _merge_union_convolutions(checkpoint: NamedTensors) -> NamedTensors:
    """Stack the input channels of the twin union extractors, as `TwinExtractor` reads them.

    Each twin has its own reduce convolution, and both add the same mask features.
    """
    tensors, union = dict(checkpoint.tensors), checkpoint.with_prefix(UNION_PREFIX)
    for suffix in "pooler.reduce_channel.0.weight", "pooler.reduce_channel.0.bias":
        first = union[f"feature_extractor.{suffix}"]
        second = union.get_tensor(f"att_feature_extractor.{suffix}", first.shape)
        tensors[f"{UNION_PREFIX}feature_extractor.{suffix}"] = torch.cat([first, second])
    for name in union.list_names():
        if (
            name.startswith(("rect_conv.4.", "rect_conv.6."))
            and union.tensors[UNION_PREFIX + name].ndim
        ):
            tensors[UNION_PREFIX + name] = torch.cat([checkpoint.tensors[UNION_PREFIX + name]] * 2)
    return replace(checkpoint, tensors=tensors)


def _read_state_dict(path: Path) -> NamedTensors:
    content = read_tensors(path)
    tensors = content.get("model", content) if isinstance(content, dict) else None
    if not isinstance(tensors, dict) or not all(
        isinstance(tensor, Tensor) for tensor in tensors.values()
    ):
        raise WorkbenchError(f"{path} is not an SGB checkpoint: it has no 'model' tensors.")
    return NamedTensors(
        {str(name).removeprefix("module."): tensor for name, tensor in tensors.items()}, path
    )


def _select_vocabulary(
    path: Path, dataset: Dataset | None, class_count: int, predicate_count: int | None
) -> Vocabulary:
    """Choose names of the checkpoint's sizes. SGB reads only the VG150 format, so that is first."""

    def has_matching_size(vocabulary: Vocabulary) -> bool:
        return len(vocabulary.classes) == class_count and predicate_count in (
            None,
            len(vocabulary.predicates),
        )

    standard = load_standard_vocabulary()
    if (
        dataset
        and has_matching_size(dataset.vocabulary)
        and (dataset.format == "VG150" or not has_matching_size(standard))
    ):
        return dataset.vocabulary
    if has_matching_size(standard):
        return standard
    if dataset:
        sizes = f"{class_count - 1} classes"
        if predicate_count:
            sizes += f" and {predicate_count - 1} predicates"
        raise WorkbenchError(
            f"{path} has {sizes}; {dataset.title} has {len(dataset.vocabulary.classes) - 1} and "
            f"{len(dataset.vocabulary.predicates) - 1}."
        )
    return Vocabulary.from_names(
        [f"class {index}" for index in range(1, class_count)],
        [f"predicate {index}" for index in range(1, predicate_count or 2)],
    )


def _convert_detector_weights(detector: FasterRCNN, checkpoint: NamedTensors) -> Weights:
    # SGB's frozen batch norm has no epsilon, and its input images are BGR.
    body = fold_resnet(detector.body, checkpoint.with_prefix(BODY_PREFIX), stem="stem.", epsilon=0)
    body["conv1.weight"] = body["conv1.weight"].flip(1)
    cells = checkpoint.with_prefix("rpn.anchor_generator.cell_anchors.")
    anchors = [
        cells.get_tensor(str(level), cell.shape) for level, cell in enumerate(detector.rpn.anchors)
    ]
    weights = {f"body.{name}": tensor for name, tensor in body.items()}
    weights["rpn.anchors"] = torch.stack(anchors)
    return weights | map_weights(detector, DETECTOR_KEY_MAP, checkpoint)
