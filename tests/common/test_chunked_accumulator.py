"""Chunked concatenation."""

import numpy as np
import pytest

from workbench.common.accumulator import ChunkedAccumulator


@pytest.mark.parametrize("sizes", [[3] * 500, range(300, 0, -1), [0, 5, 0, 0, 90, 1] * 50])
def test_accumulator_keeps_order_in_few_chunks(sizes):
    values, accumulator = np.arange(sum(sizes)), ChunkedAccumulator()
    accumulator.extend(np.split(values, np.cumsum(sizes)))
    assert np.array_equal(accumulator.concatenate(), values)
    assert len(accumulator.chunks) <= np.log2(len(values)) + 2
