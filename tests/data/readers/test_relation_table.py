"""The reader of CSV tables with one relation per row."""

import json

import pytest

import workbench as wb
from tests.support.dataset_files import (
    CSV_HEADER,
    CSV_ROWS,
    EXPECTED_RELATIONS,
    build_csv_rows,
    build_table_files,
    is_first_box_red,
    join_notes,
    list_relations,
    write_and_load,
    write_files,
    write_image,
)
from workbench.data.graphs import MAX_BOX_COUNT
from workbench.data.readers.captions import load_captions


def quote_cells(text):
    return "\n".join('"' + line.replace(",", '","') + '"' for line in text.splitlines())


CSV_VARIANTS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(";20;", ";20,0;"),
    "quoted decimal commas": lambda text: text.replace(",20,", ',"20,00",'),
    "tabs": lambda text: text.replace(",", "\t"),
    "windows": lambda text: "\ufeffsep=;\r\n" + text.replace(",", ";").replace("\n", "\r\n"),
    "title": lambda text: "My photos, May\n\n,,,\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n\n,,,,\n"),
    "empty columns": lambda text: "\n".join(f",{line},," for line in text.splitlines()),
    "spaces": lambda text: text.replace(",", " , "),
    "quotes": quote_cells,
    "titles": lambda text: text.replace(CSV_HEADER, CSV_HEADER.replace("_", " ").title()),
    "exponents": lambda text: text.replace(",20,", ",2.0E+01,"),
    "header again": lambda text: text + CSV_HEADER,
    "footer": lambda text: text + "Total,,,,40,20,80,100,10,60,140,180\nChecked in May",
    "widths": lambda text: (
        text.replace("x2", "w").replace("y2", "h").replace("40,50,5,30,70,90", "20,40,5,30,65,60")
    ),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_load_identically(tmp_path, variant):
    dataset = write_and_load(
        tmp_path, {"a.csv": CSV_VARIANTS[variant](build_table_files()["relations.csv"])}
    )
    assert (list_relations(dataset), [*dataset.stored["train"].ids]) == (EXPECTED_RELATIONS, ["7"])


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("20,5", "1.040", 1040),
        ("20.5", "1,040", 1040),
        ("0,5", "40,125", 40.125),
        ("2", "1 040,5", 1040.5),
        ("2", "1.040,5", 1040.5),
    ],
)
def test_decimal_separator_is_inferred_from_other_cells(tmp_path, left, right, expected):
    row = f"a;man;on;horse;{left};10;{right};50;5;30;70;90"
    dataset = write_and_load(tmp_path, build_table_files(row, header=CSV_HEADER.replace(",", ";")))
    assert list_relations(dataset)[0][1][2] == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            "a,man,on,horse,20,ten,40,50,5,30,70,90",
            "line 3, subject_y1: 'ten' is not a valid pixel coordinate",
        ),
        (
            "a,man,on,horse,20,10,inf,50,5,30,70,90",
            "line 3, subject_x2: 'inf' is not a valid pixel coordinate",
        ),
        (
            "a,man,on,horse,20,5,10,40,50,5,30,70,90",
            "line 3: it has 13 cells, and the header has 12",
        ),
        ("a,man,on,horse,.2,.1,.4,.5,.1,.3,.7,.9", "line 3: its box is in fractions"),
        ("a,man,on,horse,20,10,4,5,50,30,7,9", "line 3: a box has x2 < x1"),
        (",man,on,horse,20,10,40,50,5,30,70,90", "line 3: it names no image"),
        ("1.2E+15,man,on,horse,20,10,40,50,5,30,70,90", "line 3: a spreadsheet has rounded"),
        ('a,"man,on,horse,20,10,40,50,5,30,70,90', "line 3: a quote is not closed"),
    ],
)
def test_invalid_row_error_names_the_file_line_and_cause(tmp_path, row, message):
    with pytest.raises(wb.WorkbenchError, match=f"relations.csv.*{message}"):
        write_and_load(tmp_path, build_table_files(CSV_ROWS[0], row))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            build_table_files(
                "a;man;on;horse;20;10;1.040;50;5;30;70;90", header=CSV_HEADER.replace(",", ";")
            ),
            "line 2, subject_x2: '1.040' has an ambiguous separator",
        ),
        (
            build_table_files(header=CSV_HEADER.replace("predicate", "verb")),
            "lacks the columns predicate",
        ),
        (build_table_files(header=CSV_HEADER + ",relation"), "both 'predicate' and 'relation'"),
        (
            build_table_files(
                CSV_ROWS[0] + ",train", CSV_ROWS[1] + ",test", header=CSV_HEADER + ",split"
            ),
            "another split",
        ),
        (
            build_table_files(CSV_ROWS[0] + ",dev", header=CSV_HEADER + ",split"),
            "none of train, val and test",
        ),
        (build_table_files() | {"copy.csv": build_table_files()["relations.csv"]}, "Pass one file"),
        ({"a.csv": CSV_HEADER}, "contains no usable relation"),
        ({"a.csv": ""}, "is not a table of relations"),
        ({"VG-SGG-dicts.json": {}}, "only a vocabulary"),
    ],
)
def test_ambiguous_or_incomplete_data_is_rejected(tmp_path, files, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        write_and_load(tmp_path, files)


def test_accents_match_in_any_unicode_normalization(tmp_path):
    write_image(tmp_path / "cafe\u0301.jpg")
    rows = [CSV_ROWS[0].replace("7", "café", 1).replace("man", name) for name in ("é", "e\u0301")]
    dataset = write_and_load(tmp_path, build_table_files(*rows))
    assert dataset.vocabulary.classes[1:] == ("horse", "é")
    assert is_first_box_red(dataset)


@pytest.mark.parametrize("spelling", ["MAN", "man.", "\uff4d\uff41\uff4e", "man\0"])
def test_spellings_of_a_name_are_merged(tmp_path, spelling):
    assert (
        list_relations(
            write_and_load(
                tmp_path, build_table_files(CSV_ROWS[0].replace("man", spelling), CSV_ROWS[1])
            )
        )
        == EXPECTED_RELATIONS
    )


def test_empty_table_of_another_split_is_reported(tmp_path):
    assert "skipped: 1 (test.csv)" in join_notes(
        write_and_load(tmp_path, build_table_files() | {"test.csv": ""})
    )


def test_encoding_option_decodes_the_table(tmp_path):
    write_files(tmp_path, build_table_files(CSV_ROWS[0].replace("horse", "élan")), "cp1252")
    with pytest.raises(wb.WorkbenchError, match=r"not UTF-8.*--encoding"):
        wb.load_dataset(tmp_path)
    assert "élan" in wb.load_dataset(tmp_path, encoding="cp1252").vocabulary.classes
    with pytest.raises(wb.WorkbenchError, match="no text encoding named 'klingon'"):
        wb.load_dataset(tmp_path, encoding="klingon")


def test_open_images_columns_codes_and_normalized_boxes(tmp_path):
    header = (
        "ImageID,LabelName1,LabelName2,XMin1,XMax1,YMin1,YMax1,XMin2,XMax2,YMin2,YMax2,"
        "RelationshipLabel"
    )
    rows = [f"{image},/m/1,/m/2,0.25,0.5,0,0.5,0.5,1,0.25,1,inside_of" for image in ("007", "b")]
    names = {
        "classes-vrd.csv": "/m/1,Man,a person\nCar,/m/2\n",
        "relationships-description.csv": "inside_of;inside of\n",
    }
    write_image(tmp_path / "007.jpg")
    files = (
        build_table_files(*rows, "b,/m/2,/m/9,0.5,1,0.25,1,0.5,1,0.25,1,is", header=header) | names
    )
    dataset = write_and_load(tmp_path, files, test_share=0)
    assert list_relations(dataset) == [
        ("Man", [128, 0, 256, 128], "inside of", "Car", [256, 64, 512, 256]),
        ("Man", [250, 0, 500, 500], "inside of", "Car", [500, 250, 1000, 1000]),
    ]
    assert (dataset.vocabulary.classes[1:], [*dataset.stored["train"].ids]) == (
        ("Car", "Man"),
        ["007", "b"],
    )
    assert "`is`, not read as relations: 1 (line 4)" in join_notes(dataset)
    assert "assumed to be 1000×1000 pixels: 1 (b)" in join_notes(dataset)


def test_stats_counts_and_explains_dropped_rows(cli, tmp_path):
    irregular_rows = [
        "0.jpg,man,on,horse,20,10,,50,5,30,70,90",
        "1.jpg,Man,on,horse,40,10,20,50,5,30,70,90",
        "2.jpg,hat,,,1,2,3,4",
        "3.jpg,Hat,,,1,2,3,4",
    ]
    write_files(tmp_path, build_table_files(*build_csv_rows(10), *irregular_rows))
    for number in range(9):
        write_image(tmp_path / "photos" / f"{number}.jpg")
    original = (tmp_path / "photos" / "8.jpg").read_bytes()
    write_files(tmp_path / "photos", {"7.jpg": b"<html>", "8.jpg": original[:-200]})
    stats = json.loads(cli("stats", tmp_path, "--json"))
    totals = [
        sum(split_counts[key] for split_counts in stats["splits"].values())
        for key in ("boxes", "relations")
    ]
    assert (totals, stats["used"]["test"]["images"]) == ([22, 21], 2)
    text = cli("stats", tmp_path)
    for expected_note in (
        "missing name or coordinate, not read as relations: 1 (line 22)",
        "swapped box corners, reordered: 1 (line 23)",
        "several spellings, merged: 2 (hat = Hat, man = Man)",
        "file was not found: 9.",
        "Unreadable image files: 2",
        "8.jpg: image file is truncated",
    ):
        assert expected_note in text
    assert "Unreadable" not in cli("stats", tmp_path, "--no-check-photos")


def test_too_many_boxes_in_one_image_are_rejected(tmp_path):
    rows = [f"a,man,on,horse,{index},0,5000,9,5,30,70,90" for index in range(MAX_BOX_COUNT)]
    assert (
        len(write_and_load(tmp_path, build_table_files(*rows[1:])).stored["train"].boxes)
        == MAX_BOX_COUNT
    )
    with pytest.raises(wb.WorkbenchError, match=r"relations.csv: Image a .* limit of 1,000 boxes"):
        write_and_load(tmp_path, build_table_files(*rows))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            build_table_files(*CSV_ROWS, CSV_ROWS[0].replace(",10,", ",,")),
            "not read as relations: 1 (line 4)",
        ),
        (
            build_table_files(*CSV_ROWS, CSV_ROWS[0].replace("20,10,40", "40,10,20")),
            "swapped box corners, reordered: 1",
        ),
        (build_table_files() | {"test.csv": ""}, "skipped: 1 (test.csv)"),
        (
            build_table_files(
                f"{CSV_ROWS[0]},train", f"8{CSV_ROWS[0]},val", header=f"{CSV_HEADER},split"
            ),
            "is scored as",
        ),
    ],
)
def test_corrections_that_affect_scores_are_warnings(cli, tmp_path, files, expected):
    [warning] = json.loads(cli("stats", write_files(tmp_path, files), "--json"))["warnings"]
    assert expected in warning


def test_row_of_totals_is_a_note_and_not_a_warning(tmp_path):
    dataset = wb.load_dataset(
        write_files(tmp_path, build_table_files(*CSV_ROWS, "Total,,,,40,20,80,100,10,60,140,180"))
    )
    assert (dataset.warnings, "skipped: 1 (line 4)" in join_notes(dataset)) == ((), True)


def test_captions_match_zero_padded_ids(tmp_path):
    files = build_table_files(f"000{CSV_ROWS[0]}") | {
        "captions.json": [{"image_id": 7, "caption": "A rider."}]
    }
    captions = load_captions(wb.load_dataset(write_files(tmp_path, files)))
    assert captions["train"] == {"0007": ["A rider."]}
