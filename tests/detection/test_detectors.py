"""The detectors' rules that the parity cases do not reach, and SGDet training."""

import copy
import math
import multiprocessing
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models.resnet import BasicBlock

import workbench as wb
from tests.support.backbones import build_small_resnet
from tests.support.builders import build_scene, extract_objects, record_effect_logits
from tests.support.parity import MOTIFS_CHECKPOINT, PARITY_DATASET
from tests.support.paths import PARITY_DIRECTORY
from tests.support.runs import assert_same_weights, interrupt_at_step
from tests.support.settings import SMALL_DETECTOR_SETTINGS, TINY_SETTINGS
from workbench.batching.batch import collate_batch
from workbench.batching.loader import map_images
from workbench.common.boxes import compute_iou
from workbench.common.weights import NamedTensors
from workbench.data.synthetic.demo import generate_demo
from workbench.detection import backbone, ops
from workbench.detection.assignment import assign_labels
from workbench.detection.config import DetectorShape
from workbench.detection.open_vocabulary import OpenVocabularyDetector
from workbench.detection.postprocessing import select_detections
from workbench.detection.preprocessing import ResizePreprocessor, compute_input_size
from workbench.detection.rpn import build_cell_anchors
from workbench.models.contexts.tree_lstm import build_binary_forest
from workbench.models.label_decoding import apply_later_nms


@pytest.mark.parametrize(
    ("original_size", "size"),
    [
        ((500, 375), (800, 600)),
        ((3000, 4000), (600, 800)),
        ((2000, 500), (1000, 250)),
        ((1024, 601), (1000, 587)),
    ],
)
def test_input_size_follows_the_side_limits(original_size, size):
    assert compute_input_size(*original_size, 600, 1000) == size


def test_flipped_boxes_stay_aligned_with_the_image(tmp_path):
    image = Image.new("RGB", (1600, 1200))
    image.paste("white", (200, 400, 600, 800))
    image.save(tmp_path / "a.png")
    graphs = wb.load_photos(tmp_path).replace_boxes([1], [[204, 404, 596, 796]], [1], [1])
    batch = collate_batch(graphs, ResizePreprocessor(DetectorShape()), "predcls", np.array([True]))
    x1, y1, x2, y2 = batch.boxes[0].long()
    assert (batch.images[0][:, y1:y2, x1:x2] == 255).all()
    restored = batch.transform.map_to_original(graphs, graphs.box_counts, batch.boxes)
    np.testing.assert_allclose(restored.boxes, graphs.boxes)


def test_anchors_match_sgb():
    stored = wb.Detector(MOTIFS_CHECKPOINT).model.rpn.anchors
    torch.testing.assert_close(build_cell_anchors(), stored)


def test_box_coder_round_trips_and_clamps_the_scale():
    box, target, weights = (
        torch.tensor([[0.0, 0, 15, 15]]),
        torch.tensor([[3.0, 5, 40, 20]]),
        (10, 10, 5, 5),
    )
    torch.testing.assert_close(
        ops.decode_boxes(ops.encode_boxes(target, box, weights), box, weights)[:, 0], target
    )
    x1, _, x2, _ = ops.decode_boxes(torch.tensor([[0, 0, 99.0, 0]]), box, weights)[0, 0]
    assert x2 - x1 + 1 == pytest.approx(1000)


def test_detections_respect_threshold_class_limit_and_proposal_order():
    boxes = (torch.arange(320.0) * 20)[:, None, None] + torch.tensor([0, 0, 9, 9]).expand(3, 4)
    scores = torch.zeros(320, 3)
    scores[:, 1] = torch.linspace(0.2, 0.9, 320)
    scores[0, 1], scores[310, 2] = 0.01, 0.05
    kept, labels = select_detections(scores[None], boxes[None], 1000, 0.01)
    assert kept[0].nonzero()[:, 0].tolist() == [*range(1, 301), 310]
    assert labels[0, 310] == 2  # the per-class limit removes its best class
    assert select_detections(scores[None], boxes[None], 3, 0.01)[0].nonzero()[:, 1].tolist() == [
        298,
        299,
        300,
    ]


