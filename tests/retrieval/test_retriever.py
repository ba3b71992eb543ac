"""Trained retrievers: search, storage, the result table and the search command."""

import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from pypdf import PdfReader
from scipy.spatial.distance import cdist

import workbench as wb
from tests.support import stub_detector
from tests.support.builders import (
    build_scene,
)
from tests.support.markers import requires_parser
from tests.support.settings import TINY_SETTINGS
from workbench.common.weights import read_tensors, write_weights
from workbench.data.readers.captions import load_captions
from workbench.data.synthetic.sprites import IMAGE_HEIGHT, IMAGE_WIDTH
from workbench.detection.open_vocabulary import OpenVocabularyDetector
from workbench.metrics.results import LABEL_COLUMNS
from workbench.retrieval import comparison, train
from workbench.retrieval.statistics import group_seeds
from workbench.views import retrieval
from workbench.views.search import search

pytestmark = requires_parser
SMALL_SETTINGS = {"width": 32, "batch_size": 16, "warmup_steps": 0}


def test_search_option_is_rejected_as_a_setting(cli):
    assert "captions" in cli("search", "run", "a horse", set="captions=a.json", fails=True)


@pytest.fixture(scope="module")
def study(small_demo, tmp_path_factory):
    settings = TINY_SETTINGS | {"features": "layout"}
    return wb.Study(small_demo, out=tmp_path_factory.mktemp("study"), settings=settings)


@pytest.fixture(scope="module")
def run(study):
    return study.run()


@pytest.fixture(scope="module")
def retriever(run):
    return wb.train_retriever(run, "ground truth", **SMALL_SETTINGS)


def test_captions_retrieve_their_images(retriever, small_demo):
    (result,) = retriever.evaluate()
    assert result.ranks.mean() < 5  # by chance, 10.5
    best = retriever.search("a cup on a table", top=1).hits[0]
    image, names = small_demo.truth.split("test")[best.id], small_demo.vocabulary
    triplets = [
        (names.classes[subject], names.classes[object_], names.predicates[predicate])
        for subject, object_, predicate in image.triplets
    ]
    assert ("cup", "table", "on") in triplets  # whether or not the annotator wrote it


def test_without_matching_hits_are_sorted_by_cosine_distance(run):
    retriever = wb.train_retriever(run, matching_weight=0, **SMALL_SETTINGS | {"epochs": 1})
    result, encoder = retriever.search("a cup on a table", top=99), retriever.encoder
    query = encoder.encode_graphs(
        retriever.caption_vocabulary.index_graphs({"": result.query}), encoder.text
    )
    distances = cdist(query, encoder.encode_graphs(retriever.gallery, encoder.image), "cosine")[0]
    assert [hit.distance for hit in result.hits] == pytest.approx(sorted(distances), abs=1e-5)
    assert result.hits[0].id == retriever.gallery.ids[distances.argmin()]


def test_predicate_and_direction_decide_among_images_with_the_same_objects(retriever):
    names = retriever.metadata.names
    labels = [names.classes.index("person"), names.classes.index("horse")]
    relations = {
        "a person riding a horse": (0, 1, "riding"),
        "a person leading a horse": (0, 1, "leading"),
        "a horse leading a person": (1, 0, "leading"),
        "a horse in front of a man": (0, 1, "behind"),
    }
    images = [
        wb.SceneGraphs.single(
            sentence, np.zeros((2, 4)), labels, [(subject, object_, names.predicates.index(name))]
        )
        for sentence, (subject, object_, name) in relations.items()
    ]
    other = retriever.over(wb.SceneGraphs.concat(images))
    assert [other.search(sentence).hits[0].id for sentence in relations] == list(relations)


def test_a_synonym_finds_the_same_images(retriever):
    result, expected = (retriever.search(f"a {noun} riding a horse") for noun in ("man", "person"))
    assert not result.unknown_words
    assert [hit[1:4] for hit in result.hits] == [hit[1:4] for hit in expected.hits]


def test_predictions_can_be_searched(run):
    retriever = wb.train_retriever(run, matching_weight=1)
    predictions = wb.Predictions.concat(list(map(wb.Decision(), run.record(run.split("test")))))
    distances, expected = (
        [hit.distance for hit in model.search("a person riding a horse").hits]
        for model in (retriever.over(predictions), retriever)
    )
    assert distances == pytest.approx(expected, abs=1e-2)


