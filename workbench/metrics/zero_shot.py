"""`ZeroShot`: selects the ground-truth triplets that zero-shot recall is measured on."""

from pathlib import Path

import numpy as np

from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike
from workbench.common.ragged import Array


class ZeroShot:
    """The set of zero-shot triplets, given as a list or as the complement of one.

    Args:
        triplets: (n, 3) subject class, object class and predicate.
        seen: If True, `triplets` were seen in training, and all others are zero-shot. If False,
            `triplets` are the zero-shot ones.
    """

    def __init__(self, triplets: Array, seen: bool = True) -> None:
        self.keys = np.unique(_encode_triplets(triplets))
        self.seen = seen

    @classmethod
    def from_sgb_file(cls, path: PathLike) -> "ZeroShot":
        """Read SGB's fixed list of zero-shot triplets, zeroshot_triplet.pytorch."""
        from workbench.common.weights import read_tensors  # nothing else here needs torch

        triplets = read_tensors(Path(path))
        if getattr(triplets, "shape", ())[1:] != (3,):
            raise WorkbenchError(
                f"{path} must hold one tensor of shape (n, 3): subject, object and predicate."
            )
        return cls(triplets.numpy(), seen=False)

    def __call__(self, triplets: Array) -> Array:
        """Return an (n,) mask of the zero-shot rows of the (n, 3) `triplets`."""
        keys = _encode_triplets(triplets)
        is_listed = np.searchsorted(self.keys, keys, "right") > np.searchsorted(self.keys, keys)
        return is_listed != self.seen


def _encode_triplets(triplets: Array) -> Array:
    return triplets.astype(np.int64) @ [1 << 40, 1 << 20, 1]
