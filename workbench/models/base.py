"""The base class of relation models, and its output.

In all shapes of this package, B is the image count, N the box count, P the pair count, C the object
class count and R the predicate count. Class 0 and predicate 0 are the background. SGB is
Scene-Graph-Benchmark.pytorch, the code of Tang et al. 2020.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.batching.batch import Batch
from workbench.common import ragged
from workbench.common.boxes import compute_union_boxes
from workbench.common.ragged import Array
from workbench.common.settings import Settings
from workbench.data.graphs import SceneGraphs
from workbench.features.base import FeatureExtractor, ObjectFeatures
from workbench.models.interventions import Intervention, InterventionHook
from workbench.models.losses import PredicateLoss
from workbench.models.sampling import PairSampler, count_training_examples

BranchLogits = Mapping[str, Tensor]  # (P, R) predicate logits by branch name
PairScorer = Callable[[Tensor], BranchLogits]  # takes (P, 2) subject and object rows
FACTUAL_BRANCHES = frozenset({"context", "visual", "prior"})  # those of the plain prediction
MIN_TRAINING_PAIRS = 2  # batch normalization requires them


@dataclass(frozen=True, eq=False)
class RelationOutput:
    """The device tensors of one forward pass, for N boxes, P pairs, C classes and R predicates.

    Attributes:
        objects: The boxes, their (N, D) features and the detector's logits.
        object_logits: (N, C); None where the labels are given.
        pair_indices: (P, 2) subject and object rows.
        branch_logits: (P, R) float32 predicate logits by branch name.
        predicate_targets: (P,), if a `pair_sampler` was given and found enough pairs to train on.
        intermediates: The inputs of auxiliary losses, by name.
        targets: The host annotations of the batch, if the output has `predicate_targets`.
    """

    objects: ObjectFeatures
    object_logits: Tensor | None
    pair_indices: Tensor
    branch_logits: dict[str, Tensor]
    predicate_targets: Tensor | None = None
    intermediates: dict[str, Tensor] = field(default_factory=dict)
    targets: SceneGraphs | None = None

    def get_predicate_targets(self) -> Tensor:
        """Return `predicate_targets`, for a loss that requires them."""
        assert self.predicate_targets is not None, "the forward pass sampled no training pairs"
        return self.predicate_targets


class InferenceState(NamedTuple):
    """The per-object results of a batch, from which any chunk of its pairs can be scored.

    Attributes:
        object_logits: (N, C); None where the labels are given.
        score_pairs: Maps (P, 2) subject and object rows to (P, R) logits by branch name.
        proposed_pairs: The (P, 2) host rows to score, ordered by image. None selects all pairs.
    """

    object_logits: Tensor | None
    score_pairs: PairScorer
    proposed_pairs: Array | None = None


class RelationModel(nn.Module):
    """The base class of relation models: a feature extractor and a relation head.

    Most methods need only a `heads.base.RelationHead`. To add a whole model
    (`imp.IterativeMessagePassing` is a short example):

    1. Subclass `RelationModel`, with this constructor's signature. A head that computes all its
       logits in one function can subclass `message_passing.MessagePassingModel`, with or without
       message passing, and then defines only `head`, `compute_logits` and `prepare_inference`.
    2. Implement `prepare_inference` for inference, and `score_samples` and `compute_losses` for
       training. Do not override `forward`. A model without a causal graph returns its predicate
       logits as a single branch. Stored evidence names it "prior", though it is no prior.
    3. Add the class to `MODELS` in `models/registry.py`, and its name to `BUILTIN_NAMES` in
       `common/component_names.py`. The `model` setting then selects it.

    For a model with TDE and the other effects, add a `contexts.base.ContextEncoder` instead.

    Args:
        settings: The run's settings.
        extractor: The feature extractor.
        class_count: C, including the background.
        predicate_count: R, including the background.

    Attributes:
        source: The feature extractor. Like every submodule's name, this is a state-dict key.
        fusion: "sum" or "gate"; None for a model without a causal graph.
        trained: (R,) bool buffer, whether each predicate had a training example.
        predicate_counts: (R,) training relation counts, if they are known.
        model_revisions: The revision of each pretrained model, by setting name.
    """

    fusion: str | None = None
    trained: Tensor
    predicate_counts: Array | None = None
    model_revisions: Mapping[str, str] = {}

    def __init__(
        self,
        settings: Settings,
        extractor: FeatureExtractor,
        class_count: int,
        predicate_count: int,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.source = extractor
        self.register_buffer("trained", torch.arange(predicate_count) == 0)

    @property
    def has_context(self) -> bool:
        """Whether the model has a context encoder, so that the `fusion` setting applies to it."""
        return self.fusion is not None

    def forward(
        self,
        batch: Batch,
        *,
        branch_names: Collection[str] | None = None,
        intervention: Intervention | None = None,
        pair_sampler: PairSampler | None = None,
    ) -> RelationOutput:
        """Score all pairs of a batch or, for training, a sample of them.

        Args:
            batch: A batch from `source.preprocessor`, on the model's device.
            branch_names: The branches to compute for all pairs. None selects the factual ones.
            intervention: Defines the counterfactual branches. None selects that of the settings.
            pair_sampler: If given, the output has its pairs and their targets, and the branches
                that `compute_losses` reads. Its generator is seeded from torch's.
        """
        objects = self.source(batch)
        if pair_sampler is None:
            if branch_names is None:
                branch_names = FACTUAL_BRANCHES
            if intervention is None:
                settings = self.settings
                intervention = Intervention.from_name(settings.intervention, settings.fill)
            return self._score_all_pairs(objects, branch_names, intervention)
        rng = np.random.default_rng(int(torch.randint(1 << 62, ())))
        host_samples = pair_sampler.sample_pairs(objects.graphs, batch.targets, rng)
        samples = objects.upload_array(host_samples)
        if len(samples) < MIN_TRAINING_PAIRS:
            return RelationOutput(objects, objects.logits, samples[:0, :2], {})
        return replace(self.score_samples(objects, samples, batch.targets), targets=batch.targets)

    def prepare_inference(
        self, objects: ObjectFeatures, branch_names: Collection[str], intervention: Intervention
    ) -> InferenceState:
        """Compute everything that the pairs of a batch share. `forward` then scores them in chunks.

        Args:
            objects: The feature extractor's output.
            branch_names: The requested branches. A model with one branch ignores them.
            intervention: Defines the counterfactual branches, if the model has any.
        """
        raise NotImplementedError

    def score_samples(
        self, objects: ObjectFeatures, samples: Tensor, targets: SceneGraphs
    ) -> RelationOutput:
        """Compute the training output of `forward`.

        Args:
            objects: The feature extractor's output.
            samples: (P, 3) subject row, object row and target predicate.
            targets: The annotations of the batch.
        """
        raise NotImplementedError

    def compute_losses(self, output: RelationOutput, loss: PredicateLoss) -> dict[str, Tensor]:
        """Return the named scalar loss terms. The base class trains the extractor's classifier.

        Args:
            output: A result of `forward` that has `predicate_targets`.
            loss: The loss of the predicate logits.
        """
        objects = output.objects
        if objects.logits is not None and objects.logits.requires_grad:
            return {"classifier": F.cross_entropy(objects.logits, objects.labels)}
        return {}

    def initialize_parameters(
        self,
        train: SceneGraphs,
        word_vectors: Tensor | None,
        predicate_vectors: Tensor | None = None,
    ) -> None:
        """Initialize the data-dependent parameters of a new model. The default does nothing.

        Args:
            train: The training images.
            word_vectors: (C, embedding_width) vectors of the class names, if the run uses any.
            predicate_vectors: (R, embedding_width) vectors of the predicates, for a relation head.
        """

    @torch.no_grad()
    def initialize_biases(self, train: SceneGraphs, heads: Sequence[nn.Linear]) -> None:
        """Set the biases of `heads` so that their sum is the log frequency of each predicate.

        A short run has too few steps to learn these values. The "paper" preset keeps its biases.
        """
        if self.settings.preset == "paper":
            return
        counts = self.count_loss_examples(train).clip(min=1)
        for head in heads:
            if head.bias is not None:
                head.bias.copy_(torch.tensor(counts / counts.sum()).log() / len(heads))

    def update_label_statistics(self, train: SceneGraphs) -> None:
        """Update the state that depends on the labels of `train`. The default does nothing."""

    def count_loss_examples(self, train: SceneGraphs) -> Array:
        """Return the (R,) counts of the examples that the predicate loss receives in one epoch."""
        return count_training_examples(train, len(self.trained), self.settings.max_pairs)

    def visit_intervention_points(self, objects: ObjectFeatures, hook: InterventionHook) -> None:
        """Call `hook` on the value of each intervention point. By default there is none."""

    def _score_all_pairs(
        self, objects: ObjectFeatures, branch_names: Collection[str], intervention: Intervention
    ) -> RelationOutput:
        state = self.prepare_inference(objects, branch_names, intervention)
        pairs = state.proposed_pairs
        if pairs is None:
            pairs = ragged.enumerate_ordered_pairs(objects.graphs.box_counts)
        chunk_size = self.source.pairs_per_pass
        order = None
        if len(pairs) > chunk_size and "visual" in branch_names and self.source.shares_union_boxes:
            # Pairs with the same union box share a chunk, in which that box is pooled once.
            union_boxes = compute_union_boxes(*objects.graphs.boxes[pairs.T])
            image_indices = objects.graphs.box_image_indices[pairs[:, 0]]
            order = np.lexsort([*union_boxes.T, image_indices])
        sorted_pairs = objects.upload_array(pairs if order is None else pairs[order])
        chunks = [state.score_pairs(chunk) for chunk in sorted_pairs.split(chunk_size)]
        rows = slice(None) if order is None else objects.upload_array(order.argsort())
        logits = {name: torch.cat([chunk[name] for chunk in chunks])[rows] for name in chunks[0]}
        return RelationOutput(objects, state.object_logits, sorted_pairs[rows], logits)
