"""The sampling of training images."""

import numpy as np
import pytest

import workbench as wb
from tests.support.builders import ON, RIDING, VOCABULARY, build_scene, generate_scenes
from workbench.batching.loader import TrainingBatches
from workbench.batching.samplers import InverseFrequencyImageSampler
from workbench.common.devices import CPU
from workbench.common.optimization_settings import OptimizationSettings
from workbench.data.transforms import LabelFlip
from workbench.features.layout import preprocess_layout


def test_image_probability_is_mean_inverse_frequency_of_its_predicates():
    images = build_scene([(0, 1, ON), (1, 2, ON), (0, 2, RIDING)]), build_scene([(0, 1, ON)], "b")
    weights = np.array([(1 / 3 + 1 / 3 + 1) / 3, 1 / 3])
    probabilities = InverseFrequencyImageSampler().compute_probabilities(
        wb.SceneGraphs.concat(images)
    )
    np.testing.assert_allclose(probabilities, weights / weights.sum())


def test_resampling_gives_each_predicate_equal_probability():
    images = [build_scene([(0, 1, ON)], id=name) for name in "abc"] + [
        build_scene([(0, 1, RIDING)], id="d")
    ]
    probabilities = InverseFrequencyImageSampler().compute_probabilities(
        wb.SceneGraphs.concat(images)
    )
    np.testing.assert_allclose(probabilities, [1 / 6, 1 / 6, 1 / 6, 1 / 2])


def test_step_flips_half_of_its_images_and_samples_them_by_probability():
    images = generate_scenes(np.random.default_rng(0), 400)
    probabilities = np.r_[0.5, np.full(399, 0.5 / 399)]
    sampler = InverseFrequencyImageSampler()
    sampler.compute_probabilities = lambda _: probabilities
    settings = OptimizationSettings.create(batch_size=400)
    batches = TrainingBatches(
        images, LabelFlip(VOCABULARY), settings, preprocess_layout, CPU, image_sampler=sampler
    )
    batch = next(batches(0))
    graphs, is_flipped = batch.graphs, batch.is_flipped.numpy()
    assert (is_flipped.mean(), (graphs.ids == "0").mean()) == pytest.approx((0.5, 0.5), abs=0.08)
