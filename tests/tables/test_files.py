import bz2
import gzip
import zipfile

import pandas as pd
import pytest

from qlab.tables import delimited, files
from qlab.tables.cells import spell
from qlab.tables.files import read_rows

HEADER, BODY = "name,size,note\n", 'a,1,"x, y"\nb,2,\nc,3,z\nd,4,z\n'
CELLS = [["a", "1", "x, y"], ["b", "2", ""], ["c", "3", "z"], ["d", "4", "z"]]
# Each text, and how many of its rows are counted as no records.
TEXTS = {
    "plain": (HEADER + BODY, 0),
    "byte order mark": ("\ufeff" + HEADER + BODY, 0),
    "old Mac": ((HEADER + BODY).replace("\n", "\r"), 0),
    "title": ("Sizes, by name\n\n" + HEADER + BODY, 0),
    "padded details": ("Exported by,me,\nOn,2022-01-01,\n,,\n" + HEADER + BODY, 0),
    "title as wide as the table": ("Sizes, names, notes\n\n" + HEADER + BODY, 0),
    "comments": ("# one\n# two; three\n" * 20 + HEADER + BODY, 0),
    "group names": ("File,File,Other\n" + HEADER + BODY, 0),
    "units": (HEADER + "text,bytes,text\n" + BODY, 1),
    "total": (HEADER + BODY + "Total,10,\n", 1),
    "footnote": (HEADER + BODY + "\n4 rows selected.\n", 1),
    "joined files": (HEADER + BODY.replace("c,", HEADER + "c,"), 1),
    "empty rows": (HEADER + BODY.replace("c,", "\n  \n,,\nc,") + ",,\n", 0),
    "short row": (HEADER + BODY.replace("2,", "2"), 0),
    "long row": (HEADER + BODY.replace("c,", "e,5,x,y\nc,"), 1),
    "trailing separators": (HEADER + BODY.replace("\n", ",\n"), 0),
    "spaces": ((HEADER + BODY).replace(", ", "~").replace(",", ", ").replace("~", ", "), 0),
    "declared": ("sep=|\nname|size|note\na|1|x, y\nb|2|\nc|3|z\nd|4|z\n", 0),
    "semicolons": ("name;size;note\na;1;x, y\nb;2;\nc;3;z\nd;4;z", 0),
}


def cells(rows):
    return rows.map(spell, na_action="ignore").astype("str").fillna("").to_numpy().tolist()


@pytest.mark.parametrize("kind", TEXTS)
def test_layouts_give_the_clean_table(kind):
    text, dropped = TEXTS[kind]
    rows = read_rows("a.csv", content=text.encode())
    assert list(rows) == ["name", "size", "note"] and cells(rows) == CELLS
    assert sum(rows.attrs["dropped"].values()) == dropped


def test_separators_inside_cells_do_not_win():
    assert cells(read_rows("a.csv", content=b"a;b\n1,5;2,5\n3,5;4,5\n")) == [["1.5", "2.5"], ["3.5", "4.5"]]
    assert cells(read_rows("a.csv", content=b"a,b\n1,x;y;z;w\n2,x;y;z;w\n"))[0] == ["1", "x;y;z;w"]
    assert cells(read_rows("a.txt", content=b"a  b c\n1  2 x\n3 4   y\n")) == [
        ["1", "2", "x"],
        ["3", "4", "y"],
    ]


def test_records_are_not_taken_for_details_or_totals():
    rows = read_rows("a.csv", content=b"By;me\nOn;2021-04-01\n\nsize;count\n1;2\n3;4\n")
    assert list(rows) == ["size", "count"] and len(rows) == 2
    assert len(read_rows("a.csv", content=b"pooling,a,b\nmean,1,2\nmax,3,4\nmean,5,6\n")) == 3


def test_headers_that_are_missing_numbered_or_repeated():
    assert list(read_rows("a.csv", content=b"1.5,7,x\n2.5,3,y\n3.5,4,x\n")) == [
        "column 1",
        "column 2",
        "column 3",
    ]
    assert list(read_rows("a.csv", content=b"0,1,2,label\n5,3,1,x\n2,4,1,y\n")) == ["0", "1", "2", "label"]
    assert list(read_rows("a.csv", content=b",a,a\n0,1,2\n1,3,4\n")) == ["Unnamed: 0", "a", "a.1"]


def test_text_stays_as_written():
    assert cells(read_rows("a.csv", text=True, content=b"id,list\n007,NA\n1e5,x\n")) == [
        ["007", "NA"],
        ["1e5", "x"],
    ]
    assert cells(read_rows("a.csv", content="a,b\nJosé,1\n".encode("cp1252"))) == [["Jos\\xe9", "1"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n1,2,x\n" + '3,4,"y\n' + "5,6,z\n" * 3, "quote"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "2 names but the rows have 4"),
    ],
)
def test_text_that_would_be_misread_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        read_rows("a.csv", content=text.encode())


def test_zip_members_and_sheets_of_one_layout_are_joined(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("2019.csv", HEADER + BODY)
        archive.writestr("2020.csv.bz2", bz2.compress((HEADER.upper() + BODY).encode()))
        archive.writestr("__MACOSX/._2019.csv", b"\0\0")
        archive.writestr("README.txt", "Two years.")
    assert cells(read_rows(tmp_path / "a.zip")) == CELLS * 2

    table = pd.DataFrame({"name": list("abcdef"), "size": [0.5, 1, 2, 3, 4, 5]})
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"About": ["Two years."]}).to_excel(book, sheet_name="Notes", index=False)
        table[:3].to_excel(book, sheet_name="2019", index=False)
        table[3:].to_excel(book, sheet_name="2020", index=False, startrow=2)
    rows = read_rows(tmp_path / "a.xlsx")
    assert rows.equals(table) and rows.attrs["dropped"] == {"in 'Notes', which has other columns": 1}
    with pd.ExcelWriter(tmp_path / "a.xlsx", mode="a") as book:
        table.add_prefix("other ").to_excel(book, sheet_name="Other", index=False)
    with pytest.raises(ValueError, match="different columns"):
        read_rows(tmp_path / "a.xlsx")


def test_a_ragged_row_in_a_long_file_keeps_order_and_cells_of_several_lines(monkeypatch):
    monkeypatch.setattr(delimited, "PIECE_BYTES", 16)
    lines = [f'{n},{n}.5,"first line\nsecond, {n}"\n' for n in range(200)]
    lines[150] = "150,?\n"
    rows = read_rows("a.csv", content=(HEADER + "".join(lines)).encode())
    expected = [[f"{n}", f"{n}.5", f"first line\nsecond, {n}"] for n in range(200)]
    assert cells(rows) == [*expected[:150], ["150", "?", ""], *expected[151:]]


def test_size_is_limited_while_unpacking(monkeypatch):
    monkeypatch.setattr(files, "LARGEST_TABLE", 10_000)
    monkeypatch.setattr(files, "BLOCK_BYTES", 100)
    with pytest.raises(ValueError, match="holds more than"):
        read_rows("a.csv.gz", content=gzip.compress(b"1,2\n" * 100_000))


def test_a_sheet_with_only_a_header_is_an_empty_table(tmp_path):
    pd.DataFrame(columns=["name", "size"]).to_excel(tmp_path / "a.xlsx", index=False)
    assert read_rows(tmp_path / "a.xlsx").shape == (0, 2)
