"""The settings of the training loop, which relation models, detectors and retrievers share.

Run directories are named by a fingerprint of `repr(settings)`, so the field names, their order and
their defaults must not change.
"""

import difflib
import operator
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from workbench.common.errors import WorkbenchError, resolve_choice


class OptimizationSettings(BaseModel):
    """The optimizer, schedule and duration. The defaults are the `small` preset, for a CPU."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    PAPER_PRESET: ClassVar[dict[str, Any]] = {
        "optimizer": "sgd",
        "epochs": None,
        "steps": 50_000,
        "weight_decay": 1e-4,
        "warmup_steps": 500,
        "validate_every": 2000,
    }

    preset: Literal["small", "paper"] = "small"
    seed: int = Field(0, ge=0, lt=2**63)
    precision: Literal["auto", "fp32"] = "auto"
    epochs: PositiveInt | None = 6
    steps: PositiveInt | None = None  # training ends at whichever limit comes first
    batch_size: PositiveInt = 32
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: PositiveFloat = 3e-3
    weight_decay: NonNegativeFloat = 0.05
    schedule: Literal["cosine", "plateau", "steps"] = "cosine"
    warmup_steps: NonNegativeInt = 30
    clip: PositiveFloat | None = 5.0
    validate_every: PositiveInt | None = None  # in steps; None is once per epoch
    averaging: float = Field(0, ge=0, le=1)  # the fraction of steps in the weight average
    mirror: bool = True  # augment by horizontal flipping
    skip_missing_photos: bool = Field(False, exclude_if=operator.not_)

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """Omit the fields that `run.json` omits, so that a new field renames no stored run."""
        stored = self.model_dump()
        return (item for item in super().__repr_args__() if item[0] in stored)

    @classmethod
    def create(cls, **overrides: Any) -> Self:
        """Create validated settings from the preset's values and `overrides`.

        Args:
            **overrides: Field values. Strings are converted, and choices match in any letter
                case. `steps` without `epochs` removes the limit on epochs.

        Raises:
            WorkbenchError: If a name or value is invalid. The message lists the valid ones.
        """
        for name, value in overrides.items():
            cls._check_field_name(name)
            choices = get_args(cls.model_fields[name].annotation)
            if choices and all(isinstance(choice, str) for choice in choices):
                overrides[name] = resolve_choice(name, value, choices)
        values = cls.get_preset_values(overrides) | overrides
        if overrides.get("steps") and "epochs" not in overrides:
            values["epochs"] = None
        try:
            settings = cls(**values)
        except ValidationError as error:
            first = error.errors()[0]
            raise WorkbenchError(f"Setting {first['loc'][0]!r}: {first['msg']}.") from None
        if not (settings.epochs or settings.steps):
            raise WorkbenchError("epochs and steps are both None: set epochs or steps.")
        return settings

    def to_keywords(self) -> dict[str, Any]:
        """Return the keywords for which `create` gives equal settings."""
        return dict(self)

    @classmethod
    def get_preset_values(cls, overrides: dict[str, Any]) -> dict[str, Any]:
        """Return the values by which the preset in `overrides` differs from the defaults."""
        return cls.PAPER_PRESET if overrides.get("preset") == "paper" else {}

    @classmethod
    def _check_field_name(cls, name: str) -> None:
        if name in cls.model_fields:
            return
        valid_names = [field for field in cls.model_fields if field != "own"]
        matches = difflib.get_close_matches(name, valid_names, n=1)
        suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
        raise WorkbenchError(
            f"Unknown setting {name!r}.{suggestion} The settings are: {', '.join(valid_names)}."
        )
