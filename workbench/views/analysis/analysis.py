"""`Analysis`: the explorer's state, from which its four views are built."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from workbench.common.errors import WorkbenchError, resolve_choice
from workbench.common.files import PathLike
from workbench.data.graphs import SceneGraphs
from workbench.data.load import DataLike
from workbench.decision.decision import Decision, check_decisions
from workbench.decision.effects import CONTRASTS
from workbench.evidence.evidence import Evidence
from workbench.evidence.store import DEFAULT_BUDGET_BYTES
from workbench.metrics.base import TOP_K
from workbench.metrics.relation_changes import RelationChanges
from workbench.metrics.score_tables import compute_curve_point
from workbench.runs.edits import Edits, predict_edited_image
from workbench.runs.inference import ImagePaths
from workbench.runs.run import Run
from workbench.runs.user_boxes import BoxesLike
from workbench.views.analysis.causal import CausalView
from workbench.views.analysis.dashboard import Dashboard
from workbench.views.analysis.default_image import select_default_image
from workbench.views.analysis.image_evaluation import ImageEvaluation
from workbench.views.analysis.layout_cache import LayoutCache
from workbench.views.analysis.scene import PairSelection, Scene
from workbench.views.analysis.side import BASELINE, DEBIASED, Side
from workbench.views.analysis.what_if import WhatIf
from workbench.views.analysis.zero_effect import remove_zero_effect_pairs
from workbench.views.drawing.edges import ANNOTATED, Pair, build_edge_table
from workbench.views.drawing.layout import Layout
from workbench.views.graph import Graph
from workbench.views.sources.base import PredictionSource, remove_filters
from workbench.views.sources.loading import SourceLike, open_sources

UNCHANGED: Any = object()  # the default of a parameter for which None is a valid value


class Analysis:
    """A comparison of two sides, "baseline" and "debiased", each a run under a decision.

    The baseline is the first run under `baseline`. The debiased side has the decision that the
    other controls describe, and the first of `other_runs` that supports it, or else the first run.
    `choose` selects other runs and decisions.

    Args:
        run: A run, or stored predictions: a file, `Predictions`, or a dict per image.
        *other_runs: Further runs or stored predictions, on the same data.
        split: The split to analyze.
        effect: The effect's name. The default is "tde" if the run supports it, else "none".
        nrf: The NRF threshold on the background score, or None for no filter.
        top: The number of relations in a scene graph, and the K of R@K; from 1 to 100.
        tau: See `Decision`.
        knee: See `Decision`.
        strength: See `Decision`.
        foreground: See `Decision`.
        image: The id of the image to show. The default is one that the decision improves.
        budget: The limit on each run's stored evidence, in bytes.
        data: The dataset that scores stored predictions, if no run is given.
        photos: Image files or directories to analyze instead of a split.
        boxes: With `photos`, boxes as for `predict`.
        categories: The COCO file that names the category ids of `boxes`.
        baseline: The baseline's decision. The default has no effect, adjustment or filter.
        smoothing: See `Decision`.

    Attributes:
        sides: The source and the decision of "baseline" and of "debiased".
        selection: The pair that the views show. None is one that the decision changes.
    """

    def __init__(
        self,
        run: SourceLike,
        *other_runs: SourceLike,
        split: str = "test",
        effect: str | None = None,
        nrf: float | None = None,
        top: int = 10,
        tau: float = 0,
        knee: float | None = None,
        strength: float | None = None,
        foreground: float = 0,
        image: str | None = None,
        budget: int = DEFAULT_BUDGET_BYTES,
        data: DataLike | None = None,
        photos: ImagePaths | None = None,
        boxes: BoxesLike | None = None,
        categories: PathLike | None = None,
        baseline: Decision | None = None,
        smoothing: float = 0,
    ) -> None:
        self.sources = open_sources(
            [run, *other_runs], split, budget, data, photos, boxes, categories
        )
        self.images = self.sources[0].images
        self.is_annotated = len(self.sources[0].targets) > 0
        self._layout_cache = LayoutCache(self.sources)
        self._evaluate_image = lru_cache(4)(partial(_evaluate_image, self.images))
        self._predict_with_edits = lru_cache(4)(_predict_with_edits)
        decision = Decision(
            effect or "none", nrf, tau=tau, knee=knee, foreground=foreground, smoothing=smoothing
        )
        source = _select_compared_source(self.sources, decision, strength)
        if not effect and "tde" in source.effects:
            decision = replace(decision, effect="tde")
        debiased = Side(source, decision).update_controls(source, **_omit_none(strength=strength))
        self.sides = {BASELINE: _create_baseline(self.sources[0], baseline), DEBIASED: debiased}
        self.top = _check_top(top)
        self.selection: PairSelection | None = None
        if image is not None:
            self.image = self._resolve_id(image)
        elif self.is_annotated:
            self.image = select_default_image(self.sides[BASELINE], debiased, self.top)
        else:
            self.image = self.images.ids[0]

    def __repr__(self) -> str:
        return f"Analysis({self.name}, top {self.top}, image {self.image})"

    def choose(
        self,
        *,
        run: Run | int | None = None,
        effect: str | None = None,
        nrf: float | None = UNCHANGED,
        top: int | None = None,
        tau: float | None = None,
        knee: float | None = UNCHANGED,
        strength: float | None = None,
        foreground: float | None = None,
        smoothing: float | None = None,
        image: str | None = None,
        baseline: Decision | None = None,
        baseline_run: Run | int | None = None,
    ) -> "Analysis":
        """Return a copy with other controls. The copy uses the same caches.

        `run` and `baseline_run` are each one of the runs that this was opened with, or its index.
        The other parameters are those of the constructor. An omitted control keeps its value if
        the run supports it, and is reset otherwise.
        """
        controls = _omit_none(
            effect=effect, tau=tau, strength=strength, foreground=foreground, smoothing=smoothing
        )
        for name, value in ("nrf", nrf), ("knee", knee):
            if value is not UNCHANGED:
                controls[name] = value
        analysis = self.update_side(DEBIASED, run, **controls).update_side(BASELINE, baseline_run)
        if baseline is not None:
            analysis.sides[BASELINE] = _create_baseline(analysis.sides[BASELINE].source, baseline)
        if top is not None:
            analysis.top = _check_top(top)
        if image is not None and (image_id := self._resolve_id(image)) != self.image:
            analysis.image = image_id
            analysis.selection = None
        return analysis

    def update_side(self, side: str, run: Run | int | None = None, **controls: Any) -> "Analysis":
        """Return a copy in which `side` has another run, or other fields of its `Decision`."""
        side = self._resolve_side(side)
        previous = self.sides[side]
        source = previous.source if run is None else self._find_source(run)
        analysis = copy.copy(self)
        analysis.sides = self.sides | {side: previous.update_controls(source, **controls)}
        has_other_boxes = any(
            x.task == "sgdet" or not x.has_model for x in (source, previous.source)
        )
        is_selected_side = self.selection and self.selection.graph == side
        if source is not previous.source and has_other_boxes and is_selected_side:
            analysis.selection = None
        return analysis

    def swap_sides(self) -> "Analysis":
        """Return a copy in which the baseline and the debiased side are exchanged."""
        analysis = copy.copy(self)
        analysis.sides = {BASELINE: self.sides[DEBIASED], DEBIASED: self.sides[BASELINE]}
        if self.selection and self.selection.graph in self.sides:
            other_side = BASELINE if self.selection.graph == DEBIASED else DEBIASED
            analysis.selection = self.selection._replace(graph=other_side)
        return analysis

    def select_pair(self, selection: PairSelection | None) -> "Analysis":
        """Return a copy whose views highlight and explain `selection`."""
        analysis = copy.copy(self)
        analysis.selection = selection
        return analysis

    def _resolve_side(self, side: str) -> str:
        return resolve_choice("side", side, self.sides)

    def _find_source(self, run: Run | int) -> PredictionSource:
        for index, source in enumerate(self.sources):
            if run == index or (source.has_model and run is source.run):
                return source
        raise WorkbenchError(
            f"run={run!r} is not one of the runs that this analysis was opened with. Pass one of "
            f"them, or an index from 0 to {len(self.sources) - 1}."
        )

    def _resolve_id(self, image_id: str) -> str:
        index = self.images.resolve_indices(str(image_id))[0]
        return self.images.ids[index]

    @property
    def source(self) -> PredictionSource:
        """The run or the stored predictions of the debiased side."""
        return self.sides[DEBIASED].source

    @property
    def decision(self) -> Decision:
        """The decision of the debiased side."""
        return self.sides[DEBIASED].decision

    @property
    def name(self) -> str:
        """The name of the debiased side, such as "TDE" or "CSL+NRF (motifs, csl)"."""
        name = self.sides[DEBIASED].method_name
        is_label_needed = self.source is not self.sides[BASELINE].source
        return f"{name} ({self.source.label})" if is_label_needed else name

    @property
    def baseline_name(self) -> str:
        """The name "baseline" for the first run under `Decision()`, or else one like `name`."""
        baseline = self.sides[BASELINE]
        is_default = baseline.source is self.sources[0] and baseline.decision == Decision()
        name = baseline.method_name
        if baseline.source is not self.source:
            name = f"{name} ({baseline.source.label})"
        return "baseline" if is_default or name == self.name else name

    def dashboard(self, side: str = DEBIASED) -> Dashboard:
        """Build the view of the scores over the whole split.

        Args:
            side: "baseline" or "debiased": the side of the threshold curve, the confusion matrix
                and the histogram. The other charts compare both sides.

        Raises:
            WorkbenchError: The images have no annotations.
        """
        if not self.is_annotated:
            raise WorkbenchError("These images have no annotation, so there is nothing to score.")
        side = self._resolve_side(side)
        source, decision = self.sides[side].source, self.sides[side].decision
        scores = {name: x.source.get_scores(x.decision) for name, x in self.sides.items()}
        ranking = self.source.get_ranking(self.decision)
        threshold, point = compute_curve_point(decision.nrf, scores[side])
        curve = source.get_threshold_curve(decision) | {threshold: point}
        changes = RelationChanges(scores[BASELINE], scores[DEBIASED], ranking, self.top)
        methods = dict(zip((self.baseline_name, self.name), self.sides.values(), strict=True))
        zero_effect_notes = [
            f"“{name}”: the effect is zero in image {self.image}. Where it is zero, the scores "
            "reflect only the order of tied predicates."
            for name, method in methods.items()
            if self._evaluate_side(method).zero_effect_note
        ]
        return Dashboard(methods, changes, side, curve, threshold, zero_effect_notes)

    def _evaluate_side(self, side: Side) -> ImageEvaluation:
        # A copy is a different cache key if the decision's rule has been registered again.
        return self._evaluate_image(side.source, self.image, replace(side.decision), self.top)

    def scene(self, truth: bool = False) -> Scene:
        """Build the view of the image's scene graphs. With `truth`, it draws the ground truth."""
        baseline = self.sides[BASELINE].source
        sides = {name: self._evaluate_side(side) for name, side in self.sides.items()}
        titles = [baseline.label, self.name]
        if self.baseline_name != "baseline":
            titles = [f"Baseline: {self.baseline_name}", f"Debiased: {self.name}"]
        elif baseline.has_model:
            titles = [f"Baseline ({baseline.label})", f"Debiased: {self.name}"]
        graphs = self._build_graphs(sides, titles)
        if self.is_annotated:
            targets = self.images[self.image]
            edges = build_edge_table(baseline, targets).assign(status=ANNOTATED)
            classes = baseline.vocabulary.classes
            layout = self._layout_cache.get_layout(targets)
            graphs["truth"] = Graph("Ground truth", targets, classes, edges, layout)
        background = self._layout_cache.get_background(self.image)
        box_count = len(graphs["debiased"].box_names)
        caption = f"{baseline.title}, image {self.image}: {box_count} boxes"
        if not background.has_image:
            caption += ", no image file"
        if self.is_annotated and self.source.task == "sgdet":
            caption += ". The table numbers the true boxes, not these"
        show_ground_truth = truth and self.is_annotated
        return Scene(
            self.image, caption, background, graphs, sides, show_ground_truth, self.selection
        )

    def causal(self, pair: Pair | None = None, side: str = DEBIASED) -> CausalView:
        """Build the view of one pair's causal graph.

        Args:
            pair: The subject's and the object's box index. The default is `selection`.
            side: "baseline" or "debiased".
        """
        side = self._resolve_side(side)
        source, decision = self.sides[side].source, self.sides[side].decision
        predicates = source.run.vocabulary.predicates
        scene = self.scene()
        evidence = source.get_evidence(self.image)
        pair = _resolve_pair(pair, scene, side)
        is_pair = (evidence.pairs == pair).all(1)
        box_names = scene.graph(side).box_names
        pair_names = box_names[pair[0]], box_names[pair[1]]
        return CausalView(evidence, np.flatnonzero(is_pair), decision, pair_names, predicates)

    def what_if(
        self,
        pair: Pair | None = None,
        *,
        labels: Mapping[int, str] | None = None,
        boxes: Mapping[int, Sequence[float]] | None = None,
        remove: Collection[int] = (),
        wipe: Collection[str] = (),
        side: str = DEBIASED,
    ) -> WhatIf:
        """Run the model on the edited image, and build the view of the difference.

        Args:
            pair: The box indices of the pair whose scores are plotted; default as for `causal`.
            labels: New class names, by box index.
            boxes: New x1, y1, x2, y2 in image pixels, by box index.
            remove: The indices of the boxes to remove.
            wipe: The nodes to intervene on: "X" (object features), "Z" (labels) or both.
            side: "baseline" or "debiased".
        """
        side = self._resolve_side(side)
        source, decision = self.sides[side].source, self.sides[side].decision
        scene = self.scene()
        run = source.run
        pair = _resolve_pair(pair, scene, side)
        graph = scene.graph(side)
        box_count = len(graph.box_names)
        edits = Edits.from_arguments(run, box_count, labels or {}, boxes or {}, remove, wipe)
        are_labels_given = (
            source.task != "sgcls" or bool(edits.labels) or not run.predictor.can_label_boxes
        )
        evaluations = {}
        for name, applied_edits in ("before", Edits()), ("after", edits):
            evidence = self._predict_with_edits(source, self.image, applied_edits, are_labels_given)
            predictions, zero_effect_note = remove_zero_effect_pairs(
                remove_filters(decision)(evidence),
                evidence,
                decision,
                applied_edits.intervened_nodes,
            )
            evaluations[name] = replace(
                scene.sides[side], predictions=predictions, zero_effect_note=zero_effect_note
            )
        notes = []
        if are_labels_given and source.task != "predcls":
            notes.append("Before and after, the model takes its own boxes and labels as given.")
        if zero_effect_note:
            notes.append(zero_effect_note)
        elif edits.intervened_nodes and decision.effect in CONTRASTS:
            notes.append(f"The intervention applies to both terms of {decision.effect.upper()}.")
        if edits.intervened_nodes and decision.effect in CONTRASTS:
            notes.append("To see the intervened model's prediction, choose no effect.")
        titles = [
            f"Before: {self.name if side == DEBIASED else self.baseline_name}",
            "After the edits",
        ]
        graphs = self._build_graphs(evaluations, titles, graph.layout)
        return WhatIf(scene.background, graphs, evaluations, edits, pair, tuple(notes))

    def _build_graphs(
        self, sides: dict[str, ImageEvaluation], titles: list[str], layout: Layout | None = None
    ) -> dict[str, Graph]:
        """Build the graphs of two sides, each with its differences from the other marked."""
        graphs = {}
        other_sides = reversed(sides.values())
        for (name, side), other_side, title in zip(sides.items(), other_sides, titles, strict=True):
            objects = side.predictions.objects
            graphs[name] = Graph(
                title,
                objects,
                side.origin.vocabulary.classes,
                side.build_edges(other_side, has_same_boxes=layout is not None),
                layout or self._layout_cache.get_layout(objects),
                has_proposals=len(side.predictions.pairs) > 0,
                empty_message="The effect is zero: no relation." if side.zero_effect_note else "",
            )
        return graphs


