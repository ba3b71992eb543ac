"""The interface of a dataset reader, its arguments, and the registry of readers."""

import os
import re
from abc import ABC, abstractmethod
from fnmatch import translate
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from workbench.common.errors import WorkbenchError
from workbench.common.registry import Registry, UserComponent
from workbench.data.constants import RECIPE_SUFFIX
from workbench.data.dataset import Dataset
from workbench.data.images.index import ImageIndex

# The priority of a reader that accepts a file only by its extension. It is tried last, so that
# its error message says what the file lacks.
FALLBACK_PRIORITY = 0
_IgnoreCase = BeforeValidator(lambda value: str(value).lower())


class ReadOptions(BaseModel):
    """The keyword options of `load_dataset`, which docs/data.md describes in full.

    Attributes:
        orientation: Whether boxes refer to an image's "stored" pixels, or to the "upright" image
            after its EXIF rotation. "auto" infers this for each image.
        sizes: Which size the boxes refer to if the annotation and the image file disagree: the
            annotation's ("stated") or the file's ("photos"). "auto" infers this for each image.
        max_classes: Keep only this many of the most frequent object classes.
        max_predicates: Keep only this many of the most frequent predicates.
        test_share: The fraction of the images that becomes the test split, if the files have none.
        encoding: The text encoding of CSV files. The default is UTF-8 with an optional BOM.
        hyperparameters: Those of a registered reader, as in {"mine": {"delimiter": ";"}}.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    orientation: Annotated[Literal["auto", "stored", "upright"], _IgnoreCase] = "auto"
    sizes: Annotated[Literal["auto", "stated", "photos"], _IgnoreCase] = "auto"
    max_classes: PositiveInt | None = None
    max_predicates: PositiveInt | None = None
    test_share: Annotated[float, Field(ge=0, le=1)] | None = None
    encoding: str = "utf-8-sig"
    hyperparameters: dict[str, dict[str, Any]] = {}

    @classmethod
    def create(cls, **options: Any) -> Self:
        """Validate `options`, and raise a WorkbenchError for an unknown name or invalid value."""
        try:
            read_options = cls(**options)
        except ValidationError as error:
            first_error = error.errors()[0]
            raise WorkbenchError(
                f"Cannot read data with {first_error['loc'][0]}={first_error['input']!r}: "
                f"{first_error['msg']}. The options are {', '.join(cls.model_fields)}."
            ) from None
        hyperparameters = {}
        for given_name, values in read_options.hyperparameters.items():
            name = READERS.resolve_name(given_name)
            if normalized := READERS.build_schema(name).normalize_values(values):
                hyperparameters[name] = normalized
        return read_options.model_copy(update={"hyperparameters": hyperparameters})


class DatasetDirectory:
    """A dataset's directory, searched with lower-case glob patterns that match in any case.

    Args:
        path: The directory, or one of its files.

    Attributes:
        path: The directory.
        name: Its base name.
        selected_file: The file that was passed as `path`, or None.
        entries: Its files and subdirectories, sorted by name with `selected_file` first.
    """

    def __init__(self, path: Path) -> None:
        self.selected_file = path if path.is_file() else None
        self.path = path.parent if self.selected_file else path
        self.name = self.path.name
        # Skip hidden files, spreadsheet lock files, recipes, and JPEG images, which may be many.
        names = sorted(
            name
            for name in os.listdir(self.path)
            if not name.startswith((".", "~$"))
            and not name.lower().endswith((".jpg", RECIPE_SUFFIX))
        )
        self.entries = [self.path / name for name in names]
        self.entries.sort(key=lambda entry: entry != self.selected_file)

    def find_entries(self, *patterns: str) -> list[Path]:
        """Return the entries that match any of `patterns`."""
        regex = re.compile("|".join(map(translate, patterns)))
        return [entry for entry in self.entries if regex.match(entry.name.lower())]

    def find_entry(self, *patterns: str) -> Path | None:
        """Return the first entry that matches any of `patterns`, or None."""
        return next(iter(self.find_entries(*patterns)), None)

    def require_entry(self, pattern: str) -> Path:
        """Return the first entry that matches `pattern`, or raise a WorkbenchError."""
        if path := self.find_entry(pattern):
            return path
        raise WorkbenchError(f"{self.path} has no file named {pattern}.")

    def is_file_selected(self, *patterns: str) -> bool:
        """Return whether there is a `selected_file`, and it matches any of `patterns`."""
        return self.selected_file is not None and self.find_entry(*patterns) == self.selected_file


class DatasetReader(ABC):
    """Detects and reads one annotation format.

    Attributes:
        priority: Readers are tried from the highest priority to the lowest, and the first that
            detects its format reads the dataset. Built-in readers use 10 to 100, so the
            default precedes them.
        expected_files: The format's files, for the error message about an unknown format.
        has_open_vocabulary: Whether class and predicate names are free text. If so, `load_dataset`
            truncates a very large vocabulary, and assigns a test split if the files have none.
    """

    priority: ClassVar[int] = 1000
    expected_files: ClassVar[str] = "the files of a registered reader"
    has_open_vocabulary: ClassVar[bool] = False

    def get_priority(self, directory: DatasetDirectory) -> int:
        """Return `priority`. Override this if the priority depends on the directory's files."""
        return self.priority

    @abstractmethod
    def detect_format(self, directory: DatasetDirectory) -> bool:
        """Return whether `directory` has this format, and any selected file is a part of it."""

    @abstractmethod
    def read_dataset(
        self, directory: DatasetDirectory, image_index: ImageIndex, options: ReadOptions
    ) -> Dataset:
        """Read the annotations of every split. This may be called twice for one dataset.

        Args:
            directory: A directory for which `detect_format` returned True.
            image_index: Resolves the annotations' image names to files.
            options: The user's options. A reader applies `orientation` and `sizes` by passing its
                result through `correct_image_sizes`. The caller applies the vocabulary limits and
                `test_share`.

        Returns:
            The dataset. Boxes are x1, y1, x2, y2 in pixels, and labels and predicates start at 1.

        Raises:
            WorkbenchError: A file is invalid. The message names the file, the record and the cause.
        """


READERS = Registry[type[DatasetReader]]("reader", adapt=UserComponent.bind_implementation)


def assign_split_file(paths: dict[str, Path], split: str, path: Path) -> None:
    """Set `paths[split]`, or raise a WorkbenchError if the split already has another file."""
    if paths.setdefault(split, path) != path:
        raise WorkbenchError(
            f"Both {paths[split]} and {path} could be the {split} split. Pass one file as DATA."
        )
