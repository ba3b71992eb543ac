"""Pixels2Graphs: its geometry and losses against worked examples, and its runs."""

import math
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import workbench as wb
from tests.support.builders import extract_objects
from workbench.batching.batch import collate_batch
from workbench.common.devices import CPU
from workbench.common.errors import WorkbenchError
from workbench.data.synthetic.demo import generate_demo
from workbench.engine.optimization import PlateauState, build_optimizer, compute_lr_factor
from workbench.engine.trainer import Trainer
from workbench.features.letterbox import Jitter, Letterbox, LetterboxPreprocessor
from workbench.models.losses import build_predicate_loss
from workbench.models.px2graph import anchors, losses
from workbench.models.px2graph.extractor import HourglassExtractor
from workbench.models.px2graph.model import Pixels2Graphs, compute_pair_logits
from workbench.models.px2graph.slots import (
    RELATION_HEATMAP,
    SlotAssignment,
    add_background_column,
    solve_slot_assignment,
)
from workbench.runs.inference import ImageInference
from workbench.runs.training.initialization import resolve_settings

FIRST_IMAGE = torch.tensor([0])
TASKS = ["predcls", "sgcls", "sgdet"]
TINY_PX2GRAPH = {"model": "px2graph", "input_side": 64, "feature_width": 12, "hidden_width": 16}
TINY_PX2GRAPH |= {"steps": 6, "batch_size": 4, "max_boxes": 12, "warmup_steps": 0}
LN2, LN3 = math.log(2), math.log(3)


@dataclass(frozen=True)
class BoxImage:
    """A black image with one white box."""

    size: tuple[int, int] = (200, 100)
    box: tuple[int, ...] = (50, 25, 99, 74)

    def open(self):
        image = Image.new("RGB", self.size)
        ImageDraw.Draw(image).rectangle(self.box, "white")
        return image

    def compute_signature(self):
        return repr(self)

    def build_graph(self):
        return wb.SceneGraphs.single("box", [self.box], [1], photo=self)


@pytest.fixture(scope="module")
def data():
    return generate_demo(train_count=14, test_count=4)


@pytest.fixture(scope="module")
def train_run(data, tmp_path_factory):
    root = tmp_path_factory.mktemp("px2graph")
    return lambda **settings: wb.train_once(data, root, **TINY_PX2GRAPH | settings)


def build_model(data, **overrides):
    torch.manual_seed(0)
    sizes = len(data.vocabulary.classes), len(data.vocabulary.predicates)
    settings = resolve_settings(data, overrides)
    return Pixels2Graphs(settings, HourglassExtractor(settings, sizes[0]), *sizes)


def compute_loss_terms(model, graphs):
    objects = extract_objects(model.source, graphs, model.settings.task)
    output = model.score_samples(objects, None, graphs)
    return model.compute_losses(output, torch.nn.functional.cross_entropy)


def build_letterbox(preprocessor, graphs, flip=False):
    is_flipped = np.full(len(graphs), flip)
    return Letterbox.from_batch(collate_batch(graphs, preprocessor, "predcls", is_flipped))


def predict_pairs(run, graphs):
    return wb.Predictions.concat([wb.Decision().score_pairs(part) for part in run.record(graphs)])


def assert_predictions_equal(actual, expected):
    assert len(actual.pairs)
    np.testing.assert_array_equal(actual.pairs, expected.pairs)
    np.testing.assert_array_equal(actual.objects.labels, expected.objects.labels)
    np.testing.assert_allclose(actual.objects.boxes, expected.objects.boxes, atol=1e-2)
    np.testing.assert_allclose(actual.predicate_scores, expected.predicate_scores, atol=1e-5)


