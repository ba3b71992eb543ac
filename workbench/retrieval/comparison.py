"""Retrieval with each method's graphs and two controls: by captions (Table 3), and by triplets."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

from workbench.common.errors import WorkbenchError, resolve_choice
from workbench.common.parameters import parse_list, parse_mapping, parse_names
from workbench.common.settings import Settings
from workbench.data.readers.captions import CaptionFiles, has_captions, load_captions
from workbench.retrieval.image_graphs import CONTROLS, GraphSource, list_search_decisions
from workbench.retrieval.parser import load_pipeline
from workbench.retrieval.ranking import Ranks
from workbench.retrieval.retriever import Retriever
from workbench.retrieval.settings import RetrievalSettings
from workbench.retrieval.train import train_retrievers
from workbench.retrieval.triplets import (
    GRAPH_SETTINGS,
    TripletScores,
    evaluate_triplet_retrieval,
    select_queries,
)
from workbench.runs.grid.methods import METHODS
from workbench.runs.image_selection import has_image_files
from workbench.runs.run import Run
from workbench.runs.study import Study

DEFAULT_METHODS = (
    *("baseline", "Focal", "Reweight", "Resample", "X2Y", "X2Y-Tr", "TE", "NIE", "TDE"),
    *CONTROLS,
)
BASELINE_AND_TDE = ("baseline", "TDE")
Names = str | Sequence[str] | None
type RunEvaluator[Result] = Callable[[Run, list[GraphSource]], list[list[Result]]]  # per source


class Comparison:
    """Trains and evaluates retrieval models on the graphs of a study's runs.

    Args:
        study: Provides the dataset, the seeds and the relation models.
        captions: COCO-style caption files. By default, those in the dataset's directory.
        settings: Fields of `RetrievalSettings`.

    Attributes:
        has_captions: Whether there are captions, which only `results` needs.
    """

    def __init__(
        self,
        study: Study,
        captions: CaptionFiles = None,
        settings: dict[str, Any] | str | None = None,
    ) -> None:
        self.study = study
        self.captions = parse_list("captions", captions)
        self.settings = parse_mapping("retrieval", settings)
        # Invalid input fails here, and not after the relation models have been trained.
        RetrievalSettings.create(**self.settings)
        self.has_captions = self.captions is not None or has_captions(study.dataset)
        if self.has_captions:
            load_captions(study.dataset, self.captions)
        load_pipeline()

    def resolve_run(self, **settings: Any) -> Run:
        """Train or open the relation model that predicts the graphs.

        Its task is SGDet if the dataset has image files, unless the study sets a task.
        """
        study = self.study
        if "task" in study.settings:
            return study.run(**settings)
        if study.get_training_task("sgdet") == "sgdet":
            return study.run(task="sgdet", **settings)
        run = study.run(**settings)
        # The open-vocabulary detector is a large download, and was trained on natural images.
        if study.dataset.is_generated or not has_image_files(study.dataset):
            return run
        return Run(run.path, study.dataset, task="sgdet", device=run.device)

    def pair(self) -> list[Retriever]:
        """Train or open the retrievers of the baseline and of TDE, to compare their searches."""
        run = self.resolve_run()
        return train_retrievers(run, list_search_decisions(run), self.captions, **self.settings)

    def results(
        self, methods: Names = None, contexts: Names = None, fusions: Names = None
    ) -> list[Ranks]:
        """Train or open a retriever for each method and seed, and evaluate it on each gallery.

        Args:
            methods: The rows of the first context and fusion; by default all of Table 3 and the
                controls. Every other combination gets the baseline and TDE, as in the paper.
            contexts: Values of the setting `model`. By default, the study's.
            fusions: Values of the setting `fusion`. By default, the study's.

        Returns:
            The results, or an empty list if the dataset has no captions.

        Raises:
            WorkbenchError: A name is invalid, or no method applies to the models.
        """
        if not self.has_captions:
            return []

        def evaluate_run(run: Run, sources: list[GraphSource]) -> list[list[Ranks]]:
            retrievers = train_retrievers(run, sources, self.captions, **self.settings)
            return [retriever.evaluate() for retriever in retrievers]

        return self._evaluate_methods(evaluate_run, methods, contexts, fusions)

    def evaluate_triplets(
        self, methods: Names = None, contexts: Names = None, fusions: Names = None
    ) -> list[TripletScores]:
        """Evaluate triplet retrieval for each method and seed. The arguments are as for `results`.

        Returns:
            The results, or an empty list if no pair of classes has several predicates.
        """
        if not select_queries(self.study.dataset.split("test")):
            return []
        settings = RetrievalSettings.create(**self.settings)
        graph_settings = {name: getattr(settings, name) for name in GRAPH_SETTINGS}

        def evaluate_run(run: Run, sources: list[GraphSource]) -> list[list[TripletScores]]:
            results = evaluate_triplet_retrieval(run, sources, **graph_settings)
            return [[result] for result in results]

        return self._evaluate_methods(evaluate_run, methods, contexts, fusions)

    def _evaluate_methods[Result](
        self, evaluate_run: RunEvaluator[Result], methods: Names, contexts: Names, fusions: Names
    ) -> list[Result]:
        method_names = [
            resolve_choice("method", name, [*METHODS, *CONTROLS])
            for name in parse_names("methods", methods) or DEFAULT_METHODS
        ]
        model_options = [{"model": name} for name in parse_names("contexts", contexts)] or [{}]
        fusion_options = [{"fusion": name} for name in parse_names("fusions", fusions)] or [{}]
        variants = [model | fusion for model, fusion in product(model_options, fusion_options)]
        for variant in variants:  # validate all of them before any training
            Settings.create(**self.study.settings | variant)

        jobs = list(product(enumerate(variants), self.study.seeds))
        results = []
        start_time = time.monotonic()
        for job_number, ((variant_index, variant), seed) in enumerate(jobs, start=1):
            names = BASELINE_AND_TDE if variant_index else method_names
            results += self._evaluate_seed(evaluate_run, names, variant | {"seed": seed})
            minutes = (time.monotonic() - start_time) / 60
            job_name = " ".join([*variant.values(), f"seed {seed}"])
            print(f"{job_number} of {len(jobs)} after {minutes:.1f} min: {job_name}", flush=True)
        if not results:
            raise WorkbenchError(
                f"No row is left: methods={method_names} need a trained model with a causal graph."
            )
        return results

    def _evaluate_seed[Result](
        self,
        evaluate_run: RunEvaluator[Result],
        method_names: Sequence[str],
        settings: dict[str, Any],
    ) -> list[Result]:
        """Evaluate each applicable method. Methods of one run share its forward pass."""
        baseline_run = self.resolve_run(**settings)
        is_causal = baseline_run.model.fusion is not None
        is_trained = baseline_run.settings.model != "freq"
        sources_by_training: dict[tuple[Any, ...], dict[str, GraphSource]] = defaultdict(dict)
        for name in method_names:
            training, decision = METHODS.get(name, METHODS["baseline"])
            needs_causal_graph = decision.effect != "none" or training.get("x_only")
            if (is_causal or not needs_causal_graph) and (is_trained or not training):
                source = name if name in CONTROLS else decision
                sources_by_training[tuple(training.items())][name] = source
        results: dict[str, list[Result]] = {}
        for training_items, sources in sources_by_training.items():
            run = self.resolve_run(**settings | dict(training_items))
            results.update(zip(sources, evaluate_run(run, list(sources.values())), strict=True))
        return [result for name in method_names for result in results.get(name, ())]
