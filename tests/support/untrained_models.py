"""Small relation models with random weights."""

import torch

from tests.support.builders import extract_objects, generate_dataset
from workbench.common import ragged
from workbench.runs.training.initialization import initialize_new_model

DATA = generate_dataset()
TRAIN = DATA.split("train")


def build_untrained_model(**settings):
    """Return a model in eval mode, its objects for one image, and all their pairs."""
    widths = {"feature_width": 8, "hidden_width": 8, "pair_width": 8, "word_vectors": None}
    model = initialize_new_model(DATA, widths | settings).model.eval()
    image = TRAIN[TRAIN.box_counts > 3][0]
    pairs = torch.tensor(ragged.enumerate_ordered_pairs(image.box_counts))
    return model, extract_objects(model.source, image, "predcls"), pairs
