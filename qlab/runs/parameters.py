"""A notebook's parameters: what it declares, and checked values for them."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial, reduce
from operator import or_
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin

import yaml
from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter

from qlab._base.checks import suggestion
from qlab._base.storage import decode

_TYPES = {kind.__name__: kind for kind in (int, float, bool, str, list, dict)}
_BRACKETS = {list: "[]", dict: "{}"}
_NOTHING = ("", "~", "null", "Null", "NULL", "None")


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


def read_parameter_file(path: Path, encoding: str | None = None) -> dict[str, Any]:
    """Every value as text, so that the declared type decides what `no`, `1e-3` and `10:00` mean."""
    try:
        values = yaml.load(decode(path.read_bytes(), path, encoding), _TextLoader)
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
            converted[name] = _adapter(annotation).validate_python(value)
        except (ValueError, yaml.YAMLError):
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


@cache
def _adapter(annotation: str) -> TypeAdapter[Any]:
    kind = eval(annotation, {"__builtins__": _TYPES})
    return TypeAdapter(_from_text(kind), config=ConfigDict(allow_inf_nan=False))


def _from_text(kind: Any) -> Any:
    """The type for Pydantic, with each of its parts also read from what a user types."""
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if origin is UnionType:
        # Anything can be read as text, and then as a list of one, so those two come last.
        ranks = {NoneType: -1, str: 1, list: 2}
        options = sorted(parts, key=lambda part: ranks.get(get_origin(part) or part, 0))
        either = reduce(or_, (_from_text(option) for option in options))
        unfold = BeforeValidator(partial(_unfold, any(get_origin(part) is list for part in parts)))
        return Annotated[either, Field(union_mode="left_to_right"), unfold]
    inner = origin[tuple(map(_from_text, parts))] if parts else origin
    return Annotated[inner, BeforeValidator(partial(_read, origin))]


def _unfold(takes_lists: bool, value: Any) -> Any:
    return _read(list, value) if takes_lists and isinstance(value, str) and value.startswith("[") else value


def _read(kind: Any, value: Any) -> Any:
    if isinstance(value, bool) and kind is not bool:
        raise ValueError(value)
    if kind is NoneType and isinstance(value, str) and value in _NOTHING:
        return None
    if isinstance(value, str) and (brackets := _BRACKETS.get(kind)):  # the outer pair is optional
        return yaml.load(value if value.startswith(brackets[0]) else value.join(brackets), _TextLoader)
    if kind is list and isinstance(value, int | float | None):
        return [value]
    return str(value) if isinstance(value, Path) else value
