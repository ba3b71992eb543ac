"""The GPU path: on a CUDA device where there is one, and on a simulated device elsewhere."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import workbench as wb
from tests.support.backbones import save_small_siglip
from tests.support.builders import build_batch, record_effect_logits
from tests.support.parity import (
    MOTIFS_CHECKPOINT,
    PARITY_DATASET,
    PARITY_HEADS,
    PARITY_MODELS,
    PARITY_TASKS,
    assert_api_parity,
)
from tests.support.paths import PARITY_DIRECTORY
from tests.support.settings import TINY_SETTINGS
from tests.support.simulated_gpu import SIMULATED_DEVICE, SimulatedGpu
from workbench.common import devices
from workbench.detection.losses import DetectorLoss
from workbench.detection.preprocessing import group_images
from workbench.evidence.evidence import ALL_BRANCHES
from workbench.evidence.predictor import Predictor
from workbench.features.pooling import FeatureCache
from workbench.runs.training.initialization import initialize_new_model
from workbench.runs.training.objective import RelationObjective

PAPER_FEATURES = {"detector": str(MOTIFS_CHECKPOINT), "score_threshold": 0, "max_boxes": 10}
TRAINING_SETTINGS = [
    *(
        {"model": model, "task": "sgcls"}
        for model in ("motifs", "vctree", "vtranse", "transformer", "penet", "imp", "kern")
    ),
    *(
        {"model": model, "fusion": "none", "task": "sgcls"}
        for model in ("motifs", "vctree", "transformer")
    ),
    {"model": "penet", "task": "sgdet"} | PAPER_FEATURES,
    {"model": "transformer", "fusion": "none", "task": "sgdet"} | PAPER_FEATURES,
    {"features": "layout", "fusion": "gate", "loss": "csl"},
    {"features": "layout", "loss": "reweight"},
    *({"model": "px2graph", "task": task, "input_side": 32} for task in ("predcls", "sgdet")),
    *({"task": task} | PAPER_FEATURES for task in PARITY_TASKS),
]
for_each_training = pytest.mark.parametrize(
    "settings", TRAINING_SETTINGS, ids=lambda s: "-".join(str(x).split("/")[-1] for x in s.values())
)


def use_device(monkeypatch, device):
    original = devices.select_device
    for module in [*sys.modules.values()]:
        if module and vars(module).get("select_device") is original:
            monkeypatch.setattr(module, "select_device", lambda _=None: device)


def select_dataset(settings, demo):
    if "detector" not in settings:
        return demo
    data = wb.load_dataset(PARITY_DATASET)
    images = data.split("test")
    return replace(data, stored={"train": images[:3], "val": images[3:]})


@pytest.fixture
def gpu(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the real GPU is tested")
    import workbench.features.paper  # noqa: F401

    use_device(monkeypatch, SIMULATED_DEVICE)
    with SimulatedGpu() as simulation:
        yield simulation


def count_synchronizations(gpu, function, image):
    """Return the host synchronization count, which must be equal for one image and for three."""
    counts = []
    for copies in 1, 1, 3:  # the first call fills caches
        gpu.synchronizations.clear()
        function(image[[0] * copies])
        counts.append(gpu.synchronizations.copy())
    assert counts[2] == counts[1]
    return counts[1].total()


def test_simulated_gpu_enforces_device_rules(gpu):
    on_device = torch.ones(2, device=SIMULATED_DEVICE) * torch.tensor(2)
    with pytest.raises(RuntimeError, match="both"):
        on_device + torch.ones(2)
    with pytest.raises(TypeError, match="NumPy"):
        on_device[:1].numpy()
    assert not gpu.synchronizations
    assert on_device[on_device > 0].cpu().numpy().tolist() == [2, 2]
    assert gpu.synchronizations.total() == 2


@for_each_training
def test_no_model_synchronizes_per_image_or_mixes_devices(gpu, small_demo, settings):
    data = select_dataset(settings, small_demo)
    model = initialize_new_model(data, TINY_SETTINGS | {"word_vectors": None} | settings).model
    model.trained[:] = True
    model.source.images_per_pass = 3
    if "detector" in settings:  # among few random proposals, the true boxes are detected
        detector = model.source.detector
        detector.shape = detector.shape.model_copy(update={"short_side": 128, "proposals": 8})
    predictor, train = Predictor(model, data.vocabulary, can_label_boxes=True), data.split("train")
    objective, image = RelationObjective(predictor, train), train[0]
    model.source.fill_cache(image)
    model.update_label_statistics(train)

    def run_step(graphs):
        batch = build_batch(model.source, graphs, predictor.input_task, flip=True)
        sum(objective.train()(batch).values()).backward()

    step_count = count_synchronizations(gpu, run_step, image)
    predictor.measure_means(image)
    pass_count = count_synchronizations(
        gpu, lambda graphs: [*predictor(graphs, ALL_BRANCHES)], image
    )
    if "detector" in settings:  # the distinct union boxes; in SGDet also three NMS calls
        assert max(step_count, pass_count) == (11 if settings["task"] == "sgdet" else 1)
    elif settings.get("model") != "px2graph":  # the depths of trees, and the prior's links
        assert step_count == pass_count == {"vctree": 1, "kern": 3}.get(settings.get("model"), 0)


@pytest.mark.parametrize(
    ("is_training", "expected"),
    [(True, [[0, 1, 3, 4], [2, 5]]), (False, [[2], [5], [0, 3, 4], [1]])],
)
def test_a_batch_takes_one_backbone_pass_for_each_group(gpu, tmp_path, is_training, expected):
    sizes = [(500, 375), (500, 333), (375, 500), (800, 600), (500, 378), (333, 500)]
    images = []
    for index, size in enumerate(sizes):
        Image.new("RGB", size).save(path := tmp_path / f"{index}.png")
        images.append(wb.SceneGraphs.single(path.stem, photo=wb.PhotoFile(str(path))))
    detector, batch_sizes = (
        wb.Detector(MOTIFS_CHECKPOINT, PARITY_DATASET, "fp32").model.train(is_training),
        [],
    )
    detector.body.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    detector.compute_pyramids(batch := build_batch(detector, wb.SceneGraphs.concat(images)))
    assert group_images(batch.transform.sizes, is_training) == expected
    assert batch_sizes == [len(group) for group in expected]


def test_detector_step_does_not_synchronize_per_image(gpu):
    detector = wb.Detector(MOTIFS_CHECKPOINT, PARITY_DATASET, "fp32")
    loss = DetectorLoss(detector.model, proposal_count=50, box_sample_count=16)
    image = detector.dataset.split("test")[0]
    assert (
        count_synchronizations(
            gpu, lambda x: loss(build_batch(detector.model, x, flip=True)), image
        )
        == 10
    )


def test_vision_language_features_do_not_synchronize_per_image(gpu, small_demo, tmp_path):
    save_small_siglip(tmp_path)
    settings = {"features": "vision_language", "backbone": str(tmp_path), "input_side": 32}
    extractor = initialize_new_model(small_demo, TINY_SETTINGS | settings).model.source.eval()
    image = small_demo.split("train")[0]
    extractor.fill_cache(image)

    def compute_features(graphs):
        objects = extractor(build_batch(extractor, graphs))
        pairs = objects.upload_array(graphs.relations[:, :2])
        extractor.compute_union_features(objects, pairs)

    assert count_synchronizations(gpu, compute_features, image) == 0


def test_feature_caching_does_not_synchronize_per_image(gpu, small_demo):
    cache = FeatureCache("pixels", device=SIMULATED_DEVICE)
    count_synchronizations(gpu, lambda x: [*cache._pool_features(x)], small_demo.split("test")[0])


@pytest.mark.cuda
@pytest.mark.parametrize("task", PARITY_TASKS)
@pytest.mark.parametrize("model", [*PARITY_MODELS, *PARITY_HEADS])
def test_parity_holds_on_the_gpu(model, task):
    assert wb.Run(PARITY_DIRECTORY / "checkpoints" / f"{model}.pth").model.trained.is_cuda
    assert_api_parity(model, task)


@pytest.mark.cuda
def test_mixed_precision_is_used_and_stays_close(monkeypatch):
    monkeypatch.setattr("workbench.detection.faster_rcnn.SMALL_DETECTOR_PARAMETERS", 0)
    runs = [
        wb.Run(MOTIFS_CHECKPOINT, PARITY_DATASET, precision=precision)
        for precision in ("fp32", "auto")
    ]
    exact, mixed = (record_effect_logits(run, run.split(), "none") for run in runs)
    assert 0 < np.linalg.norm(mixed - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["auto", "fp32"])
@for_each_training
def test_each_model_trains_on_the_gpu(small_demo, tmp_path, settings, precision):
    all_settings = TINY_SETTINGS | {"word_vectors": None, "precision": precision} | settings
    run = wb.train(select_dataset(settings, small_demo), tmp_path, **all_settings)
    losses = [x for row in run.history for name, x in row.items() if name.startswith("loss/")]
    assert run.model.trained.is_cuda
    assert losses
    assert np.isfinite(losses).all()


@pytest.mark.cuda
@pytest.mark.parametrize("task", ["predcls", "sgcls"])  # in SGDet, rounding reorders near-ties
def test_a_result_does_not_depend_on_its_batch(task):
    run = wb.Run(MOTIFS_CHECKPOINT, PARITY_DATASET, task=task, precision="fp32")
    images = run.split()
    batched = record_effect_logits(run, images, "tde")
    separate = np.concatenate([record_effect_logits(run, image, "tde") for image in images])
    np.testing.assert_allclose(separate, batched, atol=1e-4 * np.abs(batched).max())


@pytest.mark.cuda
@pytest.mark.parametrize("settings", [{"task": "sgcls"}, PAPER_FEATURES], ids=["frozen", "paper"])
def test_deterministic_training_is_exactly_reproducible(small_demo, tmp_path, settings):
    data, all_settings = (
        select_dataset(settings, small_demo),
        TINY_SETTINGS | {"word_vectors": None} | settings,
    )
    runs = [wb.train(data, tmp_path / name, deterministic=True, **all_settings) for name in "ab"]
    torch.testing.assert_close(*(run.model.state_dict() for run in runs), atol=0, rtol=0)
