"""Compilation of LaTeX fragments."""

import shutil
import subprocess

import pytest


def compile_fragments(paths, class_options="twocolumn"):
    """Compile a document that inputs `paths`, beside them, and return the PDF's path."""
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    directory = paths[0].parent
    lines = [
        rf"\documentclass[{class_options}]{{article}}\usepackage{{booktabs, graphicx}}",
        r"\begin{document}",
        *(rf"\input{{{path.name}}}\clearpage" for path in paths),
        r"\end{document}",
    ]
    (directory / "document.tex").write_text("\n".join(lines))
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "document.tex"]
    result = subprocess.run(
        command, cwd=directory, capture_output=True, text=True, errors="replace"
    )
    assert result.returncode == 0, result.stdout[-2000:]
    assert "Float too large" not in result.stdout
    assert "Overfull" not in result.stdout
    return directory / "document.pdf"