def test_later_nms_relabels_and_may_select_a_box_twice():
    identical_boxes = np.tile([0.0, 0, 9, 9], (2, 3, 3, 1))
    box_scores = [[0.1, 0.7, 0.2], [0.1, 0.6, 0.3], [0.5, 0.4, 0.1]]
    scores = np.array([box_scores, [*box_scores[:2], [-1, -1, -1]]])
    first, last = apply_later_nms(torch.tensor(scores), torch.tensor(identical_boxes)).unbind(2)
    assert first.tolist() == [[1, 2, 0], [1, 2, 0]]
    assert last.tolist() == [[2, 2, 0], [1, 2, 0]]


@pytest.mark.parametrize("seed", range(5))
def test_the_batched_later_nms_equals_a_loop_over_each_image(seed):
    torch.manual_seed(seed)
    box_counts = [7, 4, 1]
    corners = torch.rand(3, 7, 3, 2) * 10
    boxes = torch.cat([corners, corners + 25], 3)
    probabilities = torch.randn(3, 7, 3).softmax(2)
    probabilities[torch.arange(7) >= torch.tensor(box_counts)[:, None]] = -1
    actual = apply_later_nms(probabilities, boxes)
    for image, box_count in enumerate(box_counts):
        scores = probabilities[image, :box_count].clone()
        scores[:, 0] = 0
        expected = torch.zeros(box_count, 2, dtype=torch.long)
        for _ in range(box_count):
            box, label = divmod(int(scores.argmax()), 3)
            expected[box] = torch.tensor([int(expected[box, 0]) or label, label])
            ious = compute_iou(boxes[image, :box_count, label], boxes[image, box, label])
            scores[ious >= 0.5, label] = 0
            scores[box] = -1
        assert torch.equal(actual[image, :box_count], expected)


def test_tree_ties_select_the_earliest_parent_and_lowest_child_index():
    forest = build_binary_forest(torch.zeros(2, 4, 4), np.array([4, 1]))
    assert forest.left.tolist() == [1, 5, 5, 5, 5]
    assert forest.right.tolist() == [5, 2, 3, 5, 5]
    assert [level.tolist() for level in forest.levels] == [[0, 4], [1], [2], [3]]


def test_vctree_scores_match_sgb():
    run = wb.Run(
        PARITY_DIRECTORY / "checkpoints" / "vctree-sum.pth",
        PARITY_DATASET,
        task="sgcls",
        precision="fp32",
    )
    objects = extract_objects(run.model.eval().source, run.split()[0], "sgcls")
    expected = np.load(PARITY_DIRECTORY / "expected" / "vctree-sum.npz")["steps/sgcls/tree_scores"]
    np.testing.assert_allclose(
        run.model.context.build_structure(objects).logits[0], expected, atol=1e-4
    )


def test_box_gets_the_label_of_the_target_with_the_highest_iou():
    targets = build_scene([], boxes=[[0, 0, 9, 9], [2, 0, 11, 9]], labels=[1, 2])
    detections = build_scene([], boxes=[[2, 0, 10, 9], [0, 0, 4, 9], [0, 0, 3, 9]])
    assert assign_labels(detections, targets).tolist() == [2, 1, 0]


def test_logits_do_not_depend_on_batch_or_pair_chunk_size():
    run = wb.Run(MOTIFS_CHECKPOINT, PARITY_DATASET, task="sgcls", precision="fp32")
    graphs = run.split()[[0, 1, 3]]
    unbatched_logits = record_effect_logits(run, graphs, "none")
    run.model.source.images_per_pass, run.model.source.pairs_per_pass = 4, 7
    np.testing.assert_allclose(
        record_effect_logits(run, graphs, "none"), unbatched_logits, atol=1e-4, rtol=0
    )


