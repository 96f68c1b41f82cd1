import bz2
import gzip
import hashlib
import zipfile

import numpy as np
import pandas as pd
import pytest

from qlab.tables import delimited, files
from qlab.tables.cells import cell_text
from qlab.tables.files import drop_skipped, read_row_batches, read_rows, stack

HEADER, BODY = "name,size,note\n", 'a,1,"x, y"\nb,2,\nc,3,z\nd,4,z\n'
CELLS = [["a", "1", "x, y"], ["b", "2", ""], ["c", "3", "z"], ["d", "4", "z"]]
# Each text, and how many of its rows are counted as no records.
TEXTS = {
    "plain": (HEADER + BODY, 0),
    "byte order mark": ("\ufeff" + HEADER + BODY, 0),
    "old Mac": ((HEADER + BODY).replace("\n", "\r"), 0),
    "doubled carriage returns": ((HEADER + BODY).replace("\n", "\r\r\n"), 0),
    "blank line under the header": (HEADER + "\n \n" + BODY, 0),
    "units between blank lines": (HEADER + "\ntext,bytes,text\n\n" + BODY, 1),
    "title": ("Sizes, by name\n\n" + HEADER + BODY, 0),
    "padded details": ("Exported by,me,\nOn,2022-01-01,\n,,\n" + HEADER + BODY, 0),
    "title as wide as the table": ("Sizes, names, notes\n\n" + HEADER + BODY, 0),
    "comments": ("# one\n# two; three\n" * 20 + HEADER + BODY, 0),
    "group names": ("File,File,Other\n" + HEADER + BODY, 0),
    "units": (HEADER + "text,bytes,text\n" + BODY, 1),
    "no units": (HEADER + ",-,\n" + BODY, 1),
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
    return rows.map(cell_text, na_action="ignore").astype("str").fillna("").to_numpy().tolist()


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


@pytest.mark.parametrize("inside", ";|\t")
def test_a_separator_in_quotes_is_none_even_in_every_row(inside):
    line = f'"","""A, B"" <1>","Local/1@queue{inside}2",8\n'
    for count in (1, 5):
        rows = read_rows("a.csv", content=line.encode() * count, header=False)
        assert cells(rows) == [["", '"A, B" <1>', f"Local/1@queue{inside}2", "8"]] * count


def test_a_bad_byte_or_leading_nuls_spoil_no_other_row():
    content = b"\0" * 5000 + "name,size\nCLÍNICA,1\n".encode() + b"CL\xc3,2\n\0\0\0Jos\xe9,3\n\x8d,4\n"
    names = read_rows("a.csv", content=content)["name"].tolist()
    assert names[0::2] == ["CLÍNICA", "José"] and len(names) == 4
    assert read_rows("a.csv", content=content, encoding="utf-8")["size"].tolist() == [1, 2, 3, 4]
    with pytest.raises(ValueError, match=r"not UTF-8.*encoding="):
        read_rows("a.csv", content=("name,size\n" + "攻撃、,1\n" * 9).encode("shift_jis"))


def test_records_are_not_taken_for_details_or_totals():
    rows = read_rows("a.csv", content=b"By;me\nOn;2021-04-01\n\nsize;count\n1;2\n3;4\n")
    assert list(rows) == ["size", "count"] and len(rows) == 2
    assert len(read_rows("a.csv", content=b"pooling,a,b\nmean,1,2\nmax,3,4\nmean,5,6\n")) == 3


@pytest.mark.parametrize("row", ["?,?,rare", ",,rare", "sum,4,y", "total,4,y", "mean,4,1", "Average,,x"])
def test_an_odd_first_or_last_record_stays(row):
    body = "p,1,x\nq,2,y\nr,3,x\ns,5,y\n"
    for text in (f"{row}\n{body}", f"{body}{row}\n"):
        rows = read_rows("a.csv", content=f"name,size,class\n{text}".encode())
        assert list(rows) == ["name", "size", "class"] and len(rows) == 5


def test_an_odd_first_row_without_a_header_is_no_title():
    body = b"0.1,0.2,0.3\n" * 4
    assert cells(read_rows("a.csv", content=b"0.5,0.6\n" + body))[0] == ["0.5", "0.6", ""]
    with pytest.raises(ValueError, match=r"Data row 1 .*empty"):
        read_rows("a.csv", content=b",,\n" + body, skipped="raise")


def test_only_the_last_batch_has_a_footer_and_a_json_array_is_one_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BATCH_BYTES", 50)
    table = pd.DataFrame({"name": [f"file{n}" for n in range(60)], "size": [1, None] * 30, "kind": None})
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_json(tmp_path / "a.json", orient="records", indent=1)
    assert len(drop_skipped(stack(list(read_row_batches(tmp_path / "a.csv"))))) == 59
    assert [len(batch) for batch in read_row_batches(tmp_path / "a.json")] == [60]


def test_a_second_table_is_a_question_or_if_much_smaller_is_counted(tmp_path):
    large = pd.DataFrame({"a": range(500), "b": 0.5})

    def read(**tables):
        with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
            for name, table in tables.items():
                table.to_excel(book, sheet_name=name, index=False)
        return read_rows(tmp_path / "a.xlsx")

    assert read(one=large[:400], two=large[400:][["b", "a"]]).equals(large.astype(float))
    about = pd.DataFrame({"No.": range(1, 41), "Name": [f"column {n}" for n in range(40)]})
    assert len(read(about=about, data=large)) == 500
    rows = read(raw=large, features=large[:40].add_prefix("mean "))
    assert len(rows) == 500 and rows.attrs["dropped"] == {"in 'features', which has other columns": 40}
    with pytest.raises(ValueError, match="different columns"):
        read(raw=large, features=large[:200].add_prefix("mean "))
    months = {f"month {month}": large[50 * month :][:50] for month in range(10)}
    assert len(read(about=about, **months)) == 500
    with pytest.raises(ValueError, match="must not be joined"):
        read(Training=large, Test=large)


def test_headers_that_are_missing_numbered_or_repeated():
    assert list(read_rows("a.csv", content=b"1.5,7,x\n2.5,3,y\n3.5,4,x\n")) == [
        "column 1",
        "column 2",
        "column 3",
    ]
    assert list(read_rows("a.csv", content=b"0,1,2,label\n5,3,1,x\n2,4,1,y\n")) == ["0", "1", "2", "label"]
    assert list(read_rows("a.csv", content=b",a,a\n0,1,2\n1,3,4\n")) == ["Unnamed: 0", "a", "a.1"]


def test_columns_of_text_beside_the_index_of_pandas_keep_their_header():
    table = pd.DataFrame(
        {"name": ["a.exe", "b.exe", "c.exe"], "list": ["Whitelist", "Blacklist", "Whitelist"]}
    )
    rows = read_rows("a.csv", content=table.assign(note=None).to_csv().encode())
    assert list(rows) == ["Unnamed: 0", "name", "list", "note"] and len(rows) == 3


def test_first_records_with_empty_cells_are_no_title():
    assert len(read_rows("a.csv", content=b",tcp\n,udp\n" + b"1.5,tcp\n2.5,udp\n" * 3)) == 8


def test_a_trailing_separator_without_a_header_is_no_column():
    assert cells(read_rows("a.csv", content=b"1.5,7,\n2.5,3,\n")) == [["1.5", "7"], ["2.5", "3"]]


def test_text_stays_as_written():
    assert cells(read_rows("a.csv", text=True, content=b"id,list\n007,NA\n1e5,x\n")) == [
        ["007", "NA"],
        ["1e5", "x"],
    ]
    assert cells(read_rows("a.csv", text=lambda name: name == "id", content=b"id,n\n1.10,1.10\n")) == [
        ["1.10", "1.1"]
    ]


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
        archive.writestr("README.md", "# Two years")
        archive.writestr("datapackage.json", '{"years": [2019, 2020]}')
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


def test_a_ragged_row_in_a_long_file_keeps_order_and_cells_of_several_lines():
    lines = [f'{n},{n}.5,"first line\nsecond, {n}"\n' for n in range(200)]
    lines[150] = "150,?\n"
    rows = read_rows("a.csv", content=(HEADER + "".join(lines)).encode())
    expected = [[f"{n}", f"{n}.5", f"first line\nsecond, {n}"] for n in range(200)]
    assert cells(rows) == [*expected[:150], ["150", "?", ""], *expected[151:]]


def test_size_is_limited_while_unpacking(monkeypatch):
    monkeypatch.setattr(files, "LARGEST_TABLE", 10_000)
    monkeypatch.setattr(files, "BATCH_BYTES", 100)
    with pytest.raises(ValueError, match="holds more than"):
        read_rows("a.csv.gz", content=gzip.compress(b"1,2\n" * 100_000))


def test_a_sheet_with_only_a_header_is_an_empty_table(tmp_path):
    pd.DataFrame(columns=["name", "size"]).to_excel(tmp_path / "a.xlsx", index=False)
    assert read_rows(tmp_path / "a.xlsx").shape == (0, 2)


@pytest.mark.parametrize(
    "text",
    [
        "0.5,0,attackt\n0.1,1,normal\n0.7,1,normal\n0.2,0,worm\n0.3,0,normal\n0.9,1,normal\n",  # a rare label
        "?,?,worm\n0.1,1,normal\n0.7,1,worm\n0.2,0,worm\n0.3,0,normal\n0.9,1,normal\n",
        "bad,3,4,worm\n1,1,2,normal\n7,1,2,worm\n2,0,2,worm\n3,0,2,normal\n9,1,2,normal\n",
        "0.5,oops,0.7\n" + "0.1,0.2,0.3\n" * 5,
        "40,bad,12,x\n" + "1,2,3,y\n" * 5,
        "0\n1\n-1\n0\n1\n1\n",
        "1,2,3\n4,5,6\n1,1,1\n2,2,2\n3,3,3\n0,0,0\n",
        "p,x,s\ne,x,s\ne,b,y\np,x,y\ne,b,s\np,b,y\n",
        "benign\nmalware\nbenign\nbenign\nmalware\nbenign\n",
    ],
)
def test_a_file_without_a_header_loses_no_row(text):
    rows = read_rows("a.csv", content=text.encode())
    assert len(rows) == 6 and rows.columns[0] == "column 1" and not rows.attrs["header"]
    assert list(read_rows("a.csv", content=text.encode(), header=True))[-1] == text.split()[0].split(",")[-1]


@pytest.mark.parametrize("names", ["0,1", "400,410,label", "sample,400,410,420", "# a,b"])
def test_unusual_names_are_still_a_header(names):
    row = ",".join(["0.5"] * len(names.split(","))) + "\n"
    assert list(read_rows("a.csv", content=f"{names}\n{row * 3}".encode())) == names.split(",")


@pytest.mark.parametrize(
    "above", ["# Exported: 2017\n# By: me\n", 'Report\n""\n', "By,me\nOn,2020-01-01\n\n"]
)
def test_one_column_under_a_title(above):
    rows = read_rows("a.csv", content=(above + "time\n" + "2024-01-10 08:35:29\n" * 9).encode())
    assert list(rows) == ["time"] and rows["time"].dt.hour.tolist() == [8] * 9


@pytest.mark.parametrize("above", ["Report,\n,\n", "Values,\n", "sep=,\n"])
def test_two_columns_of_text_under_a_title(above):
    rows = read_rows("a.csv", content=(above + "name,list\n" + "a.exe,Whitelist\n" * 4).encode())
    assert list(rows) == ["name", "list"] and len(rows) == 4


@pytest.mark.parametrize(
    ("above", "below"),
    [("float,class\nmm,-\n", ""), ("", "Average,0.5\n"), ("mm,-\n", "Total,2\n"), ("", "Mean,0.5\n")],
)
def test_units_and_averages_are_counted_and_are_no_records(above, below):
    rows = read_rows("a.csv", content=f"size,label\n{above}1.5,0\n2.5,1\n3.5,0\n4.5,1\n{below}".encode())
    assert len(rows) == 4 and rows.attrs["dropped"] == {delimited.NOTE: (above + below).count("\n")}


def test_spaces_after_separators_need_no_rewriting(monkeypatch):
    text = b"size, kind, count\n1.5,  tcp, 7\n2.5,   , 8\n3.5, udp,  \n"
    monkeypatch.setattr("csv.writer", None)
    assert cells(read_rows("a.csv", content=text)) == [
        ["1.5", "tcp", "7"],
        ["2.5", "", "8"],
        ["3.5", "udp", ""],
    ]


def test_a_stray_word_in_the_first_row_is_no_unit():
    rows = read_rows("a.csv", content=b"size,class\nbad,worm\n1,worm\n2,none\n3,worm\n")
    assert cells(rows)[0] == ["bad", "worm"]


@pytest.mark.parametrize(
    ("row", "reason"), [(",,", "empty"), ("1,2,3,4", "more cells"), ("1,2,3,,5", "more cells")]
)
def test_a_row_that_is_no_record_can_be_an_error_with_its_place(row, reason):
    content = f"a,b,c\n1,2,3\n\n  \n4,5,6\n{row}\n7,8,9\n1,2,4\n".encode()
    with pytest.raises(ValueError, match=f"Data row 3 .*{reason}"):
        read_rows("a.csv", content=content, skipped="raise")


def test_later_rows_are_parsed_under_an_earlier_layout():
    first = read_rows("a.csv", content=(start := b"Sizes\n\nname;size\na;1,5\n"))
    appended = b'b;2,5\n"c\nd";3\n"e\n'
    whole = appended[: delimited.whole_rows(appended)]
    assert cells(read_rows("a.csv", content=whole, layout=first.attrs["layout"])) == [
        ["b", "2.5"],
        ["c\nd", "3"],
    ]
    assert first.attrs["sha256"] == hashlib.sha256(start).hexdigest()


def test_rows_of_a_ragged_file_without_a_header_may_grow():
    content = b"1,7,x\n" * 200 + b"2,7,x,more\n"
    assert len(read_rows("a.csv", content=content, ragged=True)) == 201
    assert read_rows("a.csv", content=content).attrs["dropped"] == {"more cells than the header": 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "koi8-r"])