@pytest.mark.parametrize(("flip", "box"), [(False, [16, 24, 31, 39]), (True, [32, 24, 47, 39])])
def test_letterbox_centers_image(flip, box):
    graph = BoxImage().build_graph()
    letterbox = build_letterbox(LetterboxPreprocessor(64), graph, flip)
    input_boxes = letterbox.map_to_input(torch.tensor(graph.boxes), FIRST_IMAGE)
    np.testing.assert_allclose(input_boxes, [box], atol=1e-4)
    np.testing.assert_allclose(
        letterbox.map_to_original(input_boxes, FIRST_IMAGE), graph.boxes, atol=1e-3
    )
    rows, columns = np.nonzero(letterbox.pixels[0, 0].numpy() > 0.5)
    assert [columns.min(), rows.min(), columns.max(), rows.max()] == box


@pytest.mark.parametrize("seed", range(4))
def test_boxes_match_pixels_after_flip_and_jitter(seed):
    torch.manual_seed(seed)
    graph = BoxImage().build_graph()
    letterbox = build_letterbox(LetterboxPreprocessor(64), graph, seed % 2 == 1)
    letterbox = letterbox.apply_jitter(Jitter(0.1, (-0.3, 0.5)))
    [box] = letterbox.map_to_input(torch.tensor(graph.boxes), FIRST_IMAGE)
    intensities, coordinates = letterbox.pixels[0, 0], torch.arange(64.0)
    center = (
        torch.stack([intensities.sum(0) @ coordinates, intensities.sum(1) @ coordinates])
        / intensities.sum()
    )
    np.testing.assert_allclose(center, (box[:2] + box[2:]) / 2, atol=0.1)
    np.testing.assert_allclose(intensities.sum(), (box[2:] - box[:2] + 1).prod(), rtol=0.03)


def test_flipping_equals_flipped_image(data):
    extractor = build_model(data, **TINY_PX2GRAPH).source.eval()
    flipped = extract_objects(extractor, BoxImage().build_graph(), flip=True)
    expected = extract_objects(extractor, BoxImage(box=(100, 25, 149, 74)).build_graph(), "predcls")
    torch.testing.assert_close(flipped.boxes, expected.boxes)
    torch.testing.assert_close(flipped.extractor_state.maps, expected.extractor_state.maps)


def test_images_within_cache_limit_are_opened_once(monkeypatch):
    opened, draw = [], BoxImage.open
    monkeypatch.setattr(BoxImage, "open", lambda self: opened.append(self.size[0]) or draw(self))
    graphs = wb.SceneGraphs.concat([BoxImage((width, 100)).build_graph() for width in (200, 300)])
    preprocessor = LetterboxPreprocessor(32, max_bytes=32 * 32 * 3)
    assert torch.equal(*(build_letterbox(preprocessor, graphs).pixels for _ in range(2)))
    assert sorted(opened) == [200, 300, 300]  # threads open them in any order


def test_cells_anchors_and_offsets():
    boxes, image = torch.tensor([[100.0, 40, 163, 103], [0, 0, 89, 183]]), torch.tensor([1, 1])
    cells = anchors.locate_object_cells(boxes, image, 64)  # the centers are (132, 72) and (45, 92)
    assert cells.tolist() == [4096 + 9 * 64 + 16, 4096 + 11 * 64 + 5]
    assert anchors.locate_relation_cells(cells[:1], cells[1:], 64).tolist() == [4096 + 10 * 64 + 10]
    best = anchors.match_anchors(boxes, 64)
    best_sizes = anchors.compute_anchor_sizes(64, CPU)[best]
    np.testing.assert_allclose(best_sizes, [[64, 64], [90.51, 181.02]], atol=0.01)
    offsets = anchors.encode_boxes(boxes, cells, best, 64)
    np.testing.assert_allclose(offsets[0], [0, -4 / 64, 0, 0], atol=1e-6)
    np.testing.assert_allclose(anchors.decode_boxes(offsets, cells, best, 64), boxes, atol=1e-4)


def test_box_map_has_center_and_coverage_channels():
    box, map_indices = torch.tensor([[4.0, 8, 23, 15]]), torch.tensor([1])
    expected = torch.zeros(1, 4, 4, 4)
    expected[0, 2, 1, 1], expected[0, 3, 1] = 1, torch.tensor([0.5, 1, 1, 0])
    assert torch.equal(
        anchors.rasterize_box_maps(box, FIRST_IMAGE, map_indices, (1, 2, 4)), expected
    )


