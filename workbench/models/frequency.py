"""FREQ, the baseline that predicts a predicate from the two object labels alone."""

from collections.abc import Collection

from torch import Tensor

from workbench.common.settings import Settings
from workbench.data.graphs import SceneGraphs
from workbench.features.base import FeatureExtractor, ObjectFeatures
from workbench.models.base import InferenceState, RelationModel, RelationOutput
from workbench.models.frequency_prior import FrequencyPrior
from workbench.models.interventions import Intervention
from workbench.models.label_decoding import select_foreground_labels


class FrequencyModel(RelationModel):
    """FREQ (Zellers et al. 2018): the counted frequency prior alone, which is never trained."""

    def __init__(
        self,
        settings: Settings,
        extractor: FeatureExtractor,
        class_count: int,
        predicate_count: int,
    ) -> None:
        super().__init__(settings, extractor, class_count, predicate_count)
        self.prior = FrequencyPrior(class_count, predicate_count).requires_grad_(False)

    def initialize_parameters(
        self,
        train: SceneGraphs,
        word_vectors: Tensor | None,
        predicate_vectors: Tensor | None = None,
    ) -> None:
        """Count the prior."""
        self.prior.initialize_from_counts(train)

    def score_samples(
        self, objects: ObjectFeatures, samples: Tensor, targets: SceneGraphs
    ) -> RelationOutput:
        """Return an output without branches: only the extractor's classifier is trained."""
        return RelationOutput(objects, objects.logits, samples[:, :2], {}, samples[:, 2])

    def prepare_inference(
        self, objects: ObjectFeatures, branch_names: Collection[str], intervention: Intervention
    ) -> InferenceState:
        """Return a scorer that looks up the given labels, or else the extractor's best ones."""
        labels = objects.labels
        if objects.logits is not None:
            labels = select_foreground_labels(objects.logits)
        return InferenceState(
            objects.logits, lambda pair_indices: {"prior": self.prior(labels, pair_indices)}
        )
