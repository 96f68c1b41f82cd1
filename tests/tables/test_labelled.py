import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from qlab import read_table

ROWS = 60
RANDOM = np.random.default_rng(0)
X = pd.DataFrame(
    {"size": RANDOM.integers(200, 900_000, ROWS) * 1.0, "entropy": RANDOM.uniform(1, 8, ROWS).round(2)}
)
Y = np.repeat([0, 1], [25, 35])  # sorted by class, as public tables often are


@pytest.fixture
def read(tmp_path):
    def save_and_read(frame, **options):
        frame.to_csv(tmp_path / "table.csv", index=False)
        return read_table(tmp_path / "table.csv", **options)

    return save_and_read


def test_formats_agree(tmp_path):
    frame = X.assign(label=np.where(Y, "malware", "benign"))
    frame.to_csv(tmp_path / "a.csv", sep=";", decimal=",")
    frame.to_excel(tmp_path / "a.xlsx", startrow=2)
    frame.astype({"label": "category"}).to_parquet(tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        table = read_table(path)
        assert_frame_equal(table.X, X)
        assert table.y.tolist() == Y.tolist() and table.classes == ("benign", "malware")


@pytest.mark.parametrize(
    ("name", "negative", "positive"),
    [("class", "0", "1"), ("Label", "-1", "1"), ("legitimate", "1", "0"), ("is_benign", "True", "False"),
     ("Malware", "no", "yes"), ("label", "normal", "attack"), ("list", "Whitelist", "Blacklist"),
     ("target", "not malicious", "malicious"), ("Clase", "legítimo", "fraude"), (" Label", "BENIGN", "DDoS"),
     ("class", "None", "Adware"), ("kind", "goodware", "Emotet"), ("class", "B", "S")],
)  # fmt: skip
def test_label_and_positive_class_are_found(read, name, negative, positive):
    frame = X.copy()
    frame.insert(1, name, np.where(Y, positive, negative))
    table = read(frame)
    assert table.y.tolist() == Y.tolist() and table.positive == positive
    assert read(frame, positive=negative).y.tolist() == (1 - Y).tolist()


def test_spellings_of_one_class_merge_and_missing_labels_are_counted(read):
    labels = np.where(Y, "malware", "benign").astype(object)
    labels[[0, 1, 2, 3, 4, 30, 31]] = ["Benign ", "BENIGN.", "", "?", "unknown", "ｍａｌｗａｒｅ", "malwre"]
    table = read(X.assign(label=labels))
    assert table.classes == ("benign", "malware") and np.bincount(table.y).tolist() == [22, 34]
    assert table.dropped == {"no label": 3, "the only row of its class": 1}
    assert read(X.assign(label=["0.0", "FALSE", *Y[2:]])).y.tolist() == Y.tolist()


def test_an_unnamed_total_does_not_turn_the_classes_round(read):
    frame = X.assign(legitimate=1 - Y)
    table = read(pd.concat([frame, frame.sum().to_frame().T]))
    assert table.y.tolist() == Y.tolist() and table.dropped == {"the only row of its class": 1}


def test_many_classes_stay_or_become_one_against_the_rest(read):
    frame = X.assign(family=["worm", "benign", "adware"] * 20)
    assert read(frame).classes == ("benign", "adware", "worm")
    table = read(frame, positive="Worm")
    assert table.classes == ("not worm", "worm") and table.y.tolist() == [1, 0, 0] * 20


def test_an_unclear_label_is_a_message(read):
    frame = X.assign(packed=np.arange(ROWS) % 2, flagged=Y)
    with pytest.raises(ValueError, match="not evident: it may be 'flagged', 'packed'"):
        read(frame)
    assert read(frame, label="Flagged").y.tolist() == Y.tolist()
    for options, message in [
        ({"label": "flaged"}, "Did you mean 'flagged'"),
        ({"label": "size"}, "not classes"),
        ({"label": "flagged", "positive": "yes please"}, "no class"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(frame, **options)
    with pytest.raises(ValueError, match="only the class"):
        read(X.assign(label=1))


LEAKS = {
    "Unnamed: 0": RANDOM.permutation(1000)[:ROWS],
    "n": np.arange(ROWS),
    "sampled": np.sort(RANDOM.permutation(1000)[:ROWS]),
    "restarting": np.r_[np.arange(25), np.arange(35)],
    "shuffled": RANDOM.permutation(ROWS) + 500,
    "SampleID": RANDOM.permutation(1000)[:ROWS],
    "md5": [RANDOM.bytes(16).hex() for _ in range(ROWS)],
    "Name": [f"VirusShare_{n}" if y else "setup.exe" for n, y in enumerate(Y)],
    "collected": np.where(Y, "2020-01-01", "2015-06-30"),
    "Src IP": np.where(Y, RANDOM.choice(["10.0.0.1", "10.0.0.2"], ROWS), "10.0.0.3"),
    "attack_cat": np.where(Y, RANDOM.choice(["dos", "worm"], ROWS), ""),
    "folder": np.where(Y, "vx", "system32"),
}


@pytest.mark.parametrize("name", LEAKS)
def test_columns_that_give_the_label_away_are_left_out(read, name):
    table = read(X.assign(**{name: LEAKS[name]}, label=Y))
    assert_frame_equal(table.X, X)
    assert list(table.dropped_columns) == [name] and name in table.summary()


def test_true_features_stay(read):
    features = {
        "protocol_id": RANDOM.integers(3, size=ROWS),
        "sections": np.sort(RANDOM.integers(9, size=ROWS)),
        "separating": Y + RANDOM.random(ROWS) / 2,
        "type": RANDOM.integers(4, size=ROWS),
        "index": RANDOM.random(ROWS),
    }
    assert list(read(X.assign(**features, label=Y)).X) == [*X, *features]
    assert list(read(X.assign(n=range(ROWS), label=Y), keep=["n"], drop="size").X) == ["entropy", "n"]


def test_text_hex_flags_and_stray_words_become_numbers(read):
    frame = X.assign(
        machine=["0x14c", "0X8664"] * 30,
        bare=["14c", "8664", "1e0"] * 20,
        signed=["TRUE", "false", ""] * 20,
        packer=["upx", "UPX ", "none", "aspack"] * 15,
        rate=["Infinity", "#DIV/0!", "n/a", *RANDOM.random(57)],
        label=Y,
    )
    table = read(frame)
    expected = {
        "machine": [332, 34404, 332, 34404],
        "bare": [332, 34404, 480, 332],
        "signed": [1, 0, np.nan, 1],
        "packer=aspack": [0, 0, 0, 1],
        "packer=none": [0, 0, 1, 0],
        "packer=upx": [1, 1, 0, 0],
    }
    assert_frame_equal(table.X.iloc[:4, 2:-1], pd.DataFrame(expected, dtype=float))
    assert table.X["rate"].isna().sum() == 3 and table.unreadable == {"rate": 2}


def test_duplicates_hide_behind_ids_and_conflicts_are_counted(read):
    frame = X.assign(label=Y)
    frame = pd.concat([frame, frame[:5], frame[10:12].assign(label=1)]).assign(id=range(ROWS + 7))
    table = read(frame)
    assert len(table.y) == ROWS + 2 and table.dropped == {"duplicate": 5} and table.conflicts == 4


def test_groups_and_times_are_kept_aside_and_stay_aligned(read):
    seen = pd.date_range("2020-01-10", periods=ROWS)
    frame = X.assign(family=["a", "b", "c"] * 20, seen=seen.strftime("%d/%m/%Y"), label=Y)
    frame = pd.concat([frame[-1:].assign(seen="01/01/2030"), frame])
    table = read(frame, group="family", time="seen")
    assert_frame_equal(table.X, X)
    assert (table.times == seen).all() and pd.factorize(table.groups)[0].tolist() == [0, 1, 2] * 20
    assert read(X.assign(year=2000 + np.arange(ROWS) % 7, label=Y), time="year").times[8] == 2001


def test_a_count_in_an_unlabelled_table_is_not_taken_for_the_label(tmp_path):
    path = tmp_path / "files.csv"
    path.write_text(
        "entropy,sections\n" + "".join(f"{row * 37 % 61 / 8},{3 + row % 4}\n" for row in range(60))
    )
    with pytest.raises(ValueError, match="not evident: it may be 'sections'"):
        read_table(path)
    assert len(read_table(path, "sections").classes) == 4
