"""However a table was saved, it gives the same cells and numbers, or a message with the line."""

import csv
import io
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from energy_models.data import limits
from energy_models.data.options import reading_formerly
from energy_models.data.tables import is_table, read_rows
from energy_models.data.text import decode
from energy_models.errors import InputError


def read_table(content, name, expected=(), encoding="utf-8"):
    return read_rows(content, name, encoding, expected).with_header(expected)


CLEAN = "name,x,y\ncafé,1.5,-2\nb,0.25,1200.5\nc,3,4000\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "sep line": "sep=:\n" + CLEAN.replace(",", ":"),
    "quoted": "".join('"' + line.replace(";", '", "') + '"\n' for line in EUROPEAN.splitlines()),
    "padded": CLEAN.replace(",", " ,\xa0 "),
    "titles": "My results,,\nExported by,me,today\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "comments": "# " + CLEAN + "# the end\n",
    "joined": CLEAN.replace("b,", "\ufeffname,x,y\nb,"),
    "unicode": CLEAN.replace("-", "−").replace("1.5", "１．５").replace("é", "e\u0301"),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"').replace("4000", '"4,000"'),
    "european thousands": EUROPEAN.replace("1200", "1.200").replace("4000", "4.000"),
    "spaced thousands": EUROPEAN.replace("4000", "4\u202f000"),
    "three decimals": EUROPEAN.replace("1,5", "1,500"),
}


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms(form):
    content = SAVED[form] if isinstance(SAVED[form], bytes) else SAVED[form].encode()
    table = read_table(content, "t.csv", ["Name"], form if isinstance(SAVED[form], bytes) else "utf-8")
    assert table.header == ["name", "x", "y"]
    assert list(table.cells[:, 0]) == ["café", "b", "c"]
    np.testing.assert_array_equal(table.numbers([1, 2]), [[1.5, -2], [0.25, 1200.5], [3, 4000]])
    assert is_table(content) or form == "sep line"


def test_lines_count_titles_blanks_and_breaks_in_cells():
    table = read_table(b'Title\n\nname,x,y\n"two\nlines",1,2\n\nb,3,4\n', "t.csv")
    assert (table.header, list(table.lines)) == (["name", "x", "y"], [4, 7])


def test_row_names_without_a_heading():
    table = read_table(b'"x"\t"y"\n"1"\t5\t6\n"2"\t7\t8\n', "t.tsv")
    assert (table.header, table.numbers(table.find(["X"])).tolist()) == (["", "x", "y"], [[5], [7]])


