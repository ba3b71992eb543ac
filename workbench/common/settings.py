"""The settings that determine the result of a training run.

Run directories are named by a fingerprint of `repr(settings)`, so the class names, the field names,
their order and their defaults must not change.
"""

import operator
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)
from pydantic_core import to_jsonable_python

from workbench.common import registry
from workbench.common.code_fingerprints import PortableFingerprint
from workbench.common.component_names import (
    BUILTIN_NAMES,
    COMPONENT_KINDS,
    DISPLAY_NAMES,
    PLAIN_HEAD,
    USER_PREFIX,
    ComponentKind,
    format_user_method,
    qualify_user_name,
)
from workbench.common.config_files import format_config
from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike
from workbench.common.hyperparameters import HyperparameterSchema
from workbench.common.optimization_settings import OptimizationSettings
from workbench.common.outputs import write_output_text
from workbench.common.parameters import parse_names
from workbench.common.setting_overrides import OverridesMixin, merge_selected_sections

Task = Literal["predcls", "sgcls", "sgdet"]
TASKS: tuple[str, ...] = get_args(Task)
DEFAULT_OPEN_VOCABULARY_DETECTOR = "google/owlvit-base-patch32"
MAX_DETECTIONS = 80
SCORE_THRESHOLD = 0.01
INTERVENTION_SETTINGS = ("intervention", "fill")  # read only by effects
DETECTION_SETTINGS = ("open_vocabulary", "max_boxes", "score_threshold")  # read only by SGDet
MODULE_KINDS = ("context", "head", "features")  # of the user components that are part of a model


# The values of the papers, and of every run with format version 1.
UNREGULARIZED_SETTINGS = {
    "averaging": 0,
    "max_pairs": 1024,
    "shortcut": False,
    "label_dropout": 0,
    "context_dropout": 0,
}


class OwnCode(BaseModel):
    """What a run stores about a registered component: no code, only hashes."""

    model_config = ConfigDict(frozen=True)
    kind: ComponentKind
    name: str
    fingerprint: str
    sigmoid: bool
    # None in runs of version 0.2.0, whose `fingerprint` only their own Python version reproduces.
    portable: PortableFingerprint | None = Field(default=None, repr=False, exclude_if=operator.not_)

    @classmethod
    def from_registry(cls, kind: ComponentKind, name: str) -> Self:
        """Describe the component that is currently registered under `name`."""
        component = registry.get_user_component(kind, name)
        if kind == "metric":  # only its hyper-parameters are stored: its code affects no weights
            return cls(kind=kind, name=name, fingerprint="", sigmoid=False)
        return cls(
            kind=kind,
            name=name,
            fingerprint=component.fingerprint,
            sigmoid=component.sigmoid,
            portable=component.portable_fingerprint,
        )

    @property
    def has_changed(self) -> bool:
        """Whether the registered code is known to differ from the code that the run used."""
        if not self.fingerprint:
            return False
        component = registry.get_user_component(self.kind, self.name)
        if self.portable is None:
            return component.sigmoid != self.sigmoid
        return not self.portable.matches(component.portable_fingerprint)


