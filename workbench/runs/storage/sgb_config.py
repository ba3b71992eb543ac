"""The `config.yml` that SGB's training scripts write beside their checkpoints."""

from pathlib import Path

import yaml
from pydantic import AliasPath, BaseModel, Field, PositiveInt, ValidationError

from workbench.common.errors import WorkbenchError
from workbench.common.settings import Task
from workbench.models.label_decoding import LATER_NMS_THRESHOLD

_BACKBONE, _RELATION_HEAD = ("MODEL", "RESNETS"), ("MODEL", "ROI_RELATION_HEAD")
_RELATION_TEST = "TEST", "RELATION"


class SgbConfig(BaseModel):
    """The training options that a checkpoint's tensors do not record. None means not stated."""

    group_count: int | None = Field(None, validation_alias=AliasPath(*_BACKBONE, "NUM_GROUPS"))
    stride_in_1x1: bool | None = Field(
        None, validation_alias=AliasPath(*_BACKBONE, "STRIDE_IN_1X1")
    )
    use_true_boxes: bool | None = Field(
        None, validation_alias=AliasPath(*_RELATION_HEAD, "USE_GT_BOX")
    )
    use_true_labels: bool | None = Field(
        None, validation_alias=AliasPath(*_RELATION_HEAD, "USE_GT_OBJECT_LABEL")
    )
    use_vision: bool | None = Field(
        None, validation_alias=AliasPath(*_RELATION_HEAD, "PREDICT_USE_VISION")
    )
    predict_use_bias: bool | None = Field(
        None, validation_alias=AliasPath(*_RELATION_HEAD, "PREDICT_USE_BIAS")
    )
    train_use_bias: bool | None = Field(
        None, validation_alias=AliasPath(*_RELATION_HEAD, "TRAIN_USE_BIAS")
    )
    head_count: PositiveInt | None = Field(
        None, validation_alias=AliasPath(*_RELATION_HEAD, "TRANSFORMER", "NUM_HEAD")
    )
    require_overlap: bool | None = Field(
        None, validation_alias=AliasPath(*_RELATION_TEST, "REQUIRE_OVERLAP")
    )
    later_nms_threshold: float | None = Field(
        None, validation_alias=AliasPath(*_RELATION_TEST, "LATER_NMS_PREDICTION_THRES")
    )

    def list_warnings(self) -> list[str]:
        """Return a warning for each stated SGDet test option that the workbench does not follow."""
        warnings = []
        if self.task == "sgdet" and self.require_overlap:
            warnings.append("config.yml has REQUIRE_OVERLAP on, but SGDet scores all pairs here.")
        if self.task == "sgdet" and self.later_nms_threshold not in (None, LATER_NMS_THRESHOLD):
            warnings.append(
                f"config.yml has LATER_NMS_PREDICTION_THRES {self.later_nms_threshold}, but SGDet "
                f"uses {LATER_NMS_THRESHOLD} here."
            )
        return warnings

    @property
    def task(self) -> Task | None:
        """The task that the relation head was trained for."""
        if self.use_true_boxes is None:
            return None
        if not self.use_true_boxes:
            return "sgdet"
        return "predcls" if self.use_true_labels else "sgcls"


def read_sgb_config(checkpoint_path: Path) -> SgbConfig:
    """Read the `config.yml` in a checkpoint's directory. A missing file states nothing."""
    path = checkpoint_path.with_name("config.yml")
    try:
        # BaseLoader constructs only strings, lists and dicts, and ignores tags like !!python/tuple.
        content = yaml.load(path.read_bytes(), yaml.BaseLoader) if path.is_file() else None
        return SgbConfig.model_validate(content if isinstance(content, dict) else {})
    except (yaml.YAMLError, ValidationError, RecursionError) as error:
        cause = " ".join(str(error).split())[:200]
        raise WorkbenchError(
            f"Cannot read {path}, the training configuration of {checkpoint_path.name}: {cause}"
        ) from None
