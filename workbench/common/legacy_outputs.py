"""Recognizing results that have no manifest entry, such as all those of version 0.2.0."""

import re
from collections.abc import Container
from pathlib import Path

from workbench.common.files import read_json
from workbench.common.fingerprints import compute_fingerprint

COMPARISON_MANIFEST = ".comparison.json"  # the fingerprints of the files of `compare --out`
SIGNATURES = {
    ".csv": rb"\Adataset,task,model,method,seed,split,protocol,images,metric,value[,\n]",
    ".graphml": rb'attr.name="x1"(?s:.*)attr.name="title"',
    ".html": rb'\A<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>',
    ".ipynb": rb'"output_path": "[^"]*\.partial-[0-9a-f]{32}[^"]*\.ipynb"',
    ".json": rb'\A\{\n "directed": true,\n "multigraph": true,\n "graph": \{\n  "image": ',
    ".png": rb"Software\0Matplotlib version(?s:.*)pHYs(\0\0\x16\x25|\0\0\x21\x38)",  # 144, 216 dpi
    ".svg": rb"<dc:title>SGG Workbench<|"
    rb'<dc:title>Matplotlib v(?s:.*)<g id="axes_1">\s*(?!\s|<g id="patch_2">\s*<path)',
    ".txt": rb"\A\w+-\S+-seed\d+-[0-9a-f]{8} failed: ",
}
PREDICTIONS_SIGNATURE = rb'\A\{"task": "\w+", "effect": '  # such a file may have any suffix
TABLE_SUFFIXES = (".md", ".tex", ".png", ".pdf")  # written together with an .html file
HEADER_BYTES = 8192


def is_legacy_output(path: Path, recorded_names: Container[str]) -> bool:
    """Return whether a file is in a format that the workbench writes, edited or not.

    Args:
        path: An existing file without a manifest entry.
        recorded_names: The files of the same directory that have one.
    """
    comparison_manifest = path.with_name(COMPARISON_MANIFEST)
    if path.stem in ("comparison", "recall-by-predicate") and comparison_manifest.is_file():
        return compute_fingerprint(path.read_bytes()) in read_json(comparison_manifest, list[str])
    html_path = path.with_suffix(".html")
    if (
        path.suffix in TABLE_SUFFIXES
        and html_path.is_file()
        and html_path.name not in recorded_names
    ):
        return is_legacy_output(html_path, recorded_names)
    with path.open("rb") as file:  # a notebook's metadata follows its cells
        content = file.read(-1 if path.suffix == ".ipynb" else HEADER_BYTES)
    signatures = PREDICTIONS_SIGNATURE, SIGNATURES.get(path.suffix.lower())
    return any(signature and re.search(signature, content) for signature in signatures)