def test_slot_assignment_maximizes_total_affinity_per_cell():
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat([0, 3, 4, 9], [1, 2, 3, 5]))
    affinity = rng.random((len(groups), 3))
    slots = solve_slot_assignment(affinity, groups)
    for group in np.unique(groups):
        cell_affinity, slot_indices = affinity[groups == group], slots[groups == group]
        small = cell_affinity if len(cell_affinity) <= 3 else cell_affinity.T
        assignments = permutations(range(small.shape[1]), len(small))
        best = max(small[range(len(small)), assignment].sum() for assignment in assignments)
        assert cell_affinity[
            slot_indices >= 0, slot_indices[slot_indices >= 0]
        ].sum() == pytest.approx(best)
        assert len(set(slot_indices[slot_indices >= 0])) == (slot_indices >= 0).sum() == len(small)


def test_pull_push_and_heatmap_losses():
    tags = torch.tensor([[0.0, 0], [3, 4], [30, 40], [0, 0]])
    # Of the first image's three pairs one is within the margin, by 3; the second has none.
    assert losses.compute_push_loss(tags, torch.tensor([0, 0, 0, 1]), 8) == pytest.approx(9 / 3)
    assert losses.compute_pull_loss(tags[:1], tags[1:2]) == pytest.approx((9 + 16) / 2)
    # Every cell has the probability 3/4. A sample has one positive and three negative cells.
    loss = losses.compute_heatmap_loss(torch.full((1, 10), math.log(3)), torch.tensor([7, 7]), 4)
    assert loss == pytest.approx(-(math.log(3 / 4) + 3 * math.log(1 / 4)) / 4)


def test_score_offset_and_crowded_heatmap_losses():
    logits = torch.tensor([[LN3, 0], [9, 9]])[..., None]  # the second cell is empty
    first = torch.tensor([0])
    slots = SlotAssignment(torch.arange(2), {"score": logits}, first, first, first == 0)
    assert losses.compute_score_loss(slots) == pytest.approx((-math.log(3 / 4) + LN2) / 2)
    offsets = losses.compute_offset_loss(torch.tensor([0.5, 3]), torch.zeros(2))
    assert offsets == pytest.approx((0.5**2 / 2 + 3 - 0.5) / 2)
    # Three positive cells exceed sample_count=2, so three negative cells are sampled.
    heat = losses.compute_heatmap_loss(torch.full((1, 10), LN3), torch.arange(3), 2)
    assert heat == pytest.approx(-(math.log(3 / 4) + math.log(1 / 4)) / 2)


def test_background_score_is_one_minus_slot_score():
    score = torch.tensor([0.8, 1, 0])
    logits = add_background_column(torch.tensor([[0, math.log(3)]] * 3))
    soft, sigmoid = (compute_pair_logits(score, logits, sigmoid) for sigmoid in (False, True))
    assert torch.cat([soft, sigmoid]).isfinite().all()
    expected = [[0.2, 0.2, 0.6], [0, 0.25, 0.75], [1, 0, 0]]
    np.testing.assert_allclose(soft.softmax(1), expected, atol=1e-6)
    expected = [[0.2, 0.4, 0.6], [0, 0.5, 0.75], [1, 0, 0]]
    np.testing.assert_allclose(sigmoid.sigmoid(), expected, atol=1e-6)


def test_paper_preset_has_published_size_and_optimization_settings(data):
    with torch.device("meta"):
        model = build_model(data, model="px2graph", preset="paper")
    network, settings = model.source.network, model.settings
    kernels = [x.shape[:2] for x in network.stacks[3][0].parameters() if x.ndim == 4]
    assert sorted(kernels) == [(256, 256), (256, 512), (512, 256)] + [(512, 512)] * 10
    assert (len(network.stacks), model.grid_side, settings.batch_size) == (4, 64, 8)
    for step, sigmoid in (0, 0.00669), (5000, 0.5), (6000, 0.73106), (100_000, 1):
        rate = settings.learning_rate * compute_lr_factor(
            settings, step, settings.steps, PlateauState()
        )
        assert rate == pytest.approx(0.0002 + 0.0028 * sigmoid, rel=1e-3)
    layer = torch.nn.Linear(2, 1, bias=False)
    layer.weight.grad = torch.tensor([[-50, 0.5]])
    build_optimizer(layer, settings).step()
    assert layer.weight.grad.tolist() == [[-1, 0.5]]


