import numpy as np
import pytest

from workbench.metrics.threshold_curve import PrefixCounter


@pytest.mark.parametrize("length", [0, 1, 63, 64, 65, 128, 1000])
def test_prefix_counts_equal_the_cumulative_sum(length):
    mask = np.random.default_rng(length).random(length) < 0.6
    counts = PrefixCounter(np.arange(length + 1)).count_before(mask)
    assert counts.tolist() == [0, *mask.cumsum()]
