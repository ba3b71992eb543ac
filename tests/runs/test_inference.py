"""Prediction on image files: the shipped model, the command and user-supplied boxes."""

import json
import os
import shutil
import sys
import tracemalloc
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from tqdm import tqdm

import workbench as wb
from tests.support import stub_detector
from tests.support.paths import PARITY_DIRECTORY
from tests.support.settings import TINY_SETTINGS
from tests.support.stub_detector import STUB_DETECTIONS, write_stub_image
from workbench.decision.formats.json_format import read_predictions
from workbench.detection.open_vocabulary import OpenVocabularyDetector
from workbench.runs import shipping
from workbench.runs.storage import checkpoints
from workbench.runs.storage.checkpoints import SHIPPED_MODEL_PATH

RIDER, HORSE, HAT = [60, 10, 120, 70], [30, 40, 170, 99], [80, 8, 104, 18]


@pytest.fixture(autouse=True)
def _stub_detector(monkeypatch):
    monkeypatch.setattr(OpenVocabularyDetector, "_detect_batch", stub_detector.detect_objects)


@pytest.fixture(scope="module")
def default_run():
    return wb.Run("default")


def read_images(path):
    return {image["id"]: image for image in json.loads(path.read_text())["images"]}


def get_class_names(graph):
    return [graph.origin.vocabulary.classes[label] for label in graph.predictions.objects.labels]


def test_image_gives_a_graph_in_original_pixels(cli, tmp_path):
    image_path = write_stub_image(tmp_path / "images" / "holiday.jpg", size=(4000, 3000))
    assert "1 scene graph to" in cli("predict", image_path, out=tmp_path / "graph.json")
    (image,) = read_images(tmp_path / "graph.json").values()
    assert (image["id"], image["file"], len(image["pairs"])) == (
        "holiday",
        "images/holiday.jpg",
        12,
    )
    expected = [np.multiply(box, [4000, 3000] * 2).tolist() for *_, box in STUB_DETECTIONS]
    np.testing.assert_allclose(sorted(image["boxes"]), sorted(expected))
    [graph] = wb.predict(image_path)
    assert graph.predictions.pairs.tolist() == image["pairs"]
    triplets = {
        (subject.split()[0], predicate, target.split()[0])
        for subject, predicate, target, *_ in graph.table().to_numpy()
    }
    assert ("person", "wear", "hat") in triplets


def test_the_shipped_model_is_small_holds_no_path_and_is_never_written_to(default_run, tmp_path):
    assert (default_run.path, default_run.metadata.data) == (SHIPPED_MODEL_PATH, None)
    assert SHIPPED_MODEL_PATH.stat().st_size <= 10_000_000
    assert not [
        value
        for value in default_run.settings.model_dump().values()
        if str(value).startswith((".", "/"))
    ]
    before = {*SHIPPED_MODEL_PATH.parent.iterdir()}
    image = wb.SceneGraphs.single("a", [RIDER, HORSE], [1, 2], [(0, 1, 1)])
    run = wb.Run("default", wb.Dataset("mine", default_run.vocabulary, {"test": image}))
    assert run.evidence().directory.is_relative_to(os.environ["WORKBENCH_CACHE"])
    assert {*SHIPPED_MODEL_PATH.parent.iterdir()} == before


def test_the_shipping_command_has_the_shipped_models_settings(default_run):
    """If a default has changed, state its old value in `shipping.SETTINGS`, or ship a new model."""
    assert default_run.settings == wb.Settings.create(**shipping.SETTINGS)


def test_a_packed_run_predicts_as_the_run(tiny_run, small_demo, tmp_path, monkeypatch):
    run, packed = tiny_run(), tmp_path / "packed.safetensors"
    shipping.pack_run(run, packed)
    monkeypatch.setattr(checkpoints, "SHIPPED_MODEL_PATH", packed)
    expected, actual = (
        next(model.record(run.split())) for model in (run, wb.Run("default", small_demo))
    )
    np.testing.assert_allclose(expected.factual(), actual.factual(), atol=0.05)
    monkeypatch.setattr(shipping, "MAX_BYTES", 1000)
    with pytest.raises(wb.WorkbenchError, match="may ship"):
        shipping.pack_run(run, tmp_path / "large.safetensors")
    assert [*tmp_path.iterdir()] == [packed]


