"""`RetrievalSettings`: the hyperparameters of a retrieval model and its training."""

from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from workbench.common.optimization_settings import OptimizationSettings

DEFAULT_MATCHING_WEIGHT = 0.95  # selected on validation data


class RetrievalSettings(OptimizationSettings):
    """The settings that docs/retrieval.md explains. The defaults train in seconds on a CPU."""

    PAPER_PRESET: ClassVar[dict[str, Any]] = {
        "optimizer": "sgd",
        "epochs": 30,
        "batch_size": 12,
        "learning_rate": 0.12,
        "weight_decay": 1e-4,
        "schedule": "steps",
        "warmup_steps": 0,
        "width": 512,
        "dropout": 0.2,
        "distance": "l1",
        "margin": 1.0,
        "negatives": "one",
        "min_count": 5,
        "start": "random",
        "edges": "foreground",
        "matching_weight": 0,
    }

    precision: Literal["fp32"] = "fp32"
    mirror: Literal[False] = False  # a graph has no geometry to flip
    schedule: Literal["cosine", "steps"] = "cosine"
    epochs: PositiveInt | None = 8
    batch_size: int = Field(64, ge=2)
    learning_rate: PositiveFloat = 2e-3
    weight_decay: NonNegativeFloat = 0.05
    warmup_steps: NonNegativeInt = 20

    width: PositiveInt = 160  # at least one dimension for each of VG150's classes
    dropout: float = Field(0.2, ge=0, lt=1)
    distance: Literal["cosine", "l1"] = "cosine"  # in the loss
    margin: PositiveFloat = 0.2
    negatives: Literal["all", "one"] = "all"  # of the batch's other captions
    min_count: PositiveInt = 2  # rarer words of the training captions map to the unknown token
    start: Literal["overlap", "random"] = "overlap"
    min_score: float = Field(0.1, ge=0, le=1)  # the minimum label score of a box
    edges: Literal["top", "foreground"] = "top"
    # The weight of graph matching in the similarity. The encoder's cosine has the remainder.
    matching_weight: float = Field(
        DEFAULT_MATCHING_WEIGHT,
        ge=0,
        le=1,
        exclude_if=lambda weight: weight == DEFAULT_MATCHING_WEIGHT,
    )

    @property
    def has_encoder(self) -> bool:
        """Whether the similarity has a learned part, which needs captions."""
        return self.matching_weight < 1
