"""Registered contexts, losses and rules: training, evaluation and code fingerprints."""

import json
import subprocess
import sys
import threading
from dataclasses import replace

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.builders import generate_dataset, record_effect_logits
from tests.support.settings import TINY_SETTINGS
from workbench.common import registry
from workbench.common.code_fingerprints import compute_code_fingerprint
from workbench.data.synthetic.demo import generate_demo
from workbench.decision.effects import compute_effect_logits
from workbench.runs import tuning
from workbench.runs.grid.jobs import GridCell
from workbench.views import paper_claims, paper_tables

QUICK_SETTINGS = TINY_SETTINGS | {"epochs": 1, "word_vectors": None}
NOTEBOOK_CELL = """
import torch
import workbench as wb

SCALE = 1.0

def scaled(x):
    return SCALE * x

@wb.register_context("pool")
class Pool(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.own, self.all = torch.nn.Linear(inputs, outputs), torch.nn.Linear(inputs, outputs)
        self.tied = self.all

    def forward(self, boxes, present):
        mean = boxes.sum(1, keepdim=True) / present.sum(1)[:, None, None]
        return torch.relu(self.own(boxes) + self.all(scaled(mean)))

@wb.register_loss("Sums", sigmoid=True)
def sums(logits, targets, counts):
    expected = torch.nn.functional.one_hot(targets, len(counts)).float()
    total = torch.nn.functional.binary_cross_entropy_with_logits(logits, expected, reduction="sum")
    return scaled(total / len(logits))

@wb.register_rule("direct")
def direct(evidence):
    return evidence.outcome(True, True) - scaled(evidence.outcome(False, True))

@wb.register_rule("centred", causal=False)
def centred(evidence):
    return evidence.factual() - evidence.factual().mean(0)
"""


@pytest.fixture(autouse=True)
def _clear_registry(monkeypatch):
    monkeypatch.setattr(registry, "_user_components", {})


def run_cell(source=NOTEBOOK_CELL):
    exec(source, namespace := {"__name__": "__main__"})
    return namespace


@pytest.fixture
def study(tmp_path):
    return wb.Study(generate_dataset(), out=tmp_path, settings=QUICK_SETTINGS)


def test_the_tutorial_runs(cli, tmp_path):
    data = wb.save_dataset(generate_demo(train_count=20, test_count=4), tmp_path / "data")
    setting_options = [f"--set={name}={value}" for name, value in QUICK_SETTINGS.items()]
    cli("reproduce", "your-idea", *setting_options, data=data, out=tmp_path)
    rows = pd.read_csv(tmp_path / "results.csv")
    expected = {("prototypes", "margin"), ("motifs", "TDE"), ("motifs", "partial+NRF(0.9)")}
    assert expected | {("counting", "baseline")} <= {*zip(rows.model, rows.method, strict=True)}
    assert "Prototypes + margin &" in (tmp_path / "your-idea" / "comparison.tex").read_text()


@pytest.mark.parametrize(("task", "fusion"), [("predcls", "sum"), ("sgcls", "gate")])
def test_registered_context_supports_interventions(tiny_run, task, fusion):
    run_cell()
    trained = tiny_run(model="pool", task=task, fusion=fusion, epochs=1)
    run, test = wb.Run(trained.path, trained.dataset, intervention="paper"), trained.split()
    [evidence] = run.record(test)
    # With the intervention on all of X, every pair has the same input.
    assert evidence.branch("wiped_context").std(0).max() < 1e-5
    assert evidence.branch("context").std(0).max() > 1e-2
    te, tde, nie = (record_effect_logits(trained, test, effect) for effect in ("te", "tde", "nie"))
    np.testing.assert_allclose(te, tde + nie, atol=1e-4)
    assert min(np.abs(tde).max(), np.abs(nie).max()) > 1e-3
    single = record_effect_logits(trained, test[0], "tde")
    np.testing.assert_allclose(single, tde[: len(single)], atol=1e-4)
    empty = test[1].replace_boxes([0], [], [], [])
    batched = record_effect_logits(trained, wb.SceneGraphs.concat([empty, test[0]]), "tde")
    np.testing.assert_allclose(single, batched, atol=1e-4)


def test_registered_bce_equals_the_builtin_and_opens_without_its_code(study):
    run_cell()
    actual, built_in = study.run(loss="sums"), study.run(loss="bce")
    registry._user_components.clear()
    opened = wb.Run(actual.path, study.dataset)
    [opened_predictions], [builtin_predictions] = (
        run.predict(run.split()) for run in (opened, built_in)
    )
    np.testing.assert_allclose(
        opened_predictions.predicate_scores, builtin_predictions.predicate_scores, atol=1e-4
    )
    assert opened.evaluate().about["method"] == "Sums"
    assert "own" not in json.loads((built_in.path / "run.json").read_text())["settings"]


