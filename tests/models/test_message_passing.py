"""IMP+ and KERN, against reference implementations of their equations."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support.builders import HAT, HORSE, MAN, build_scene, extract_objects
from tests.support.untrained_models import TRAIN, build_untrained_model
from workbench.common import ragged
from workbench.models import kern
from workbench.models.frequency_prior import count_triplets


@torch.no_grad()
def test_imp_runs_three_synchronous_iterations():
    model, objects, pairs = build_untrained_model(model="imp")
    nodes = model.node_cell(model.node_input(model.build_object_inputs(objects)))
    edges = model.edge_cell(
        model.edge_input(model.source.compute_union_features(objects, pairs)).relu()
    )
    for _ in range(3):
        to_nodes, to_edges = model.compute_messages(nodes, edges, pairs)
        nodes, edges = model.node_cell(to_nodes, nodes), model.edge_cell(to_edges, edges)
    torch.testing.assert_close(model.compute_logits(objects, pairs)[1], model.head(edges))


def test_imp_messages_match_reference_loop(tiny_run):
    model = tiny_run(model="imp").model
    pairs = torch.tensor(ragged.enumerate_ordered_pairs(np.array([3, 2])))
    nodes, edges = torch.randn(5, 32), torch.randn(len(pairs), 32)

    def compute_gate(gate_index, node, edge):
        return (model.node_gates(node) + model.edge_gates(edge))[gate_index].sigmoid()

    to_nodes, to_edges = torch.zeros_like(nodes), []
    for (i, j), edge in zip(pairs, edges, strict=True):
        to_edges.append(
            compute_gate(0, nodes[i], edge) * nodes[i] + compute_gate(2, nodes[j], edge) * nodes[j]
        )
        to_nodes[i] += compute_gate(1, nodes[i], edge) * edge
        to_nodes[j] += compute_gate(3, nodes[j], edge) * edge
    expected = to_nodes, torch.stack(to_edges)
    torch.testing.assert_close(model.compute_messages(nodes, edges, pairs), expected)


@torch.no_grad()
def test_kern_object_graph_matches_reference_loop():
    network = kern.ObjectGraph(input_width=5, hidden_width=4, class_count=3)
    graph, cooccurrence = network.graph, network.together.uniform_()
    inputs, image_indices = torch.randn(5, 5), [0, 0, 0, 1, 1]

    def update_state(h, m):
        (wz, wr, wh), (uz, ur) = graph.from_message(m).chunk(3, 1), graph.gates(h).chunk(2, 1)
        z, r = (wz + uz).sigmoid(), (wr + ur).sigmoid()
        return (1 - z) * h + z * (wh + graph.candidate(r * h)).tanh()

    def compute_message(i):
        other_states = sum(
            h for j, h in enumerate(states) if j != i and image_indices[j] == image_indices[i]
        )
        return torch.cat([cooccurrence.T @ other_states, cooccurrence @ other_states], 1)

    states = initial = network.input(inputs)[:, None].repeat(1, 3, 1)
    for _ in range(3):
        states = torch.stack([update_state(h, compute_message(i)) for i, h in enumerate(states)])
    expected = network.classifier(graph.output(torch.cat([states, initial], 2)).relu().flatten(1))
    torch.testing.assert_close(network(inputs, torch.tensor(image_indices)), expected)


def test_kern_pair_graph_receives_prior_of_subject_and_object_labels():
    model, objects, pairs = build_untrained_model(model="kern")
    priors = []
    model.pair_graph.register_forward_pre_hook(lambda _, inputs: priors.append(inputs[3]))
    model.compute_logits(objects, pairs)
    counts = count_triplets(TRAIN, 4, 4).reshape(4, 4, 4)[*objects.labels[pairs.T].numpy()]
    np.testing.assert_allclose(priors[0], counts / counts.sum(1, keepdims=True), rtol=1e-6)


def test_kern_counts_images_that_have_both_classes():
    labels = (MAN, MAN, HORSE), (MAN, HAT, HAT), (HORSE, HORSE, HORSE)
    images = wb.SceneGraphs.concat([build_scene([], id=str(x), labels=x) for x in labels])
    expected = [[0.5, 0.5, 0.5], [0.5, 0.5, 0], [1, 0, 1]]
    np.testing.assert_allclose(kern.compute_cooccurrence(images, 4)[1:, 1:], expected)


@torch.no_grad()
def test_kern_sparse_pair_graph_matches_dense_reference():
    graph = kern.PairGraph(input_width=6, union_width=7, hidden_width=8, predicate_count=5)
    subjects, objects, unions = torch.randn(4, 8), torch.randn(4, 8), torch.randn(4, 7)
    prior = torch.rand(4, 5) * (torch.rand(4, 5) < 0.5)
    predicates = graph.union_input(unions)[:, None].expand(-1, 5, -1)
    states = initial = torch.cat([subjects[:, None], objects[:, None], predicates], 1)
    for _ in range(3):
        to_boxes = (prior[..., None] * states[:, 2:]).sum(1, keepdim=True)
        to_predicates = prior[..., None] * states[:, :2].sum(1, keepdim=True)
        states = graph.graph.update_states(
            states, torch.cat([to_boxes, to_boxes, to_predicates], 1)
        )
    dense = graph.head(graph.graph.compute_outputs(states, initial).flatten(1))
    torch.testing.assert_close(graph(subjects, objects, unions, prior), dense)


def test_kern_object_logits_do_not_depend_on_chunk_size(tiny_run, monkeypatch):
    run = tiny_run(model="kern", task="sgcls")
    model, images = wb.Run(run.path, run.dataset).model.eval().requires_grad_(), run.split()[:6]

    def classify_objects():
        objects = extract_objects(model.source, images, "sgcls")
        logits, _ = model.compute_logits(objects, torch.tensor([[0, 1]]))
        return logits, torch.autograd.grad(logits.square().mean(), model.object_graph.input.weight)

    expected = classify_objects()
    monkeypatch.setattr(
        kern, "MAX_OBJECT_NODE_VALUES", 7 * model.object_graph.classifier.in_features
    )
    torch.testing.assert_close(classify_objects(), expected)


@pytest.mark.parametrize("task", ["predcls", "sgcls"])
@pytest.mark.parametrize("model", ["imp", "kern"])
def test_scores_do_not_depend_on_batch(tiny_run, model, task):
    run = tiny_run(model=model, task=task, epochs=4)
    assert run.history[-1]["loss/predicates"] < run.history[0]["loss/predicates"]
    images = run.split()[:4]
    batched = torch.cat([evidence.factual() for evidence in run.record(images)])
    unbatched = torch.cat([next(run.record(image)).factual() for image in images])
    torch.testing.assert_close(batched, unbatched, atol=1e-4, rtol=1e-4)
    with pytest.raises(wb.WorkbenchError, match="no causal graph"):
        run.evaluate(wb.Decision("tde"))