def test_a_dataset_without_captions_is_searched_by_matching(small_demo, tmp_path):
    stored = {
        split: replace(graphs, images=np.full(len(graphs), None))
        for split, graphs in small_demo.stored.items()
    }
    dataset = wb.Dataset("mine", small_demo.vocabulary, stored)
    study = wb.Study(dataset, out=tmp_path, settings={"model": "freq", "features": "layout"})
    experiment = comparison.Comparison(study)
    [retriever] = experiment.pair()
    assert retriever.encoder is None
    assert {*retriever.search("a man on a horse").hits[0].objects.values()} == {"person", "horse"}
    with pytest.raises(wb.WorkbenchError, match="needs captions"):
        retriever.evaluate()
    with pytest.raises(wb.WorkbenchError, match="No captions"):
        wb.train_retriever(study.run(), matching_weight=0.5)
    assert "no captions" in retrieval.table(experiment.results())._repr_html_()
    assert "no captions" in retrieval.recall_curves([]).layout.annotations[0].text
    methods = [scores.about["method"] for scores in experiment.evaluate_triplets("TDE, baseline")]
    assert methods == ["baseline"]


def test_empty_and_unknown_queries_get_a_note(retriever):
    for query, note in ("", "names no object"), ("a yak on a glacier", "yak, glacier"):
        result = retriever.search(query)
        assert not result.hits
        assert note in result.note
    partly_known = retriever.search("a yak and a horse", top=99)
    assert (partly_known.unknown_words, len(partly_known.hits)) == (["yak"], len(retriever.gallery))
    assert {*retriever.search("horses").hits[0].objects.values()} == {"horse"}
    with pytest.raises(wb.WorkbenchError, match="limit of 200 words"):
        retriever.search("horse " * 201)


def test_other_graphs_can_be_searched(retriever, small_demo):
    other = retriever.over(small_demo.split("train"))
    assert other.search("a horse").hits[0].id.startswith("train")
    assert retriever.search("a horse").hits[0].id.startswith("test")
    with pytest.raises(wb.WorkbenchError, match="that the model lacks"):
        retriever.over(build_scene([(0, 1, 99)]))


def test_test_split_does_not_affect_training(run, retriever, small_demo, tmp_path):
    captions_by_id = load_captions(small_demo)
    captions_by_id["test"] = {name: ["a yak licking a glacier"] for name in captions_by_id["test"]}
    records = [
        {"image_id": image_id, "caption": texts}
        for part in captions_by_id.values()
        for image_id, texts in part.items()
    ]
    (tmp_path / "c.json").write_text(json.dumps(records))
    stored = small_demo.stored | {"test": small_demo.stored["test"][:9]}
    other = wb.Run(run.path, replace(small_demo, stored=stored))
    retrained = wb.train_retriever(
        other, "ground truth", captions=tmp_path / "c.json", **SMALL_SETTINGS
    )
    assert retrained.path != retriever.path
    assert (retrained.metadata.words, retrained.metadata.history) == (
        retriever.metadata.words,
        retriever.metadata.history,
    )
    torch.testing.assert_close(retrained.encoder.state_dict(), retriever.encoder.state_dict())


def test_duplicates_of_test_images_are_excluded(small_demo, tmp_path):
    graphs = small_demo.split("train")
    test = wb.SceneGraphs.concat([small_demo.stored["test"], graphs[:2]])
    leaking = replace(small_demo, stored=small_demo.stored | {"test": test})
    run = wb.train(leaking, tmp_path, model="freq", features="layout")
    assert [*train.RetrieverTraining(run, None, {}).images["train"].ids] == [*graphs.ids[2:]]
    retriever = wb.train_retriever(run, "ground truth", **SMALL_SETTINGS | {"epochs": 1})
    assert retriever.metadata.about["duplicate_count"] == 2


def test_stored_model_is_reused_and_replaced_only_with_overwrite(run, tmp_path, monkeypatch):
    path, settings = tmp_path / "mine.safetensors", SMALL_SETTINGS | {"epochs": 1}
    wb.train_retriever(run, out=path, **settings)
    before = path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(train, "train_encoder", lambda *_: 1 / 0)
        assert wb.train_retriever(run, out=path, **settings).method == "baseline"
        with pytest.raises(wb.WorkbenchError, match="overwrite=True"):
            wb.train_retriever(run, "tde", out=path, **settings)
        with pytest.raises(ZeroDivisionError):
            wb.train_retriever(run, "tde", out=path, overwrite=True, **settings)
    assert ([*tmp_path.iterdir()], path.read_bytes()) == ([path], before)
    assert wb.train_retriever(run, "tde", out=path, overwrite=True, **settings).method == "TDE"
    with pytest.raises(wb.WorkbenchError, match="not a retrieval model"):
        wb.train_retriever(run, out=run.path / "weights.safetensors", overwrite=True)