@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".zip"])
def test_batches_equal_the_whole_in_any_encoding(tmp_path, monkeypatch, encoding, suffix):
    monkeypatch.setattr(files, "BATCH_BYTES", 1001)
    word, given = ("вирус", encoding) if encoding == "koi8-r" else ("dañino", None)
    names = [f'{n}, "two"\nlines' if n % 7 == 0 else word if n > 150 else "plain" for n in range(300)]
    table = pd.DataFrame({"size": range(300), "name": names})
    table.to_csv(path := tmp_path / f"a{suffix}", index=False, encoding=encoding)
    if suffix == ".zip":
        table.to_csv(
            path, index=False, encoding=encoding, compression={"method": "zip", "archive_name": "a.csv"}
        )
    batches = list(read_row_batches(path, encoding=given))
    assert len(batches) > 3
    assert cells(drop_skipped(stack(batches))) == cells(read_rows(path, encoding=given)) == cells(table)


def test_arff_with_comments_quotes_and_sparse_rows():
    text = """% A comment, with a comma
@RELATION demo
@ATTRIBUTE 'file size' NUMERIC
@attribute service { 'web', 'mail, old' }
@attribute note string
@DATA
1.5, 'mail, old', 'it\\'s'
% between
?,web,x

{0 7, 2 y}
"""
    rows = read_rows("a.arff", content=text.replace("\n", "\r\n").encode())
    assert list(rows) == ["file size", "service", "note"]
    assert cells(rows) == [["1.5", "mail, old", "it's"], ["?", "web", "x"], ["7", "web", "y"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"\n", "no JSON records"),
        ("a.jsonl", b'{"a": 1}\n{"a": 2\n', "one object a line"),
        ("a.arff", b"a,b\n1,2\n", "@attribute"),
        ("a.npz", b"a,b\n1,2\n", "damaged"),
        ("a.csv", "a,b\n1,2\n".encode("utf-16-le") * 20, "not text"),
        ("a.csv", b",,\n\n", "empty"),
    ],
)
def test_bad_files_name_the_cause(name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_rows(name, content=content)


def test_an_unknown_encoding_is_a_message():
    with pytest.raises(ValueError, match="latin-99"):
        read_rows("a.csv", content=b"a\n1\n", encoding="latin-99")


def test_npz_needs_a_matrix_and_never_unpickles(tmp_path):
    for arrays, message in [
        ({"data": np.eye(2)}, "holds 'data'"),
        ({"X": np.eye(2), "y": np.zeros(3)}, "2 rows"),
        ({"X": np.eye(2).astype(object)}, "pickle"),
    ]:
        np.savez(tmp_path / "a.npz", **arrays)
        with pytest.raises(ValueError, match=message):
            read_rows(tmp_path / "a.npz")


def test_training_and_test_files_in_one_zip_are_never_joined(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("KDDTrain+.txt", HEADER + BODY)
        archive.writestr("KDDTest+.txt", HEADER + BODY)
    with pytest.raises(ValueError, match="must not be joined"):
        read_rows(tmp_path / "a.zip")


@pytest.mark.parametrize("batch", [40, 2**22])
def test_joined_exports_may_change_the_order_of_their_columns(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(files, "BATCH_BYTES", batch)
    table = pd.DataFrame({"size": range(100, 130), "kind": ["tcp", "udp"] * 15, "rate": np.arange(30) + 0.5})
    second = table[10:20][["rate", "kind", "size"]].rename(columns={"size": "SIZE"})
    parts = [part.to_csv(index=False) for part in (table[:10], second, table[20:])]
    (path := tmp_path / "a.csv").write_text("\ufeff".join(parts), encoding="utf-8")
    for rows in read_rows(path), drop_skipped(stack(list(read_row_batches(path)))):
        assert cells(rows) == cells(table) and rows.attrs["dropped"] == {delimited.NOTE: 2}
    path.write_text(parts[0] + parts[1].replace("rate", "port"), encoding="utf-8")
    with pytest.raises(ValueError, match=r"second header .* 'port', 'rate'"):
        read_rows(path)


def test_many_short_exports_may_be_joined():
    assert cells(read_rows("a.csv", content=b",size,kind\n0,7,tcp\n" * 9)) == [["0", "7", "tcp"]] * 9


def test_categories_that_are_named_like_the_columns_are_no_header():
    assert len(read_rows("a.csv", content=b"a,b,c\nb,a,c\nx,y,z\nx,x,z\nz,y,z\n", header=True)) == 4
    assert len(read_rows("a.csv", content=b"host,user,n\nuser,host,1\nx,y,2\nx,x,3\n")) == 3


@pytest.mark.parametrize("below", ["fine", 'ends in a quote"', '"opens too'])
def test_a_stray_quote_between_tabs_is_a_letter(below):
    text = f'kind\ttext\nham\t"two\nlines"\nspam\t"Win now\nham\t{below}\nham\t"a\tb"\nspam\t"Hi" there\n'
    rows = read_rows("a.tsv", content=text.encode())
    assert rows["text"].tolist() == ["two\nlines", '"Win now', below, "a\tb", '"Hi" there']


@pytest.mark.parametrize(
    "row",
    ["5,'x, 9%',bad % note", '5,"x, 9%",bad,{2.5}', "5\t'x, 9%'\tbad", "5 'x, 9%' bad {3}",
     "5,\t'x, 9%' , 'bad'", "  {0 5, 1 'x, 9%', 2 bad},{5} % it's sparse"],
)  # fmt: skip
def test_every_spelling_of_an_arff_row_gives_its_cells(row):
    head = "@attribute a real\n@attribute s string\n@attribute class {'all good',bad} % two\n@data\n"
    rows = read_rows("a.arff", content=f"{head}1,it's,bad\n  % a, note\n{row}\n{{1 y}}\n".encode())
    assert cells(rows) == [["1", "it's", "bad"], ["5", "x, 9%", "bad"], ["0", "y", "all good"]]


def test_nested_records_are_laid_out_flat_alike_in_json_and_parquet(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "JSON_RECORDS", 2)
    records = pd.DataFrame(
        {
            "file": [{"bytes": 9, "os": {"name": "nt"}}, None, {"bytes": 7, "os": {"name": "dos"}}],
            "ports": [[80, 443], [], [22]],
            "exports": [["run", "stop"], [], None],
            "imports": [{"a.dll": ["f", "g"], "b.dll": ["h"]}, {"a.dll": [], "b.dll": []}, None],
        }
    )
    expected = {
        "file.bytes": [9, None, 7],
        "file.os.name": ["nt", None, "dos"],
        "ports.0": [80, None, 22],
        "ports.1": [443, None, None],
        "exports.count": [2, 0, None],
        "imports.count": [3, 0, None],
    }
    records.to_parquet(tmp_path / "a.parquet")
    records.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for path in tmp_path.iterdir():
        rows = read_rows(path).dropna(axis=1, how="all")
        assert list(rows) == list(expected) and cells(rows) == cells(pd.DataFrame(expected))
    assert cells(read_rows("a.jsonl", content=b'{"a": 1}\n{"a": [2]}\n')) == [["1", ""], ["", "2"]]
