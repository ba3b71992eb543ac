"""The table renderers."""

import subprocess
import sys
from dataclasses import replace

import pandas as pd

from workbench.views.tables.renderers import render_html_table, render_text_table
from workbench.views.tables.table import Table


def test_table_text_is_escaped_in_every_format(tmp_path):
    name = r"<b>a|b</b> \input{x} 5% $_"
    table = Table("t", name, pd.DataFrame({name: [name]}), [name])
    replace(table, name="odd").save(tmp_path)
    assert "<b>a" not in (tmp_path / "odd.html").read_text()
    assert (tmp_path / "odd.md").read_text().count(r"\<b\>a\|b\</b\> \\input{x} 5% \$\_") == 4
    assert (tmp_path / "odd.tex").read_text().count(r"\textbackslash{}input\{x\} 5\% \$\_") == 4


def test_text_table_left_aligns_only_the_first_column():
    assert render_text_table([["name", "n"], ["a", "100"]]) == "name    n\na     100"


def test_html_table_marks_only_the_selected_row():
    table = render_html_table(["name"], [["a"], ["b"]], ["0 1", "1 0"], ["1 0"])
    assert '<tr data-key="0 1" tabindex="0">' in table
    assert '<tr data-key="1 0" tabindex="0" class="selected">' in table


def test_renderers_import_neither_pandas_nor_plotly():
    code = (
        "import sys, workbench.views.tables.renderers; "
        "assert not {'pandas', 'plotly', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
