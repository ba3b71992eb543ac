"""`train` and `train_once`: training of a relation model into a run directory."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from workbench.common import distributed
from workbench.common.devices import Device, select_compute_dtype, select_device
from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike, resolve_path, write_json
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.processes import launch_distributed
from workbench.common.settings import Settings
from workbench.common.weights import read_tensors, write_weights
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.load import DataLike, load_dataset
from workbench.data.transforms import LabelFlip
from workbench.decision.decision import Decision
from workbench.engine.callbacks import Validation
from workbench.engine.reproducibility import use_seed
from workbench.engine.trainer import Callback, DivergedError, Trainer
from workbench.evidence.predictor import Predictor
from workbench.metrics.evaluator import Evaluator
from workbench.metrics.frequency_groups import count_training_predicates
from workbench.metrics.scores import Scores
from workbench.metrics.zero_shot import ZeroShot
from workbench.runs.detector_ceiling import report_detector_ceiling
from workbench.runs.evaluation import evaluate_decisions
from workbench.runs.image_selection import requires_image_files, select_training_images
from workbench.runs.run import Run
from workbench.runs.storage.checkpoints import resolve_checkpoint_path
from workbench.runs.storage.directory import (
    RunTarget,
    discard_replacement,
    lock_training_directory,
    record_status,
)
from workbench.runs.storage.metadata import (
    LOG_FILENAME,
    METRICS_FILENAME,
    WEIGHTS_FILENAME,
    DataReference,
    resolve_setting_paths,
)
from workbench.runs.training.config import Config, merge_config
from workbench.runs.training.execution import ExecutionOptions, build_callbacks, fit_in_directory
from workbench.runs.training.initialization import (
    InitialState,
    initialize_from_checkpoint,
    initialize_new_model,
    restore_initial_state,
)
from workbench.runs.training.location import resolve_run_location
from workbench.runs.training.objective import RelationObjective
from workbench.runs.training.transforms import apply_transforms


def train(
    data: DataLike,
    out: PathLike,
    *,
    init: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    processes: int = 1,
    deterministic: bool | None = None,
    device: Device = None,
    loader_workers: int | None = None,
    callbacks: Sequence[Callback | str] = (),
    config: Config = None,
    **settings: Any,
) -> Run:
    """Train a relation model and open it. A second job for the same directory waits for the first.

    Args:
        data: The dataset, or its path.
        out: The run directory.
        init: A run or an SGB .pth file to fine-tune, also on other class and predicate names.
        resume: Continue the run in `out`, if there is one, with its stored settings.
        overwrite: Replace the run in `out` once the new one has finished.
        processes: How many processes on this machine share each step.
        deterministic: Use deterministic kernels only, which bit-exact repetition and resumption
            need. None means true on a CPU and false on CUDA.
        device: "cpu", "cuda" or "cuda:N". None selects CUDA if it is available.
        loader_workers: The number of data loader processes per rank. None chooses it.
        callbacks: Instances or registered names, which are notified of the training events. With
            several processes, each rank has a copy.
        config: A YAML file, a run directory or a `Settings`, whose settings are the defaults.
        **settings: Fields of `Settings`, and hyper-parameters as in `focal={"gamma": 1}`.
    """
    instances, settings = build_callbacks(callbacks, merge_config(config, settings))
    options = ExecutionOptions(processes, deterministic, device, loader_workers, instances)
    dataset = load_dataset(data)
    directory = resolve_path(out)
    setting_overrides = resolve_setting_paths(settings)
    init_path = resolve_checkpoint_path(init) if init else None
    if directory in [
        resolve_path(path) for path in (init_path, setting_overrides.get("detector")) if path
    ]:
        raise WorkbenchError(f"The new run would replace {out}, which it starts from.")
    with lock_training_directory(
        directory,
        "relations",
        dataset,
        setting_overrides,
        resume=resume,
        overwrite=overwrite,
        init=init_path,
    ) as target:
        if not target.is_finished:
            launch_distributed(
                partial(_train_rank, dataset, target, setting_overrides, init_path, options),
                processes,
            )
    return Run(directory, dataset, device=device)


@distributed.propagate_errors()
def _train_rank(
    dataset: Dataset,
    target: RunTarget,
    setting_overrides: dict[str, Any],
    init: Path | None,
    options: ExecutionOptions,
) -> None:
    directory, metadata = target.directory, target.metadata
    if metadata:
        setting_overrides = metadata.settings.to_keywords()
        init = init or metadata.init
    device = select_device(options.device)
    with use_seed(Settings.create(**setting_overrides).seed, options.deterministic, device):
        if metadata and target.has_weights:
            initial_state = restore_initial_state(
                metadata, read_tensors(directory / WEIGHTS_FILENAME), directory, device
            )
        else:
            initial_state = (
                initialize_from_checkpoint(init, dataset, setting_overrides, device)
                if init
                else initialize_new_model(dataset, setting_overrides, device)
            )
            initial_state.metadata.init = str(init) if init else None
        initial_state.metadata.data = DataReference.from_dataset(
            dataset, requires_image_files(initial_state.metadata.settings)
        )
        job = TrainingJob(
            initial_state,
            dataset.remap_labels(initial_state.metadata.vocabulary),
            directory,
            options,
        )
        try:
            with record_status(directory, initial_state.metadata):
                job.execute()
        except DivergedError:
            if (
                target.is_replacement
                and distributed.is_main_process()
                and not (directory / LOG_FILENAME).exists()
            ):
                discard_replacement(directory.parent)  # it has nothing to resume or to evaluate
            raise


def train_once(
    data: DataLike,
    root: PathLike,
    *,
    processes: int = 1,
    deterministic: bool | None = None,
    device: Device = None,
    loader_workers: int | None = None,
    callbacks: Sequence[Callback | str] = (),
    config: Config = None,
    **settings: Any,
) -> Run:
    """Open the run with this data and these settings, and train or resume it first if necessary.

    Args:
        data: The dataset, or its path.
        root: The parent of the run directory, whose name is computed from the inputs.
        processes: See `train`.
        deterministic: See `train`. It does not enter the name, and neither do the next three.
        device: See `train`.
        loader_workers: See `train`.
        callbacks: See `train`. They are not called if the run has finished.
        config: See `train`.
        **settings: See `train`.
    """
    instances, settings = build_callbacks(callbacks, merge_config(config, settings))
    dataset = load_dataset(data)
    directory, training_settings, evaluation_settings = resolve_run_location(
        dataset, resolve_path(root), settings
    )
    run = train(
        dataset,
        directory,
        resume=True,
        processes=processes,
        deterministic=deterministic,
        device=device,
        loader_workers=loader_workers,
        callbacks=instances,
        **training_settings,
    )
    return (
        Run(directory, dataset, device=device, **evaluation_settings)
        if evaluation_settings
        else run
    )


class TrainingJob:
    """The training of one relation model in one process.

    The constructor raises all errors that the input can cause. Only `execute` writes files.

    Args:
        initial_state: The model and its metadata.
        dataset: The data, with the model's label indices.
        directory: The run directory.
        options: The execution options; by default those of `train`.
    """

    def __init__(
        self,
        initial_state: InitialState,
        dataset: Dataset,
        directory: Path,
        options: ExecutionOptions | None = None,
    ) -> None:
        self.options = options or ExecutionOptions()
        self.metadata = initial_state.metadata
        self.model = initial_state.model
        self.directory = directory
        self.settings = settings = initial_state.metadata.settings
        self.dataset_title = dataset.title
        self.frequency_group_counts = count_training_predicates(dataset)
        label_flip = LabelFlip(dataset.vocabulary)
        annotated, self.validation = select_training_images(dataset, self.metadata)
        train = initial_state.transformed_images or apply_transforms(
            annotated, self.metadata, self.model.source.device
        )
        self.warnings = initial_state.check_validation(self.validation, dataset)
        distributed.check_ranks_agree(
            "their settings, or the image files that they find",
            lambda: compute_fingerprint(settings, train.compute_fingerprint()),
        )
        self.predictor = Predictor(
            self.model,
            dataset.vocabulary,
            can_label_boxes=True,
            loader_workers=self.options.loader_workers,
        )
        self.model.source.fill_cache(
            self.predictor.select_input_boxes(SceneGraphs.concat([train, self.validation]))
        )
        self.objective = RelationObjective(self.predictor, train)

        self.statistics = initial_state.build_statistics(train)
        if settings.transforms:  # a transform may have learned from what it removes
            self.statistics |= initial_state.build_statistics(annotated)
        self.model.predicate_counts = self.statistics.counts
        self.model.trained[np.unique(self.statistics.triplets[:, 2]).tolist()] = True
        self.model.update_label_statistics(train)
        self.batches = self.objective.build_batches(train, label_flip)

    def execute(self) -> None:
        """Train the model, and write its best weights and their validation scores.

        Raises:
            DivergedError: If the loss is not finite. Weights validated before that are finalized.
        """
        settings = self.settings
        report_detector_ceiling(self.predictor, self.validation)
        if not distributed.run_on_main_process((self.directory / WEIGHTS_FILENAME).exists):
            # A resumed run must start from exactly these weights.
            distributed.run_on_main_process(self._save_weights)
        has_classifier = settings.features != "paper" and settings.task != "predcls"
        if settings.model == "freq" and not has_classifier:
            self.metadata.reason = "The prior is counted, and needs no training."
            self._finalize_run()
            return
        trainer = self.build_trainer()
        validation = Validation(self._compute_selection_metrics, self._save_weights)
        try:
            self.metadata.reason = fit_in_directory(
                trainer, self.directory, validation, self.options.callbacks
            )
        except DivergedError:
            if trainer.history:
                self._finalize_run()
            raise
        self._finalize_run()

    def finalize_current_weights(self, directory: Path) -> None:
        """Write the weights and validation scores to `directory`, after training by the caller."""
        self.directory = directory
        self._save_weights()
        self._finalize_run()

    def build_trainer(self) -> Trainer:
        """Build the trainer of the model, without callbacks."""
        device = self.model.source.device
        # On a CPU the head is slower in 16 bits: each new number of pairs costs a new kernel.
        precision = self.settings.precision if device.type == "cuda" else "fp32"
        return Trainer(
            self.objective,
            self.batches,
            self.settings,
            step_count=self.batches.step_count,
            steps_per_epoch=self.batches.steps_per_epoch,
            device=device,
            dtype=select_compute_dtype(precision, device),
        )

    def _compute_validation_scores(self, brief: bool = False) -> Scores:
        zero_shot = ZeroShot(self.statistics.triplets)
        evaluator = Evaluator(
            self.metadata.vocabulary,
            self.settings.task,
            zero_shot,
            predicate_counts=self.frequency_group_counts,
            hyperparameters=self.settings.hyperparameters,
            warnings=self.warnings,
            dataset=self.dataset_title,
            split="val",
        )
        jobs = [(Decision(), evaluator)]
        return evaluate_decisions(self.predictor, self.validation, jobs, brief)[0]

    def _compute_selection_metrics(self) -> dict[str, float]:
        scores = self._compute_validation_scores(brief=True)
        return {name: scores[name] for name in (self.settings.select_by, "R@100", "mR@100")}

    def _save_weights(self) -> None:
        write_weights(
            self.directory / WEIGHTS_FILENAME,
            self.model.state_dict() | self.statistics.to_tensors(),
        )

    def _load_best_weights(self) -> None:
        best_weights = read_tensors(self.directory / WEIGHTS_FILENAME)
        self.model.load_state_dict({name: best_weights[name] for name in self.model.state_dict()})

    def _finalize_run(self) -> None:
        distributed.run_on_main_process(self._load_best_weights)
        distributed.broadcast_tensors(self.model.state_dict().values())
        self.objective.recompute_statistics(self.batches)
        distributed.run_on_main_process(self._save_weights)
        scores = self._compute_validation_scores()
        distributed.run_on_main_process(
            lambda: write_json(self.directory / METRICS_FILENAME, scores.to_dict())
        )
