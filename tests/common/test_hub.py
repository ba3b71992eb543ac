"""Loading pretrained models from a loopback hub and from disk: revisions, errors and backbones."""

import hashlib
import json
import shutil
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants
from PIL import Image

import workbench as wb
from tests.support.builders import record_effect_logits
from tests.support.settings import TINY_SETTINGS
from tests.support.tiny_models import save_model
from workbench.common.devices import CPU
from workbench.common.hub import PINNED_REVISIONS, PretrainedModel, resolve_model
from workbench.features.backbones import load_backbone
from workbench.features.pooling import FeatureCache
from workbench.features.word_vectors import load_word_vectors

FIRST_COMMIT, SECOND_COMMIT = "1" * 40, "2" * 40
QUICK_SETTINGS = TINY_SETTINGS | {"epochs": 1, "word_vectors": None}


class HubHandler(BaseHTTPRequestHandler):
    """Serves `/OWNER/NAME/resolve/REVISION/FILE` from the directory of that commit."""

    def do_HEAD(self):
        hub = self.server.hub
        revision, _, filename = self.path.partition("/resolve/")[2].partition("/")
        commit = hub.main_commit if revision == "main" else revision
        path = hub.directory / commit / filename
        content = path.read_bytes() if path.is_file() else b""
        self.send_response(200 if content else 404)
        if not content:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        if not self.server.hub.drops_downloads:
            self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def resolve_loopback_only(getaddrinfo, host, *arguments, **options):
    if host != "127.0.0.1":
        pytest.fail(f"A request went to {host}, and not to the test's hub.")
    return getaddrinfo(host, *arguments, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.hub = SimpleNamespace(
        directory=tmp_path / "hub", main_commit=FIRST_COMMIT, drops_downloads=False
    )
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # holds its first endpoint
    monkeypatch.setattr(socket, "getaddrinfo", partial(resolve_loopback_only, socket.getaddrinfo))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server.hub
    server.shutdown()
    server.server_close()


def test_the_default_models_are_pinned():
    settings = wb.Settings()
    names = settings.backbone, settings.word_vectors, settings.open_vocabulary_detector
    for name in *names, wb.DetectorSettings().backbone:
        assert resolve_model(name).revision == PINNED_REVISIONS[name]


def test_a_run_keeps_its_backbone_after_an_upstream_change(hub, tmp_path, small_demo):
    for seed, commit in enumerate((FIRST_COMMIT, SECOND_COMMIT)):
        save_model("dinov2", hub.directory / commit, seed)
    run = wb.train(small_demo, tmp_path / "run", **QUICK_SETTINGS, backbone="lab/dino")
    images = run.split()[:3]
    expected = record_effect_logits(run, images, "none")
    hub.main_commit = SECOND_COMMIT
    latest = FeatureCache("lab/dino").read_features(images).objects
    assert not np.array_equal(latest, run.model.source.cache.read_features(images).objects)
    np.testing.assert_array_equal(
        latest, FeatureCache(f"lab/dino@{SECOND_COMMIT}").read_features(images).objects
    )
    for name in "cache", "downloads":
        shutil.rmtree(tmp_path / name)
    np.testing.assert_array_equal(
        record_effect_logits(wb.Run(run.path, small_demo), images, "none"), expected
    )
    assert (
        json.loads((run.path / "run.json").read_text())["model_revisions"]["backbone"]
        == FIRST_COMMIT
    )


def test_word_vectors_are_cached_by_commit(hub):
    for seed, commit in enumerate((FIRST_COMMIT, SECOND_COMMIT)):
        save_model("bert", hub.directory / commit, seed)
    first = load_word_vectors("lab/bert", ["dog", "cat"], 16)
    hub.main_commit = SECOND_COMMIT
    assert not torch.equal(load_word_vectors("lab/bert", ["dog", "cat"], 16), first)
    assert torch.equal(load_word_vectors("lab/bert", ["dog", "cat"], 16, FIRST_COMMIT), first)


def test_a_glove_token_may_contain_spaces(tmp_path):
    (path := tmp_path / "glove.txt").write_text("email 1 2\nemail name@example.org 3 4\n")
    assert load_word_vectors(str(path), ["email"], 2).tolist() == [[1, 2]]


def test_a_phrase_has_the_glove_vector_of_its_longest_word_or_their_mean(tmp_path):
    (path := tmp_path / "glove.txt").write_text("walking 1 2\non 3 6\n")
    names = ["walking on", "on qzx"]
    assert load_word_vectors(str(path), names, 2)[0].tolist() == [1, 2]
    assert load_word_vectors(str(path), names, 2, average_words=True).tolist() == [[2, 4], [3, 6]]


def test_a_local_backbone_is_identified_by_its_content(tmp_path, small_demo, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    path = save_model("dinov2", tmp_path / "dino")
    copied = shutil.copytree(path, tmp_path / "copy")
    assert resolve_model(str(copied)).cache_key == resolve_model(path).cache_key
    run = wb.train(small_demo, tmp_path / "run", **QUICK_SETTINGS, backbone=path)
    save_model("dinov2", path, seed=1)
    with pytest.raises(wb.WorkbenchError, match="dino' differ from those that the run was trained"):
        wb.Run(run.path, small_demo).evaluate()


def test_a_dropped_download_gives_a_one_line_error(hub, tmp_path, small_demo, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
    name = wb.DetectorSettings().backbone
    save_model("dinov2", hub.directory / PINNED_REVISIONS[name])
    hub.main_commit, hub.drops_downloads = PINNED_REVISIONS[name], True
    with pytest.raises(wb.WorkbenchError, match=f"^Cannot load .* '{name}': .*disconnected.*$"):
        wb.train_detector(small_demo, tmp_path / "detector")
    with pytest.raises(wb.WorkbenchError, match=r"^Cannot load .* 'lab/dino': .*disconnected.*$"):
        wb.train(small_demo, tmp_path / "run", **QUICK_SETTINGS, backbone="lab/dino")


def test_truncated_weights_give_an_error_that_names_the_model(tmp_path):
    path = save_model("dinov2", tmp_path / "dino")
    weights = tmp_path / "dino" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:1000])
    with pytest.raises(wb.WorkbenchError, match=r"^Cannot load the pretrained model '.*dino': .+$"):
        load_backbone(resolve_model(path), CPU)


@pytest.mark.parametrize(
    ("architecture", "options", "expected_shape"),
    [
        ("vit_tiny_patch16_224", {"depth": 3}, (192, 14, 14)),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 6, "depths": [1] * 4}, (48, 7, 7)),
        ("mambaout_femto", {"dims": [6, 12, 18, 24], "depths": [1] * 4}, (24, 10, 14)),
        ("test_resnet", {}, (96, 10, 14)),
    ],
)
def test_timm_input_sizes_and_output_formats_are_followed(
    hub, architecture, options, expected_shape
):
    network = timm.create_model(architecture, **options)
    timm.models.save_for_hf(
        network, hub.directory / FIRST_COMMIT, model_args=options, safe_serialization=True
    )
    backbone = load_backbone(
        PretrainedModel(f"timm/{architecture}", FIRST_COMMIT, is_local=False), CPU
    )
    pixels = backbone.resize_image(Image.new("RGB", (640, 480)))[None]
    assert backbone.compute_maps(pixels).shape[1:] == expected_shape


@pytest.mark.parametrize("model_type", ["dinov2", "bert"])
def test_a_model_without_a_feature_map_is_rejected(tmp_path, small_demo, monkeypatch, model_type):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    options = {"reshape_hidden_states": False} if model_type == "dinov2" else {}
    path = save_model(model_type, tmp_path / "unsupported", **options)
    with pytest.raises(wb.WorkbenchError, match="unsupported' is not supported"):
        wb.train(small_demo, tmp_path / "run", **QUICK_SETTINGS, backbone=path)
    assert not [*tmp_path.rglob("*.h5")]
