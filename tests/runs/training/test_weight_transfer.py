"""Fine-tuning on data with other class and predicate names."""

import json

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support.builders import build_batch, generate_dataset
from tests.support.paths import CASES_DIRECTORY
from tests.support.runs import assert_same_weights, interrupt_at_step
from tests.support.settings import TINY_SETTINGS
from workbench.common import registry
from workbench.models import frequency_prior
from workbench.runs.training.initialization import initialize_from_checkpoint

CASE_DIRECTORY = CASES_DIRECTORY / "new-names-fine-tune"
SETTINGS = TINY_SETTINGS | {"word_vectors": None, "epochs": 1}


def measure_accuracy(run, predicate_names):
    """Return the percentage of test relations with these predicates that are the best of them."""
    test = run.split()
    predictions = wb.Predictions.concat([*run.predict(test)])
    rows = {tuple(pair): row for row, pair in enumerate(predictions.pairs.tolist())}
    columns = np.array([run.vocabulary.predicates.index(name) for name in predicate_names])
    relations = test.relations[np.isin(test.relations[:, 2], columns)]
    scores = predictions.predicate_scores[[rows[tuple(row[:2])] for row in relations.tolist()]]
    return 100 * np.mean(columns[scores[:, columns].argmax(1)] == relations[:, 2])


def test_new_names_are_learned_and_shared_names_are_kept(cli, tmp_path):
    expected = json.loads((CASE_DIRECTORY / "expected.json").read_text())
    base, target = tmp_path / "base", CASE_DIRECTORY / "target"
    cli("train", data=CASE_DIRECTORY / "source", out=base, set="word_vectors=none")
    for name, learning_rate in ("predicates", 0.004), ("shared_predicates", 1e-9):
        out = tmp_path / name
        cli("train", data=target, init=base, out=out, set=f"learning_rate={learning_rate}")
        run = wb.Run(out)
        assert sorted(run.vocabulary.classes[1:]) == expected["classes"]
        assert sorted(run.vocabulary.predicates[1:]) == expected["predicates"]
        assert measure_accuracy(run, expected[name]) >= expected["minimum_accuracy"]


def extend_vocabulary(dataset):
    """Return the same data with its names reversed, and after one new name of each kind."""
    classes, predicates = dataset.vocabulary.classes, dataset.vocabulary.predicates
    return dataset.remap_labels(
        wb.Vocabulary.from_names(["new", *classes[:0:-1]], ["new", *predicates[:0:-1]])
    )


@pytest.mark.parametrize(
    ("settings", "is_sparse"),
    [
        ({"model": "motifs"}, True),
        ({"model": "vctree", "fusion": "gate"}, False),
        ({"model": "transformer", "fusion": "none"}, False),
        ({"model": "penet"}, False),
        ({"model": "imp"}, False),
    ],
)
def test_shared_names_keep_their_logits(tmp_path, monkeypatch, settings, is_sparse):
    if is_sparse:
        monkeypatch.setattr(frequency_prior, "MAX_DENSE_ENTRIES", 0)
    dataset = generate_dataset()
    base = wb.train(dataset, tmp_path / "base", **SETTINGS | settings)
    extended = extend_vocabulary(dataset)
    model = initialize_from_checkpoint(base.path, extended, {}).model.eval()
    _, predicate_map = dataset.vocabulary.compute_index_maps(extended.vocabulary, "")
    expected, actual = (
        module(build_batch(module.source, data.split("test"))).branch_logits
        for module, data in ((base.model.eval(), dataset), (model, extended))
    )
    for name, logits in expected.items():
        torch.testing.assert_close(actual[name][:, predicate_map], logits, atol=1e-5, rtol=1e-5)


def test_axes_with_an_offset_or_blocks_are_matched_by_name(tmp_path, small_demo, tiny_run):
    extended = extend_vocabulary(small_demo)
    class_map, predicate_map = small_demo.vocabulary.compute_index_maps(extended.vocabulary, "")
    base = tiny_run(task="sgcls")
    state = initialize_from_checkpoint(base.path, extended, {})
    old, new = (model.context.decoder.embedding.weight for model in (base.model, state.model))
    assert torch.equal(new[np.append(0, class_map + 1)], old)  # after the start symbol
    seen = np.column_stack(
        [
            class_map[base.split("train").triplets[:, :2]],
            predicate_map[base.split("train").triplets[:, 2]],
        ]
    )
    assert {*map(tuple, seen)} <= {*map(tuple, state.statistics.triplets)}

    dataset = generate_dataset()
    extended = extend_vocabulary(dataset)
    _, predicate_map = dataset.vocabulary.compute_index_maps(extended.vocabulary, "")
    base = wb.train(dataset, tmp_path, model="kern", **SETTINGS)
    model = initialize_from_checkpoint(base.path, extended, {}).model
    old, new = (kern.head.weight.unflatten(1, (-1, 32)) for kern in (base.model, model))
    assert torch.equal(new[predicate_map][:, np.append([0, 1], predicate_map + 2)], old)


def test_a_registered_head_resumes_and_reports_unknown_layouts(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(registry, "_user_components", {})

    @wb.register_head("concatenating")
    class ConcatenatingHead(wb.RelationHead):
        def __init__(self, settings, feature_width, class_count, predicate_count):
            super().__init__(settings, feature_width, class_count, predicate_count)
            self.hidden = torch.nn.Linear(class_count + feature_width, 8)
            self.classifier = torch.nn.Linear(8, predicate_count)

        def forward(self, objects, pair_indices, union_features):
            labels = self.compute_label_probabilities(objects)[pair_indices[:, 0]]
            hidden = self.hidden(torch.cat([labels, union_features], 1))
            return wb.HeadOutput(self.classifier(hidden))

    base = wb.train(generate_dataset(), tmp_path / "base", model="concatenating", **SETTINGS)
    extended = extend_vocabulary(generate_dataset())
    wb.train(extended, tmp_path / "whole", init=base.path, epochs=2)
    assert "initialized anew: head.hidden.weight." in caplog.text
    interrupt_at_step(pytest.MonkeyPatch(), 5)
    with pytest.raises(KeyboardInterrupt):
        wb.train(extended, tmp_path / "resumed", init=base.path, epochs=2)
    wb.train(extended, tmp_path / "resumed", resume=True)
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed")