def test_model_file_is_self_contained_and_versioned(retriever, tmp_path):
    path = shutil.copy(retriever.path, tmp_path / "moved.safetensors")
    assert wb.Retriever(path).evaluate()[0].metrics == retriever.evaluate()[0].metrics
    tensors = read_tensors(path)
    for text, message in (b'{"format": 99}', "format 99"), (b"[", "damaged"):
        write_weights(path, tensors | {"card": torch.tensor([*text], dtype=torch.uint8)})
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.Retriever(path)


def test_paper_preset_trains(run):
    # On 60 images, SGD at the paper's rate leaves the initial plateau only for most seeds.
    models = [
        wb.train_retriever(run, "ground truth", preset="paper", width=32, seed=seed)
        for seed in range(3)
    ]
    losses = np.mean([[row["loss"] for row in model.metadata.history] for model in models], 0)
    assert losses[-1] < 0.9 * losses[0]


def test_the_table_and_its_rows_in_results_csv(study):
    methods = ["TDE", "baseline", "objects only"]
    results = comparison.Comparison(study, settings=SMALL_SETTINGS).results(", ".join(methods))
    study.save("retrieval", results)
    rows = pd.read_csv(study.out / "results" / "retrieval.csv")
    assert {*LABEL_COLUMNS, "metric", "value", "warnings"} == {*rows}
    assert ({*rows["task"]}, {*rows["metric"]}) == ({"s2gr"}, {"R@20", "R@100", "Med"})
    table = retrieval.table(results)
    frame = table.frame.droplevel("Model")
    assert [*frame.index] == methods
    assert frame.loc["objects only", "Edges"] == "0.0"
    assert frame.loc["TDE", "Med of 20"] == f"{results[0]['Med']:.1f}"
    assert frame.loc["TDE", "Of 1,000 in VG150, paper"] == "17.0 / 53.6 / 91"
    assert "PredCls" in table.notes[0]
    curve = retrieval.recall_curves(results).data[0]
    assert (curve.name, curve.y[-1]) == ("TDE", 100)
    assert curve.y[0] == pytest.approx(100 * np.mean(results[0].ranks == 1))


def test_comparison_shares_the_grid_runs_and_resumes(study, monkeypatch):
    methods = ["baseline", "X2Y-Tr", "TDE"]
    experiment = comparison.Comparison(study, settings=SMALL_SETTINGS | {"epochs": 1})
    budget, train_encoder = iter(range(1)), train.train_encoder
    with monkeypatch.context() as patch:
        patch.setattr(
            train, "train_encoder", lambda *arguments: [train_encoder(*arguments), next(budget)][0]
        )
        with pytest.raises(StopIteration):  # as the second model ends
            experiment.results(methods)
        budget = iter(range(2))
        first, second = (
            [result.metrics for result in experiment.results(methods)] for _ in range(2)
        )
    assert first == second
    grid = wb.Grid(study, "predcls", "motifs", "sum", methods)
    assert {job.directory for job in grid.jobs} == {*(study.out / "runs").iterdir()}


def test_graphs_come_from_sgdet_if_there_are_image_files(small_demo, tmp_path, monkeypatch):
    monkeypatch.setattr(OpenVocabularyDetector, "_detect_batch", stub_detector.detect_objects)
    image_file = wb.PhotoFile(
        str(stub_detector.write_stub_image(tmp_path / "a.png", size=(IMAGE_WIDTH, IMAGE_HEIGHT)))
    )
    captions_by_id = load_captions(small_demo)
    records = [
        {"image_id": image_id, "caption": texts}
        for part in captions_by_id.values()
        for image_id, texts in part.items()
    ]
    (tmp_path / "c.json").write_text(json.dumps(records))
    for source, task, boxes in (image_file, "SGDet", 4), (None, "PredCls", None):
        stored = {
            split: replace(graphs, images=np.full(len(graphs), source))
            for split, graphs in small_demo.stored.items()
        }
        dataset = wb.Dataset("mine", small_demo.vocabulary, stored)
        settings = TINY_SETTINGS | {"features": "layout", "word_vectors": None}
        study = wb.Study(dataset, out=tmp_path, settings=settings)
        experiment = comparison.Comparison(
            study, tmp_path / "c.json", SMALL_SETTINGS | {"epochs": 1}
        )
        assert task in retrieval.table(experiment.results("baseline, TDE")).notes[0]
        assert (
            experiment.pair()[0].gallery.box_counts == (boxes or stored["test"].box_counts)
        ).all()