def test_given_boxes_need_no_proposals_and_a_union_box_is_pooled_once(monkeypatch):
    monkeypatch.setattr(
        "workbench.detection.faster_rcnn.SMALL_DETECTOR_PARAMETERS", 0
    )  # 16 bits, where native
    run, pooled = wb.Run(MOTIFS_CHECKPOINT, PARITY_DATASET), []
    run.model.source.detector.rpn = None
    run.model.source.reduce.register_forward_hook(
        lambda _, inputs, __: pooled.append(len(inputs[0]))
    )
    boxes = [[0, 0, 99, 99], [5, 5, 20, 20], [30, 30, 30, 30]]  # the last is one pixel
    (evidence,) = run.record(
        wb.SceneGraphs.single("a", boxes, [1, 2, 3], photo=run.split().images[0])
    )
    assert (pooled, len(evidence.pairs)) == ([2], 6)
    assert all(
        logits.dtype == torch.float32 and logits.isfinite().all()
        for logits in evidence.branches.values()
    )


@pytest.mark.parametrize("model", ["motifs-sum", "vctree-gate", "vtranse-sum"])
def test_an_image_with_no_detection_scores_zero(model):
    data = wb.load_dataset(PARITY_DATASET)
    data = replace(data, stored={"test": data.stored["test"][0]})
    run = wb.Run(
        PARITY_DIRECTORY / "checkpoints" / f"{model}.pth",
        data,
        task="sgdet",
        score_threshold=0.9999,
    )
    assert [(s["R@100"], s["mAP"]) for s in run.compare([wb.Decision(), wb.Decision("te")])] == [
        (0, 0)
    ] * 2


def test_a_model_runs_in_inference_mode_and_can_be_copied_afterwards():
    with torch.inference_mode():
        run = wb.Run(MOTIFS_CHECKPOINT, PARITY_DATASET)
        logits = record_effect_logits(run, run.split()[0], "none")
        run.predictor.model = copy.deepcopy(run.model)
        np.testing.assert_array_equal(record_effect_logits(run, run.split()[0], "none"), logits)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_process_decodes_images():
    arguments = (lambda graphs, index: index), build_scene([])
    assert map_images(*arguments) == [0]
    child = multiprocessing.get_context("fork").Process(target=map_images, args=arguments)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("options", [{"groups": 2, "width_per_group": 4}, {"block": BasicBlock}])
def test_folded_backbone_matches_unfolded_outputs_and_gradients(options):
    network, image = build_small_resnet(**options), torch.randn(1, 3, 64, 64)
    tensors = NamedTensors(network.state_dict(), "stub")
    body = backbone.ResNet(64, backbone.read_stages(tensors))
    body.load_state_dict(backbone.fold_resnet(body, tensors, "", 1e-5))
    body.unfreeze()
    actual, expected = body(image)[-1], torch.nn.Sequential(*[*network.children()][:-2])(image)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    (actual.mean() + expected.mean()).backward()
    folded = body.stages[3][0].conv1
    torch.testing.assert_close(
        folded.weight.grad, folded.gain * network.layer4[0].conv1.weight.grad
    )


@pytest.fixture(scope="module")
def tiny_dataset():
    return generate_demo(train_count=12, test_count=3)