def test_a_run_named_default_still_opens(tiny_run, tmp_path, monkeypatch):
    shutil.copytree(tiny_run().path, tmp_path / "default")
    monkeypatch.chdir(tmp_path)
    assert wb.Run("default").path == tmp_path / "default"
    assert wb.predict(write_stub_image(tmp_path / "a.png")).run.path == SHIPPED_MODEL_PATH


@pytest.mark.parametrize("object_count", [0, 1])
@pytest.mark.parametrize("suffix", ["json", "svg", "html", "graphml"])
def test_image_with_fewer_than_two_objects_gives_an_empty_graph(
    default_run, tmp_path, object_count, suffix
):
    graphs = wb.predict(write_stub_image(tmp_path / "a.png", object_count), checkpoint=default_run)
    assert (len(graphs[0].predictions.objects.boxes), len(graphs[0].table())) == (object_count, 0)
    [file] = graphs.save(tmp_path / f"out.{suffix}")
    if suffix == "svg":
        assert "There is no pair of boxes." in file.read_text()
    if suffix == "json":
        targets = wb.SceneGraphs.single("a", [RIDER, HORSE], [1, 2], [(0, 1, 1)])
        data = wb.Dataset("mine", default_run.vocabulary, {"test": targets})
        assert wb.evaluate_predictions(file, data)["R@100"] == 0


def test_drawing_reports_that_no_pair_passes_the_threshold(cli, tmp_path):
    cli("predict", write_stub_image(tmp_path / "a.png"), nrf=0, out=tmp_path / "a.svg")
    assert "No pair clears the threshold." in (tmp_path / "a.svg").read_text()


