"""Name the kernels and estimators that a user lists for a sweep or a comparison."""

from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from inspect import isclass
from typing import Any

import numpy as np
import pandas as pd
from qiskit import QuantumCircuit

from qlab.quantum import Kernel, resolve_kernel
from qlab.quantum.maps import plain_name
from qlab.quantum.resolve import load, require_named_weights


def as_list(value: Any) -> list[Any]:
    several = isinstance(value, Sequence | Set | Iterator | np.ndarray | pd.Series | pd.Index)
    return list(value) if several and not isinstance(value, str) else [value]


def is_estimator(source: object) -> bool:
    return hasattr(source, "fit")


def read_listed(
    entries: Any, known: Collection[str], what: str, taken: Collection[str] = ()
) -> dict[str, Any]:
    """Each entry of a list or a mapping by name, as one of the `known` words or as an object, loaded.

    An entry without a name is called after its file, function, circuit or class, with a number if need be.
    """
    pairs = entries.items() if isinstance(entries, Mapping) else [("", entry) for entry in as_list(entries)]
    spellings = {plain_name(word): word for word in known}
    words = [spellings.get(plain_name(entry)) if isinstance(entry, str) else None for _, entry in pairs]
    sources: dict[str, Any] = {}
    for (given, entry), word in zip(pairs, words, strict=True):
        if word:
            sources[given or word] = word
            continue
        for own_name, source in load(entry, known, what):
            reserved = sources if given else {*sources, *taken, *words}
            sources[_free_name(str(given or own_name), reserved)] = _checked(source, what)
    if not sources:
        raise ValueError(f"{what} must list one or more of {', '.join(known)}, or your own.")
    return sources


def _free_name(stem: str, reserved: Collection[str | None]) -> str:
    name, number = stem, 1
    while name in reserved:
        number += 1
        name = f"{stem} {number}"
    return name


def _checked(source: Any, what: str) -> Any:
    if is_estimator(source):
        return source() if isclass(source) else source
    if not isinstance(source, QuantumCircuit) and not callable(source):
        raise ValueError(f"{what} must hold names, circuits, kernels or functions; got {source!r}.")
    return source


def exact_kernel(source: Any, **shape: Any) -> Kernel:
    """What `resolve_kernel` gives, without shots, and with no weight left to be mistaken for a column."""
    kernel = resolve_kernel(source, **shape)
    if not isinstance(kernel, Kernel):
        raise ValueError(f'{kernel} is classical. Here its width follows the data, so list it as "rbf".')
    require_named_weights(kernel.circuit, one_family_is_data=True)
    return kernel.replace(shots=None)
