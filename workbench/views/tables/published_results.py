"""The values that the two papers report, all on VG150, and their model and task names."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from workbench.common.component_names import BUILTIN_NAMES, qualify_user_name
from workbench.common.registry import get_user_components

if TYPE_CHECKING:  # the names are also used where torch is not imported
    from workbench.runs.grid.jobs import GridCell

TASK_NAMES = {"predcls": "PredCls", "sgcls": "SGCls", "sgdet": "SGDet"}
MODEL_NAMES = {
    "freq": "FREQ",
    "imp": "IMP+",
    "kern": "KERN",
    "px2graph": "Pixels2Graphs",
    "penet": "PE-Net",
    "pair_mlp": "Pair MLP",
}
CONTEXT_NAMES = {
    "motifs": "MOTIFS",
    "vtranse": "VTransE",
    "vctree": "VCTree",
    "transformer": "Transformer",
}

# Tang et al., Table 3, on VG150: R@20, R@100 and Med among 1,000 images, and then among 5,000.
PUBLISHED_RETRIEVAL_RESULTS = {
    ("motifs", "baseline"): (11.6, 39.9, 155, 3.1, 12.1, 708),
    ("motifs", "Focal"): (10.9, 39.0, 163, 2.9, 11.1, 737),
    ("motifs", "Reweight"): (9.7, 36.8, 159, 3.0, 11.4, 725),
    ("motifs", "Resample"): (13.1, 43.6, 124, 2.5, 13.4, 593),
    ("motifs", "X2Y"): (14.3, 44.8, 125, 3.5, 14.6, 556),
    ("motifs", "X2Y-Tr"): (14.5, 45.6, 114, 3.9, 16.8, 525),
    ("motifs", "TE"): (15.9, 49.9, 100, 4.4, 16.9, 469),
    ("motifs", "NIE"): (6.7, 29.2, 202, 1.6, 8.6, 1050),
    ("motifs", "TDE"): (17.0, 53.6, 91, 5.2, 18.9, 425),
    ("motifs-gate", "baseline"): (13.7, 45.6, 143, 4.4, 16.2, 618),
    ("motifs-gate", "TDE"): (20.8, 59.2, 72, 5.2, 21.3, 325),
    ("vtranse", "baseline"): (12.3, 42.3, 129, 3.6, 15.0, 596),
    ("vtranse", "TDE"): (14.7, 48.4, 106, 3.6, 16.3, 483),
    ("vtranse-gate", "baseline"): (12.9, 41.8, 136, 3.8, 14.3, 634),
    ("vtranse-gate", "TDE"): (18.5, 50.4, 110, 4.5, 19.1, 486),
    ("vctree", "baseline"): (9.9, 37.4, 150, 3.1, 11.5, 745),
    ("vctree", "TDE"): (19.0, 57.0, 82, 5.0, 20.0, 385),
    ("vctree-gate", "baseline"): (13.4, 44.1, 121, 3.7, 13.6, 583),
    ("vctree-gate", "TDE"): (19.1, 55.5, 87, 5.1, 20.3, 395),
}


def format_model_name(model: str) -> str:
    """Format a model as the papers do, such as "VCTree GATE" for "vctree-gate".

    The suffix "-none" is a context without a causal graph. A registered model keeps its name.
    """
    if model in MODEL_NAMES:
        return MODEL_NAMES[model]
    heads = [qualify_user_name(x, BUILTIN_NAMES["model"]) for x in get_user_components("head")]
    if model in heads:  # it has no fusion
        return model
    context, _, fusion = model.partition("-")
    suffix = "(no fusion)" if fusion == "none" else (fusion or "sum").upper()
    return f"{CONTEXT_NAMES.get(context, context)} {suffix}"


def get_published_value(paper: str, cell: "GridCell", metric: str) -> str:
    """Return the value exactly as `paper` prints it, or "" if it reports none."""
    return _load_published_values().get((paper, cell.task, cell.model, cell.name, metric), "")


@cache
def _load_published_values() -> dict[tuple[str, ...], str]:
    table = pd.read_csv(Path(__file__).with_suffix(".csv"), dtype=str, index_col=[0, 1, 2, 3])
    return table.stack().dropna().to_dict()
