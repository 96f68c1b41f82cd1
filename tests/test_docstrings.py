"""The docstrings are the reference, so every public callable explains each of its parameters."""

import inspect
import re

import pytest

import qlab


def public_objects(module):
    defined_here = [
        n for n, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__
    ]
    for name in getattr(module, "__all__", [name for name in defined_here if not name.startswith("_")]):
        item = getattr(module, name)
        if inspect.ismodule(item):
            yield from public_objects(item)
        elif callable(item) and getattr(item, "__module__", "").startswith("qlab"):
            yield item
            if inspect.isclass(item):
                yield from own_methods(item)


def own_methods(cls):
    for name, method in inspect.getmembers(cls, inspect.isroutine):
        ours = (getattr(method, "__module__", None) or "").startswith("qlab")
        if ours and callable(method) and not name.startswith("_"):
            yield method


PUBLIC = {f"{item.__module__}.{item.__qualname__}": item for item in public_objects(qlab)}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_callable_names_every_parameter(name):
    item = PUBLIC[name]
    text = inspect.getdoc(item)
    assert text, "no docstring"
    if inspect.isclass(item) and item.__init__ is not None and not inspect.isfunction(item.__init__):
        return  # such as a plain exception
    signature = inspect.signature(item)
    assert "_SupportsArray" not in str(signature), "use `from __future__ import annotations`"
    entries = re.findall(r"^([*\w, ]+?)(?: : .*)?$\n {4}\S", text, re.M)
    explained = {word for entry in entries for word in re.findall(r"\w+", entry)}
    assert set(signature.parameters) - {"self", "cls"} - explained == set()