@pytest.mark.parametrize("name", ["ce", "bce", "csl"])
@pytest.mark.parametrize("preset", ["small", "paper"])
def test_every_weight_gets_a_gradient(data, preset, name):
    model = build_model(data, **TINY_PX2GRAPH, preset=preset, stacks=2, loss=name)
    model.update_label_statistics(data.split("train"))
    sum(compute_loss_terms(model, data.split("train")[:4]).values()).backward()
    assert all(x.grad.isfinite().all() and x.grad.any() for x in model.parameters())


def test_csl_costs_exclude_background(data):
    """Counts of 1000, 100 and 10 give zero logits for the third the loss 11.3036."""
    relations = [(0, 1, 1)] * 1000 + [(0, 1, 2)] * 100 + [(0, 1, 3)] * 10
    train = wb.SceneGraphs.single("a", [BoxImage().box] * 30, [1] * 30, relations)
    settings = resolve_settings(data, TINY_PX2GRAPH | {"loss": "csl"})
    model = Pixels2Graphs(settings, HourglassExtractor(settings, 2), 2, predicate_count=4)
    loss = build_predicate_loss("csl", torch.tensor(model.count_loss_examples(train)))
    cost = loss(add_background_column(torch.zeros(1, 3)), torch.tensor([3]))
    assert cost == pytest.approx(11.3036, abs=0.005)  # the background's count is 1, not 0


def test_unmatched_and_invisible_objects_are_excluded_from_losses(data):
    model = build_model(data, **TINY_PX2GRAPH)
    model.update_label_statistics(data.split("train"))
    relations = [(0, 1, predicate) for predicate in range(1, 10)]
    crowded = wb.SceneGraphs.single("a", [BoxImage().box] * 5, [1] * 5, relations, photo=BoxImage())
    assert (
        extract_objects(
            model.source, crowded, "predcls"
        ).extractor_state.object_slots.is_matched.sum()
        == 3
    )
    assert all(term.isfinite() for term in compute_loss_terms(model, crowded).values())
    outside_terms = compute_loss_terms(model, replace(crowded, boxes=crowded.boxes + 1000))
    assert {name for name, term in outside_terms.items() if term} == {
        "object_heat",
        "relation_heat",
    }


def test_model_overfits_four_images(tmp_path):
    demo = generate_demo(train_count=4, test_count=1).truth
    splits = {"train": demo.stored["train"], "val": demo.stored["test"]}
    small_dataset = wb.Dataset("few", demo.vocabulary, splits, "generated")
    settings = {"steps": 150, "feature_width": 24, "hidden_width": 32, "learning_rate": 0.01}
    run = wb.train(small_dataset, tmp_path / "run", **TINY_PX2GRAPH | settings, mirror=False)
    assert run.evaluate(split="train")["R@20"] > 80


@pytest.mark.parametrize("task", TASKS)
def test_predictions_use_only_task_inputs(train_run, task):
    run = train_run(task=task)
    graphs = run.split("test")
    stripped = replace(graphs, relations=graphs.relations[:0])
    if task == "sgcls":
        stripped = replace(stripped, labels=0 * graphs.labels)
    if task == "sgdet":
        stripped = stripped.replace_boxes([0] * len(graphs), [], [], [])
    assert_predictions_equal(predict_pairs(run, graphs), predict_pairs(run, stripped))


@pytest.mark.parametrize("task", TASKS)
def test_predictions_do_not_depend_on_batch(train_run, task):
    run = train_run(task=task)
    graphs = run.split("test")
    assert len(graphs) == 4
    assert_predictions_equal(
        predict_pairs(run, graphs), wb.Predictions.concat([predict_pairs(run, x) for x in graphs])
    )


