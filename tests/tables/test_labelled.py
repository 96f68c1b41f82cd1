import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from qlab import read_table
from qlab.tables import files, read_batches
from qlab.tables.labels import positive_class

ROWS = 60
RANDOM = np.random.default_rng(0)
X = pd.DataFrame(
    {"size": RANDOM.integers(200, 900_000, ROWS), "entropy": RANDOM.uniform(1, 8, ROWS).round(2)}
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
    frame.to_csv(tmp_path / "a.csv", sep=";", decimal=",", encoding="utf-16")
    frame.to_excel(tmp_path / "a.xlsx", startrow=2)
    frame.astype({"label": "category"}).to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl.gz", orient="records", lines=True)
    frame.to_json(tmp_path / "a.json", orient="records")
    head = "@relation r\n@attribute size real\n@attribute entropy real\n"
    head += "@attribute class {benign,malware}\n@data\n"
    (tmp_path / "a.arff").write_text(head + frame.to_csv(header=False, index=False))
    for path in tmp_path.iterdir():
        table = read_table(path)
        assert_frame_equal(table.X, X, check_dtype=False)
        assert table.y.tolist() == frame["label"].tolist() and table.classes == ("benign", "malware")
        assert_frame_equal(pd.concat(X for _, X in read_batches(path, list(X))), X, check_dtype=False)
    for matrix, labels in ("Xy", "xy", "XY"):
        np.savez(tmp_path / "a.npz", **{matrix: X, labels: frame["label"].to_numpy("S")})
        table = read_table(tmp_path / "a.npz")
        assert np.array_equal(table.X, X) and table.y.tolist() == frame["label"].tolist()


def test_a_header_of_numbers_that_is_not_evident_is_a_question(read):
    frame = pd.DataFrame({"300": Y, "400": X["entropy"], "410": X["size"], "420": 0.5})
    with pytest.raises(ValueError, match="pass header=True"):
        read(frame)
    assert list(read(frame, label="300", header=True).X) == ["400", "410", "420"]


@pytest.mark.parametrize(
    ("name", "negative", "positive"),
    [("class", 0, 1), ("Label", -1, 1), ("legitimate", 1, 0), ("is_benign", True, False),
     ("Malware", "no", "yes"), ("label", "normal", "attack"), ("list", "Whitelist", "Blacklist"),
     ("target", "not malicious", "malicious"), ("Clase", "legítimo", "dañino"), (" Label", "BENIGN", "DDoS"),
     ("class", "None", "Adware"), ("label", "goodware", "Emotet"), ("Labelb", 0, 1),
     ("class", "healthy", "compromised"),
     ("label", "benign", "Malicious"), ("label", "NonVPN", "VPN")],
)  # fmt: skip
@pytest.mark.parametrize("detected", [Y, 1 - Y], ids=["common", "rare"])
def test_label_and_positive_class_are_found(read, name, negative, positive, detected):
    frame = X.copy()
    frame.insert(1, name, labels := np.where(detected, positive, negative))
    table = read(frame)
    assert table.y.tolist() == labels.tolist() and table.classes == (negative, positive)
    assert table.positive == positive_class(table.y[::2]) == positive
    assert positive_class(read(frame, positive=str(negative)).y) == negative
    assert read(frame, negative=str(positive)).positive == negative


def test_spellings_of_one_class_merge_and_missing_labels_are_counted(read):
    labels = np.where(Y, "malware", "benign").astype(object)
    labels[[0, 1, 2, 3, 4, 30, 31]] = ["Benign ", "BENIGN.", "", "?", "unknown", "ｍａｌｗａｒｅ", "worm"]
    table = read(X.assign(label=labels))
    assert table.y.value_counts().to_dict() == {"benign": 22, "malware": 34, "worm": 1}
    assert table.dropped == {"no label": 3} and table.X["size"][2] == X["size"][5]
    assert read(X.assign(label=["0.0", "FALSE", *Y[2:]])).y.tolist() == Y.tolist()


def test_many_classes_stay_or_become_one_against_the_rest(read):
    frame = X.assign(family=["worm", "benign", "adware"] * 20)
    assert read(frame).classes == ("benign", "adware", "worm") and read(frame).positive is None
    assert read(frame, positive="Worm").y.tolist() == ["worm", "not worm", "not worm"] * 20
    assert read(frame, positive="Worm").positive == "worm"
    assert read(frame, negative="benign").classes == ("benign", "not benign")
    assert read(frame, negative="adware").positive == "not adware"
    assert read(X.assign(label=[0, 1, 2] * 20), negative=0).classes == ("0", "not 0")
    with pytest.raises(ValueError, match="either"):
        read(frame, positive="worm", negative="benign")


@pytest.mark.parametrize("value", [-1, "-1", ["-1.0"]])
def test_a_value_can_mean_unlabelled(read, value):
    frame = X.assign(label=[-1, 0, 1] * 20)
    assert "unlabelled=-1" in read(frame).summary()
    table = read(frame, unlabelled=value)
    assert table.y.tolist() == [0, 1] * 20 and table.dropped == {"no label": 20}


def test_a_test_file_shares_the_classes_of_its_training_file(read):
    frame = X.assign(label=["NORMAL.", "new attack"] * 30)
    attacks = read(X.assign(label=["normal", "worm", "scan"] * 20), negative="normal")
    worms = read(X.assign(label=["normal", "worm"] * 30), positive="normal")
    assert read(frame, like=attacks).y.tolist() == ["normal", "not normal"] * 30
    assert read(frame[1::2], like=attacks).y.tolist() == ["not normal"] * 30
    assert read(frame[::2], like=worms).positive == "normal"
    numbered = read(X.assign(label=[0, 1, 2] * 20), negative=0)
    assert read(X.assign(label=[0, 4] * 30), like=numbered).y.tolist() == ["0", "not 0"] * 30
    for like in (attacks, worms):
        for labels in (Y, np.where(Y, "malware", "benign")):
            with pytest.raises(ValueError, match="not the training data's"):
                read(X.assign(label=labels), like=like)


def test_a_test_file_shares_the_columns_and_types_of_its_training_file(read):
    ports, ids = ["80", "443", "22", "dns", "icmp"] * 12, [1, 2, 3] * 20
    training = read(X.assign(port=ports, id=ids, flagged=Y), label="flagged")
    later = X.assign(port=["dns", *range(1, ROWS)], id=range(ROWS), extra=1, Flagged=Y)
    table = read(later, like=training)
    assert list(table.X) == list(training.X) and table.X["port"][0] == "dns" and table.label == "Flagged"


FLAG = np.arange(ROWS) % 2


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"packed": FLAG, "flagged": Y}, 'not evident.*label="flagged" or label="packed"'),
        ({"proto": np.where(FLAG, "tcp", "udp")}, "not evident"),
        ({"type": np.where(FLAG, "tcp", "udp")}, "not evident"),
        ({"target": FLAG, "Result": Y}, "could be"),
        ({"class": np.where(FLAG, "IN", "CH"), "outcome": Y}, "could be"),
        ({"diagnosis": np.where(Y, "M", "B"), "y": np.arange(ROWS) % 9}, "could be"),
        ({"mode": np.where(FLAG, "normal", "suspicious"), "hit": Y}, "not evident"),
        ({"suspicious": FLAG, "decision": Y}, "not evident"),
        ({"target": np.where(FLAG, "db", "mail"), "breached": Y}, "not evident"),
        ({"label": FLAG, "kind": np.where(Y, "malware", "benign")}, "'label', 'kind' could be"),
        ({"label": Y, "class": Y * (1 + FLAG)}, "could be"),
        ({"label": 1}, "only the class"),
    ],
)
def test_an_unclear_label_is_a_question(read, columns, message):
    with pytest.raises(ValueError, match=message):
        read(X.assign(**columns))


