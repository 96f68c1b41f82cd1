"""Errors that carry their advice as data, so that each interface can word it as its own options."""

import json
import os
import re
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Self

# "keywords" in Python, "options" in a command, and "parameters" in a kernel that `qlab run` started.
_AT_START = os.environ.get("QLAB_INTERFACE", "keywords")
INTERFACE: ContextVar[str] = ContextVar("interface", default=_AT_START)


class InputError(ValueError):
    """Input that can be read in several ways, or in none.

    Parameters
    ----------
    problem : str
        What is wrong or unclear, as a sentence.
    *advice : mapping
        Keyword arguments that would settle it, one mapping for each way. The message spells them as the
        running interface takes them.

    Examples
    --------
    >>> print(InputError("Two columns could be the label.", {"label": "y"}, {"label": "class"}))
    Two columns could be the label. Pass label="y" or label="class".
    """

    def __init__(self, problem: str, *advice: Mapping[str, Any]) -> None:
        super().__init__(problem, *advice)
        self.problem, self.advice = problem, advice

    def __str__(self) -> str:
        ways = " or ".join(spell(**options) for options in self.advice)
        return f"{self.problem} Pass {ways}." if ways else self.problem

    def about(self, subject: object) -> Self:
        """Give the same error, with what it concerns in front.

        Parameters
        ----------
        subject : object
            The file or the column.
        """
        return type(self)(f"{subject}: {self.problem}", *self.advice)


def spell(**options: Any) -> str:
    """Keyword arguments, as the user would type them in the interface that is running."""
    interface = INTERFACE.get()
    if interface == "keywords":
        return ", ".join(f"{name}={_as_python(value)}" for name, value in options.items())
    word = _as_option if interface == "options" else _as_parameter
    return " ".join(word(name, value) for name, value in options.items())


def _as_python(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | list | dict) else repr(value)


def _as_option(name: str, value: Any) -> str:
    option = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{option}" if value else f"--no-{option}"
    if isinstance(value, dict):  # columns={"time": "A"} is --column time=A, once for each role
        option, value = option.removesuffix("s"), [f"{key}={item}" for key, item in value.items()]
    return " ".join(f"--{option} {_quoted(item)}" for item in (value if isinstance(value, list) else [value]))


def _as_parameter(name: str, value: Any) -> str:
    if isinstance(value, dict):
        value = "{" + ", ".join(f"{key}: {_quoted(item, chr(39))}" for key, item in value.items()) + "}"
    elif isinstance(value, list):
        value = "[" + ", ".join(_quoted(item, "'") for item in value) + "]"
    return f"-p {name} {_quoted(value)}"


def _quoted(value: object, quote: str = '"') -> str:
    """Double quotes work in the shells of every system. Inside them, what a shell would run is escaped."""
    word = str(value)
    if re.fullmatch(r"[\w./=-]+", word):
        return word
    escaped = word.replace("'", "''") if quote == "'" else re.sub(r'(["$`])', r"\\\1", word)
    return f"{quote}{escaped}{quote}"
