"""Fixtures of the model tests."""

import pytest

from workbench.engine.reproducibility import use_seed


@pytest.fixture(autouse=True)
def _seed_random_generators():
    with use_seed(0):
        yield
