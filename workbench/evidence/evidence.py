"""Evidence: the factual and counterfactual branch logits of one forward pass, on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.models.base import FACTUAL_BRANCHES
from workbench.models.causal import fuse_branches

ALL_BRANCHES = FACTUAL_BRANCHES | {"soft_prior", "wiped_context", "wiped_prior"}


@dataclass(frozen=True, eq=False)
class Evidence:
    """The logits of each recorded branch, for P ordered pairs and R predicates.

    Every `Decision` is a function of an `Evidence`, and so does not run the model again. A model
    without a causal graph has only the branch `prior`. The branches of a causal model are:

    - `context`: the logits from the object context, X -> Y. GATE fusion adds `gate`.
    - `visual`: the logits from the union box, I -> Y.
    - `prior` and `soft_prior`: the frequency prior, Z -> Y, of the labels and of their
      probabilities.
    - `wiped_context`, `wiped_gate` and `wiped_prior`: their counterfactual values.

    Attributes:
        objects: The final boxes, labels and label scores, without relations.
        pairs: (P, 2) subject and object rows of `objects`, ordered by image.
        branches: (P, R) float32 logits by branch name, with the background in column 0.
        fusion: "sum" or "gate"; None for a model without a causal graph.
        sigmoid: Whether the model's scores are sigmoids, and not a softmax.
        untrained: (R,) bool, whether each predicate had no training example.
        counts: (R,) training relation counts, if they are known.
    """

    objects: SceneGraphs
    pairs: Array
    branches: dict[str, Tensor]
    fusion: str | None
    sigmoid: bool
    untrained: Array
    counts: Array | None = None

    def __getitem__(self, key: int | str | slice | Sequence[int] | Array) -> "Evidence":
        """Select images by index, id, slice, sequence of indices or mask."""
        image_indices = self.objects.resolve_indices(key)
        pairs, rows = self.objects.select_pairs(self.pairs, image_indices)
        return replace(self.select_pairs(rows), objects=self.objects[image_indices], pairs=pairs)

    def select_pairs(self, rows: Array) -> "Evidence":
        """Return the evidence of the pairs that an index array or a (P,) mask selects."""
        branches = {name: logits[torch.from_numpy(rows)] for name, logits in self.branches.items()}
        return replace(self, pairs=self.pairs[rows], branches=branches)

    def branch(self, name: str) -> Tensor:
        """Return the (P, R) logits of the branch `name`.

        Raises:
            WorkbenchError: If the branch was not recorded.
        """
        if name == "soft_prior" and name not in self.branches:
            name = "prior"  # the labels were given, so both lookups agree
        if name not in self.branches:
            raise WorkbenchError(
                f"The branch {name!r} was not recorded, only {format_list(sorted(self.branches))}. "
                "Run.record(graphs) records every branch of the model."
            )
        return self.branches[name]

    def factual(self) -> Tensor:
        """Return the (P, R) logits of the plain prediction, with the prior of the best labels."""
        if self.fusion is None:
            return self.branch("prior")
        return self._fuse_branches("", self.branch("prior"))

    @cached_property
    def background_scores(self) -> Array:
        """The (P,) background scores of the plain prediction."""
        return self.scores(self.factual())[:, 0].contiguous().numpy()

    def outcome(self, real_x: bool, real_z: bool) -> Tensor:
        """Return the (P, R) fused logits Y, with X and Z each factual or counterfactual.

        As in SGB, it uses the soft prior. TDE (Tang et al., Eq. 5) is
        `outcome(True, True) - outcome(False, True)`.

        Args:
            real_x: Whether the object context X is factual.
            real_z: Whether the labels Z are factual.
        """
        prior = self.branch("soft_prior" if real_z else "wiped_prior")
        return self._fuse_branches("" if real_x else "wiped_", prior)

    def _fuse_branches(self, prefix: str, prior: Tensor) -> Tensor:
        gate = self.branch(f"{prefix}gate") if self.fusion == "gate" else None
        return fuse_branches(self.branch(f"{prefix}context"), self.branch("visual"), prior, gate)

    def scores(self, logits: Tensor) -> Tensor:
        """Convert (P, R) logits to probabilities, as in training. Untrained predicates score 0."""
        if self.untrained.any():
            logits = logits.masked_fill(torch.from_numpy(self.untrained), -torch.inf)
        return logits.sigmoid() if self.sigmoid else logits.softmax(1)
