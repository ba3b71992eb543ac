"""Modules that combine the edge states of a subject and an object into the features of their pair.

Each has two stages: `roles` and `compute_terms` run once per box, and `forward` once per pair. In
all of them, `hidden_width` is the width of the edge states, `pair_width` that of the result, and
`preset` selects the scale of the initial projection.
"""

from torch import Tensor, nn
from torch.nn import functional as F


def initialize_xavier(layer: nn.Linear) -> nn.Linear:
    """Give `layer` Xavier-normal weights and a zero bias, and return it."""
    nn.init.xavier_normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _build_role_projection(input_width: int, role_width: int, preset: str) -> nn.Linear:
    """Build the layer whose two output halves are a box's subject and object representations."""
    layer = nn.Linear(input_width, 2 * role_width)
    # SGB's initial weights are ten times too large for the few steps of the small preset.
    gain = 10 if preset == "paper" else 1
    nn.init.normal_(layer.weight, std=gain / input_width**0.5)
    nn.init.zeros_(layer.bias)
    return layer


def project_concatenation(roles: Tensor, layer: nn.Linear) -> tuple[Tensor, Tensor]:
    """Split layer([subject; object]) into a subject term and an object term for each box.

    Args:
        roles: (N, 2D) each box as a subject, followed by the same box as an object.
        layer: Takes 2D inputs. Its bias goes into the subject terms.
    """
    as_subject, as_object = roles.chunk(2, 1)
    subject_weight, object_weight = layer.weight.chunk(2, 1)
    return F.linear(as_subject, subject_weight, layer.bias), F.linear(as_object, object_weight)


class ConcatenationPairFeatures(nn.Module):
    """The pair features of MOTIFS and VCTree: ReLU(Linear([subject; object]))."""

    def __init__(self, hidden_width: int, pair_width: int, preset: str) -> None:
        super().__init__()
        self.roles = _build_role_projection(hidden_width, hidden_width, preset)
        self.merge = initialize_xavier(nn.Linear(2 * hidden_width, pair_width))

    def compute_terms(self, roles: Tensor) -> tuple[Tensor, Tensor]:
        """Map the output of `roles` to each box's (N, pair_width) subject and object terms."""
        return project_concatenation(roles, self.merge)

    def forward(self, subject_terms: Tensor, object_terms: Tensor) -> Tensor:
        """Combine (P, pair_width) rows of the results of `compute_terms`."""
        return (subject_terms + object_terms).relu_()


class TranslationPairFeatures(nn.Module):
    """The pair features of VTransE: subject - object."""

    def __init__(self, hidden_width: int, pair_width: int, preset: str) -> None:
        super().__init__()
        self.roles = _build_role_projection(hidden_width, pair_width, preset)

    def compute_terms(self, roles: Tensor) -> tuple[Tensor, Tensor]:
        """Map the output of `roles` to each box's (N, pair_width) subject and object terms."""
        as_subject, as_object = roles.chunk(2, 1)
        return as_subject, -as_object

    def forward(self, subject_terms: Tensor, object_terms: Tensor) -> Tensor:
        """Combine (P, pair_width) rows of the results of `compute_terms`."""
        return subject_terms + object_terms
