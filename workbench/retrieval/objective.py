"""The retrieval objective, and the training of the encoder with `engine.trainer`."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from workbench.common import distributed
from workbench.data.graphs import SceneGraphs
from workbench.engine.callbacks import Validation
from workbench.engine.trainer import Callback, Trainer
from workbench.retrieval.encoder import GraphEncoder, compute_distances, compute_triplet_loss
from workbench.retrieval.ranking import RETRIEVAL_METRICS, CaptionImagePairs, Ranks, rank_pairs
from workbench.retrieval.settings import RetrievalSettings

MILESTONE_FRACTIONS = (10 / 30, 25 / 30)  # the paper reduces the rate after 10 and 25 of 30 epochs


@dataclass(frozen=True)
class RetrievalBatch:
    """The graphs of one step, in which caption i describes image i."""

    captions: SceneGraphs
    images: SceneGraphs
    seed: None = None  # retrieval training is never resumed, so one random stream serves all steps

    @property
    def ids(self) -> list[str]:
        """The image ids."""
        return self.images.ids.tolist()

    def to(self, device: torch.device) -> Self:
        """Return the batch itself: `GraphEncoder` takes graphs on the host."""
        return self


class RetrievalObjective(nn.Module):
    """The triplet loss between the embeddings of images and captions."""

    def __init__(self, encoder: GraphEncoder, settings: RetrievalSettings) -> None:
        super().__init__()
        self.encoder = encoder
        self.settings = settings

    def forward(self, batch: RetrievalBatch) -> dict[str, Tensor]:
        """Return the scalar term "triplet"."""
        encoder, settings = self.encoder, self.settings
        images = encoder(batch.images, encoder.image)
        captions = encoder(batch.captions, encoder.text)
        distance_matrix = compute_distances(images, captions, settings.distance)
        return {
            "triplet": compute_triplet_loss(distance_matrix, settings.margin, settings.negatives)
        }


def compute_milestones(step_count: int) -> list[int]:
    """Return the steps at which `schedule="steps"` reduces the learning rate."""
    return [round(fraction * step_count) for fraction in MILESTONE_FRACTIONS]


def train_encoder(
    encoder: GraphEncoder,
    training_pairs: CaptionImagePairs,
    validation_pairs: CaptionImagePairs,
    settings: RetrievalSettings,
    callbacks: Sequence[Callback] = (),
) -> list[dict[str, float]]:
    """Train `encoder` on its device, and leave it with the weights of the best mean rank.

    Under a launcher, each rank trains on all pairs.

    Returns:
        One row per validation, with "step", "loss", "mean rank", "R@20", "R@100" and "Med".
    """
    pair_count = len(training_pairs.images)
    steps_per_epoch = max(1, pair_count // settings.batch_size)  # so no batch has a single pair
    limits = settings.steps, settings.epochs and settings.epochs * steps_per_epoch
    step_count = min(filter(None, limits))
    best_state: dict[str, Tensor] = {}

    def load_batches(first_step: int) -> Iterator[RetrievalBatch]:
        while True:
            for indices in torch.randperm(pair_count).tensor_split(steps_per_epoch):
                captions, images = (graphs[indices.numpy()] for graphs in training_pairs)
                yield RetrievalBatch(captions, images)

    def compute_metrics() -> dict[str, float]:
        ranks = rank_pairs(encoder, validation_pairs)
        return {"mean rank": float(ranks.mean())} | Ranks(ranks, {}).metrics

    def save_best() -> None:
        best_state.update(copy.deepcopy(encoder.state_dict()))

    trainer = Trainer(
        RetrievalObjective(encoder, settings),
        load_batches,
        settings,
        step_count=step_count,
        steps_per_epoch=steps_per_epoch,
        device=next(encoder.parameters()).device,
        callbacks=[*callbacks, Validation(compute_metrics, save_best, mode="min")],
        milestones=compute_milestones(step_count),
    )
    with distributed.disable_collectives():
        trainer.fit()
    encoder.load_state_dict(best_state)
    columns = {"step": "step", "loss": "loss/triplet"}
    columns |= {name: name for name in ("mean rank", *RETRIEVAL_METRICS)}
    return [
        {name: row[key] for name, key in columns.items() if key in row} for row in trainer.history
    ]
