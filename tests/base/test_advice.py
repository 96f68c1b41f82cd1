import pickle
import shlex
from contextvars import copy_context

import pytest

from qlab import InputError
from qlab._base.advice import INTERFACE

ERROR = InputError(
    "Which?", {"max_rows": 60, "encode": False}, {"columns": {"time": "Call Date"}, "drop": ["a", "b"]}
)


def worded(error, interface):
    context = copy_context()
    context.run(INTERFACE.set, interface)
    return context.run(str, error)


@pytest.mark.parametrize(
    ("interface", "advice"),
    [
        ("keywords", 'max_rows=60, encode=False or columns={"time": "Call Date"}, drop=["a", "b"]'),
        ("options", '--max-rows 60 --no-encode or --column "time=Call Date" --drop a --drop b'),
        (
            "parameters",
            '-p max_rows 60 -p encode False or -p columns "{time: \'Call Date\'}" -p drop "[a, b]"',
        ),
    ],
)
def test_each_interface_gets_its_own_words(interface, advice):
    assert worded(ERROR.about("a.csv"), interface) == f"a.csv: Which? Pass {advice}."


def test_advice_survives_a_worker_process():
    assert pickle.loads(pickle.dumps(ERROR)).advice == ERROR.advice


def test_a_column_name_stays_one_word_of_a_command():
    name = 'say "a"; b'
    assert shlex.split(worded(InputError("", {"label": name}), "options")[:-1])[1:] == ["--label", name]
