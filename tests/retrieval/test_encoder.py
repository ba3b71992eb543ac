"""The graph encoder, its loss and its training."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support.builders import ON, VOCABULARY, build_scene, generate_scenes
from workbench.engine.optimization import PlateauState, compute_lr_factor
from workbench.engine.reproducibility import use_seed
from workbench.retrieval.encoder import GraphEncoder, compute_distances, compute_triplet_loss
from workbench.retrieval.objective import compute_milestones, train_encoder
from workbench.retrieval.ranking import CaptionImagePairs
from workbench.retrieval.settings import RetrievalSettings

SMALL_SETTINGS = {"width": 32, "batch_size": 16, "warmup_steps": 0}


def encode_densely(encoder, image):
    """Encode one graph with the dense matrices of Tang et al., Table 5."""
    tables, labels = encoder.image, torch.tensor(image.labels)
    subjects, objects, predicates = torch.tensor(image.triplets).T
    entities = tables.entity(labels)
    relations = torch.cat(
        [tables.subject(subjects), tables.predicate(predicates), tables.object(objects)], 1
    )
    connection = torch.zeros(len(entities), len(relations))
    for j, (a, b, _) in enumerate(image.relations):
        connection[[a, b], j] = 1
    attention = connection / (connection.sum(1, keepdim=True) + 1e-9)
    for step in encoder.rounds:
        left, right = step.entity(entities).relu().T, step.relation(relations).relu().T
        joint = left[:, None, :] @ attention[None] @ right[:, :, None]
        entities = entities + step.output(joint.flatten())
    return encoder.head(entities.sum(0))


@torch.no_grad()
def test_batched_encoder_equals_the_dense_reference():
    parts = (
        wb.SceneGraphs.single("empty"),
        build_scene([]),
        generate_scenes(np.random.default_rng(0), 5),
    )
    graphs = wb.SceneGraphs.concat(parts)
    encoder = GraphEncoder(VOCABULARY, VOCABULARY, RetrievalSettings(width=8)).eval()
    expected = torch.stack([encode_densely(encoder, image) for image in graphs])
    torch.testing.assert_close(encoder(graphs, encoder.image), expected, atol=1e-4, rtol=1e-4)


def test_loss_equals_torch_triplet_margin_loss():
    images, captions = torch.randn(2, 6, 10, generator=torch.Generator().manual_seed(0))

    def compute_reference_loss(
        shift,
    ):  # torch sums over the 10 dimensions, where the paper's code averages
        negatives = captions.roll(-shift, 0)
        return (
            torch.nn.functional.triplet_margin_loss(images, captions, negatives, 3, p=1, eps=0) / 10
        )

    distances = compute_distances(images, captions, "l1")
    torch.testing.assert_close(
        compute_triplet_loss(distances, 0.3, "one"), compute_reference_loss(1)
    )
    torch.testing.assert_close(
        compute_triplet_loss(distances, 0.3, "all"),
        sum(map(compute_reference_loss, range(1, 6))) / 5,
    )


def test_the_paper_preset_has_the_papers_sizes_and_schedule():
    paper = RetrievalSettings.create(preset="paper")
    encoder = GraphEncoder(VOCABULARY, VOCABULARY, paper)
    assert encoder(build_scene([(0, 1, ON)]), encoder.text).shape == (1, 1024)
    gains = [
        parameter.numel()
        for name, parameter in encoder.named_parameters()
        if name.endswith("original0")
    ]
    assert gains == [1] * 6
    rates = [
        paper.learning_rate
        * compute_lr_factor(paper, epoch, 30, PlateauState(), compute_milestones(30))
        for epoch in (0, 9, 10, 24, 25)
    ]
    assert rates == pytest.approx([0.12, 0.12, 0.012, 0.012, 0.0012])


def test_defaults_learn_from_relations_when_all_images_have_the_same_objects():
    rng, names = np.random.default_rng(0), wb.Vocabulary.from_names([*"abcd"], [*"pqrstuvw"])

    def generate_pairs(count):
        captions, images = [], []
        for name in range(count):
            labels, (first_predicate, second_predicate) = (
                rng.permutation(4) + 1,
                rng.integers(1, 9, 2),
            )
            for graphs, relation_count in (captions, 1), (images, 2):
                parts = {
                    "labels": labels[: 2 * relation_count],
                    "relations": [(0, 1, first_predicate), (2, 3, second_predicate)][
                        :relation_count
                    ],
                }
                graphs.append(
                    wb.SceneGraphs.single(
                        str(name), boxes=np.zeros((2 * relation_count, 4)), **parts
                    )
                )
        return CaptionImagePairs(wb.SceneGraphs.concat(captions), wb.SceneGraphs.concat(images))

    with use_seed(0):
        encoder = GraphEncoder(names, names, settings := RetrievalSettings())
        encoder.initialize_as_overlap(range(1, 5), range(1, 9))
        history = train_encoder(encoder, generate_pairs(640), generate_pairs(100), settings)
    assert history[-1]["mean rank"] < 20  # by chance, 50.5


def test_training_keeps_the_weights_with_the_best_mean_rank(monkeypatch):
    scenes, validated_weights = generate_scenes(np.random.default_rng(0), 8), []

    def rank_second_validation_best(encoder, _):
        validated_weights.append(encoder.head[0].weight.clone())
        return np.array([(5, 2, 9)[len(validated_weights) - 1]])

    monkeypatch.setattr("workbench.retrieval.objective.rank_pairs", rank_second_validation_best)
    with use_seed(0):
        encoder = GraphEncoder(
            VOCABULARY, VOCABULARY, settings := RetrievalSettings(**SMALL_SETTINGS, epochs=3)
        )
        train_encoder(
            encoder, CaptionImagePairs(scenes, scenes), CaptionImagePairs(scenes, scenes), settings
        )
    assert [torch.equal(encoder.head[0].weight, weight) for weight in validated_weights] == [
        False,
        True,
        False,
    ]
