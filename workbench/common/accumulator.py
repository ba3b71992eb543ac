"""Accumulation of many small per-batch results without fragmenting the heap."""

from collections.abc import Callable, Iterable, Sized
from typing import Any

import numpy as np


class ChunkedAccumulator[T: Sized]:
    """A sequence of chunks that are concatenated as they arrive, so only O(log n) stay allocated.

    Each small allocation that outlives its batch fragments the memory that the batch's large arrays
    have freed, and glibc then grows the heap. A plain list costs a megabyte per SGDet image.

    Args:
        concatenate_chunks: Concatenates a list of chunks into one.
    """

    def __init__(self, concatenate_chunks: Callable[[Any], Any] = np.concatenate) -> None:
        self.concatenate_chunks = concatenate_chunks
        self.chunks: list[T] = []

    def extend(self, chunks: Iterable[T]) -> None:
        """Append each of `chunks`."""
        for chunk in chunks:
            while self.chunks and len(self.chunks[-1]) <= 2 * len(chunk):
                chunk = self.concatenate_chunks([self.chunks.pop(), chunk])
            self.chunks.append(chunk)

    def concatenate(self) -> T:
        """Return the concatenation of all chunks, in order."""
        return self.concatenate_chunks(self.chunks)
