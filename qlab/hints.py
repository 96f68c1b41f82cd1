"""Messages suggest Python keywords. A command shows the same advice as its own options."""

import json
import re
from collections.abc import Callable

SINGLE, DOUBLE = "'", '"'
_TEXT = r'"[^"\\\x00-\x1f]*"'
_PAIR = rf"{_TEXT}: {_TEXT}"
_KEYWORD = re.compile(
    rf"\b(?P<name>columns|label|timezone|encode|max_rows)="
    rf"(?P<value>\{{{_PAIR}(?:, {_PAIR})*\}}|{_TEXT}|False|\d+)"
)


def as_options(message: str) -> str:
    """`timezone="UTC"` becomes `--timezone UTC`."""

    def option(name: str, value: str) -> str:
        if value == "False":
            return f"--no-{name}"
        if name == "columns":
            pairs = json.loads(value).items()
            return " ".join(f"--column {_quoted(f'{role}={column}')}" for role, column in pairs)
        return f"--{name.replace('_', '-')} {_quoted(str(json.loads(value)))}"

    return _reword(message, option)


def as_parameters(message: str) -> str:
    """`timezone="UTC"` becomes `-p timezone UTC`."""

    def parameter(name: str, value: str) -> str:
        if name != "columns":
            return f"-p {name} {_quoted(value.strip(DOUBLE))}"
        pairs = (f"{role}: {_quoted(column, SINGLE)}" for role, column in json.loads(value).items())
        return f'-p columns "{{{", ".join(pairs)}}}"'

    return _reword(message, parameter)


def columns_hint(**roles: str) -> str:
    """The keyword of `read_calls`, in the one spelling that commands can reword."""
    return f"columns={json.dumps(roles, ensure_ascii=False)}"


def _reword(message: str, spell: Callable[[str, str], str]) -> str:
    return _KEYWORD.sub(lambda found: spell(found["name"], found["value"]), message)


def _quoted(word: str, quote: str = DOUBLE) -> str:
    """Double quotes work in the shells of every system."""
    return word if re.fullmatch(r"[\w./=-]+", word) else f"{quote}{word}{quote}"
