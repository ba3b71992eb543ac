"""Pretrained models at a fixed revision, from the Hugging Face hub or from disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.common.errors import WorkbenchError
from workbench.common.fingerprints import compute_file_digest

PINNED_REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/owlvit-base-patch32": "cbc355fb364588351c5d51c7f74465e8e7ec6f72",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
}


@contextmanager
def convert_loading_errors(name: str) -> Iterator[None]:
    """Convert any exception to a one-line `WorkbenchError` that names the model and the cause."""
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:  # the HTTP client, safetensors and timm share no base class
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise WorkbenchError(f"Cannot load the pretrained model {name!r}: {cause}") from None


@dataclass(frozen=True)
class PretrainedModel:
    """One version of a pretrained model. `resolve_model` creates it.

    Attributes:
        name: A hub repository, or the path of a file or directory.
        revision: The repository's commit hash, or the digest of the local content.
        is_local: Whether `name` is a path.
    """

    name: str
    revision: str
    is_local: bool

    @property
    def cache_key(self) -> str:
        """A key for the content, independent of the location of a local model."""
        return self.revision if self.is_local else f"{self.name}@{self.revision}"

    def load_transformers_class(self, class_name: str) -> Any:
        """Call `transformers.<class_name>.from_pretrained`, without running repository code."""
        import transformers  # seconds to import, and not needed once its results are cached

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        with convert_loading_errors(self.name):
            if self.is_local:
                self._check_local_content()
            return getattr(transformers, class_name).from_pretrained(
                self.name,
                revision=None if self.is_local else self.revision,
                trust_remote_code=False,
            )

    def fetch_file(self, filename: str) -> Path:
        """Return the path of a local model, or download `filename` from the repository."""
        with convert_loading_errors(self.name):
            if self.is_local:
                self._check_local_content()
                return Path(self.name)
            return _download_file(self.name, filename, self.revision)

    def _check_local_content(self) -> None:
        if _compute_local_revision(self.name) != self.revision:
            raise WorkbenchError(
                f"The files of the pretrained model {self.name!r} differ from those that the run "
                "was trained with. Restore them, or train a new run."
            )


def resolve_model(
    name: str, revision: str | None = None, filename: str = "config.json"
) -> PretrainedModel:
    """Fix the version of a pretrained model. Only an unpinned hub model requires the network.

    Args:
        name: A hub repository, optionally followed by "@" and a branch, tag or commit; or a path.
        revision: The revision that a run has stored. None selects the pinned commit of a default
            model, and the current content of any other.
        filename: A file of the repository, which is downloaded to determine the commit.
    """
    if os.path.isabs(name) or os.path.exists(name):
        with convert_loading_errors(name):
            return PretrainedModel(name, revision or _compute_local_revision(name), is_local=True)
    repository, _, reference = name.partition("@")
    if not (revision := revision or PINNED_REVISIONS.get(name)):
        with convert_loading_errors(
            name
        ):  # the hub's cache stores a file in a directory named for its commit
            revision = _download_file(repository, filename, reference or None).parent.name
    return PretrainedModel(repository, revision, is_local=False)


def _download_file(repository: str, filename: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, filename, revision=revision))


def _compute_local_revision(path: str) -> str:
    os.stat(path)  # `compute_file_digest` accepts a missing path
    return compute_file_digest(path)
