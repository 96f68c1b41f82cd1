"""A notebook's parameters: what it declares, and checked values for them."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import yaml
from pydantic import FiniteFloat, TypeAdapter

from qlab._base.checks import suggestion

_TYPES = {kind.__name__: kind for kind in (int, float, bool, str, list, dict)}
_NOTHING = (None, "", "~", "null", "Null", "NULL", "None")


@dataclass(frozen=True)
class Parameter:
    annotation: str
    default: Any
    help: str


def declared(cell: str) -> dict[str, Parameter]:
    """The annotated literals of a `parameters` cell, each with the comment on its last line."""
    lines, parameters = cell.encode().splitlines(), {}
    for node in ast.parse(cell).body:
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.value:
            comment = lines[(node.end_lineno or 1) - 1][node.end_col_offset :].decode().lstrip(" #")
            default = None
            with suppress(ValueError):  # someone exploring may compute a value
                default = ast.literal_eval(node.value)
            parameters[node.target.id] = Parameter(ast.unparse(node.annotation), default, comment)
    return parameters


def read_parameter_file(path: Path) -> dict[str, Any]:
    """Every value as text, so that the declared type decides what `no`, `1e-3` and `10:00` mean."""
    try:
        with path.open("rb") as file:
            values = yaml.load(file, _TextLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if values and not isinstance(values, dict):
        raise ValueError(f"{path} must hold lines of the form `name: value`.")
    return values or {}


def checked(values: Mapping[str, Any], parameters: Mapping[str, Parameter], notebook: str) -> dict[str, Any]:
    """`values` in their declared types. An unknown name or a value of another type is an error."""
    converted = {}
    for name, value in values.items():
        if name not in parameters:
            raise ValueError(f"{notebook} has no parameter {name!r}. {suggestion(name, parameters)}")
        annotation = parameters[name].annotation
        try:
            converted[name] = _convert(value, eval(annotation, {"__builtins__": _TYPES}))
        except ValueError:
            hint = " Put text in quotes." if "str" in annotation and not isinstance(value, str) else ""
            raise ValueError(
                f"Parameter {name!r} of {notebook} must be {annotation}, "
                f"such as {parameters[name].default!r}; got {value!r}.{hint}"
            ) from None
    return converted


class _TextLoader(yaml.BaseLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value]
        for name in names:
            if names.count(name) > 1:
                raise yaml.YAMLError(f"{name!r} is set twice.")
        return super().construct_mapping(node, deep)


def _convert(value: Any, kind: Any) -> Any:
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if origin is UnionType:
        written_as_list = isinstance(value, str) and value.startswith("[")
        # Anything can be read as text, and then as a list of one, so those two come last.
        last = {str: 1, list: 0 if written_as_list else 2, NoneType: -1}
        for option in sorted(parts, key=lambda part: last.get(get_origin(part) or part, 0)):
            with suppress(ValueError):
                return _convert(value, option)
    elif origin is NoneType:
        if value in _NOTHING:
            return None
    elif origin is list:
        items = _from_command_line(value, "[]")
        if isinstance(items, int | float):
            items = [items]
        if isinstance(items, list | tuple | range):
            return [_convert(item, parts[0]) if parts else item for item in items]
    elif origin is dict:
        entries = _from_command_line(value, "{}")
        if isinstance(entries, dict):
            if not parts:
                return entries
            return {_convert(key, parts[0]): _convert(item, parts[1]) for key, item in entries.items()}
    elif origin is str and isinstance(value, Path):
        return str(value)
    elif origin is bool or not isinstance(value, bool):
        return TypeAdapter(FiniteFloat if origin is float else origin).validate_python(value)
    raise ValueError(value)


def _from_command_line(value: Any, brackets: str) -> Any:
    """A list or mapping given as text, with or without its outer brackets."""
    if not isinstance(value, str):
        return value
    try:
        return yaml.load(value if value.startswith(brackets[0]) else value.join(brackets), _TextLoader)
    except yaml.YAMLError as error:
        raise ValueError(value) from error
