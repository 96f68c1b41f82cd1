"""Tell a student whether the answer to a notebook's exercise is right."""

from collections.abc import Callable
from typing import Any

RIGHT = "That is right."


def check(answer: Any, is_right: Callable[[Any], Any], hint: str) -> None:
    """Say whether an exercise's answer is right.

    Parameters
    ----------
    answer : object
        What the student worked out, or `...` while the exercise is not done.
    is_right : callable
        Takes the answer and returns whether it is right. It is not called for `...`.
    hint : str
        What to think about after a wrong answer.

    Examples
    --------
    >>> check(8, lambda amplitudes: amplitudes == 2**3, "Each qubit doubles their number.")
    That is right.
    """
    parts = answer if isinstance(answer, tuple | list) else [answer]
    if any(part is ... for part in parts):
        print("Not answered yet.")
        return
    try:
        print(RIGHT if is_right(answer) else f"That is not right yet. {hint}")
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        print(f"That is not the kind of answer that is asked for ({error}). {hint}")
