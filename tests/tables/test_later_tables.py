"""A later table is read with the types of training, alike from its file and from a DataFrame."""

import numpy as np
import pandas as pd
import pytest

from qlab.svm.columns import Categories, ColumnEncoder, require_usable_column
from qlab.tables import read_batches

RANDOM = np.random.default_rng(0)
WEEK = pd.DataFrame(
    {
        "size": RANDOM.integers(1000, 90_000, 40),
        "entropy": RANDOM.uniform(1, 8, 40).round(3),
        "signed": [0, 1] * 20,
        "packed": ["Y", "Y", "N", "N"] * 10,
        "seen": pd.date_range("2024-02-10", periods=40),
        "delay": [np.nan, 2.5] * 20,
    }
)
ENCODER = ColumnEncoder().fit(WEEK)
RESPELT = {
    "thousands with commas": {"size": WEEK["size"].map("{:,}".format)},
    "thousands with points": {"size": WEEK["size"].map("{:,}".format).str.replace(",", ".")},
    "three decimals after commas": {"entropy": WEEK["entropy"].map("{:.3f}".format).str.replace(".", ",")},
    "letters for a flag": {"signed": WEEK["signed"].map({0: "N", 1: "Y"})},
    "words for letters": {"packed": WEEK["packed"].map({"N": "false", "Y": "TRUE"})},
    "digits for letters": {"packed": (WEEK["packed"] == "Y").astype(int)},
    "compact dates": {"seen": WEEK["seen"].dt.strftime("%Y%m%d").astype(int)},
    "serial dates": {"seen": (WEEK["seen"] - pd.Timestamp("1899-12-30")).dt.days},
    "day first": {"seen": WEEK["seen"].dt.strftime("%d/%m/%Y")},
    "infinity": {"delay": WEEK["delay"].fillna(np.inf)},
}


def through_a_file(rows, path, **options):
    rows.to_csv(path / "later.csv", index=False, **options)
    ((about, X),) = read_batches(path / "later.csv", ENCODER.types_)
    return about, X


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", RESPELT)
def test_another_spelling_gives_the_same_numbers_by_both_routes(tmp_path, kind):
    later, expected = WEEK.assign(**RESPELT[kind]), ENCODER.transform(WEEK)
    np.testing.assert_array_equal(ENCODER.transform(later), expected)
    spelling = {"sep": ";", "decimal": ","} if "points" in kind else {}
    np.testing.assert_array_equal(ENCODER.transform(through_a_file(later, tmp_path, **spelling)[1]), expected)


@pytest.mark.parametrize("mark", ",.")
def test_training_settles_a_number_that_its_file_does_not(tmp_path, mark):
    later = pd.DataFrame({"size": [f"5{mark}459", "812"], "entropy": [f"5{mark}459", "7"]})
    X = through_a_file(later, tmp_path, sep="\t")[1]
    assert X.to_dict("list") == {"size": [5459, 812], "entropy": [5.459, 7]}


@pytest.mark.parametrize(
    ("column", "cells"),
    [("entropy", "error"), ("entropy", WEEK["seen"]), ("size", "Y"), ("seen", 7), ("seen", "01/02/2024"),
     ("delay", WEEK["packed"])],
)  # fmt: skip
def test_a_column_that_does_not_fit_its_type_is_named_by_both_routes(tmp_path, column, cells):
    later = WEEK.assign(**{column: cells})
    with pytest.raises(ValueError, match=f"'{column}'"):
        ENCODER.transform(later)
    with pytest.raises(ValueError, match=f"later.csv.*'{column}'"):
        through_a_file(later, tmp_path)


@pytest.mark.parametrize("column", ["entropy", "seen"])
def test_a_few_unreadable_cells_are_never_silent(tmp_path, column):
    later = WEEK.assign(**{column: ["error", *WEEK[column][1:].astype(str)]})
    assert through_a_file(later, tmp_path)[1].attrs["unreadable"] == {column: 1}
    with pytest.warns(UserWarning, match=f"'{column}'.*'error'"):
        ENCODER.transform(later)


def test_one_word_may_stand_for_the_usual_gaps(tmp_path):
    later = WEEK.assign(delay="none")
    assert through_a_file(later, tmp_path)[1].attrs["unreadable"] == {"delay": 40}
    with pytest.warns(UserWarning, match=r"'delay'.*'none'"):
        np.testing.assert_array_equal(ENCODER.transform(later), ENCODER.transform(WEEK.assign(delay=np.nan)))


def test_what_names_the_rows_is_kept(tmp_path):
    names = [f"item {row}" for row in range(40)]
    later = WEEK.assign(URL="http://a.example", what=names, event_id=7, row=range(40), label=names, os="nt")
    about = through_a_file(later, tmp_path)[0]
    assert list(about) == ["row", "URL", "what", "event_id", "row (input)", "skipped"]
    assert about["what"].tolist() == names and about["row"][0] == 1


def test_pandas_output_has_a_name_for_each_column():
    X = WEEK[["delay", "packed"]].assign(constant=1, host=[f"h{row % 30}" for row in range(40)])
    X = pd.concat([X, X], ignore_index=True).set_axis(range(5, 85))
    encoder = ColumnEncoder().set_output(transform="pandas")
    found = encoder.fit_transform(X, np.arange(80) % 2)
    assert list(found)[:3] == ["delay_(empty)", "packed_n", "packed_y"] and found.index.equals(X.index)
    assert found.columns[-1] == "host_(class rate 1)" and list(encoder.transform(X)) == list(found)
    assert (found["packed_y"] == (X["packed"] == "Y")).all()


def test_categories_of_version_1_become_hashes_and_keep_their_rows():
    stored = {"position": 0, "keys": ["ann@example.org", ""], "table": np.eye(3)}
    categories = Categories(**Categories._upgrade(stored, 1))
    assert "ann" not in repr(categories)
    assert categories.encode(pd.Series(["x", "ANN@example.org", None])).argmax(axis=1).tolist() == [2, 0, 1]


def test_constants_and_free_text_are_refused_with_the_cause():
    useless = pd.DataFrame(
        {"a": 1, "b": "x", "c": np.nan, "note": ["hi", "hi", *map("text {}".format, range(38))]}
    )
    with pytest.raises(ValueError, match=r"constant or empty: 'a', 'b', 'c'; free text.*'note'"):
        require_usable_column(useless)
    for column in ("signed", "packed", "delay"):
        require_usable_column(useless.join(WEEK[column]))
