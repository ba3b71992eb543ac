"""VTransE (Zhang et al. 2017), as SGB implements it."""

import torch
from torch import Tensor, nn

from workbench.common.devices import Float32Linear
from workbench.common.settings import Settings
from workbench.features.base import ObjectFeatures
from workbench.models.contexts.base import ContextEncoder, ObjectContext
from workbench.models.interventions import InterventionHook, InterventionPoint


class VTransEContext(ContextEncoder):
    """A context encoder that processes each object independently of the others."""

    def __init__(self, settings: Settings, feature_width: int, class_count: int) -> None:
        super().__init__(settings, feature_width, class_count)
        self.position_width = settings.position_width
        self.classifier_node = InterventionPoint("classifier", self.input_width)
        self.edge_node = InterventionPoint("edge", feature_width + settings.position_width)
        self.classifier = Float32Linear(self.input_width, class_count)
        self.edge_layer = nn.Linear(self.input_width, settings.hidden_width)

    def encode_objects(self, objects: ObjectFeatures, hook: InterventionHook) -> ObjectContext:
        """Return states that are each box's features and position embedding."""
        inputs = self.build_object_inputs(objects)
        positions = inputs[:, -self.position_width :]
        return ObjectContext(inputs, torch.cat([objects.features, positions], 1))

    def classify_objects(
        self, objects: ObjectFeatures, context: ObjectContext, hook: InterventionHook
    ) -> tuple[Tensor, Tensor]:
        """Apply a linear classifier. As in SGB, a label can be the background."""
        logits = self.classifier(hook(self.classifier_node, context.inputs))
        logits = logits + self.compute_logit_offsets(objects, hook)
        return logits, logits.argmax(1)

    def encode_edges(
        self,
        objects: ObjectFeatures,
        context: ObjectContext,
        label_probabilities: Tensor,
        hook: InterventionHook,
    ) -> Tensor:
        """Apply one layer to each box's state and label embedding."""
        states = hook(self.edge_node, context.states)
        embedded_labels = self.embed_edge_labels(label_probabilities)
        return self.edge_layer(torch.cat([states, embedded_labels], 1)).relu()