@pytest.mark.parametrize("task", ["predcls", "sgcls"])
@pytest.mark.parametrize("counts", [[0], [1], [0, 5, 1]])
def test_images_with_zero_or_one_box(train_run, task, counts):
    boxes = [[40 * n, 0, 40 * n + 30, 50] for n in range(5)]
    images = [wb.SceneGraphs.single(str(n), boxes[:n], [1] * n, photo=BoxImage()) for n in counts]
    predictions = predict_pairs(train_run(task=task), wb.SceneGraphs.concat(images))
    assert predictions.objects.box_counts.tolist() == counts
    assert (predictions.objects.count_pairs(predictions.pairs) > 0).tolist() == [
        n > 1 for n in counts
    ]


@pytest.mark.parametrize("task", TASKS)
def test_low_heatmap_scores_propose_no_pairs(train_run, task):
    run = train_run(task=task)
    run.model.source.network.heat[0][-1].bias.fill_(-100)
    for heads in run.model.heads, run.model.source.heads:
        heads.heads["score"].bias.fill_(-100)
    assert not len(predict_pairs(run, run.split("test")).pairs)
    assert run.evaluate(wb.Decision(nrf=0.5))["R@100"] == 0


@pytest.mark.parametrize("loss", ["ce", "csl"])
def test_nrf_thresholds_slot_score(train_run, loss):
    run = train_run(task="predcls", loss=loss)
    run.model.source.network.heat[0][-1].weight[RELATION_HEATMAP] = 0
    run.model.source.network.heat[0][-1].bias[RELATION_HEATMAP] = math.log(3)
    run.model.heads.heads["score"].weight.zero_()
    run.model.heads.heads["score"].bias.fill_(math.log(4))
    [evidence] = run.record(run.split("test"))
    assert set(evidence.branches) == {"prior"}
    assert evidence.untrained.any()
    np.testing.assert_allclose(evidence.background_scores, 1 - 3 / 4 * 4 / 5, atol=1e-6)
    assert len(wb.Decision(nrf=0.41)(evidence).pairs) == len(np.unique(evidence.pairs, axis=0)) > 0
    assert not len(wb.Decision(nrf=0.39)(evidence).pairs)


def test_run_supports_tasks_with_at_least_its_training_inputs(train_run, data, tmp_path):
    graphs = data.split("test")
    for task, easier_task in ("sgcls", "predcls"), ("sgdet", "sgcls"):
        predictions = predict_pairs(
            wb.Run(train_run(task=task).path, data, task=easier_task), graphs
        )
        np.testing.assert_array_equal(predictions.objects.boxes, graphs.boxes)
        assert len(predictions.pairs)
    with pytest.raises(WorkbenchError, match="trained for sgcls"):
        wb.Run(train_run(task="sgcls").path, data, task="sgdet").evaluate()
    with pytest.raises(WorkbenchError, match="no causal graph"):
        train_run(task="sgcls").evaluate(wb.Decision("tde"))
    with pytest.raises(WorkbenchError, match="multiple of 8"):
        wb.train(data, tmp_path / "run", model="px2graph", input_side=100)


def test_image_file_gives_same_predictions_as_dataset(train_run, tmp_path):
    run = train_run(task="sgdet")
    image = run.split("test")[:1]
    image.images[0].open().save(tmp_path / "image.png")
    inference = ImageInference(run, tmp_path / "image.png")
    assert_predictions_equal(
        *inference.predict(inference.images, wb.Decision()), *run.predict(image)
    )


def test_resuming_gives_the_same_weights(train_run, data, tmp_path, monkeypatch):
    uninterrupted, step = train_run(validate_every=3), Trainer.train_step

    def train_or_interrupt(trainer, batch):
        if trainer.step == 4:
            raise KeyboardInterrupt
        return step(trainer, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_step", train_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            wb.train(data, tmp_path / "run", **TINY_PX2GRAPH, validate_every=3)
    resumed = wb.train(data, tmp_path / "run", resume=True)
    assert resumed.history == uninterrupted.history
    torch.testing.assert_close(
        resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0
    )