@pytest.mark.parametrize("name", ["y", "suspicious", "status", "category", "num_labels"])
def test_a_feature_with_the_name_of_a_label_does_not_win(read, name):
    table = read(X.assign(**{name: np.arange(ROWS) % 5}, Result=np.where(Y, "malware", "benign")))
    assert table.label == "Result" and name in table.X


def test_a_target_in_words_is_no_rival_to_a_flag(read):
    assert read(X.assign(target=np.where(FLAG, "db", "mail"), is_attack=Y)).label == "is_attack"


def test_wrong_options_get_the_nearest(read):
    frame = X.assign(flagged=Y)
    assert read(frame, label="Flagged").y.tolist() == Y.tolist()
    for options, message in [
        ({"label": "flaged"}, "Did you mean 'flagged'"),
        ({"label": "size"}, "not classes"),
        ({"label": "flagged", "positive": "yes please"}, "no class"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(frame, **options)


NOT_FEATURES = {
    "Unnamed: 0": RANDOM.permutation(1000)[:ROWS],
    "SampleID": RANDOM.permutation(1000)[:ROWS],
    "md5": [RANDOM.bytes(16).hex() for _ in range(ROWS)],
    "collected": np.where(Y, "01/02/2020", "03/04/2015"),
    "seen": np.where(Y, "2020-01-01 10:00:00", "2015-06-30 10:00:00"),
    "Src IP": np.where(Y, RANDOM.choice(["10.0.0.1", "10.0.0.2"], ROWS), "10.0.0.3"),
    "folder": np.where(Y, "malware", "benign"),
    "attack_cat": np.where(Y, RANDOM.choice(["dos", "worm"], ROWS), ""),
}


@pytest.mark.parametrize("name", NOT_FEATURES)
def test_identifiers_dates_and_other_labels_are_left_out_unless_kept(read, name):
    frame = X.assign(**{name: NOT_FEATURES[name]}, label=Y)
    table = read(frame)
    assert_frame_equal(table.X, X)
    assert list(table.dropped_columns) == [name] and name in table.summary()
    assert list(read(frame, keep=[name], drop="size").X) == ["entropy", name]


@pytest.mark.parametrize("values", [np.arange(ROWS), np.where(Y, "vx", "system32"), np.where(Y, np.nan, 3)])
def test_any_other_column_that_gives_the_label_away_stays_and_is_named(read, values):
    table = read(X.assign(n=values, label=Y))
    assert "n" in table.X and "Column 'n' alone gives the label away" in table.summary()


def test_the_order_of_rows_and_their_repeats_change_nothing(read):
    frame = X.assign(protocol_id=FLAG, index=RANDOM.random(ROWS), constant=1, label=Y).sort_values("size")
    table = read(pd.concat([frame, frame[:5]]))
    assert list(table.X) == list(frame)[:-1] and len(table.y) == ROWS + 5 and "away" not in table.summary()
    assert table.deduplicate().dropped == {"duplicate": 5}
    assert table.deduplicate().y.tolist() == frame["label"].tolist()


@pytest.mark.parametrize(
    ("name", "values"),
    [("ID", ["0316", "018f", "0260"]), ("uid", [0, 1000, 33]), ("ip", ["v4", "v6", "v4"]),
     ("os_version", ["5.1.20", "6.2.11", "7.3.10"])],
)  # fmt: skip
def test_a_feature_that_looks_like_an_identifier_or_a_date_stays(read, name, values):
    assert read(X.assign(**{name: values * 20}, label=Y)).X[name].tolist() == values * 20


@pytest.mark.parametrize(
    ("cells", "is_text"),
    [(["-"] * 1999 + ["ftp"], True), (["80", "443", "22", "other"] * 500, True),
     ([*range(1000), *["none"] * 1000], False), ([3, 4, 5] * 666 + ["bad", "bad"], False)],
)  # fmt: skip
def test_numbers_or_text_is_decided_whatever_the_order(read, cells, is_text):
    frame = pd.DataFrame({"cell": cells, "label": [0, 1] * 1000})
    for rows in (frame, frame[::-1], frame.sample(frac=1, random_state=0)):
        assert read(rows).text_columns == ["cell"] * is_text


def test_spellings_become_numbers_and_text_stays_text(read):
    frame = X.assign(
        machine=["0x14c", "0X8664"] * 30,
        signed=["TRUE", "no", ""] * 20,
        sections=[64, 34, "bad", *range(10, 67)],
        bare=["14c", "8664"] * 30,
        packer=["upx", " none", "?"] * 20,
        rate=["Infinity", "#DIV/0!", "n/a", *RANDOM.random(57)],
        speed=[np.inf, *RANDOM.random(59)],
        label=Y,
    )
    table = read(frame)
    expected = {
        "machine": [332.0, 34404, 332],
        "signed": [1, 0, np.nan],
        "sections": [64, 34, np.nan],
        "bare": ["14c", "8664", "14c"],
        "packer": ["upx", "none", np.nan],
        "rate": np.nan,
    }
    assert_frame_equal(table.X.iloc[:3, 2:-1], pd.DataFrame(expected))
    assert table.unreadable == {"sections": 1, "rate": 2, "speed": 1}


def test_groups_and_times_are_kept_aside_and_stay_aligned(read):
    seen = pd.date_range("2020-01-10", periods=ROWS)
    frame = X.assign(family=["a", "b", "c"] * 20, seen=seen.strftime("%d/%m/%Y"), label=Y)
    table = read(pd.concat([frame[-1:].assign(seen=""), frame]), group="family", time="seen")
    assert_frame_equal(table.X, X)
    assert (table.times == seen).all() and pd.factorize(table.groups)[0].tolist() == [0, 1, 2] * 20
    assert table.dropped == {"no time": 1}
    assert read(X.assign(year=2000 + np.arange(ROWS) % 7, label=Y), time="year").times[8] == 2001
    months = read(X.assign(appeared=seen.strftime("%Y-%m"), label=Y), time="appeared").times
    assert months[-1] == np.datetime64("2020-03")


def test_a_separate_file_of_labels_pairs_by_id_or_by_place(read, tmp_path):
    path, ids = tmp_path / "labels.csv", [f"{n:032x}f" for n in range(ROWS)]
    labels = pd.DataFrame({"SHA256": ids, "family": FLAG, "label": Y})
    labels[1:].sample(frac=1, random_state=0).to_csv(path, index=False)
    table = read(X.assign(sha256=ids), labels=path, group="family")
    assert (
        table.y.tolist() == Y[1:].tolist() and table.dropped == {"no label": 1} and list(table.X) == list(X)
    )

    path.write_text("\n".join(["0", "", *map(str, Y[2:])]) + "\n")  # an empty line is a row without a label
    table = read(X, labels=path)
    assert table.y.tolist() == [0, *Y[2:]] and table.X["size"][1] == X["size"][2]
    with pytest.raises(ValueError, match=r"59 rows and labels\.csv has 60"):
        read(X[1:], labels=path)
    labels[::-1].to_csv(path, index=False)
    with pytest.raises(ValueError, match="Name them alike"):
        read(X.assign(hash=ids), labels=path)
    pd.concat([labels, labels[:1].assign(label=1)]).to_csv(path, index=False)
    with pytest.raises(ValueError, match="several different rows"):
        read(X.assign(sha256=ids), labels=path)


def test_labels_pair_by_the_index_that_pandas_wrote_and_keep_their_name(tmp_path):
    X.to_csv(tmp_path / "X.csv")
    pd.Series(Y, name="hit")[::-1].to_csv(tmp_path / "y.csv")
    table = read_table(tmp_path / "X.csv", labels=tmp_path / "y.csv")
    assert table.label == "hit" and table.y.tolist() == Y.tolist()


def test_a_file_of_labels_takes_no_feature_away(read, tmp_path):
    pd.Series(Y).to_csv(path := tmp_path / "labels.csv", index=False)  # under the name 0
    assert list(read(pd.DataFrame(RANDOM.random((ROWS, 4))), labels=path, header=True).X) == list("0123")
    pd.DataFrame({"packed": FLAG, "label": Y}).to_csv(path, index=False)
    assert "packed" in read(X.assign(packed=FLAG), labels=path).X


def test_nsl_kdd_gets_its_published_names_and_loses_its_difficulty(tmp_path):
    lines = [f"0,tcp,http,SF,{'0,' * 36}{n},{'normal' if n % 2 else 'neptune'},21\n" for n in range(30)]
    (tmp_path / "KDDTrain+.txt").write_text("".join(lines))
    table = read_table(tmp_path / "KDDTrain+.txt")
    assert table.X.shape == (30, 41) and table.X["dst_host_srv_rerror_rate"].tolist() == list(range(30))
    assert table.classes == ("normal", "neptune") and list(table.dropped_columns) == ["difficulty"]


def test_batches_account_for_every_row(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BATCH_BYTES", 300)
    lines = X.assign(id=range(100, 100 + ROWS)).to_csv(index=False).splitlines()
    lines[41], lines[51] = ",,", "1,2,3,4"
    (tmp_path / "a.csv").write_text("\n".join(lines))
    about, features = map(pd.concat, zip(*read_batches(tmp_path / "a.csv"), strict=True))
    assert about["row"].tolist() == list(range(1, ROWS + 1)) and about["id"].iloc[-1] == "159"
    assert about["skipped"][about["skipped"] != ""].to_dict() == {
        40: "empty",
        50: "more cells than the header",
    }
    assert_frame_equal(features, X.drop([40, 50]), check_dtype=False)


@pytest.mark.parametrize("harmful_share", [0.2, 0.5, 0.8])
@pytest.mark.parametrize("name", ["Category", "detail"])
def test_a_name_for_each_malware_sample_is_another_form_of_the_label(read, name, harmful_share):
    harmful = np.arange(ROWS) < harmful_share * ROWS
    names = np.where(harmful, [f"Spyware-Gator-{row}.raw" for row in range(ROWS)], "Benign")
    table = read(X.assign(**{name: names}, Class=np.where(harmful, "Malware", "Benign")))
    assert table.dropped_columns == {name: "another form of the label"}
    assert "Category" in read(X.assign(Category=[f"c{row}" for row in range(ROWS)], label=Y)).X


def test_rows_that_say_they_have_no_label_are_left_out_and_neutral_names_decide_nothing(read):
    table = read(X.assign(Label=["BENIGN", "DDoS", "No Label"] * 20))
    assert (table.classes, table.positive, table.dropped) == (("BENIGN", "DDoS"), "DDoS", {"no label": 20})
    neutral = read(X.assign(label=["up", "down"] * 30))
    assert neutral.positive is None and read(X.assign(label="up"), like=neutral).positive is None


def test_a_test_file_that_lacks_a_column_or_breaks_its_type_is_refused(read):
    training = read(X.assign(label=Y))
    with pytest.raises(ValueError, match="missing: 'entropy'"):
        read(X[["size"]].assign(label=Y), like=training)
    with pytest.raises(ValueError, match="'entropy' held numbers"):
        read(X.assign(entropy="error", label=Y), like=training)


def test_a_table_displays_briefly_and_its_text_stays_text(read):
    table = read(X.assign(**{"<i>": "<b>"}, label=np.where(Y, "<script>", "benign")))
    assert repr(table).startswith("<LabelledTable 'table.csv': 60 real rows, 3 features, classes 'benign'")
    assert "&lt;script&gt;" in (page := table._repr_html_())
    assert not any(tag in page for tag in ("<script>", "<b>", "<i>"))
