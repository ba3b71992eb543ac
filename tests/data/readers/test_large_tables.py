"""A large table is parsed by pandas, with the same result as a small one."""

import csv
import io
import random

import numpy as np
import pytest

import workbench as wb
from tests.support.dataset_files import CSV_HEADER, build_csv_rows
from workbench.data.parsing import table_columns
from workbench.data.parsing.columns import RelationTableHeader

CELLS = ["", " 7", "7.0", "007", "0.5", "1e2", "1e999", "nan", "NA", "True", "1_0", "is", "Man "]
CELLS += ['"a,b"', '"a"b', "a,b", "\n", "\r", "\r\n", "\0", "é", "\ufeff", "#", CSV_HEADER, "-4"]
CELLS += ['"', '""', '"a""b"', '"a\nb"', '"a\rb"', ' "a"', '"a" ', 'a"b', '"7"', '" 7 "', " ", "-"]
CELLS += ["12.345", "12.000", "0,5", '"0,5"', '"12,345"', "1,234.5", "1 234", "5e-1", "inf", "n/A"]
LINES = ["", " ", ",,,", "," * 11, "," * 14, ",,NA", '"",""', "Total", ",", CSV_HEADER, "\xa0"]


def read_columns(monkeypatch, path, encoding, min_pandas_bytes):
    monkeypatch.setattr(table_columns, "MIN_PANDAS_BYTES", min_pandas_bytes)
    try:
        header = RelationTableHeader.from_file(path, encoding)
        texts, values, line_numbers = table_columns.read_table_columns(header, encoding)
    except wb.WorkbenchError as error:
        return str(error)
    text_lists = {role: (column.values, column.codes) for role, column in texts.items()}
    return text_lists, values, list(line_numbers)


def compare_parsers(monkeypatch, path, text, encoding="utf-8-sig"):
    """Assert that both parsers give the same columns or error, and return whether pandas did."""
    path.write_text(text, encoding, newline="")
    expected = read_columns(monkeypatch, path, encoding, 1 << 20)
    results = [None]

    def read_and_record(*arguments, read=table_columns._read_with_pandas):
        results.append(read(*arguments))
        return results[-1]

    with monkeypatch.context() as patch:
        patch.setattr(table_columns, "_read_with_pandas", read_and_record)
        np.testing.assert_equal(read_columns(patch, path, encoding, 0), expected, repr(text))
    return results[-1] is not None


@pytest.mark.filterwarnings("error")
def test_both_parsers_give_the_same_columns_or_error(tmp_path, monkeypatch):
    monkeypatch.setattr(table_columns, "SAMPLE_ROW_COUNT", 1)
    rng = random.Random(0)
    pandas_count = 0
    for _ in range(300):
        delimiter = rng.choice(",,;\t|")
        table = [row.split(",") for row in build_csv_rows(2)]
        for _ in range(rng.choice([1, 1, 2, 3])):
            rng.choice(table)[rng.randrange(12)] = rng.choice(CELLS)
        lines = list(map(delimiter.join, table))
        if rng.random() < 0.3:
            lines.insert(rng.randrange(len(lines) + 1), rng.choice(LINES).replace(",", delimiter))
        title = rng.choice([[], [], ["Title", ""], ['"Two', 'lines"']])
        lines = [*title, CSV_HEADER.replace(",", delimiter), *lines, *rng.choice([[], [""]])]
        text = rng.choice(["\n", "\r\n", "\r"]).join(lines)
        pandas_count += compare_parsers(monkeypatch, tmp_path / "test.csv", text)
    assert pandas_count > 60


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    ("delimiter", "number", "encoding"),
    [
        (",", "0.5", "utf-8-sig"),
        (",", "0,5", "utf-8-sig"),
        (";", "0,5", "cp1252"),
        ("\t", "0.5", "utf-16"),
        ("|", "5", "utf-8-sig"),
    ],
)
def test_pandas_parses_spreadsheet_exports(
    tmp_path, monkeypatch, quoting, delimiter, number, encoding
):
    column_names = CSV_HEADER.split(",")
    table = [row.split(",") for row in build_csv_rows(2)]
    table[0][column_names.index("subject")] = 'café, 12" wide'
    table[0][column_names.index("subject_x1")] = number
    table[1][column_names.index("subject_x1")] = ""
    table[1][column_names.index("object_x1")] = "NA"
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([column_names, [], *table, []])
    text = file.getvalue() + delimiter * 11
    assert compare_parsers(monkeypatch, tmp_path / "test.csv", text, encoding)


def test_pandas_keeps_numeric_ids_as_text(tmp_path, monkeypatch):
    text = "\n".join([CSV_HEADER, *build_csv_rows(2, "00")]).replace(".jpg", "")
    assert compare_parsers(monkeypatch, tmp_path / "test.csv", text)