def test_directory_prediction_skips_unreadable_images(cli, tmp_path, caplog):
    directory, output_path = tmp_path / "images", tmp_path / "out.json"
    for name in "a.png", "deep/z.JPG", ".hidden.png":
        write_stub_image(directory / name)
    (directory / "broken.jpg").write_bytes((directory / "deep/z.JPG").read_bytes()[:300])
    (directory / "notes.txt").write_text("not an image")
    (directory / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    assert "could not be read: broken, phone." in cli(
        "predict", directory, out=output_path, fails=True
    )
    assert "broken.jpg" in caplog.text
    assert [*read_images(output_path)] == ["a", "z"]
    assert "broken.jpg" in cli("predict", directory / "broken.jpg", out=output_path, fails=True)
    assert "None of" in cli(
        "predict", directory / "broken.jpg", directory / "notes.txt", out=output_path, fails=True
    )
    assert [*read_images(output_path)] == ["a", "z"]


@pytest.mark.parametrize(
    ("name", "mode"),
    [("phone.JPG", "RGB"), ("a.jpg", "CMYK"), ("a.png", "L"), ("a.png", "RGBA"), ("a.gif", "P")],
)
def test_detector_receives_an_upright_rgb_image(default_run, tmp_path, monkeypatch, name, mode):
    image, exif, detector_inputs = Image.new("RGBA", (96, 48), "white"), Image.Exif(), []
    if mode == "RGBA":
        image.paste((0, 0, 0, 0), (0, 0, 96, 48))  # transparent, which a viewer shows as white
    image.paste((0, 0, 0, 255), (48, 24, 96, 48))
    if name == "phone.JPG":
        image, exif[ExifTags.Base.Orientation] = image.rotate(90, expand=True), 6
    (image if mode == "RGBA" else image.convert("RGB").convert(mode)).save(
        tmp_path / name, exif=exif
    )
    monkeypatch.setattr(
        OpenVocabularyDetector,
        "_detect_batch",
        lambda *args: (
            detector_inputs.extend(image for image, _ in args[1])
            or stub_detector.detect_objects(*args)
        ),
    )
    [graph] = wb.predict(tmp_path, checkpoint=default_run)
    corners = np.asarray(detector_inputs[0])[np.ix_([12, 36], [24, 72])]
    np.testing.assert_allclose(corners.mean(2), [[255, 255], [255, 0]], atol=8)
    assert graph.predictions.objects.boxes.max(0)[2:] == pytest.approx([0.99 * 96, 0.99 * 48])


def test_image_over_the_pixel_limit_is_reported_and_skipped(cli, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("workbench.data.images.files.MAX_PIXEL_COUNT", 30_000)
    write_stub_image(tmp_path / "huge.png", size=(300, 101))
    write_stub_image(tmp_path / "usual.png")
    assert "huge" in cli("predict", tmp_path, out=tmp_path / "out.json", fails=True)
    assert "limit of 30,000 pixels" in caplog.text
    assert [*read_images(tmp_path / "out.json")] == ["usual"]


def test_directory_prediction_has_constant_memory_and_a_progress_bar(
    default_run, tmp_path, monkeypatch, capsys
):
    def measure_peak_memory(count):
        for number in range(count):
            write_stub_image(tmp_path / str(count) / f"{number}.png", size=(20, 10))
        graphs = wb.predict(tmp_path / str(count), checkpoint=default_run)
        tracemalloc.start()
        graphs.save(tmp_path / "out.json")
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    progress_totals = []
    monkeypatch.setattr(
        "workbench.runs.inference.create_progress_bar",
        lambda *_, total, **__: progress_totals.append(total) or tqdm(disable=True),
    )
    small_peak, large_peak = measure_peak_memory(10), measure_peak_memory(60)
    assert large_peak - small_peak < 50 * 2000  # one image's JSON alone is ten times that
    assert progress_totals == [10, 60]


def test_drawings_of_one_and_several_images(cli, tmp_path):
    image_path, output_path = write_stub_image(tmp_path / "in" / "<b>$x$.png"), tmp_path / "out"
    for suffix in "svg", "PNG", "graphml", "html":
        cli("predict", image_path, out=output_path / f"g.{suffix}")
    texts = {node.text for node in ElementTree.parse(output_path / "g.svg").findall(".//{*}text")}
    assert {"<b>$x$", "person 0", "wear"} <= texts
    with Image.open(output_path / "g.PNG") as image:
        assert image.convert("RGB").getpixel((20, image.height * 3 // 4)) == pytest.approx(
            (200, 150, 190), abs=4
        )
    assert nx.read_graphml(output_path / "g.graphml").number_of_edges() == 12
    assert "<b>" not in (output_path / "g.html").read_text()

    write_stub_image(tmp_path / "in" / "a b.png")
    write_stub_image(tmp_path / "in" / "A_b.png")
    cli("predict", tmp_path / "in", out=output_path / "many" / "g.graphml")
    assert len({file.name.lower() for file in (output_path / "many").glob("g-*.graphml")}) == 3
    cli("predict", tmp_path / "in", out=output_path / "g.html")
    assert (output_path / "g.html").read_text().count("<img") == 3
    assert ".svg" in cli("predict", image_path, out=output_path / "g.jpg", fails=True)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_undecodable_file_name_is_drawn_and_read_back(default_run, tmp_path):
    file = write_stub_image(tmp_path / os.fsdecode(b"caf\xe9\x01.png"))
    graphs = wb.predict(file, checkpoint=default_run)
    for suffix in "svg", "graphml":
        ElementTree.parse(*graphs.save(tmp_path / f"g.{suffix}"))
    predictions = read_predictions(*graphs.save(tmp_path / "g.json"))
    assert predictions.image_files == {"caf%E9%01": wb.PhotoFile(str(file))}


def test_images_and_boxes_may_be_any_sequence(default_run, tmp_path):
    for boxes in (RIDER, HORSE), torch.tensor([RIDER, HORSE]):
        [graph] = wb.predict(
            [write_stub_image(tmp_path / "a.png")], checkpoint=default_run, boxes=boxes
        )
        assert graph.predictions.objects.boxes.tolist() == [RIDER, HORSE]


def test_images_option_requires_data(cli, tmp_path):
    assert "with --data" in cli("predict", "a.png", images=tmp_path, out="a.json", fails=True)


def test_no_input_is_overwritten(cli, tmp_path):
    image_path, boxes = write_stub_image(tmp_path / "a.png"), tmp_path / "boxes.json"
    boxes.write_text(json.dumps([RIDER, HORSE]))
    (tmp_path / "link.png").symlink_to(image_path)
    write_stub_image(tmp_path / "g-a.png")
    data = shutil.copytree(PARITY_DIRECTORY / "vg", tmp_path / "data" / "vg")
    run = wb.train(
        data, tmp_path / "run", **TINY_SETTINGS, features="layout", word_vectors=None
    ).path
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}
    for arguments, options in [
        ([image_path], {"out": image_path}),
        ([image_path], {"out": tmp_path / "link.png"}),
        ([image_path, tmp_path / "g-a.png"], {"out": tmp_path / "g.png"}),
        ([image_path], {"out": boxes, "boxes": boxes}),
        ([image_path], {"out": run / "run.json", "checkpoint": run}),
        ([], {"out": data / "image_data.json", "checkpoint": run, "data": data}),
    ]:
        assert "one of the inputs" in cli("predict", *arguments, **options, fails=True)
    assert {path: path.read_bytes() for path in before} == before
    for _ in range(2):  # its previous output is not treated as an input
        cli("predict", data=data, checkpoint=run, out=data / "predictions.json")


@pytest.mark.parametrize(
    "options",
    [{"tau": 0.7}, {"foreground": 1}, {"effect": "tde", "strength": 0.5, "foreground": 0.5}],
    ids=str,
)
def test_a_file_keeps_the_factual_background_under_any_decision(cli, tiny_run, tmp_path, options):
    run, output_path = tiny_run(), tmp_path / "predictions.json"
    cli("predict", data="demo", checkpoint=run.path, out=output_path, **options)
    direct = wb.Run(run.path, "demo").evaluate(wb.Decision(nrf=0.8, **options))
    from_file = wb.evaluate_predictions(output_path, "demo", nrf=0.8)
    for metric in "R@20", "mR@100", "precision":
        assert from_file[metric] == pytest.approx(direct[metric])
    assert from_file["R@100"] < wb.evaluate_predictions(output_path, "demo")["R@100"]


def test_image_gives_the_same_graph_alone_and_in_a_batch(default_run, tmp_path):
    files = [
        write_stub_image(tmp_path / f"{count}.png", count, (90 * count, 200))
        for count in range(1, 5)
    ]
    [batched] = wb.Run("default", task="sgdet").predict(wb.load_photos(*files))
    for index, single in enumerate(wb.predict(*files, checkpoint=default_run)):
        assert np.array_equal(batched[index].pairs, single.predictions.pairs)
        np.testing.assert_allclose(
            batched[index].predicate_scores, single.predictions.predicate_scores, atol=1e-4
        )


@pytest.mark.parametrize("has_boxes", [False, True])
def test_batches_skip_unreadable_images_and_change_no_result(
    default_run, tmp_path, monkeypatch, has_boxes
):
    for index in range(7):
        write_stub_image(tmp_path / f"{index}.png", (4, 0, 3, 1)[index % 4], (200 + index, 100))
    (tmp_path / "2.png").write_bytes(b"damaged")
    records = [{"id": index, "boxes": [RIDER, HORSE, HAT][: index % 4]} for index in range(7)]
    options = {"checkpoint": default_run, "boxes": {"images": records} if has_boxes else None}
    expected = [*wb.predict(tmp_path, **options)]
    batch_sizes = []
    monkeypatch.setattr("workbench.runs.inference.CPU_BATCH_SIZE", 4)
    with default_run.model.register_forward_pre_hook(
        lambda _, inputs: batch_sizes.append(len(inputs[0].graphs))
    ):
        graphs = wb.predict(tmp_path, **options)
        actual = [*graphs]
    assert (batch_sizes, [*graphs.unreadable]) == ([3, 3], ["2"])
    for batched, single in zip(actual, expected, strict=True):
        assert batched.predictions.objects.images == single.predictions.objects.images
        assert np.array_equal(batched.predictions.pairs, single.predictions.pairs)
        np.testing.assert_allclose(
            batched.predictions.predicate_scores, single.predictions.predicate_scores, atol=1e-5
        )


def test_repaired_image_is_read_again(default_run, tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"damaged")
    graphs = wb.predict(path, checkpoint=default_run)
    with pytest.raises(wb.WorkbenchError, match="Cannot read the image"):
        graphs[0]
    write_stub_image(path)
    assert (len(graphs[0].predictions.pairs), graphs.unreadable) == (12, {})


def test_chunked_pairs_give_the_same_result(tmp_path, monkeypatch):
    corners = np.random.default_rng(0).uniform(0, 50, (100, 2))
    boxes = {"boxes": np.hstack([corners, corners + 40]), "labels": ["person", "dog"] * 50}
    run, sizes = wb.Run("default"), []
    options = {"checkpoint": run, "boxes": boxes, "unfiltered": True}
    unchunked = wb.predict(write_stub_image(tmp_path / "a.png"), **options)[0].table()
    compute_union_features = run.model.source.compute_union_features
    monkeypatch.setattr(run.model.source, "pairs_per_pass", 1000)
    monkeypatch.setattr(
        run.model.source,
        "compute_union_features",
        lambda objects, pairs: sizes.append(len(pairs)) or compute_union_features(objects, pairs),
    )
    chunked = wb.predict(tmp_path / "a.png", **options)[0].table()
    assert (sum(sizes), max(sizes), len(chunked)) == (9900, 1000, 100)
    np.testing.assert_allclose(chunked["score"], unchunked["score"], atol=1e-5)


@pytest.mark.parametrize(
    ("labels", "task", "expected", "expected_task"),
    [
        (["Dog", "table", "ball"], None, ["dog", "table", "ball"], "predcls"),
        (None, None, ["person", "horse", "hat"], "sgcls"),
        (["dog", None, "yeti"], None, ["dog", "horse", "hat"], "sgcls"),
        (["dog", "table", "ball"], "sgcls", ["person", "horse", "hat"], "sgcls"),
    ],
)
def test_user_boxes_with_or_without_labels(
    default_run, tmp_path, caplog, labels, task, expected, expected_task
):
    boxes = {"boxes": [RIDER, HORSE, HAT]} | ({"labels": labels} if labels else {})
    graphs = wb.predict(
        write_stub_image(tmp_path / "a.png"), checkpoint=default_run, boxes=boxes, task=task
    )
    assert (get_class_names(graphs[0]), graphs.task) == (expected, expected_task)
    assert graphs[0].predictions.objects.boxes.tolist() == [RIDER, HORSE, HAT]
    assert len(graphs[0].predictions.pairs) == 6
    assert ("yeti" in caplog.text) == ("yeti" in (labels or ()))


def test_a_model_that_labels_boxes_needs_no_detector(tiny_run, small_demo, tmp_path, monkeypatch):
    monkeypatch.delattr(OpenVocabularyDetector, "_detect_batch")
    run, image = tiny_run(task="sgcls"), small_demo.split("test")[0]
    image.images[0].open().save(file := tmp_path / "a.png")
    expected = next(run.predict(image)).objects.labels.tolist()
    predictions = wb.predict(file, checkpoint=run, boxes=image.boxes)[0].predictions
    assert predictions.objects.labels.tolist() == expected
    other = expected[0] % 2 + 1
    boxes = {"boxes": image.boxes, "labels": [other] + [None] * (len(expected) - 1)}
    predictions = wb.predict(file, checkpoint=run, boxes=boxes)[0].predictions
    assert predictions.objects.labels.tolist() == [other, *expected[1:]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "predcls"}, "without boxes is sgdet"),
        ({"task": "sgdet", "boxes": [RIDER]}, "With --boxes"),
        ({"task": "predcls", "boxes": [RIDER, HORSE]}, "needs labels"),
        ({"boxes": [RIDER, [300, 0, 400, 50]]}, "Box 1 of a lies outside the image's 200 × 100"),
        ({"categories": "names.json"}, "Give both"),
        ({"max_boxes": 3}, "open already"),
    ],
)
def test_invalid_options_are_rejected(default_run, tmp_path, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.predict(write_stub_image(tmp_path / "a.png"), checkpoint=default_run, **options)[0]