def test_registered_tde_equals_the_builtin(tiny_run):
    run_cell()
    run = tiny_run(fusion="gate")
    decisions = [wb.Decision(name, 0.9, tau=0.5, foreground=0.5) for name in ("direct", "tde")]
    actual, built_in = run.compare(decisions)
    assert actual.metrics == pytest.approx(built_in.metrics, nan_ok=True)
    assert actual.about["method"] == "direct+LA(0.5)+FG(0.5)+NRF(0.9)"


def test_rule_always_receives_one_complete_image(tiny_run):
    run_cell()
    run, decision = tiny_run(), wb.Decision("centred")
    [evidence] = run.record(run.split())
    first = evidence[0].factual()
    expected = first - first.mean(0)
    torch.testing.assert_close(compute_effect_logits(evidence, "centred")[: len(first)], expected)
    analysis = wb.Analysis(run, effect="centred", image=evidence.objects.ids[0])
    torch.testing.assert_close(analysis.causal((0, 1)).effect, expected[:1], atol=1e-4, rtol=0)
    scores = run.evaluate(replace(decision, foreground=1), "val")
    point = tuning.compute_frontiers(run.create_scorer("val"), [decision])[0, 0]
    assert point.tolist() == pytest.approx([scores["R@100"], scores["mR@100"]])
    assert tiny_run(model="freq").effects == ("none", "centred")


def test_explorer_lists_a_registered_rule_and_applies_its_edits(tiny_run):
    analysis = wb.Analysis(tiny_run())
    cell = run_cell()
    explorer = wb.explore(analysis, live=True)
    assert ("direct: your own rule", "direct") in explorer.controls.effect.options
    explorer.controls.effect.value, explorer.controls.threshold.value = "direct", 0.9
    for tab in range(len(explorer.tabs)):
        explorer.tab_container.selected_index = tab
        assert not explorer.state.error.html
    before = explorer.analysis.dashboard()
    cell["SCALE"] = 0.0  # the rule then returns the factual prediction
    after, baseline = explorer.analysis.dashboard(), analysis.choose(effect="none", nrf=0.9)
    assert after.table()["direct+NRF(0.9)"].tolist() != before.table()["direct+NRF(0.9)"].tolist()
    assert after.debiased["mR@100"] == baseline.dashboard().debiased["mR@100"]


def test_edited_code_is_detected(study, caplog):
    run_cell()
    first = study.run(model="pool")
    stored = first.evidence().directory
    run_cell("# the same\n" + NOTEBOOK_CELL)
    assert study.run(model="pool").path == first.path
    assert not caplog.text
    run_cell(NOTEBOOK_CELL.replace("SCALE = 1.0", "SCALE = 2.0"))
    assert study.run(model="pool").path != first.path
    edited = wb.Run(first.path, study.dataset)
    for method_under_test in (
        edited.evaluate,
        edited.evidence,
        lambda: edited.predict(edited.split()),
    ):
        with pytest.raises(wb.WorkbenchError, match=r"context 'pool'.*--allow changed-code"):
            method_under_test()
    allowed = wb.Run(first.path, study.dataset, allow="changed-code")
    assert allowed.evidence().directory != stored
    assert "other code for the context 'pool'" in allowed.evaluate().warnings[0]
    with pytest.raises(wb.WorkbenchError, match="began with other code"):
        wb.train(study.dataset, first.path, resume=True)
    registry._user_components.clear()
    with pytest.raises(wb.WorkbenchError, match=r"register_context.*WORKBENCH_IMPORT"):
        wb.Run(first.path, study.dataset)


def test_grid_workers_receive_registered_code_and_rerun_only_edited_cells(study):
    run_cell()
    grid = wb.Grid(study, "predcls", "pool", "sum", "baseline,sums,direct")
    results = grid.run(workers=2)
    assert not (study.out / "failures.txt").exists()
    table = paper_tables.tang_tables(results)[0].filled()
    assert [*table.frame.index] == [
        ("pool SUM", method) for method in ("baseline", "Sums", "direct")
    ]
    assert table.frame.shape[1] == 2
    assert not any(note.startswith("(") for note in table.notes)
    expected = study.run(model="pool", loss="sums").evaluate()["mR@100"]
    assert results.scores[GridCell("predcls", "pool", "Sums")][0]["mR@100"] == pytest.approx(
        expected
    )
    tuned = paper_claims.tuned_table(results).filled().frame
    assert [*tuned.loc["pool SUM"].index] == [
        f"{method}, tuned" for method in ("baseline", "Sums", "direct")
    ]
    assert len(tuned) == 3
    assert "0 of 6 evaluations" in grid.plan()
    run_cell(NOTEBOOK_CELL.replace("True) - scaled", "True) + scaled"))
    assert "0 of 2 runs" in grid.plan()
    assert "2 of 6 evaluations" in grid.plan()