@pytest.mark.parametrize("cell", ["", "NA", "nan", "inf", "1e999", "1_2", "#DIV/0!", "5%", "1 2", "1.2.3", "2²"])
def test_cells_that_are_no_number(cell):
    with pytest.raises(InputError) as caught:
        read_table(CLEAN.replace("0.25", cell).encode(), "t.csv").numbers([1, 2])
    assert f"t.csv, line 3, column 'x': {cell!r}" in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("4000", '"4,000"'), "line 4.*'4,000'.*decimals or thousands"),
        (EUROPEAN.replace("4000", "4.000"), "line 4.*'4.000'.*decimals or thousands"),
        ("name;x;y\na;1;1.234\n", "line 2.*'1.234'.*decimals or thousands"),
        (CLEAN.replace("0.25", "0,25"), "line 3: has 4 values"),
        (CLEAN.replace("0.25,", ""), "line 3: has 2 values"),
        (CLEAN.replace("-2", '"-2'), "line 2.*quote is not closed"),
        ("a,1,2\n" + CLEAN, "line 1: holds numbers, above the header"),
        ("name,x,y\n", "no rows"),
        ("\n,,\n", "empty"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(InputError, match=f"t.csv.*{message}"):
        read_table(text.encode(), "t.csv", ["name"]).numbers([1, 2])


def test_ragged_and_quoted_rows_are_those_of_the_csv_module(rng):
    lines = ["1,2", '"x","y"', "", " 3 , é ", "4,", ",", '"p,q",r', '"m\nn",o', 's"t,"u"""', '5" disk', "6,7,8,,,,,,,,"]
    for _ in range(100):
        text = "\n".join(["sep=,", "a,b", *rng.choice(lines, 12)])
        reader, expected, line = csv.reader(io.StringIO(text), skipinitialspace=True), [], 1
        for cells in reader:
            expected += [(line, [cell.strip() for cell in cells])] * any(cells)
            line = reader.line_num + 1
        table = read_rows(text.encode(), "t", "utf-8")
        rows = [cells[:length].tolist() for cells, length in zip(table.cells, table.lengths, strict=True)]
        assert list(zip(table.lines, rows, strict=True)) == expected[1:]


@pytest.mark.parametrize("kind", ["parquet", "xlsx"])
def test_parquet_and_workbooks(saved, kind, monkeypatch):
    table = read_table(saved(kind, CLEAN), "t")
    assert (table.header, list(table.cells[:, 0])) == (["name", "x", "y"], ["café", "b", "c"])
    np.testing.assert_array_equal(table.numbers([1, 2]), [[1.5, -2], [0.25, 1200.5], [3, 4000]])
    with pytest.raises(InputError, match=f"row {2 + (kind == 'xlsx')}, column 'x': '' is a missing value"):
        read_table(saved(kind, CLEAN.replace("0.25", "")), "t").numbers([1, 2])
    with pytest.raises(InputError, match=r"^t: "):
        read_table(saved(kind, CLEAN)[:-30], "t")
    monkeypatch.setattr(limits, "MAX_TABLE_CELLS", 8)
    with pytest.raises(InputError, match="cells; the limit"):
        read_table(saved(kind, CLEAN), "t")


def test_a_workbook_with_titles_and_notes(saved):
    table = read_table(saved("xlsx", Notes="Made by me", Data="Results\n\n" + CLEAN), "t", ["name"])
    assert (table.where(0), table.header) == ("t, sheet Data, row 4", ["name", "x", "y"])
    with pytest.raises(InputError, match=r"sheet A: and t, sheet B could each be"):
        read_table(saved("xlsx", A=CLEAN, B=CLEAN), "t", ["name"])


def test_vectors_and_booleans_in_parquet_are_features():
    table = read_table(pd.DataFrame({"v": [[0.5, 1], [2, 3]], "on": [True, False]}).to_parquet(), "t")
    assert (table.header, table.numbers([0, 1, 2]).tolist()) == (["v 1", "v 2", "on"], [[0.5, 1, 1], [2, 3, 0]])


def test_parquet_keeps_its_types_and_every_row():
    frame = pd.DataFrame({"a": ["#1", "a"], "b": [None, "b"], "x": [np.nan, np.nan]})
    assert read_table(frame.to_parquet(), "t").cells.tolist() == [["#1", "", ""], ["a", "b", ""]]
    frame = pd.DataFrame({"x": np.float32([1.234, 0.1]), "comma": ["0,5", "1,5"]})
    np.testing.assert_array_equal(read_table(frame.to_parquet(), "t").numbers([0, 1]).T, [frame.x, [0.5, 1.5]])


def test_masks_and_matrices_in_parquet_are_named_and_spoil_no_other_column():
    frame = pd.DataFrame({"x": [1], "mask": [{"bytes": b"\x89PNG"}], "boxes": [[[1, 2], [3, 4]]]})
    table = read_table(frame.to_parquet(), "t")
    assert table.numbers([0]).tolist() == [[1]]
    for column, message in ((1, "'mask.bytes': '<bytes>'"), (2, "'boxes': '<list>'")):
        with pytest.raises(InputError, match=message):
            table.numbers([column])


def workbook(rows, merged=(), stored=None):
    """`stored` is the XML of the value that every formula gets."""
    book, buffer, result = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    for span in merged:
        book.active.merge_cells(span)
    book.save(buffer)
    with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            part = old.read(name)
            new.writestr(name, re.sub(rb"><f>(.*?)</f><v ?(/>|></v>)", stored, part) if stored else part)
    return result.getvalue()


def test_a_merged_cell_holds_for_each_of_its_rows():
    rows = [["My pets"], ["file", "label"], ["a", "cat"], ["b"], [], ["c", "dog"], ["d"]]
    content = workbook(rows, ["A1:B1", "B3:B5", "B6:B7"])
    assert list(read_table(content, "t", ["file"]).cells[:, 1]) == ["cat", "cat", "dog", "dog"]
    with reading_formerly():
        assert list(read_table(content, "t", ["file"]).cells[:, 1]) == ["cat", "", "dog", ""]


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (None, "a formula without its value"),
        (rb"><f>\1</f><v>0</v>", "a formula without its value"),
        (rb' t="e"><f>\1</f><v>#REF!</v>', "the error #REF!"),
    ],
)
def test_a_formula_needs_its_value_only_in_a_column_that_is_read(stored, message):
    rows = [["file", "label"], ["a", "dog"], ["b", '=LOWER("CAT")']]
    table = read_table(workbook(rows, stored=stored), "t")
    assert table.coded(0).texts == ["a", "b"]
    with pytest.raises(InputError, match=f"row 3, column 'label': holds {message}"):
        table.coded(1)
    for value in ("cat", ""):
        calculated = workbook(rows, stored=rb' t="str"><f>\1</f><v>%b</v>' % value.encode())
        assert read_table(calculated, "t").coded(1).texts == ["dog", value]


@pytest.mark.parametrize("kind", ["parquet", "xlsx"])
def test_no_encoding_is_advised_for_a_file_that_is_no_text(saved, kind):
    with pytest.raises(InputError, match=r"not text. Save it as CSV or plain text.$"):
        decode(saved(kind, CLEAN), "t", "utf-8")
