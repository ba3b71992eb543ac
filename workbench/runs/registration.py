"""The `register_*` decorators, which add a user's component by name; see docs/extending.md.

The keyword-only parameters of a registered constructor or function are its hyper-parameters. Each
decorator raises a `WorkbenchError` if the name is invalid or in use, or if the decorated object
does not have the interface.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from workbench.batching.samplers import ImageSampler
from workbench.common import registry
from workbench.common.component_names import RESERVED_NAMES, ComponentKind
from workbench.common.errors import WorkbenchError
from workbench.common.hyperparameters import get_signature_source
from workbench.common.registry import UserComponent
from workbench.data.readers.base import DatasetReader
from workbench.data.transforms import DatasetTransform
from workbench.detection.base import ObjectDetector
from workbench.detection.open_vocabulary import RESCORED
from workbench.engine.trainer import Callback
from workbench.features.base import FeatureExtractor
from workbench.metrics.base import Metric
from workbench.models.auxiliary_losses import AuxiliaryLoss
from workbench.models.heads.base import RelationHead
from workbench.models.losses import PredicateLoss
from workbench.models.sampling import PairSampler

Component = TypeVar("Component", bound=Callable[..., Any])
Decorator = Callable[[Component], Component]


class Interface(NamedTuple):
    """What can be registered as one kind of component.

    Attributes:
        base_class: The base class of a registered class; None if the kind has none.
        constructor_parameters: The positional parameters of that class.
        function_parameters: Those of a registered function; None if a class is required.
    """

    base_class: type | None
    constructor_parameters: tuple[str, ...] = ()
    function_parameters: tuple[str, ...] | None = None


INTERFACES: dict[ComponentKind, Interface] = {
    "context": Interface(None, function_parameters=("inputs", "outputs")),
    "rule": Interface(None, function_parameters=("evidence",)),
    "loss": Interface(PredicateLoss, ("predicate_counts",), ("logits", "targets", "counts")),
    "head": Interface(
        RelationHead, ("settings", "feature_width", "class_count", "predicate_count")
    ),
    "auxiliary_loss": Interface(
        AuxiliaryLoss,
        ("settings", "feature_width", "class_count", "predicate_counts"),
        ("output", "batch"),
    ),
    "pair_sampler": Interface(PairSampler, ("settings",), ("proposals", "targets", "rng")),
    "image_sampler": Interface(ImageSampler, ("settings",), ("graphs", "rng")),
    "transform": Interface(DatasetTransform, ("settings", "device"), ("graphs", "vocabulary")),
    "metric": Interface(Metric, ("config",)),
    "reader": Interface(DatasetReader),
    "detector": Interface(ObjectDetector, ("vocabulary", "device")),
    "features": Interface(FeatureExtractor, ("config",)),
    "callback": Interface(Callback),
}
# These name the rows of result tables. Among them, a new entry replaces one of another kind.
METHOD_KINDS = {"context", "head", "loss", "rule"}
# Settings are compared with these without qualification. Like `RESERVED_NAMES`, they are final.
RESERVED_NAMES_BY_KIND = {
    "features": ("layout", "frozen", "vision_language", "paper", "hourglass"),
    "detector": (RESCORED,),
}


def register_context(name: str) -> Decorator[Component]:
    """Return a decorator that registers an `nn.Module` class as a context encoder.

    The class is constructed as `Module(inputs, outputs)`, from two feature widths. Its
    `forward(boxes, present)` receives (images, slots, inputs) float features and an (images, slots)
    boolean mask that is False for padding, and returns (images, slots, outputs) features.

    Args:
        name: The value of the `model` setting that selects it.
    """
    return _create_decorator("context", name)


def register_head(name: str) -> Decorator[Component]:
    """Return a decorator that registers a subclass of `RelationHead`.

    Args:
        name: The value of the `model` setting that selects it.
    """
    return _create_decorator("head", name)


def register_loss(name: str, *, sigmoid: bool = False) -> Decorator[Component]:
    """Return a decorator that registers a predicate loss, which returns a scalar.

    It is a subclass of `PredicateLoss`, or a function `loss(logits, targets, counts)`, or an
    `nn.Module` instance with that signature, of which each run trains its own copy. `logits` is
    (pairs, predicates). `targets` is (pairs,), with 0 for the background. `counts` is
    (predicates,), the number of training examples as floats of at least 1.

    Args:
        name: The value of the `loss` setting that selects it.
        sigmoid: Whether the model's scores are the sigmoids of its logits instead of their softmax.
    """
    return _create_decorator("loss", name, sigmoid=bool(sigmoid))


def register_auxiliary_loss(name: str) -> Decorator[Component]:
    """Return a decorator that registers an `AuxiliaryLoss` subclass, or `function(output, batch)`.

    Args:
        name: Selects it in the setting `auxiliary_losses`.
    """
    return _create_decorator("auxiliary_loss", name)


def register_pair_sampler(name: str) -> Decorator[Component]:
    """Return a decorator that registers a `PairSampler` subclass, or its method as a function.

    Args:
        name: The value of the `pair_sampler` setting that selects it.
    """
    return _create_decorator("pair_sampler", name)


def register_image_sampler(name: str) -> Decorator[Component]:
    """Return a decorator that registers an `ImageSampler` subclass, or its method as a function.

    Args:
        name: The value of the `image_sampler` setting that selects it.
    """
    return _create_decorator("image_sampler", name)


def register_transform(name: str) -> Decorator[Component]:
    """Return a decorator that registers a `DatasetTransform` subclass, or its method as a function.

    Args:
        name: Selects it in the setting `transforms`.
    """
    return _create_decorator("transform", name)


def register_rule(name: str, *, causal: bool = True) -> Decorator[Component]:
    """Return a decorator that registers `rule(evidence)` as a decision rule.

    The rule receives the `Evidence` of one image, and returns (pairs, predicates) logits.

    Args:
        name: Selects it, as in `Decision(name)`.
        causal: False if the rule reads only `evidence.factual()`, and so also supports models
            without a causal graph.
    """
    return _create_decorator("rule", name, causal=bool(causal))


def register_metric(name: str) -> Decorator[Component]:
    """Return a decorator that registers a subclass of `Metric`, which every evaluation computes.

    Args:
        name: The prefix of its hyper-parameters. Its `compute` names the values.
    """
    return _create_decorator("metric", name)


def register_reader(name: str) -> Decorator[Component]:
    """Return a decorator that registers a subclass of `DatasetReader`, which `load_dataset` tries.

    Args:
        name: The prefix of its hyper-parameters.
    """
    return _create_decorator("reader", name)


def register_detector(name: str) -> Decorator[Component]:
    """Return a decorator that registers a subclass of `ObjectDetector`, for SGDet.

    Args:
        name: The value of the `open_vocabulary` setting that selects it.
    """
    return _create_decorator("detector", name)


def register_features(name: str, *, reads_images: bool = True) -> Decorator[Component]:
    """Return a decorator that registers a subclass of `FeatureExtractor`.

    The class is constructed from one `ExtractorConfig`.

    Args:
        name: The value of the `features` setting that selects it.
        reads_images: Whether every image needs a file.
    """
    return _create_decorator("features", name, reads_images=bool(reads_images))


def register_callback(name: str) -> Decorator[Component]:
    """Return a decorator that registers a subclass of `Callback`.

    Args:
        name: Selects it in `train(callbacks=[name])`, and as `--callback NAME`.
    """
    return _create_decorator("callback", name)


def _create_decorator(kind: ComponentKind, name: str, **options: Any) -> Decorator[Component]:
    _check_name(kind, name)

    def register_component(implementation: Component) -> Component:
        component = UserComponent(kind, name, implementation, **options)
        _check_interface(component)
        registry.add_user_component(component)
        return implementation

    return register_component


def _check_name(kind: ComponentKind, name: str) -> None:
    description = kind.replace("_", " ")
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w{0,39}", name, re.ASCII)):
        raise WorkbenchError(
            f'Name the {description}, as in @wb.register_{kind}("mine"): a letter, and then up to '
            "39 letters, digits or underscores."
        )
    if name.lower() in (*RESERVED_NAMES, *RESERVED_NAMES_BY_KIND.get(kind, ())):
        raise WorkbenchError(
            f"The name {name!r} is built in. Choose another name for your {description}."
        )
    existing = registry.find_user_component(name)
    if existing and existing.kind != kind and not {existing.kind, kind} <= METHOD_KINDS:
        raise WorkbenchError(
            f"{existing} is registered, and a name is also the prefix of hyper-parameters. Choose "
            f"another name for your {description}."
        )


def _check_interface(component: UserComponent) -> None:
    base_class, constructor_parameters, function_parameters = INTERFACES[component.kind]
    implementation = component.implementation
    if base_class is None or (function_parameters and not inspect.isclass(implementation)):
        function = get_signature_source(implementation)
        if function is not implementation and component.kind not in METHOD_KINDS:
            raise WorkbenchError(f"{component} must be a class or a function; got an instance.")
        registry.check_parameters(component, function, function_parameters or ())
    elif not (inspect.isclass(implementation) and issubclass(implementation, base_class)):
        raise WorkbenchError(
            f"{component} must be a subclass of wb.{base_class.__name__}; got {implementation!r}."
        )
    elif inspect.isabstract(implementation):
        missing_names = ", ".join(sorted(vars(implementation)["__abstractmethods__"]))
        raise WorkbenchError(f"{component} must implement {missing_names}.")
    else:
        registry.check_parameters(
            f"{component}, in __init__,", implementation, constructor_parameters
        )
