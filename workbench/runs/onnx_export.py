"""Export of a relation model with its decision as one ONNX graph, for any number of boxes."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.common import ragged
from workbench.common.errors import WorkbenchError
from workbench.common.extras import import_extra
from workbench.common.files import PathLike
from workbench.common.outputs import stage_output_file
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.decision.decision import Decision, check_decisions
from workbench.decision.effects import EFFECTS
from workbench.decision.predictions import Predictions
from workbench.runs.inference import open_run
from workbench.runs.run import DEFAULT_DECISION, Run
from workbench.runs.traced_model import TracedModel

OPSET_VERSION = 20
TRACED_BOX_COUNT = 5
VERIFIED_BOX_COUNTS = 2, 9  # other than the traced count, which a graph must not depend on
MAX_SCORE_ERROR = 1e-3
PAIR_GRAPH = """
enumerate_ordered_pairs (int64[N] labels) => (int64[P, 2] all_pairs) {
    grid_side = Shape(labels)
    grid_shape = Concat <axis = 0> (grid_side, grid_side)
    grid_zeros = ConstantOfShape(grid_shape)
    grid_diagonal = EyeLike(grid_zeros)
    grid_mask = Equal(grid_diagonal, grid_zeros)
    grid_indices = NonZero(grid_mask)
    all_pairs = Transpose(grid_indices)
}
"""
UNSUPPORTED_MODELS = {
    "vctree": "it builds each image's tree in NumPy, and runs one LSTM step per level of that tree",
    "kern": "it splits its predicate nodes into groups whose sizes depend on the labels",
    "px2graph": "it proposes its pairs from the pixels, which the exported graph does not take",
}


class TensorSpec(NamedTuple):
    """An input or output of the graph, for N boxes, K kept pairs and R predicates."""

    dtype: str
    shape: tuple[str | int, ...]
    description: str


INPUTS = {
    "boxes": TensorSpec("float32", ("N", 4), "x1, y1, x2, y2 in pixels, both corners inclusive"),
    "labels": TensorSpec("int64", ("N",), "Each box's index in the metadata 'classes', from 1"),
    "box_scores": TensorSpec("float32", ("N",), "Each box's confidence from 0 to 1; 1 if unknown"),
}
OUTPUTS = {
    "pairs": TensorSpec("int64", ("K", 2), "Subject and object rows of boxes, best pair first"),
    "predicates": TensorSpec(
        "int64", ("K",), "Each pair's best predicate: its index in the metadata 'predicates'"
    ),
    "scores": TensorSpec(
        "float32", ("K",), "The ranking score: both box scores times the best predicate's score"
    ),
    "predicate_scores": TensorSpec(
        "float32", ("K", "R"), "The score of every predicate, with the background in column 0"
    ),
}


def export_onnx(
    checkpoint: Run | PathLike,
    out: PathLike,
    decision: Decision = DEFAULT_DECISION,
    **settings: Any,
) -> Path:
    """Write a relation model with its decision as an ONNX file; see docs/export.md.

    The graph maps the labeled boxes of one image to ranked relations. It is compared with PyTorch
    in ONNX Runtime before it is written.

    Args:
        checkpoint: A run or its path; "default" is the shipped model.
        out: The .onnx file to write. A file that the user wrote or edited is never replaced.
        decision: How logits become ranked relations. It is fixed in the file.
        **settings: Setting overrides, as for `Run`.

    Returns:
        The path of the file.

    Raises:
        WorkbenchError: If the `onnx` extra is missing, or the model or the decision cannot be
            exported. The message gives the reason.
    """
    check_decisions([decision])
    output_path = Path(out).expanduser()
    if output_path.suffix.lower() != ".onnx":
        raise WorkbenchError(f"out must be a file name that ends in .onnx; got {output_path}.")
    run = open_run(checkpoint, **settings)
    _check_exportable(run, decision)
    for module_name in "onnx", "onnxruntime", "onnxscript":
        import_extra(module_name, "onnx")
    # This also reports the errors of ordinary inference, such as a missing training mean.
    examples = [_generate_example(run, box_count) for box_count in VERIFIED_BOX_COUNTS]
    expected = [_predict_in_torch(run, decision, example) for example in examples]
    with stage_output_file(output_path) as temporary_path:
        model = _trace_model(run, decision)
        _wrap_graph(model, len(run.vocabulary.predicates))
        _add_metadata(model, run, decision)
        content = model.SerializeToString()
        _verify_model(content, expected, run)
        temporary_path.write_bytes(content)
    return output_path


def _check_exportable(run: Run, decision: Decision) -> None:
    settings = run.settings
    if reason := UNSUPPORTED_MODELS.get(settings.model):
        raise WorkbenchError(f"model={settings.model!r} cannot be exported to ONNX: {reason}.")
    if settings.features != "layout":
        raise WorkbenchError(
            f"features={settings.features!r} cannot be exported to ONNX: its inputs are prepared "
            "from the image outside PyTorch, and the exported graph takes only labels and boxes. "
            "Train with --features layout."
        )
    if decision.effect not in EFFECTS.builtin_entries:
        raise WorkbenchError(
            f"effect={decision.effect!r} cannot be exported to ONNX: a registered rule receives "
            "boxes and pairs as NumPy arrays."
        )


def _generate_example(run: Run, box_count: int) -> SceneGraphs:
    rng = np.random.default_rng(box_count)
    corners, sizes = rng.uniform(10, 300, (2, box_count, 2))
    labels = rng.integers(1, len(run.vocabulary.classes), box_count)
    boxes = np.hstack([corners, corners + sizes])
    scores = rng.uniform(0.1, 1, box_count)
    return SceneGraphs.from_arrays(["example"], [box_count], boxes, labels, scores=scores)


def _get_inputs(image: SceneGraphs) -> dict[str, Array]:
    return dict(zip(INPUTS, (image.boxes, image.labels, image.scores), strict=True))


def _predict_in_torch(run: Run, decision: Decision, image: SceneGraphs) -> Predictions:
    """Return the scores of all pairs, in the order of `enumerate_ordered_pairs`."""
    predictor = run.predictor.with_given_boxes(has_labels=True)
    [evidence] = predictor(image, decision.get_required_branches(run.model.fusion), cache=False)
    return decision.score_pairs(evidence)


def _trace_model(run: Run, decision: Decision) -> Any:
    """Return the `onnx.ModelProto` for two or more boxes, with the further input "all_pairs"."""
    from workbench.runs.onnx_operators import TRANSLATIONS  # imports onnxscript

    example = _generate_example(run, TRACED_BOX_COUNT)
    all_pairs = ragged.enumerate_ordered_pairs(example.box_counts)
    inputs = tuple(map(torch.tensor, [*_get_inputs(example).values(), all_pairs]))
    try:
        with _silence_exporter(), torch.no_grad():
            program = torch.onnx.export(
                TracedModel(run.model, decision, example).eval(),
                inputs,
                input_names=[*INPUTS, "all_pairs"],
                opset_version=OPSET_VERSION,
                dynamic_shapes=[{0: torch.export.Dim.DYNAMIC} for _ in inputs],
                custom_translation_table=TRANSLATIONS,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n\n")[0]
        raise WorkbenchError(
            f"model={run.settings.model!r} cannot be exported to ONNX. Its code must not read "
            "`objects.graphs`, call `len` on a tensor of boxes or pairs, or branch on a tensor's "
            f"values. torch.onnx reports: {cause}"
        ) from error
    assert program is not None
    return program.model_proto


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide the exporter's notes on its own internals, and its dump of a partial graph."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(previous_level)


def _wrap_graph(model: Any, predicate_count: int) -> None:
    """Compute the pairs in the graph, and return none of them for fewer than two boxes.

    `torch.export` assumes that a dynamic size is at least 2, and cannot solve N * (N - 1).
    """
    from onnx import helper, numpy_helper, parser

    def describe_tensor(name: str, spec: TensorSpec) -> Any:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
        shape = [predicate_count if size == "R" else size for size in spec.shape]
        return helper.make_tensor_value_info(name, element_type, shape, spec.description)

    def create_constant(name: str, value: Array) -> Any:
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))

    graph = model.graph
    for node in graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    traced_nodes = [*parser.parse_graph(PAIR_GRAPH).node, *graph.node]
    traced = helper.make_graph(traced_nodes, "traced", [], graph.output, graph.initializer)
    empty = helper.make_graph([], "empty", [], [])
    for name, spec in OUTPUTS.items():
        shape = [0, *(predicate_count if size == "R" else int(size) for size in spec.shape[1:])]
        empty.node.append(create_constant(f"empty/{name}", np.zeros(shape, spec.dtype)))
        empty.output.append(describe_tensor(f"empty/{name}", spec))
    nodes = [
        helper.make_node("Size", ["labels"], ["if/box_count"]),
        create_constant("if/one", np.array(1, np.int64)),
        helper.make_node("Greater", ["if/box_count", "if/one"], ["if/has_pairs"]),
        helper.make_node("If", ["if/has_pairs"], [*OUTPUTS], then_branch=traced, else_branch=empty),
    ]
    inputs, outputs = (
        [describe_tensor(*item) for item in specs.items()] for specs in (INPUTS, OUTPUTS)
    )
    graph.CopyFrom(helper.make_graph(nodes, "relations", inputs, outputs))


def _add_metadata(model: Any, run: Run, decision: Decision) -> None:
    from onnx import helper

    metadata = {
        "classes": run.vocabulary.classes,
        "predicates": run.vocabulary.predicates,
        "model": run.model_name,
        "method": decision.format_name(run.settings.training_label),
        "decision": decision.to_dict(),
        "intervention": {"name": run.settings.intervention, "fill": run.settings.fill},
        "inputs": {name: spec._asdict() for name, spec in INPUTS.items()},
        "outputs": {name: spec._asdict() for name, spec in OUTPUTS.items()},
        "warnings": run.check_model(),
    }
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    model.doc_string = (
        "Ranks the relations among the N labeled boxes of one image. K is the number of pairs that "
        "the decision keeps, and R the number of predicates. Each metadata value is JSON."
    )


def _verify_model(content: bytes, expected: list[Predictions], run: Run) -> None:
    """Raise unless ONNX Runtime gives the `expected` scores: a trace can capture a constant."""
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised
    prefix = f"model={run.settings.model!r} cannot be exported to ONNX"
    for image in expected:
        box_count = len(image.objects.boxes)
        try:
            session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
            pairs, scores = session.run(["pairs", "predicate_scores"], _get_inputs(image.objects))
        except Exception as error:  # ONNX Runtime's errors have no common base class
            raise WorkbenchError(f"{prefix}: it fails on {box_count} boxes. {error}") from error
        rows = ragged.compute_pair_keys(image.pairs).searchsorted(ragged.compute_pair_keys(pairs))
        score_error = np.abs(scores - image.predicate_scores[rows]).max(initial=0)
        if not score_error <= MAX_SCORE_ERROR:
            raise WorkbenchError(
                f"{prefix}: on {box_count} boxes, its scores differ from PyTorch's by "
                f"{score_error:.2g}. Its code must not read `objects.graphs`."
            )
