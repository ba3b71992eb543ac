"""Tests of every command, snippet, format example and link in the README and docs/.

A page's code blocks run in order, in a directory with the example files that the pages name.
Patches reduce the workload to a few images, one epoch and one seed, and replace downloaded models
with stubs.
"""

import re
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest
import torch
import typer

import workbench as wb
from tests.support import stub_detector
from tests.support.backbones import build_small_resnet
from tests.support.doc_pages import DOC_PAGES, read_anchors, read_code_blocks, read_prose
from tests.support.paths import PARITY_DIRECTORY, REPOSITORY_ROOT
from tests.support.settings import SMALL_DETECTOR_SETTINGS
from workbench.app.cli import app
from workbench.app.kernel import NotebookKernel
from workbench.common import registry
from workbench.data import load
from workbench.data.readers.boxes import read_boxes
from workbench.data.readers.captions import load_captions
from workbench.data.synthetic.demo import generate_demo
from workbench.decision.formats.json_format import read_predictions
from workbench.detection.open_vocabulary import OpenVocabularyDetector
from workbench.retrieval import install
from workbench.retrieval.settings import RetrievalSettings

SMALL_MODEL_SETTINGS = {
    "backbone": "pixels",
    "word_vectors": None,
    "feature_width": 16,
    "hidden_width": 16,
    "pair_width": 16,
    "score_threshold": 0,
}
EXAMPLE_VOCABULARY = wb.Vocabulary.from_names(["man", "horse"], ["on", "riding"])
REFERENCE_PAGES = sorted(REPOSITORY_ROOT.glob("docs/reference/*.md"))
CONTRIBUTING_PAGE = REPOSITORY_ROOT / "CONTRIBUTING.md"


def parametrize_pages_with(predicate):
    """Parametrize `page` over the pages that have a code block for which `predicate` is true."""
    pages = [page for page in DOC_PAGES if any(map(predicate, read_code_blocks(page)))]
    return pytest.mark.parametrize("page", pages, ids=[page.stem for page in pages])


def is_runnable(block):
    return block.language in ("sh", "python") and not block.skip_reason


def is_skipped_command(block):
    return block.skip_reason and "workbench " in block.text


def is_format_example(block):
    return block.language not in ("sh", "python", "text")


def reduce_workload(patch, backbone_path):
    """Patch the package to train tiny models in this process, without downloads."""

    def patch_defaults(settings_class, defaults):
        def create_settings(create=settings_class.create, **overrides):
            return create(**defaults | overrides | {"epochs": 1})

        patch.setattr(settings_class, "create", staticmethod(create_settings))

    def init_with_one_seed(study, *args, init=wb.Study.__init__, **options):
        init(study, *args, **options)
        study.seeds = range(1)

    def run_in_process(grid, workers=None, cluster=None, run=wb.Grid.run):
        return run(grid, 1)

    patch_defaults(wb.Settings, SMALL_MODEL_SETTINGS)
    patch_defaults(wb.DetectorSettings, SMALL_DETECTOR_SETTINGS | {"backbone": str(backbone_path)})
    patch.setattr(load, "generate_demo", lambda: generate_demo(train_count=20, test_count=8))
    patch.setattr(wb.Study, "__init__", init_with_one_seed)
    patch.setattr(wb.Grid, "run", run_in_process)
    patch.setattr(OpenVocabularyDetector, "_detect_batch", stub_detector.detect_objects)
    # The first three detections have the classes of my-data.
    patch.setattr(stub_detector, "STUB_DETECTIONS", stub_detector.STUB_DETECTIONS[:3])
    patch.setitem(sys.modules, "transformers", None)  # so that nothing is downloaded
    patch.setattr(papermill, "execute_notebook", execute_notebook_in_process)
    patch.setattr(NotebookKernel, "reset_namespace", lambda kernel: None)
    patch.setattr(registry, "_user_components", {})


def execute_notebook_in_process(notebook_path, output_path, parameters, **_):
    """Replace `papermill.execute_notebook`, whose kernel would not have the patches."""
    namespace = {}
    for cell in nbformat.read(notebook_path, 4).cells:
        if cell.cell_type == "code":
            exec(cell.source, namespace)
        if "parameters" in cell.metadata.get("tags", []):
            namespace |= parameters
    shutil.copy(notebook_path, output_path)


def write_relation_table(directory):
    """Write a relation table and its images, with boxes near those of the stub detector.

    The images differ in their boxes and pixels, because training excludes duplicates.
    """
    rng = np.random.default_rng(0)
    predicates_by_object = {"horse": ["on", "riding"], "hat": ["has", "wearing"]}
    rows = []
    for index in range(20):
        image_name = stub_detector.write_stub_image(directory / f"{index}.png", 100 + index).name
        boxes = {}
        for name, _, normalized_box in stub_detector.STUB_DETECTIONS:
            box = np.multiply(normalized_box, [200, 100, 200, 100])
            width, height = box[2:] - box[:2]
            boxes[name] = box + rng.uniform(0, 0.14, 4) * [width, height, -width, -height]
        for object_name, predicates in predicates_by_object.items():
            triplet = ["person", predicates[index % 2], object_name]
            rows.append([image_name, *triplet, *boxes["person"], *boxes[object_name]])
    columns = ["image", "subject", "predicate", "object"]
    for role in "subject", "object":
        columns += [f"{role}_{corner}" for corner in ("x1", "y1", "x2", "y2")]
    pd.DataFrame(rows, columns=columns).to_csv(directory / "relations.csv", index=False)


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """Return a directory with the datasets, images, checkpoints and runs that the pages name."""
    directory = tmp_path_factory.mktemp("examples")
    write_relation_table(directory / "my-data")
    for name in "holiday.jpg", "photos/park.jpg", "photos/field.jpg":
        stub_detector.write_stub_image(directory / name)
    shutil.copytree(PARITY_DIRECTORY / "vg", directory / "VG150")
    shutil.copy(PARITY_DIRECTORY / "checkpoints" / "motifs-sum.pth", directory / "model.pth")
    torch.save(build_small_resnet().state_dict(), directory / "resnet.pth")
    with pytest.MonkeyPatch.context() as patch:
        reduce_workload(patch, directory / "resnet.pth")
        for loss in "ce", "csl":
            wb.train("demo", directory / "runs" / loss, loss=loss)
    return directory


