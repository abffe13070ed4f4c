"""However a table was saved, it gives the same cells and numbers, or a message with the line."""

import numpy as np
import pytest

from energy_models.data.tables import is_table, read_table
from energy_models.errors import InputError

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
    table = read_table(content, "t.csv", ["Name"])
    assert table.header == ["name", "x", "y"]
    assert list(table.columns[0]) == ["café", "b", "c"]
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