@pytest.fixture(scope="module")
def detector(tiny_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("detector")
    torch.save(
        build_small_resnet(groups=2, width_per_group=4).state_dict(), directory / "resnext.pth"
    )
    return wb.train_detector(
        tiny_dataset,
        directory / "run",
        backbone=directory / "resnext.pth",
        **SMALL_DETECTOR_SETTINGS,
    )


def test_a_detector_trains_from_a_resnext_file_and_resumes_exactly(
    detector, tiny_dataset, tmp_path, monkeypatch
):
    assert detector.history[-1]["loss/classes"] < detector.history[0]["loss/classes"]
    assert detector.model.shape.stages[1].groups == 2
    interrupt_at_step(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        wb.train_detector(
            tiny_dataset,
            tmp_path,
            backbone=detector.path.parent / "resnext.pth",
            **SMALL_DETECTOR_SETTINGS,
        )
    assert_same_weights(wb.train_detector(tiny_dataset, tmp_path, resume=True).path, detector.path)


@pytest.mark.parametrize(
    ("model", "task"),
    [("motifs", "sgdet"), ("vctree", "sgdet"), ("vtranse", "sgdet"), ("motifs", "sgcls")],
)
def test_relation_models_train_on_a_detector(detector, tiny_dataset, tmp_path, model, task):
    settings = TINY_SETTINGS | {"model": model, "task": task, "score_threshold": 0, "epochs": 1}
    run = wb.train(tiny_dataset, tmp_path, detector=detector.path, **settings)
    terms = {name: value for name, value in run.history[0].items() if name.startswith("loss/")}
    assert {"loss/objects", "loss/visual"} <= terms.keys()
    assert all(0 < value < math.inf for value in terms.values())
    assert np.isfinite(record_effect_logits(run, run.split(), "te")).all()


@pytest.fixture
def native_bf16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})


def test_small_detector_uses_float32_despite_native_bfloat16(detector, native_bf16, monkeypatch):
    assert (
        wb.Detector(detector.path).dtype
        == wb.Run(MOTIFS_CHECKPOINT).model.source.dtype
        == torch.float32
    )
    monkeypatch.setattr("workbench.detection.faster_rcnn.SMALL_DETECTOR_PARAMETERS", 0)
    assert (
        wb.Detector(detector.path).dtype
        == wb.Run(MOTIFS_CHECKPOINT).model.source.dtype
        != torch.float32
    )


@pytest.mark.parametrize("model", ["motifs", "imp", "kern"])
def test_every_model_accepts_16_bit_features(detector, tiny_dataset, tmp_path, native_bf16, model):
    settings = TINY_SETTINGS | {"model": model, "steps": 1, "batch_size": 2}
    subset = replace(tiny_dataset, stored={"train": tiny_dataset.stored["train"][:3]})
    run = wb.train(subset, tmp_path, detector=detector.path, **settings)
    assert 0 < run.history[0]["loss/predicates"] < math.inf


@pytest.mark.parametrize("trained_for", ["predcls", "sgcls", "sgdet"])
def test_sgdet_on_open_vocabulary_boxes(tiny_run, small_demo, monkeypatch, trained_for):
    """The stub detector returns every target box with an offset, and one false positive."""
    images_by_pixels = {
        image_file.open().tobytes(): image
        for graphs in small_demo.stored.values()
        for image in graphs
        for image_file in image.images
    }

    def detect_objects(image_file):
        image = images_by_pixels[image_file.tobytes()]
        boxes, labels = np.vstack([image.boxes + 1, [0, 0, 9, 9]]), np.append(image.labels, 1)
        return {"boxes": boxes, "labels": labels, "scores": np.linspace(0.9, 0.2, len(labels))}

    monkeypatch.setattr(
        OpenVocabularyDetector,
        "_detect_batch",
        lambda _, x: [detect_objects(image_file) for image_file, _ in x],
    )
    path = tiny_run(task=trained_for, epochs=8).path
    run = wb.Run(path, small_demo, task="sgdet")
    assert run.evaluate()["R@100"] > 30
    (subset,) = wb.Run(path, small_demo, task="sgdet", max_boxes=3).predict(run.split())
    assert subset.objects.box_counts.max() == 3
    assert subset.objects.scores.max() <= np.float32(0.9)


def test_training_stops_without_training_pairs(detector, tiny_dataset, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="nothing was learned"):
        wb.train(
            tiny_dataset,
            tmp_path,
            detector=detector.path,
            task="sgdet",
            score_threshold=0.9999,
            **TINY_SETTINGS,
        )
