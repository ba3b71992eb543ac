"""The dataset transforms, by their name in the setting `transforms`.

A transform may itself train a model. Training therefore does not import this module, and gets the
registry from `common.registry.load_registry`.
"""

from workbench.common.registry import Registry, UserComponent
from workbench.data.transforms import DatasetTransform
from workbench.runs.relabeling import IETrans

TRANSFORMS = Registry[type[DatasetTransform]](
    "transform", {"ietrans": IETrans}, adapt=UserComponent.bind_implementation
)