def test_unknown_context_is_rejected_before_training(small_demo, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="vctree"):
        comparison.Comparison(wb.Study(small_demo, out=tmp_path)).results(None, "motifs,vctre")
    assert not any(tmp_path.iterdir())


def test_search_box_updates_and_escapes_html(retriever):
    markup = "<i>x</i>"
    reopened = wb.Retriever(retriever.path, "demo")
    reopened.metadata.captions = {name: [markup] for name in reopened.gallery.ids}
    box = search([reopened, reopened], live=True)
    assert "names no object" in box.panel.html
    box.text.value = "a cup on a table"
    assert box.panel.html.count('class="wb-hit"') == 10
    assert "✓ cup on table" in box.panel.html
    box.text.value = "horse " * 201
    assert "limit" in box.panel.html
    (page,) = search(reopened, f"a horse near a tree {markup}", live=False).render_static()
    assert markup not in page
    assert page.count("&lt;i&gt;x&lt;/i&gt;") >= 6


def test_search_box_saves_the_results_on_screen(retriever, tmp_path):
    box = search(retriever, live=True, top=2)
    with pytest.raises(wb.WorkbenchError, match="no result to save"):
        box.save(tmp_path / "empty.pdf")
    box.text.value = "a cup on a table"
    text = PdfReader(box.save(tmp_path / "search.pdf")).pages[0].extract_text()
    for hit in retriever.search("a cup on a table", top=2).hits:
        assert hit.id in text
    assert "Query: a cup on a table" in text
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["search.pdf"]
    messages = []
    box.save_buttons.send = lambda *message: messages.append(message)
    box.save_buttons.handle_message({"format": "pdf"})
    [(header, [content])] = messages
    assert header == {"name": "search.pdf"}
    assert PdfReader(io.BytesIO(content)).pages[0].extract_text() == text


def test_the_search_command(cli, run, retriever):
    options = "--data=demo", "--set=steps=2", "--set=width=16"
    output = json.loads(cli("search", run.path, "a man riding a horse", "--json", *options, top=2))
    assert output["query"]["triplets"] == [["man", "ride", "horse"]]
    summary = [
        (result["method"], result["unknown"], len(result["hits"])) for result in output["answers"]
    ]
    assert summary == [("baseline", [], 2), ("TDE", [], 2)]
    text = cli("search", run.path, "a cup", *options)
    assert any(line.split() == ["baseline", "TDE"] for line in text.splitlines())
    assert "* cup on table" in cli("search", retriever.path, "a cup on a table")
    assert "names no object" in cli("search", retriever.path, "")
    assert "no caption file" in cli("search", run.path, "x", *options, captions="no", fails=True)


def test_results_are_grouped_by_run_and_retrieval_settings(study, run):
    settings = SMALL_SETTINGS | {"epochs": 1}

    def evaluate_run(run, **overrides):
        return wb.Retriever(wb.train_retriever(run, **settings | overrides).path).evaluate()

    baseline = evaluate_run(run)
    assert [*group_seeds(baseline + evaluate_run(study.run(seed=1)))] == [""]
    narrower = evaluate_run(run, width=16, seed=1)
    assert " (retrieval.width=16)" in group_seeds(baseline + narrower)
    other_loss = evaluate_run(study.run(loss="focal", seed=1))
    assert " (loss=focal)" in group_seeds(baseline + other_loss)


def test_the_triplet_evaluation_command(cli, study, run):
    paths = run.path, study.run(seed=1).path
    results = json.loads(cli("evaluate-retrieval", *paths, "--json", data="demo"))["results"]
    scores = {(result["method"], result["seed"]): result["retrieval_mAP"] for result in results}
    assert scores["ground truth", 0] == pytest.approx(100)
    assert scores["objects only", 0] == scores["objects only", 1] < 100
    text = cli("evaluate-retrieval", *paths, data="demo")
    assert f"{(scores['TDE', 0] + scores['TDE', 1]) / 2:.1f} ±" in text
    assert "mAP of baseline minus objects only" in text
    assert "no setting 'width'" in cli(
        "evaluate-retrieval", run.path, data="demo", set="width=8", fails=True
    )
