"""The training objective of a relation model, and the statistics computed after training."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from workbench.batching.batch import Batch
from workbench.batching.loader import TrainingBatches
from workbench.batching.samplers import (
    ImageSampler,
    InverseFrequencyImageSampler,
    RegisteredImageSampler,
)
from workbench.common import distributed
from workbench.common.errors import WorkbenchError
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.data.transforms import LabelFlip
from workbench.detection.assignment import assign_labels
from workbench.engine.reproducibility import seed_generators, use_seed
from workbench.evidence.predictor import Predictor
from workbench.models.auxiliary_losses import AuxiliaryTerm, add_predicate_logits
from workbench.models.losses import build_predicate_loss
from workbench.models.sampling import PairSampler, RegisteredPairSampler
from workbench.runs.training.memory import check_training_memory

STATISTICS_BATCH_COUNT = 100
BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d


class RelationObjective(nn.Module):
    """A relation model with its pair sampler and losses: the module that is optimized.

    Args:
        predictor: Has the model and the worker count, and selects the input boxes.
        train: The training images.
    """

    def __init__(self, predictor: Predictor, train: SceneGraphs) -> None:
        super().__init__()
        check_training_memory(predictor.model, train, predictor.model.source.device)
        self.predictor = predictor
        self.model = predictor.model
        self.settings = settings = predictor.settings
        self.has_registered_features = any(code.kind == "features" for code in settings.own)
        device = self.model.trained.device
        counts = torch.tensor(self.model.count_loss_examples(train), device=device)
        self.pair_sampler = PairSampler(settings)
        if settings.pair_sampler:
            self.pair_sampler = RegisteredPairSampler(settings, settings.pair_sampler, len(counts))
        sizes = self.model.source.feature_width, len(predictor.get_class_frequencies())
        # A restarted run must initialize the parameters of its losses alike.
        with use_seed(settings.seed, torch.are_deterministic_algorithms_enabled(), device):
            self.loss = build_predicate_loss(
                settings.qualified_loss, counts, settings.hyperparameters
            )
            self.auxiliary_losses = nn.ModuleList(
                AuxiliaryTerm(name, settings, *sizes, counts.float().clamp(min=1))
                for name in settings.auxiliary_losses
            )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the scalar loss terms of a device batch, or none if it has too few pairs."""
        if not len(batch.graphs) or (self.predictor.box_detector and len(batch.boxes) < 2):
            return {}
        output = self.model(batch, pair_sampler=self.pair_sampler)
        if (
            self.has_registered_features
            and batch.task != "predcls"
            and output.objects.logits is None
        ):
            raise WorkbenchError(
                f"features={self.settings.features!r} returns no class logits, which "
                f"task={self.settings.task!r} requires."
            )
        if output.predicate_targets is None:
            return {}
        terms = self.model.compute_losses(output, self.loss)
        if self.auxiliary_losses:
            output = add_predicate_logits(output)
        for add_terms in self.auxiliary_losses:
            terms = add_terms(output, batch, terms)
        return terms

    def build_batches(self, train: SceneGraphs, label_flip: LabelFlip) -> TrainingBatches:
        """Build the batches of `forward`, after `model.update_label_statistics`.

        Those statistics affect the detections.

        Args:
            train: The training images.
            label_flip: Relabels flipped images.
        """
        predictor = self.predictor
        extractor = self.model.source
        propose_boxes = None
        if predictor.box_detector:
            detections = predictor.select_input_boxes(train)
            extractor.fill_cache(detections)
            propose_boxes = partial(_label_detections, detections)
        return TrainingBatches(
            train,
            label_flip,
            self.settings,
            extractor.preprocessor,
            extractor.device,
            task=predictor.input_task,
            image_sampler=self._build_image_sampler(),
            propose_boxes=propose_boxes,
            loader_workers=predictor.loader_workers,
        )

    def _build_image_sampler(self) -> ImageSampler | None:
        if self.settings.image_sampler:
            return RegisteredImageSampler(self.settings, self.settings.image_sampler)
        return InverseFrequencyImageSampler() if self.settings.resample else None

    @torch.no_grad()
    def recompute_statistics(self, batches: TrainingBatches) -> None:
        """Recompute the batch norm statistics as plain averages, then the intervention means."""
        norms = [module for module in self.eval().modules() if isinstance(module, BatchNorm)]
        for norm in norms:
            norm.train().reset_running_stats()
            norm.momentum = None
        for batch in batches(0, min(batches.steps_per_epoch, STATISTICS_BATCH_COUNT)):
            seed_generators(batch.seed)
            self(batch.to(batches.device))
        for norm in norms:
            _average_across_ranks(norm)
        self.predictor.measure_means(batches.graphs)


def _label_detections(
    detections: SceneGraphs, indices: Array | slice, targets: SceneGraphs
) -> SceneGraphs:
    """Return the detections of some images, labeled with the annotations that they overlap."""
    proposals = detections[indices]
    return replace(proposals, labels=assign_labels(proposals, targets))


def _average_across_ranks(norm: BatchNorm) -> None:
    """Average the statistics over the batches of all processes."""
    buffers = dict(norm.named_buffers())
    if not buffers:  # it tracks none
        return
    rank_buffers = distributed.all_gather({name: buffer.cpu() for name, buffer in buffers.items()})
    if batch_count := sum(int(state["num_batches_tracked"]) for state in rank_buffers):
        for name in "running_mean", "running_var":
            terms = [
                state[name] * (int(state["num_batches_tracked"]) / batch_count)
                for state in rank_buffers
            ]
            buffers[name].copy_(torch.stack(terms).sum(0))
        buffers["num_batches_tracked"].fill_(batch_count)