def test_unpicklable_code_is_rejected():
    lock = threading.Lock()
    wb.register_rule("locked")(lambda evidence: lock)
    with pytest.raises(wb.WorkbenchError, match="one worker"):
        registry.serialize_user_components()


def test_workbench_import_registers_code_for_commands(cli, tmp_path, monkeypatch):
    data, output_directory = (
        wb.save_dataset(generate_dataset(), tmp_path / "data"),
        tmp_path / "run",
    )
    monkeypatch.setenv("WORKBENCH_IMPORT", str(tmp_path / "idea.py"))
    assert "no such file" in cli("train", data=data, out=output_directory, model="pool", fails=True)
    (tmp_path / "idea.py").write_text(NOTEBOOK_CELL)
    setting_options = [f"--set={name}={value}" for name, value in QUICK_SETTINGS.items()]
    cli("train", *setting_options, data=data, out=output_directory, model="pool", loss="sums")
    assert "Sums+direct" in cli("evaluate", data=data, checkpoint=output_directory, effect="direct")


def test_a_fingerprint_is_the_same_in_another_process_cell_or_file(tmp_path):
    source = "def f(x):\n    return os.getcwd(), x in {'a', 'b', 'c'}, dict(a=1)\n"
    (tmp_path / "f.py").write_text(
        f"import os\n{source}"
        "from workbench.common.code_fingerprints import compute_code_fingerprint\n"
        "print(compute_code_fingerprint(f))"
    )
    subprocess_fingerprint = subprocess.check_output([sys.executable, tmp_path / "f.py"], text=True)
    cell = run_cell("import os")
    exec(source.replace("    return", '    """Words."""\n\n    return'), cell)
    assert compute_code_fingerprint(cell["f"]) == subprocess_fingerprint.strip()


@pytest.mark.parametrize(
    ("source", "original", "edit"),
    [
        ("def f(x): return x @ 1", "+", "-"),
        ("def f(x): return g(@=1)", "dim", "keepdim"),
        ("def f(x, k=@): return k", "1", "1.0"),
        ("def f(x, *, k=@): return k", "1", "2"),
        ("def f(@): return a - b", "a, b", "b, a"),
        ("def f(x): return [K * y for y in x]\nK = @", "1", "2"),
        ("def make(k): return lambda: k\nf = make(@)", "1", "2"),
        ("import torch\nW = torch.zeros(9999)\nW[5000] = @\ndef f(): return W", "1", "2"),
        ("import numpy as np\nW = np.zeros(9999)\nW[5000] = @\ndef f(): return W", "1", "2"),
        ("import torch\nf = torch.nn.CrossEntropyLoss(label_smoothing=@)", "0.1", "0.2"),
        ("import torch\n@@torch.no_grad()\ndef f(): return @", "1", "2"),
        ("import functools\n@@functools.cache\ndef f(): return @", "1", "2"),
        ("import functools\nf = functools.partial(pow, exp=@)", "1", "2"),
        ("import numpy as np\nG = np.@\ndef f(x): return G(x)", "log", "sqrt"),
        ("import re\nf = re.compile('@')", "on", "in"),
        ("import collections\nf = collections.defaultdict(lambda: @)", "1", "2"),
        ("f = {'on': @}.values()", "1", "2"),
        ("class A:\n k = @\nclass f(A): pass", "1", "2"),
        ("class f:\n @@property\n def k(self): return @", "1", "2"),
        ("class f:\n @@staticmethod\n def k(): return @", "1", "2"),
        ("import types\nm = types.ModuleType('mine')\nm.k = @\ndef f(): return m.k, f", "1", "2"),
    ],
)
def test_fingerprint_changes_with_the_code_and_its_references(source, original, edit):
    texts = (
        "@".join(part.replace("@", value) for part in source.split("@@"))
        for value in (original, original, edit)
    )
    first, repeated, edited = (compute_code_fingerprint(run_cell(text)["f"]) for text in texts)
    assert first == repeated != edited


def test_using_a_dataset_keeps_the_code_fingerprint(study):
    before = compute_code_fingerprint(lambda: study)
    study.run(model="freq").evaluate()
    assert compute_code_fingerprint(lambda: study) == before


class UnmaskedContext(nn.Linear):
    def forward(self, boxes, present):
        return super().forward(boxes + boxes.mean(1, keepdim=True))


