"""Scoring of several decisions from one pass of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from workbench.common import distributed
from workbench.common.fingerprints import compute_fingerprint
from workbench.data.graphs import SceneGraphs
from workbench.decision.decision import Decision
from workbench.evidence.evidence import Evidence
from workbench.evidence.predictor import Predictor
from workbench.metrics.evaluator import Evaluator, EvaluatorState
from workbench.metrics.scores import Scores

EvidenceFilter = Callable[[SceneGraphs, Evidence, Evaluator], Evidence]


@dataclass(frozen=True)
class SplitScorer:
    """Scores decisions of one model on one split.

    Attributes:
        predictor: Runs the model.
        targets: The annotated images.
        create_evaluator: Returns an empty evaluator for a decision.
    """

    predictor: Predictor
    targets: SceneGraphs
    create_evaluator: Callable[[Decision], Evaluator]

    def score_decisions(
        self,
        decisions: Sequence[Decision],
        brief: bool = False,
        filter_evidence: EvidenceFilter | None = None,
    ) -> list[Scores]:
        """Return the scores of each decision; see `evaluate_decisions`."""
        jobs = [(decision, self.create_evaluator(decision)) for decision in decisions]
        return evaluate_decisions(self.predictor, self.targets, jobs, brief, filter_evidence)


def evaluate_decisions(
    predictor: Predictor,
    targets: SceneGraphs,
    jobs: Sequence[tuple[Decision, Evaluator]],
    brief: bool = False,
    filter_evidence: EvidenceFilter | None = None,
) -> list[Scores]:
    """Score decisions batch by batch, computing only the branches that they require.

    In a process group the ranks divide the batches, and each rank returns exactly the scores that
    a single process would.

    Args:
        predictor: Runs the model.
        targets: The annotated images.
        jobs: Each decision with the evaluator that accumulates its results.
        brief: Compute only the metrics of `Evaluator.update_constrained`.
        filter_evidence: Drops pairs from each batch before any decision is applied.

    Returns:
        The scores of each job, in order.
    """
    branch_names: set[str] = set()
    for decision, _ in jobs:
        branch_names.update(decision.get_required_branches(predictor.model.fusion))

    def evaluate_batch(image_slice: slice, evidence: Evidence) -> list[EvaluatorState]:
        batch_targets = targets[image_slice]
        batch_evaluators = [evaluator.create_empty_copy() for _, evaluator in jobs]
        if filter_evidence:
            evidence = filter_evidence(batch_targets, evidence, batch_evaluators[0])
        for (decision, _), evaluator in zip(jobs, batch_evaluators, strict=True):
            update = evaluator.update_constrained if brief else evaluator.update
            update(batch_targets, decision(evidence))
        return [evaluator.state for evaluator in batch_evaluators]

    with distributed.propagate_errors():
        methods = [(decision.format_name(), evaluator.options) for decision, evaluator in jobs]
        check_ranks_agree_on_evaluation(
            predictor.model, targets, predictor.settings, methods, brief
        )
        for states in predictor.map_evidence(targets, branch_names, evaluate_batch):
            for (_, evaluator), state in zip(jobs, states, strict=True):
                evaluator.state.merge_state(state)
    return [evaluator.compute() for _, evaluator in jobs]


def check_ranks_agree_on_evaluation(
    model: nn.Module, targets: SceneGraphs, *options: object
) -> None:
    """Raise a WorkbenchError unless all ranks have the same weights, targets and options."""

    def fingerprint_inputs() -> str:
        weight_samples = [parameter.flatten()[:8].tolist() for parameter in model.parameters()]
        return compute_fingerprint(weight_samples, targets.compute_fingerprint(), *options)

    distributed.check_ranks_agree(
        "the model, images or decisions that they score", fingerprint_inputs
    )
