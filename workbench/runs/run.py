"""`Run`: a trained relation model, opened for prediction and evaluation."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from workbench.common import distributed
from workbench.common.devices import Device, select_compute_dtype, select_device
from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike, resolve_path
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.ragged import Array
from workbench.common.registry import get_user_component, get_user_components
from workbench.common.settings import DETECTION_SETTINGS, INTERVENTION_SETTINGS, Settings
from workbench.common.weights import write_weights
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.load import DataLike, load_dataset
from workbench.decision.decision import Decision, check_decisions
from workbench.decision.effects import EFFECTS
from workbench.decision.predictions import Predictions
from workbench.evidence.evidence import ALL_BRANCHES, Evidence
from workbench.evidence.predictor import Predictor
from workbench.evidence.store import DEFAULT_BUDGET_BYTES, StoredEvidence, select_within_budget
from workbench.metrics.evaluator import Evaluator
from workbench.metrics.frequency_groups import count_training_predicates
from workbench.metrics.provenance import Provenance
from workbench.metrics.scores import Scores
from workbench.metrics.zero_shot import ZeroShot
from workbench.runs import tuning
from workbench.runs.caveats import (
    CHANGED_CODE,
    MISSING_PHOTOS,
    TRAINED_IMAGES,
    AllowedConditions,
    parse_allowed_conditions,
    require_allowed,
)
from workbench.runs.evaluation import SplitScorer
from workbench.runs.identity import compute_inference_key, describe_settings
from workbench.runs.image_selection import requires_image_files
from workbench.runs.run_data import RunData
from workbench.runs.storage.build import restore_model
from workbench.runs.storage.checkpoints import (
    Checkpoint,
    check_training,
    compute_weights_digest,
    get_writable_directory,
    read_checkpoint,
    read_history,
)
from workbench.runs.storage.directory import lock_run_directory, record_status
from workbench.runs.storage.metadata import (
    EVIDENCE_DIRECTORY,
    WEIGHTS_FILENAME,
    DataReference,
    RunMetadata,
    resolve_setting_paths,
)
from workbench.runs.storage.registered_code import list_inference_code
from workbench.runs.storage.revisions import retain_revisions
from workbench.runs.storage.training_statistics import TrainingStatistics
from workbench.runs.storage.tuned_decisions import TunedDecision, TunedDecisionStore

ADJUSTABLE_SETTINGS = ("task", "precision", *INTERVENTION_SETTINGS, *DETECTION_SETTINGS)
DEFAULT_DECISION = Decision()


class Run:
    """A trained relation model, opened for prediction and evaluation.

    Args:
        checkpoint: A run directory, an SGB .pth file, or "default" for the shipped model.
        data: Replaces the dataset that the run refers to. Its class and predicate names are
            matched to the model's.
        allow: Conditions that give a caveat in `Scores.warnings` instead of an error:
            "trained-images", "missing-photos", "changed-data", "changed-code" and "unfinished".
        device: "cpu", "cuda" or "cuda:N". None selects CUDA if it is available.
        **settings: Any of task, precision, intervention, fill, open_vocabulary, max_boxes and
            score_threshold, and the hyper-parameters of a registered metric or detector. A value
            of None keeps the stored one.

    Attributes:
        path: The run directory or checkpoint file.
        metadata: The content of run.json.
        settings: The stored settings with `**settings` applied.
        vocabulary: The model's class and predicate names.
        model: The `RelationModel`, without gradients.

    Raises:
        WorkbenchError: If the checkpoint holds no relation model, or a setting cannot be changed.
    """

    def __init__(
        self,
        checkpoint: PathLike | Checkpoint,
        data: DataLike | None = None,
        *,
        allow: AllowedConditions = None,
        device: Device = None,
        **settings: Any,
    ) -> None:
        self.device = select_device(device)
        self.allowed_conditions = parse_allowed_conditions(allow)
        given_dataset = None if data is None else load_dataset(data)
        self.path, metadata, weights = read_checkpoint(checkpoint, given_dataset)
        if not isinstance(metadata, RunMetadata):
            raise WorkbenchError(
                f"{self.path} holds a detector and no relation model. Train a relation model on "
                "it with --detector."
            )
        component_names = [*get_user_components("metric"), *get_user_components("detector")]
        _, field_values = Settings.extract_hyperparameters(settings, component_names)
        if fixed_names := [name for name in field_values if name not in ADJUSTABLE_SETTINGS]:
            raise WorkbenchError(
                f"A trained model's {fixed_names[0]!r} cannot be set. The adjustable settings "
                f"are {', '.join(ADJUSTABLE_SETTINGS)}."
            )
        self.metadata = metadata
        self.vocabulary = metadata.vocabulary
        self.setting_overrides = resolve_setting_paths(
            {name: value for name, value in settings.items() if value is not None}
        )
        self.settings = Settings.create(**metadata.settings.to_keywords() | self.setting_overrides)
        if self.settings.skip_missing_photos:
            self.allowed_conditions |= {MISSING_PHOTOS}
        revisions = retain_revisions(metadata.model_revisions, metadata.settings, self.settings)
        self._adjusted_metadata = metadata.model_copy(
            update={"settings": self.settings, "model_revisions": revisions}
        )
        self._training_statistics = TrainingStatistics.pop_from_weights(weights)
        self._data = RunData(
            self.path,
            self._adjusted_metadata,
            self._training_statistics,
            given_dataset,
            self.allowed_conditions,
        )
        self._weights_digest = compute_weights_digest(self.path)
        inference_code = list_inference_code(self.settings)
        self._components = [get_user_component(code.kind, code.name) for code in inference_code]
        self._changed_code = [code for code in inference_code if code.has_changed]
        self._tuned_decisions: list[TunedDecision] = []  # every result of `tune_decisions`
        self._split_caveats: dict[str, list[str]] = {}

        self.model = restore_model(self._adjusted_metadata, weights, self.path, self.device)
        self._predictor = Predictor(self.model, self.vocabulary, metadata.labels_boxes)
        if metadata.imported and given_dataset and "train" in given_dataset.stored:
            self.model.update_label_statistics(self.dataset.stored["train"])
        self.model.predicate_counts = self._data.count_predicates()
        self.model.requires_grad_(False)
        self.model.source.optimize_for_inference()

    def __repr__(self) -> str:
        settings = self.settings
        return (
            f"Run({self.path.name}: {settings.task}, {self.model_name}, {settings.qualified_loss})"
        )

    def on(self, data: DataLike) -> "Run":
        """Open the same model, with the same settings, on other data."""
        return self._reopen_run(data, self.device)

    def open_on_device(self, device: Device) -> "Run":
        """Return this run if `device` is None or its own device, and otherwise reopen it there."""
        if device is None or select_device(device) == self.device:
            return self
        return self._reopen_run(self._data.given_dataset, device)

    def _reopen_run(self, data: DataLike | None, device: Device) -> "Run":
        return Run(
            self.path, data, allow=self.allowed_conditions, device=device, **self.setting_overrides
        )

    @property
    def model_name(self) -> str:
        """The model's name in result tables, such as "motifs", "vctree-gate" or "motifs-none"."""
        name, fusion = self.settings.qualified_model, self.settings.fusion
        return f"{name}-{fusion}" if self.model.has_context and fusion != "sum" else name

    @property
    def effects(self) -> tuple[str, ...]:
        """The names of the effects and registered rules that the model supports."""
        return tuple(name for name in EFFECTS if self.model.fusion or not EFFECTS[name].is_causal)

    @property
    def history(self) -> list[dict[str, float]]:
        """The losses and metrics at each validation during training."""
        return read_history(self.path)

    @cached_property
    def predictor(self) -> Predictor:
        """The model's inference loop. The first access runs `check_model`."""
        self.check_model()
        return self._predictor

    @property
    def dataset(self) -> Dataset:
        """The dataset, with the model's label indices and the run's validation images."""
        return self._data.dataset

    @property
    def has_training_data(self) -> bool:
        """Whether `dataset` has exactly the annotations that the run was trained with."""
        return self._data.is_training_data

    @cached_property
    def zero_shot(self) -> ZeroShot:
        """The triplets unseen in training or, for an SGB checkpoint, outside the test split."""
        statistics = self._training_statistics
        return ZeroShot(statistics.triplets if statistics else self.dataset.collect_seen_triplets())

    @cached_property
    def _frequency_group_counts(self) -> Array | None:
        """The dataset's counts, so that all models on it have the same head, body and tail."""
        counts = count_training_predicates(self.dataset)
        return counts if counts.any() else self.model.predicate_counts

    @cached_property
    def inference_key(self) -> str:
        """The fingerprint of what determines the model's outputs, except data and precision."""
        return compute_inference_key(self.model, self._weights_digest, self._components)

    @cached_property
    def statistics_key(self) -> str:
        """The fingerprint of the data behind the label statistics; empty if they are stored."""
        return "" if self._data.has_stored_counts else self.dataset.compute_fingerprint()

    def split(self, name: str = "test", unrelated: bool = False) -> SceneGraphs:
        """Return the images of a split that the model can process; see `Dataset.split`."""
        return self._data.select_images(name, unrelated)

    def check_model(self) -> list[str]:
        """Return the caveats about the weights and the code, or raise for one not allowed."""
        caveats = check_training(self.path, self.metadata, self.allowed_conditions)
        for code in self._changed_code:
            caveat = (
                f"{self.path.name} was trained with other code for the {code.kind} {code.name!r}."
            )
            hint = "Restore that code, or train a new run."
            caveats.append(require_allowed(CHANGED_CODE, caveat, self.allowed_conditions, hint))
        return caveats

    def check_split(self, name: str = "test") -> list[str]:
        """Return all caveats of scores on a split, or raise for one that is not allowed."""
        name = name.lower()
        if name not in self._split_caveats:
            caveats = self.check_model()
            caveats += self._data.check_images(
                name, unrelated=False, allowed=self.allowed_conditions
            )
            self._split_caveats[name] = caveats
        return list(self._split_caveats[name])

    def check_predictions(self, name: str = "test") -> list[str]:
        """Run `check_split` for predicting all images of a split, allowing training images."""
        allowed = self.allowed_conditions | {TRAINED_IMAGES}
        caveats = self.check_model()
        return caveats + self._data.check_images(name.lower(), unrelated=True, allowed=allowed)

    def record(self, graphs: SceneGraphs, cache: bool = True) -> Iterator[Evidence]:
        """Run the model, and compute every factual and counterfactual branch.

        Args:
            graphs: The images, with boxes and labels if the task takes them as input.
            cache: Whether to store features and detections in the cache directory.

        Returns:
            The `Evidence` of consecutive batches of `graphs`.
        """
        return self.predictor(graphs, ALL_BRANCHES, cache)

    def predict(
        self, graphs: SceneGraphs, decision: Decision = DEFAULT_DECISION
    ) -> Iterator[Predictions]:
        """Predict scene graphs, computing only the branches that `decision` requires.

        Args:
            graphs: The images, with boxes and labels if the task takes them as input.
            decision: Converts the model's logits to ranked predictions.

        Returns:
            The `Predictions` of consecutive batches of `graphs`.
        """
        branch_names = decision.get_required_branches(self.model.fusion)
        return map(decision, self.predictor(graphs, branch_names))

    def create_evaluator(
        self,
        decision: Decision = DEFAULT_DECISION,
        split: str = "test",
        protocol: str = "release",
        zero_shot: ZeroShot | None = None,
        *,
        k: int | Sequence[int] | None = None,
        predicates_per_pair: int | None = None,
        relation_nms: bool = False,
    ) -> Evaluator:
        """Create an empty `Evaluator` with this run's labels, provenance and caveats on `split`."""
        labels: dict[str, Any] = {
            "dataset": self.dataset.title,
            "split": split.lower(),
            "model": self.model_name,
            "method": decision.format_name(self.settings.training_label),
            "seed": self.settings.seed,
        }
        warnings = self.check_split(split)
        if tuned := self.get_tuned_decision(decision):
            warnings += tuned.list_caveats(split.lower())
        provenance = Provenance(
            model_id=self._weights_digest,
            settings=describe_settings(self._adjusted_metadata),
            decision=decision.to_dict()
            | {"rule_code": EFFECTS.compute_fingerprint(decision.effect)},
            is_tuned=tuned is not None,
        )
        return Evaluator(
            self.vocabulary,
            self.settings.task,
            zero_shot or self.zero_shot,
            protocol,
            k=k,
            predicates_per_pair=predicates_per_pair,
            relation_nms=relation_nms,
            hyperparameters=self.settings.hyperparameters,
            predicate_counts=self._frequency_group_counts,
            warnings=warnings,
            provenance=provenance,
            **labels,
        )

    def create_scorer(self, split: str = "test", **options: Any) -> SplitScorer:
        """Bind the model to a split. `options` are passed to `create_evaluator`."""
        create_evaluator = partial(self.create_evaluator, split=split, **options)
        return SplitScorer(self.predictor, self.split(split), create_evaluator)

    def evaluate(
        self, decision: Decision = DEFAULT_DECISION, split: str = "test", **options: Any
    ) -> Scores:
        """Score one decision on a split.

        Args:
            decision: Converts the model's logits to ranked predictions.
            split: "train", "val" or "test".
            **options: `protocol`, `k`, `predicates_per_pair` and `relation_nms`, as for
                `Evaluator`, and `zero_shot` to replace the run's.

        Raises:
            WorkbenchError: If a condition makes the scores misleading and is not allowed.
        """
        return self.compare([decision], split, **options)[0]

    def compare(
        self,
        decisions: Sequence[Decision],
        split: str = "test",
        *,
        brief: bool = False,
        **options: Any,
    ) -> list[Scores]:
        """Score several decisions from one pass of the model over a split.

        Args:
            decisions: The decisions to score.
            split: "train", "val" or "test".
            brief: Save time by omitting the unconstrained recalls, A@K, predicate rank and
                the average precisions.
            **options: See `evaluate`.

        Returns:
            The scores of each decision, in order.
        """
        check_decisions(decisions)
        return self.create_scorer(split, **options).score_decisions(decisions, brief)

    def tune(self, *effects: str) -> Decision:
        """Find the decision with the best F@100 on the validation split.

        The result is stored with the run, and later calls return it even without the data.

        Args:
            *effects: The effects to choose among; by default all that the model supports.
        """
        effect_names = [Decision(effect).effect for effect in effects or self.effects]
        return self.tune_decisions([effect_names])[0]

    def tune_decisions(self, effect_groups: Sequence[Sequence[str]]) -> list[Decision]:
        """Run `tune` for several groups of effects, which share the passes of the model.

        The search is repeated only for other validation images.

        Raises:
            WorkbenchError: If there is neither validation data nor a stored decision.
        """
        keys = [
            compute_fingerprint(self.inference_key, [Decision(effect) for effect in effects])
            for effects in effect_groups
        ]
        stores = [TunedDecisionStore(self.path, key) for key in keys]
        try:
            validation = self.split("val")
        except WorkbenchError as error:
            results = [store.read_default_decision(error) for store in stores]
        else:
            results = self._load_or_search_decisions(validation, effect_groups, stores)
        self._tuned_decisions += results
        return [result.decision for result in results]

    def _load_or_search_decisions(
        self,
        validation: SceneGraphs,
        effect_groups: Sequence[Sequence[str]],
        stores: Sequence[TunedDecisionStore],
    ) -> list[TunedDecision]:
        warnings = self.check_split("val")
        data_fingerprint = compute_fingerprint(
            tuning.SEARCH_SPACE,
            validation.compute_fingerprint(requires_image_files(self.settings)),
            self.statistics_key,
        )
        stored = distributed.run_on_main_process(
            lambda: [store.find_decision(data_fingerprint) for store in stores]
        )
        if all(stored):
            return list(filter(None, stored))
        results = []
        decisions = tuning.search_decisions(self.create_scorer("val"), effect_groups)
        for store, decision in zip(stores, decisions, strict=True):
            tuned = TunedDecision(
                decision,
                self.dataset.title,
                data_fingerprint,
                len(validation),
                self.has_training_data,
                warnings,
            )
            distributed.run_on_main_process(partial(store.write_decision, tuned))
            results.append(tuned)
        return results

    def get_tuned_decision(self, decision: Decision) -> TunedDecision | None:
        """Return the tuning record of `decision`, if that same object was returned by `tune`."""
        return next((tuned for tuned in self._tuned_decisions if tuned.decision is decision), None)

    def evidence(self, split: str = "test", budget: int = DEFAULT_BUDGET_BYTES) -> StoredEvidence:
        """Return the `Evidence` of a split, which is computed once and stored on disk.

        Args:
            split: "train", "val" or "test".
            budget: The size limit, in bytes, of all stored evidence of this run. A split that
                exceeds it is replaced by a seeded sample.
        """
        self.check_split(split)
        graphs = self.split(split)
        settings = self.settings
        box_counts = np.where(settings.task == "sgdet", settings.max_boxes, graphs.box_counts)
        targets = graphs[select_within_budget(box_counts, len(self.vocabulary.predicates), budget)]
        key = compute_fingerprint(
            self.inference_key,
            self.statistics_key,
            select_compute_dtype(settings.precision, self.model.source.device),
            targets.compute_fingerprint(include_images=requires_image_files(settings)),
        )
        directory = get_writable_directory(self.path) / EVIDENCE_DIRECTORY / key
        return StoredEvidence(directory, targets, len(targets) < len(graphs), self.record, budget)

    def save(self, out: PathLike, overwrite: bool = False) -> "Run":
        """Write an imported SGB checkpoint as a run, with its vocabulary and current settings.

        Args:
            out: The new run directory.
            overwrite: Replace the run in `out`, if there is one.

        Returns:
            The new run.

        Raises:
            WorkbenchError: If this run was not imported, or `out` is in use.
        """
        directory = resolve_path(out)
        if not self.metadata.imported or directory == self.path:
            raise WorkbenchError(f"{self.path} is a run already. Copy or move its directory.")
        dataset = self._data.given_dataset
        weights = read_checkpoint(self.path, dataset).weights  # the model's copy may be rounded
        for name, tensor in self.model.state_dict().items():
            if "label_node" in name:
                weights[name] = tensor
        reference = self.metadata.data
        if dataset:
            reference = DataReference.from_dataset(dataset, hash_image_files=False)
        metadata = self._adjusted_metadata.model_copy(update={"data": reference})
        with (
            lock_run_directory(directory, overwrite=overwrite) as target,
            record_status(target.directory, metadata),
        ):
            write_weights(target.directory / WEIGHTS_FILENAME, weights)
        return Run(directory, dataset, device=self.device)