def _omit_none(**controls: Any) -> dict[str, Any]:
    return {name: value for name, value in controls.items() if value is not None}


def _check_top(top: int) -> int:
    if top not in range(1, TOP_K + 1):
        raise WorkbenchError(f"top must be an integer from 1 to {TOP_K}; got {top!r}.")
    return int(top)


def _create_baseline(source: PredictionSource, decision: Decision | None) -> Side:
    decision = Decision() if decision is None else decision
    check_decisions([decision])
    if decision.top is not None:
        raise WorkbenchError(
            f"baseline has top={decision.top}. Omit it: the argument top= applies to both sides."
        )
    return Side(source, decision, decision.strength)


def _select_compared_source(
    sources: Sequence[PredictionSource], decision: Decision, strength: float | None
) -> PredictionSource:
    """Select the first source after the baseline that supports the controls, or the baseline."""
    defaults = asdict(Decision()) | {"effect": decision.effect}
    controls = {name for name, value in asdict(decision).items() if value != defaults[name]}
    for source in sources[1:]:
        has_strength = strength in (None, 1) or "tde" in source.effects
        if decision.effect in source.effects and controls <= source.controls and has_strength:
            return source
    return sources[0]


def _evaluate_image(
    images: SceneGraphs, source: PredictionSource, image_id: str, decision: Decision, top: int
) -> ImageEvaluation:
    predictions = source.predict_image(image_id, decision)
    note = ""
    if source.has_model:
        evidence = source.get_evidence(image_id)
        predictions, note = remove_zero_effect_pairs(predictions, evidence, decision)
    targets = images[image_id]
    return ImageEvaluation(source, targets, predictions, decision.nrf, top, source.task, note)


def _predict_with_edits(
    source: PredictionSource, image_id: str, edits: Edits, are_labels_given: bool
) -> Evidence:
    objects = source.predict_image(image_id, Decision()).objects
    return predict_edited_image(source.run, objects, edits, are_labels_given)


def _resolve_pair(pair: Pair | None, scene: Scene, side: str) -> Pair:
    """Validate `pair`, or for None return the scene's selected pair, in the boxes of `side`."""
    box_count = len(scene.graph(side).box_names)
    pair = pair or scene.find_pair(side)
    if pair is None:
        raise WorkbenchError(f"Image {scene.image} has fewer than two boxes, so it has no pair.")
    if len(pair) != 2 or pair[0] == pair[1] or not all(box in range(box_count) for box in pair):
        raise WorkbenchError(
            f"pair must be two different box indices from 0 to {box_count - 1}; got {pair}."
        )
    return pair[0], pair[1]