@parametrize_pages_with(is_runnable)
def test_commands_and_snippets_run(page, example_directory, tmp_path, monkeypatch, cli):
    if page.stem == "retrieval" and not install.is_pipeline_installed():
        pytest.skip(install.MISSING_PIPELINE_MESSAGE)
    shutil.copytree(example_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    reduce_workload(monkeypatch, tmp_path / "resnet.pth")
    blocks = read_code_blocks(page)
    code = "\n".join(block.text for block in blocks)
    for run_directory in set(re.findall(r"train\b.*(runs/(?:ce|csl))\b", code)):
        shutil.rmtree(run_directory)  # the page trains this run itself
    for block in blocks:
        if block.file:
            Path(block.file).write_text(block.text)

    namespace = {"wb": wb, "__name__": "__main__"}
    for block in filter(is_runnable, blocks):
        if block.language == "python":
            exec(compile(block.text, page.name, "exec"), namespace)
        for program, *arguments in block.parse_commands():
            if program == "export":
                monkeypatch.setenv(*arguments[0].split("="))
                registry._user_components.clear()  # as in a new process
            elif [program, *arguments] != ["source", ".venv/bin/activate"]:
                assert program == "workbench", "Mark the block with <!-- not run: the reason -->."
                cli(*arguments)


@parametrize_pages_with(is_skipped_command)
def test_skipped_commands_parse(page):
    commands = typer.main.get_command(app).commands
    for block in filter(is_skipped_command, read_code_blocks(page)):
        for tokens in block.parse_commands():
            if "workbench" not in tokens:
                continue
            name, *options = tokens[tokens.index("workbench") + 1 :]
            commands[name].make_context(name, options.copy())
            for option, value in pairwise(options):
                if option == "--set":
                    assert value.partition("=")[0] in wb.Settings.model_fields


def count_train_relations(path):
    return wb.load_dataset(path).stats()["splits"]["train"]["relations"]


def read_example_captions(path):
    image = wb.SceneGraphs.single("17", [[0, 0, 5, 5], [3, 3, 9, 9]], [1, 2], [(0, 1, 1)])
    dataset = wb.Dataset("one", EXAMPLE_VOCABULARY, {"test": image})
    return load_captions(dataset, path)["test"]["17"]


# By page. Each reader returns a truthy value if the file has content.
EXAMPLE_READERS = {
    "data": count_train_relations,
    "formats": lambda path: read_predictions(path, EXAMPLE_VOCABULARY).images["17"].pairs.size,
    "predicting": lambda path: read_boxes(path, None)[1],
    "retrieval": read_example_captions,
}


@parametrize_pages_with(is_format_example)
def test_format_examples_are_readable(page, example_directory, tmp_path):
    for index, block in enumerate(filter(is_format_example, read_code_blocks(page))):
        directory = tmp_path / str(index)
        directory.mkdir()
        path = directory / f"example.{block.language}"
        if block.text.startswith('{"data"'):
            shutil.copytree(example_directory / "my-data", directory / "my-data")
            path = directory / "example.recipe.json"
        path.write_text(block.text)
        assert EXAMPLE_READERS[page.stem](path), block.text


@pytest.mark.parametrize("page", [*DOC_PAGES, CONTRIBUTING_PAGE], ids=lambda page: page.stem)
def test_links_and_source_paths_resolve(page):
    prose = read_prose(page)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in read_anchors(target), link
    for path in re.findall(r"`((?:workbench|tests|notebooks)/[\w./-]*)`", prose):
        assert (REPOSITORY_ROOT / path).exists(), path


def test_readme_links_every_page():
    readme, *pages = DOC_PAGES
    prose = read_prose(readme)
    assert [page for page in pages if f"(docs/{page.name})" not in prose] == []


@pytest.mark.parametrize(
    ("page", "expected_names"),
    [
        ("api", wb.__all__),
        ("training", wb.Settings.model_fields.keys() - {"own"}),
        ("detectors", wb.DetectorSettings.model_fields.keys() - wb.Settings.model_fields.keys()),
        ("retrieval", RetrievalSettings.model_fields.keys() - wb.Settings.model_fields.keys()),
    ],
)
def test_page_documents_every_name(page, expected_names):
    prose = read_prose(REPOSITORY_ROOT / "docs" / f"{page}.md")
    assert set(expected_names) - set(re.findall(r"`(\w+)", prose)) == set()


def test_api_reference_has_every_public_name():
    text = "\n".join(map(read_prose, REFERENCE_PAGES))
    assert set(wb.__all__) - set(re.findall(r"^::: workbench\.(\w+)$", text, re.M)) == set()
