import numpy as np
import pandas as pd
import pytest

from qlab.pe.audit import all_fields_accuracy, single_field_accuracy, with_flags


def test_a_leak_is_found_and_noise_or_an_identifier_is_not():
    rng = np.random.default_rng(0)
    y = (rng.random(2000) < 0.2).astype(int)  # unbalanced: plain accuracy would give noise 80%
    X = pd.DataFrame(
        {
            "leak": y * 1e19,
            "noisy leak": y ^ (rng.random(2000) < 0.25),
            "empty for one class": np.where(y, np.nan, 1.0),
            "identifier": rng.permutation(2000),
            "constant": 1.0,
        }
    )
    scores = single_field_accuracy(X, y).set_index("field")["balanced accuracy"]
    assert scores["leak"] == scores["empty for one class"] == 1
    assert scores["noisy leak"] == pytest.approx(0.75, abs=0.04)
    assert scores["identifier"] == pytest.approx(0.5, abs=0.04)
    assert "constant" not in scores


def test_all_fields_together_find_what_no_single_one_does():
    X = pd.DataFrame(np.random.default_rng(0).integers(2, size=(400, 2)) * 1e19)
    y = (X[0] != X[1]).to_numpy()
    assert single_field_accuracy(X, y)["balanced accuracy"].max() < 0.6
    assert all_fields_accuracy(X, y) == 1


def test_too_few_rows_are_named():
    with pytest.raises(ValueError, match="at least 2 rows of each class"):
        single_field_accuracy(pd.DataFrame({"a": [1, 2, 3]}), np.array([0, 0, 1]))


def test_not_a_dll_alone_scores_78_percent_on_clamp(public_data):
    clamp = pd.read_csv(public_data / "ClaMP_Raw-5184.csv")
    flags = with_flags(clamp)
    assert ((1 - flags["is a DLL"]) == clamp["class"]).mean() == pytest.approx(0.78, abs=0.005)
    assert flags["is 64-bit"][clamp["class"] == 1].sum() == 0
