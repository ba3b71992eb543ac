"""A workbench for unbiased scene graph generation.

The public names are imported on first use, so that `workbench --help` does not import torch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors, type checkers and the API reference
    from workbench.batching.batch import Batch, PreprocessedInputs
    from workbench.batching.samplers import ImageSampler
    from workbench.common.errors import WorkbenchError
    from workbench.common.settings import DetectorSettings, Settings
    from workbench.data.dataset import Dataset
    from workbench.data.graphs import SceneGraphs
    from workbench.data.images.files import PhotoFile
    from workbench.data.load import load_dataset, load_photos
    from workbench.data.readers.base import DatasetReader
    from workbench.data.transforms import DatasetTransform
    from workbench.data.vocabulary import Vocabulary
    from workbench.data.writers.save import save_dataset
    from workbench.decision.decision import Decision
    from workbench.decision.formats.arrays import save_predictions
    from workbench.decision.predictions import Predictions
    from workbench.detection.base import ObjectDetector
    from workbench.engine.trainer import Callback
    from workbench.evidence.evidence import Evidence
    from workbench.features.base import FeatureExtractor, ObjectFeatures
    from workbench.features.layout import LayoutExtractor
    from workbench.metrics.base import Metric
    from workbench.metrics.evaluator import Evaluator
    from workbench.metrics.file_evaluation import evaluate_predictions
    from workbench.metrics.results import compare, save_results
    from workbench.metrics.scores import Scores
    from workbench.metrics.significance import paired_gain
    from workbench.metrics.zero_shot import ZeroShot
    from workbench.models.auxiliary_losses import AuxiliaryLoss
    from workbench.models.base import RelationModel, RelationOutput
    from workbench.models.frequency_prior import FrequencyPrior
    from workbench.models.heads.base import EncodedObjects, HeadOutput, PairwiseHead, RelationHead
    from workbench.models.losses import PredicateLoss
    from workbench.models.sampling import PairSampler
    from workbench.retrieval.retriever import Retriever
    from workbench.retrieval.train import train_retriever
    from workbench.runs.calibration import calibrate
    from workbench.runs.detector import Detector, train_detector
    from workbench.runs.grid.grid import Grid
    from workbench.runs.onnx_export import export_onnx
    from workbench.runs.registration import (
        register_auxiliary_loss,
        register_callback,
        register_context,
        register_detector,
        register_features,
        register_head,
        register_image_sampler,
        register_loss,
        register_metric,
        register_pair_sampler,
        register_reader,
        register_rule,
        register_transform,
    )
    from workbench.runs.run import Run
    from workbench.runs.study import Study
    from workbench.runs.training.manual import ManualTraining
    from workbench.runs.training.train import train, train_once
    from workbench.views.analysis.analysis import Analysis
    from workbench.views.comparison import Comparison
    from workbench.views.explore import explore
    from workbench.views.live_curve import LiveCurve
    from workbench.views.predictions import predict, sample_photo
    from workbench.views.qualitative import plot_qualitative
    from workbench.views.sweep import sweep
    from workbench.views.widgets.upload import upload

__all__ = [
    "Analysis",
    "AuxiliaryLoss",
    "Batch",
    "Callback",
    "Comparison",
    "Dataset",
    "DatasetReader",
    "DatasetTransform",
    "Decision",
    "Detector",
    "DetectorSettings",
    "EncodedObjects",
    "Evaluator",
    "Evidence",
    "FeatureExtractor",
    "FrequencyPrior",
    "Grid",
    "HeadOutput",
    "ImageSampler",
    "LayoutExtractor",
    "LiveCurve",
    "ManualTraining",
    "Metric",
    "ObjectDetector",
    "ObjectFeatures",
    "PairSampler",
    "PairwiseHead",
    "PhotoFile",
    "PredicateLoss",
    "Predictions",
    "PreprocessedInputs",
    "RelationHead",
    "RelationModel",
    "RelationOutput",
    "Retriever",
    "Run",
    "SceneGraphs",
    "Scores",
    "Settings",
    "Study",
    "Vocabulary",
    "WorkbenchError",
    "ZeroShot",
    "calibrate",
    "compare",
    "evaluate_predictions",
    "explore",
    "export_onnx",
    "load_dataset",
    "load_photos",
    "paired_gain",
    "plot_qualitative",
    "predict",
    "register_auxiliary_loss",
    "register_callback",
    "register_context",
    "register_detector",
    "register_features",
    "register_head",
    "register_image_sampler",
    "register_loss",
    "register_metric",
    "register_pair_sampler",
    "register_reader",
    "register_rule",
    "register_transform",
    "sample_photo",
    "save_dataset",
    "save_predictions",
    "save_results",
    "sweep",
    "train",
    "train_detector",
    "train_once",
    "train_retriever",
    "upload",
]

_MODULE_BY_NAME = {
    "Analysis": "views.analysis.analysis",
    "AuxiliaryLoss": "models.auxiliary_losses",
    "Batch": "batching.batch",
    "Callback": "engine.trainer",
    "Comparison": "views.comparison",
    "Dataset": "data.dataset",
    "DatasetReader": "data.readers.base",
    "DatasetTransform": "data.transforms",
    "Decision": "decision.decision",
    "Detector": "runs.detector",
    "DetectorSettings": "common.settings",
    "EncodedObjects": "models.heads.base",
    "Evaluator": "metrics.evaluator",
    "Evidence": "evidence.evidence",
    "FeatureExtractor": "features.base",
    "FrequencyPrior": "models.frequency_prior",
    "Grid": "runs.grid.grid",
    "HeadOutput": "models.heads.base",
    "ImageSampler": "batching.samplers",
    "LayoutExtractor": "features.layout",
    "LiveCurve": "views.live_curve",
    "ManualTraining": "runs.training.manual",
    "Metric": "metrics.base",
    "ObjectDetector": "detection.base",
    "ObjectFeatures": "features.base",
    "PairSampler": "models.sampling",
    "PairwiseHead": "models.heads.base",
    "PhotoFile": "data.images.files",
    "PredicateLoss": "models.losses",
    "Predictions": "decision.predictions",
    "PreprocessedInputs": "batching.batch",
    "RelationHead": "models.heads.base",
    "RelationModel": "models.base",
    "RelationOutput": "models.base",
    "Retriever": "retrieval.retriever",
    "Run": "runs.run",
    "SceneGraphs": "data.graphs",
    "Scores": "metrics.scores",
    "Settings": "common.settings",
    "Study": "runs.study",
    "Vocabulary": "data.vocabulary",
    "WorkbenchError": "common.errors",
    "ZeroShot": "metrics.zero_shot",
    "calibrate": "runs.calibration",
    "compare": "metrics.results",
    "evaluate_predictions": "metrics.file_evaluation",
    "explore": "views.explore",
    "export_onnx": "runs.onnx_export",
    "load_dataset": "data.load",
    "load_photos": "data.load",
    "paired_gain": "metrics.significance",
    "plot_qualitative": "views.qualitative",
    "predict": "views.predictions",
    "register_auxiliary_loss": "runs.registration",
    "register_callback": "runs.registration",
    "register_context": "runs.registration",
    "register_detector": "runs.registration",
    "register_features": "runs.registration",
    "register_head": "runs.registration",
    "register_image_sampler": "runs.registration",
    "register_loss": "runs.registration",
    "register_metric": "runs.registration",
    "register_pair_sampler": "runs.registration",
    "register_reader": "runs.registration",
    "register_rule": "runs.registration",
    "register_transform": "runs.registration",
    "sample_photo": "views.predictions",
    "save_dataset": "data.writers.save",
    "save_predictions": "decision.formats.arrays",
    "save_results": "metrics.results",
    "sweep": "views.sweep",
    "train": "runs.training.train",
    "train_detector": "runs.detector",
    "train_once": "runs.training.train",
    "train_retriever": "retrieval.train",
    "upload": "views.widgets.upload",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(f"workbench.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__


if "ipykernel" in sys.modules:
    from workbench.common.progress import NOTEBOOK_CALLBACK_FACTORIES

    NOTEBOOK_CALLBACK_FACTORIES.append(lambda: __getattr__("LiveCurve")())
