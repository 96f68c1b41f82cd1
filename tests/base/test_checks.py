import numpy as np
import pytest

from qlab._base.checks import require_choice, require_not_an_input, require_number
from qlab._base.workers import blocks, map_tasks


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf, True, "1", None, [1]])
def test_a_positive_number_is_nothing_else(value):
    with pytest.raises(ValueError, match="C must be a positive number"):
        require_number("C", value)


def test_a_range_has_its_ends_only_if_asked():
    assert require_number("share", np.float32(1), 0, 1, ends=True) == 1.0
    with pytest.raises(ValueError, match="rate must be between 0 and 1; got 1"):
        require_number("rate", 1, 0, 1)


def test_an_unknown_choice_gets_the_nearest_or_all():
    assert require_choice("loss", "hinge", ["hinge", "squared"]) == "hinge"
    with pytest.raises(ValueError, match="Did you mean 'squared'"):
        require_choice("loss", "square", ["hinge", "squared"])
    with pytest.raises(ValueError, match="Choose from hinge, squared"):
        require_choice("loss", [3], {"hinge": 1, "squared": 2})


def test_blocks_cover_the_rows_and_results_keep_their_order():
    rows = np.arange(10)
    sums = map_tasks(lambda block: rows[block].sum(), blocks(10, 4), "Adding", workers=2)
    assert sums == [6, 22, 17]
    assert blocks(2, 0) == [slice(0, 1), slice(1, 2)] and blocks(0, 5) == []


def test_an_output_may_not_replace_an_input_or_a_file_in_an_input_folder(tmp_path):
    (table := tmp_path / "week.csv").touch()
    (model := tmp_path / "old.qlab").touch()
    for out, source in ((table, tmp_path / "." / "week.csv"), (table, tmp_path)):
        with pytest.raises(ValueError, match="would replace"):
            require_not_an_input(out, None, "clamp", source)
    require_not_an_input(model, table)
    require_not_an_input(tmp_path / "new.qlab", tmp_path)