class NarrowContext(nn.Linear):
    def forward(self, boxes, present):
        return super().forward(boxes)[..., 1:]


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("context", UnmaskedContext, "not `present`"),
        ("context", NarrowContext, r"outputs=32\), and returned .*31"),
        ("context", lambda inputs, outputs: 3, "torch.nn.Module"),
        ("context", lambda inputs, outputs: nn.Linear(inputs, outputs), r"\(boxes, present\)"),
        ("loss", lambda logits, targets: 0, r"must take \(logits, targets, counts\)"),
        ("loss", lambda logits, *_: logits.sum(1), "one number"),
        ("loss", lambda logits, *_: logits.sum().detach(), "no gradient"),
        ("rule", lambda evidence: evidence.factual().numpy(), "returned ndarray"),
        ("rule", lambda evidence: evidence.factual()[:, 1:], "predicates=4"),
        ("rule", lambda evidence: evidence.factual() * torch.nan, "NaN"),
        ("rule", lambda evidence: evidence.branch("contxt"), "context, "),
    ],
)
def test_invalid_component_gives_a_specific_error(study, kind, source, message):
    def register_and_use():
        getattr(wb, f"register_{kind}")("mine")(source)
        if kind == "rule":
            study.run().evaluate(wb.Decision("mine"))
        study.run(**{"model" if kind == "context" else "loss": "mine"})

    with pytest.raises(wb.WorkbenchError, match=message):
        register_and_use()


@pytest.mark.parametrize("name", ["CE", "tde", "motifs", "baseline", "a-b", "../x", "", len])
def test_reserved_or_invalid_name_is_rejected(name):
    with pytest.raises(wb.WorkbenchError, match=r"built in|Name the loss"):
        wb.register_loss(name)


def test_rule_cannot_modify_shared_evidence(tiny_run):
    wb.register_rule("rough")(lambda evidence: evidence.branch("context").zero_())
    run = tiny_run()
    _, after = run.compare([wb.Decision("rough"), wb.Decision()])
    assert after["mR@100"] == run.evaluate()["mR@100"]


def test_evaluation_setting_reuses_the_trained_run(study):
    other = wb.Study(
        study.dataset, out=study.out, settings=QUICK_SETTINGS | {"intervention": "release"}
    )
    assert other.run(max_boxes=5).path == study.run().path
    assert other.run().settings.intervention == "release"
    nie = GridCell("predcls", "motifs", "NIE")
    grids = [wb.Grid(source, "predcls", "motifs", "sum", "baseline") for source in (study, other)]
    for grid in grids:
        [job] = grid.jobs
        job._replace(cells=[nie]).execute()
    standard, release = (grid.jobs[0].read_scores(nie).bins.tolist() for grid in grids)
    assert standard != release == other.scores([wb.Decision("nie")])[0].bins.tolist()
    assert len([*study.out.glob("runs/*")]) == 1


def test_external_tensors_score_as_the_run_that_produced_them(tiny_run, tmp_path):
    run, path = tiny_run(), tmp_path / "theirs.json"
    [evidence] = run.record(run.split())
    images = [
        {
            "id": image.objects.ids[0],
            "boxes": image.objects.boxes,
            "labels": image.objects.labels,
            "pairs": image.pairs,  # not ranked
            "predicate_scores": image.factual().requires_grad_().softmax(1),
        }
        for image in map(evidence.__getitem__, range(len(evidence.objects)))
    ]
    wb.save_predictions(images, path, run.dataset, "predcls")
    imported, actual = wb.evaluate_predictions(path, run.dataset), run.evaluate()
    assert (
        imported["R@20"]
        == actual["R@20"]
        == wb.Analysis(path, data=run.dataset).dashboard().debiased["R@20"]
    )
    assert "seeds" not in wb.compare([actual, imported]).attrs["caption"]
    written = path.read_bytes()
    for invalid_images, message in [
        (images[0], "a dict for each image"),
        ([{"id": 7}], "image 7: it lacks boxes"),
        ([images[0]] * 2, "twice"),
        ([images[0] | {"predicate_scores": evidence[0].factual()}], "not logits"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.save_predictions(invalid_images, path, run.dataset, "predcls")
    assert path.read_bytes() == written


def test_graphml_replaces_control_characters(tiny_run, tmp_path):
    graph = wb.Analysis(tiny_run()).scene().graph()
    graph_with_control_characters = replace(
        graph,
        title="a\x00b",
        classes=tuple(f"{name}\x1b" for name in graph.classes),
        edges=graph.edges.assign(predicate="on\x0b\ud800"),
    )
    read = nx.read_graphml(graph_with_control_characters.save(tmp_path / "graph.graphml"))
    assert {data["predicate"] for *_, data in read.edges(data=True)} == {"on\ufffd\ufffd"}
