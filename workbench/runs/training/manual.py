"""`ManualTraining`: a model, its losses and its batches, for a training loop of the user's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.batching.batch import Batch
from workbench.common.devices import Device, select_device
from workbench.common.files import PathLike, resolve_path
from workbench.common.settings import Settings
from workbench.data.load import DataLike, load_dataset
from workbench.engine.reproducibility import use_seed
from workbench.runs.image_selection import requires_image_files
from workbench.runs.run import Run
from workbench.runs.storage.directory import lock_run_directory, record_status
from workbench.runs.storage.metadata import DataReference, resolve_setting_paths
from workbench.runs.training.config import Config, merge_config
from workbench.runs.training.initialization import initialize_new_model
from workbench.runs.training.objective import BatchNorm
from workbench.runs.training.train import TrainingJob


class ManualTraining:
    """What `train` builds before its first step. The caller owns the optimizer and the loop.

    Args:
        data: The dataset, or its path.
        device: "cpu", "cuda" or "cuda:N". None selects CUDA if it is available.
        config: As for `train`.
        **settings: Fields of `Settings`. Those of the optimizer and the schedule have no effect.

    Attributes:
        model: The initialized `RelationModel`, on the device.
        objective: An `nn.Module` that contains `model` and its losses. It maps a batch to named
            scalar loss terms, or to none if the batch has fewer than two pairs.
    """

    def __init__(
        self, data: DataLike, *, device: Device = None, config: Config = None, **settings: Any
    ) -> None:
        self._dataset = load_dataset(data)
        self._device = select_device(device)
        overrides = resolve_setting_paths(merge_config(config, settings))
        with use_seed(Settings.create(**overrides).seed, None, self._device):
            state = initialize_new_model(self._dataset, overrides, self._device)
            metadata = state.metadata
            has_images = requires_image_files(metadata.settings)
            metadata.data = DataReference.from_dataset(self._dataset, has_images)
            # The job writes no file before `save_run` sets its directory.
            self._job = TrainingJob(state, self._dataset.remap_labels(metadata.vocabulary), Path())
        self.model = self._job.model
        self.objective = self._job.objective

    def iterate_batches(self) -> Iterator[Batch]:
        """Yield the device batches of all epochs, and keep `objective` in training mode."""
        for batch in self._job.batches(0):
            self.objective.train()
            yield batch.to(self._device)

    def save_run(self, out: PathLike, overwrite: bool = False) -> Run:
        """Write the current weights as a finished run, and open it. Training can continue.

        As at the end of `train`, this measures the batch norm statistics, the means that effects
        require and the validation scores.

        Args:
            out: The run directory.
            overwrite: Replace the run in `out`.
        """
        job, directory = self._job, resolve_path(out)
        norms = [module for module in self.objective.modules() if isinstance(module, BatchNorm)]
        momenta = [norm.momentum for norm in norms]
        job.metadata.reason = "Trained in a loop of the user's."
        with (
            lock_run_directory(directory, overwrite=overwrite) as target,
            record_status(target.directory, job.metadata),
            use_seed(job.settings.seed, None, self._device),
        ):
            job.finalize_current_weights(target.directory)
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
        return Run(directory, self._dataset, device=self._device)
