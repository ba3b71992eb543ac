"""Relabeling under a horizontal flip."""

import numpy as np

import workbench as wb
from tests.support.builders import build_scene
from workbench.data.transforms import LabelFlip


def test_label_flip_swaps_left_and_right():
    vocabulary = wb.Vocabulary.from_names(
        ["man", "left hand", "right hand"], ["Left_of", "right of", "on", "turning left"]
    )
    graphs = wb.SceneGraphs.concat(
        [build_scene([(0, 1, 1), (1, 2, 3)]), build_scene([(0, 1, 1), (0, 2, 4)], "b")]
    )
    flipped, is_flipped = LabelFlip(vocabulary)(graphs, np.array([True, True]))
    assert is_flipped.tolist() == [True, False]  # there is no "turning right"
    assert flipped.relations[:, 2].tolist() == [2, 3, 1, 4]
    assert flipped.labels.tolist() == [1, 3, 2, 1, 2, 3]