class Settings(OptimizationSettings, OverridesMixin):
    """The settings of a relation model and its training. See docs/training.md for each."""

    PAPER_PRESET: ClassVar[dict[str, Any]] = OptimizationSettings.PAPER_PRESET | {
        **UNREGULARIZED_SETTINGS,
        "features": "paper",
        "schedule": "plateau",
        "select_by": "R@100",
        "embedding_width": 200,
        "hidden_width": 512,
        "pair_width": 4096,
        "position_width": 128,
        "relabel_predcls": True,
        "refine_logits": False,
    }

    # For the best F@100 under a tuned decision. Selected by cross-validation: see docs/results.md.
    BALANCED_PRESET: ClassVar[dict[str, Any]] = {
        "model": "pair_mlp",
        "epochs": 14,
        "learning_rate": 0.005,
        "weight_decay": 1.0,
        "max_pairs": 16,
        "multi_label": True,
        "label_dropout": 0.1,
        "pair_width": 512,
    }

    preset: Literal["small", "paper", "balanced"] = "small"  # type: ignore[assignment]
    epochs: PositiveInt | None = 10
    batch_size: PositiveInt = 64
    learning_rate: PositiveFloat = 0.016
    weight_decay: NonNegativeFloat = 0.3
    warmup_steps: NonNegativeInt = 15
    averaging: float = Field(0.25, ge=0, le=1)

    task: Task = "predcls"
    model: str = "motifs"
    fusion: Literal["sum", "gate", "none"] = "sum"
    loss: str = "ce"
    resample: bool = False  # draw images with rare predicates more often
    max_pairs: PositiveInt = 32  # sampled from each training image
    x_only: bool = False  # X2Y-Tr: train and predict without V and F
    select_by: Literal["R@100", "mR@100", "F@100"] = "F@100"  # R@100 favors early weights
    auxiliary_weight: NonNegativeFloat = 1.0
    intervention: Literal["standard", "release", "paper"] = "standard"
    fill: Literal["mean", "zero"] = "mean"
    relabel_predcls: bool = False  # SGB's VTransE predicts labels even in PredCls
    refine_logits: bool = True  # predict a residual on the detector's logits

    features: str = "layout"
    backbone: str = "facebook/dinov2-small"
    word_vectors: str | None = "sentence-transformers/all-MiniLM-L6-v2"
    detector: str | None = None
    open_vocabulary: str | None = None
    max_boxes: int = Field(MAX_DETECTIONS, ge=2)
    score_threshold: float = Field(SCORE_THRESHOLD, ge=0, lt=1)

    feature_width: PositiveInt = 64  # under `paper` features, the detector decides
    embedding_width: PositiveInt = 64
    hidden_width: int = Field(64, gt=0, multiple_of=2)
    pair_width: PositiveInt = 256
    position_width: PositiveInt = 32
    dropout: float = Field(0.2, ge=0, lt=1)  # on frozen features
    label_dropout: float = Field(0.2, ge=0, lt=1)
    context_dropout: float = Field(0.5, ge=0, lt=1)
    shortcut: bool = True  # from a box's own label and features to its edge state
    input_side: int = Field(128, ge=32)  # of the square input image, in pixels
    stacks: PositiveInt = 1  # the number of stacked hourglasses

    own: tuple[OwnCode, ...] = Field((), exclude_if=operator.not_)  # set by `create`

    # These are omitted from run.json at their defaults, which therefore must never change.
    pair_sampler: str | None = Field(None, exclude_if=operator.not_)
    image_sampler: str | None = Field(None, exclude_if=operator.not_)
    transforms: tuple[str, ...] = Field((), exclude_if=operator.not_)
    auxiliary_losses: tuple[str, ...] = Field((), exclude_if=operator.not_)
    multi_label: bool = Field(False, exclude_if=operator.not_)  # sample all predicates of a pair
    # The logit adjustment of the visual branch's auxiliary loss. None, as in runs that were stored
    # without this setting, trains as 0 does.
    auxiliary_tau: NonNegativeFloat | None = Field(None, exclude_if=lambda value: value is None)
    # By component and parameter name: the JSON values that differ from the component's defaults.
    hyperparameters: dict[str, dict[str, Any]] = Field({}, exclude_if=operator.not_)

    def __hash__(self) -> int:
        return hash(repr(self))

    @field_validator("transforms", "auxiliary_losses", mode="before")
    @classmethod
    def _split_names(cls, value: object) -> list[str]:
        return parse_names("names", value)

    @classmethod
    def create(cls, **overrides: Any) -> Self:
        """Create validated settings from the preset's values and `overrides`.

        Args:
            **overrides: Field values. Strings are converted, and choices match in any letter
                case. `steps` without `epochs` removes the limit on epochs. A component that is
                not built in must be registered, unless it is in the `own` of a stored run. It
                shadows a built-in one of its name, which "builtin.NAME" still selects. A
                hyper-parameter of a selected component is given as `focal={"gamma": 1}` or
                `**{"focal.gamma": 1}`. Both are added to `hyperparameters={"focal": {...}}`, which
                may also hold the values of components that are not selected.

        Raises:
            WorkbenchError: If a name or value is invalid. The message lists the valid ones.
        """
        field_values, component_values = cls.split_overrides(overrides)
        requested = super().create(**field_values)
        settings = requested._resolve_components([*requested.hyperparameters, *component_values])
        sections = merge_selected_sections(
            settings.hyperparameters,
            component_values,
            settings.list_components(),
            [code.name for code in requested.own],
        )
        for name, values in sections.items():
            if schema := settings.build_schema(name):
                sections[name] = schema.normalize_values(values)
        hyperparameters = {name: values for name, values in sorted(sections.items()) if values}
        own = [code for code in settings.own if code.fingerprint or code.name in hyperparameters]
        return settings.model_copy(update={"hyperparameters": hyperparameters, "own": tuple(own)})

    def to_keywords(self) -> dict[str, Any]:
        """Return the keywords for which `create` gives equal settings, whatever is registered."""
        keywords = super().to_keywords()
        for field in COMPONENT_KINDS:
            names = [self.qualify_name(field, name) for name in self._get_names(field)]
            names = [registry.bypass_user_component(field, name) for name in names]
            keywords |= self._assign_names(field, tuple(names))
        return keywords

    def to_dict(self) -> dict[str, Any]:
        """Return every setting as a JSON value, so that `create(**values)` gives equal settings.

        The defaults of hyper-parameters are included, where their component is available.
        """
        values = {name: value for name, value in self.to_keywords().items() if name != "own"}
        hyperparameters = {}
        for name in self.list_components():
            schema = self.build_schema(name)
            defaults = schema.get_defaults() if schema else {}
            if section := defaults | self.hyperparameters.get(name, {}):
                hyperparameters[name] = section
        return to_jsonable_python(values | {"hyperparameters": hyperparameters})

    def to_yaml(self) -> str:
        """Return `to_dict()` as the text of a file for `train(config=)` and `--config`."""
        comments = [f"# Requires the registered {code.kind} {code.name}.\n" for code in self.own]
        return "".join(comments) + format_config(self.to_dict())

    def save(self, path: PathLike) -> None:
        """Write `to_yaml()` to `path`. A file that the user has written is not replaced."""
        write_output_text(path, self.to_yaml())

    def qualify_name(self, field: str, name: str) -> str:
        """Return the qualified name of `name`, a value of `field`; see `component_names`."""
        is_registered = self._is_registered(field, name)
        return qualify_user_name(name, BUILTIN_NAMES[field]) if is_registered else name

    @property
    def qualified_model(self) -> str:
        """`model` for registries and comparisons: it equals a built-in name only for that model."""
        return self.qualify_name("model", self.model)

    @property
    def qualified_loss(self) -> str:
        """`loss` for registries and comparisons: it equals a built-in name only for that loss."""
        return self.qualify_name("loss", self.loss)

    def list_components(self) -> dict[str, str]:
        """Return the name of each selected component, mapped to its setting or its kind."""
        components = {name: field for field in COMPONENT_KINDS for name in self._get_names(field)}
        components |= {code.name: code.kind for code in self.own if code.name not in components}
        return components | {PLAIN_HEAD: "fusion"} if self.fusion == "none" else components

    def build_schema(self, name: str) -> HyperparameterSchema | None:
        """Return a selected component's hyper-parameters; None if its code is absent or edited."""
        for code in self.own:
            if code.name == name:
                component = registry.get_user_components(code.kind).get(name)
                if component is None or code.has_changed:
                    return None
                return HyperparameterSchema(name, component.implementation)
        field = self.list_components()[name]
        kinds: tuple[str, ...] = COMPONENT_KINDS.get(field, (field,))
        if field == "model":
            kinds = field, *kinds
        return registry.build_builtin_schema(kinds, name)

    def _get_names(self, field: str) -> tuple[str, ...]:
        value = getattr(self, field)
        return (value,) if isinstance(value, str) else value or ()

    def _assign_names(self, field: str, names: tuple[str, ...]) -> dict[str, Any]:
        """Return the update that replaces `_get_names(field)` with as many `names`."""
        if not names:
            return {}
        return {field: names[0] if isinstance(getattr(self, field), str) else names}

    def _is_registered(self, field: str, name: str) -> bool:
        return any(code.name == name and code.kind in COMPONENT_KINDS[field] for code in self.own)

    def _resolve_components(self, section_names: list[str]) -> Self:
        """Resolve the letter case of each component's name, and describe the user's in `own`.

        Args:
            section_names: The components that have hyper-parameters. No setting selects a metric,
                so these decide which metrics are in `own`.
        """
        resolved: dict[str, Any] = {}
        user_code = []
        for field, kinds in COMPONENT_KINDS.items():
            stored_code = {code.name: code for code in self.own if code.kind in kinds}
            builtin_names = BUILTIN_NAMES[field]
            qualified_names = [
                registry.resolve_component_name(kinds, field, name, builtin_names, stored_code)
                for name in self._get_names(field)
            ]
            names = tuple(name.removeprefix(USER_PREFIX) for name in qualified_names)
            if len(set(names)) < len(names):
                raise WorkbenchError(f"Setting {field!r} repeats a name; got {', '.join(names)}.")
            resolved |= self._assign_names(field, names)
            for name, qualified_name in zip(names, qualified_names, strict=True):
                if qualified_name not in builtin_names:
                    codes = (self._find_code(kind, name) for kind in kinds)
                    user_code.append(stored_code.get(name) or next(filter(None, codes)))
        if detector := self._find_code("detector", self.open_vocabulary):
            resolved["open_vocabulary"] = detector.name
            user_code.append(detector)
        for name in sorted({name.lower() for name in section_names}):
            if metric := self._find_code("metric", name):
                user_code.append(metric)
        return self.model_copy(update=resolved | {"own": tuple(user_code)})

    def _find_code(self, kind: ComponentKind, name: str | None) -> OwnCode | None:
        """Return the stored or else the registered code of this kind and name, if there is any."""
        if not name:
            return None
        for code in self.own:
            if (code.kind, code.name.lower()) == (kind, name.lower()):
                return code
        component = registry.find_user_component(name)
        if component is None or component.kind != kind:
            return None
        return OwnCode.from_registry(kind, component.name)

    def check_registered_code(self, run_directory: object) -> None:
        """Raise a `WorkbenchError` if a registered component of the run has been edited."""
        for code in self.own:
            if code.has_changed:
                raise WorkbenchError(
                    f"{run_directory} began with other code for the {code.kind} {code.name!r}. "
                    "Train it again, in another directory or with --overwrite."
                )

    @classmethod
    def get_preset_values(cls, overrides: dict[str, Any]) -> dict[str, Any]:
        """Return the preset's values. The paper's learning rate is 0.01 times the batch size."""
        if overrides.get("preset") == "balanced":
            return registry.bypass_user_components(cls.BALANCED_PRESET)
        values = dict(super().get_preset_values(overrides))
        if not values:
            return values
        batch_size = overrides.get("batch_size", 8 if overrides.get("task") == "sgdet" else 12)
        values["batch_size"] = batch_size
        if str(batch_size).isdecimal():  # `create` rejects any other value
            values["learning_rate"] = int(batch_size) / 100
        return values

    @property
    def has_registered_modules(self) -> bool:
        """Whether the model contains a registered context encoder, head or feature extractor."""
        return any(code.kind in MODULE_KINDS for code in self.own)

    @property
    def has_registered_detector(self) -> bool:
        """Whether `open_vocabulary` names a registered detector."""
        return any(code.kind == "detector" for code in self.own)

    @property
    def has_frozen_backbone(self) -> bool:
        """Whether the features are pooled from the cached output of `backbone`."""
        return self.features in ("frozen", "vision_language")

    @property
    def uses_sigmoid(self) -> bool:
        """Whether the loss trains sigmoid scores instead of a softmax."""
        return self.loss in ("bce", "csl") or any(code.sigmoid for code in self.own)

    @property
    def training_label(self) -> str:
        """The name of the training method in tables, such as "CSL"; empty for the baseline."""
        parts = ["Balanced"] if self.preset == "balanced" else []
        if self.loss in DISPLAY_NAMES or self._is_registered("loss", self.loss):
            parts.append(self._format_method("loss", self.loss))
        elif self.loss != "ce":
            parts.append(self.loss.upper() if len(self.loss) <= 3 else self.loss.title())
        if self.resample:
            parts.append("Resample")
        if self.x_only:
            parts.append("X2Y-Tr")
        for field in "transforms", "pair_sampler", "image_sampler", "auxiliary_losses":
            parts += [self._format_method(field, name) for name in self._get_names(field)]
        return "+".join(parts)

    def _format_method(self, field: str, name: str) -> str:
        is_registered = self._is_registered(field, name)
        return format_user_method(name) if is_registered else DISPLAY_NAMES[name]

    @property
    def open_vocabulary_detector(self) -> str | None:
        """The open-vocabulary detector for SGDet, or None if the model detects boxes itself."""
        if self.open_vocabulary:
            return self.open_vocabulary
        detects_boxes = self.features in ("paper", "hourglass")
        return None if detects_boxes else DEFAULT_OPEN_VOCABULARY_DETECTOR


class DetectorSettings(OptimizationSettings):
    """The settings of a Faster R-CNN and its training. See docs/detectors.md for each."""

    PAPER_PRESET: ClassVar[dict[str, Any]] = OptimizationSettings.PAPER_PRESET | {
        "schedule": "steps",
        "batch_size": 8,
        "learning_rate": 0.008,
        "clip": None,
        "backbone": "timm/resnext101_32x8d.tv_in1k",
        "short_side": 600,
        "long_side": 1000,
        "pyramid_width": 256,
        "head_width": 4096,
        "proposals": 2000,
        "box_samples": 256,
    }

    epochs: PositiveInt | None = 2
    batch_size: PositiveInt = 4
    learning_rate: PositiveFloat = 1e-3
    backbone: str = "timm/resnet18.a1_in1k"
    short_side: int = Field(288, ge=32)
    long_side: int = Field(480, ge=32)
    pyramid_width: int = Field(48, gt=0, multiple_of=2)
    head_width: PositiveInt = 256
    proposals: PositiveInt = 150
    box_samples: int = Field(64, ge=2)
