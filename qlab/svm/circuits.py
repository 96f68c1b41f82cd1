"""From what a user lists as kernels (names, circuits, files and functions) to named quantum kernels."""

import inspect
import io
import os
import re
import runpy
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from qiskit import QuantumCircuit, qasm3, qpy
from qiskit.circuit import ParameterVector

from qlab._base.checks import suggestion
from qlab._base.storage import content_hash, decode
from qlab.quantum import FidelityKernel, Kernel, feature_map
from qlab.quantum.maps import MAP_NAMES
from qlab.svm.qsvm import make_kernel, require_named_weights
from qlab.svm.saving import circuit_to_json

QUANTUM = (*MAP_NAMES, "projected", "packed")


@dataclass(frozen=True)
class Choice:
    """`source` is a built-in name, a circuit, a kernel, or a function (qubits, reps) that gives either."""

    name: str
    source: Any

    @property
    def built_in(self) -> bool:
        return isinstance(self.source, str)

    @property
    def is_estimator(self) -> bool:
        return hasattr(self.source, "fit")

    @property
    def is_classical(self) -> bool:
        """Whether it is an estimator with no feature map in it, at any depth of a pipeline or a search."""
        if not self.is_estimator:
            return False
        parts = [self.source, *self.source.get_params().values()]
        owners = [getattr(part, "__self__", part) for part in parts]  # as in SVC(kernel=kernel.evaluate)
        return all(getattr(owner, "feature_map", "rbf") == "rbf" for owner in owners)

    def is_one_of(self, names: Collection[str]) -> bool:
        return self.built_in and self.source in names

    @property
    def settings(self) -> tuple[str, ...]:
        """Which of qubits, reps and entanglement it takes."""
        if isinstance(self.source, QuantumCircuit | Kernel):
            return ()
        entangles = self.source != "z" if self.built_in else "entanglement" in self._arguments
        return ("qubits", "reps", "entanglement") if entangles else ("qubits", "reps")

    @property
    def own_entanglement(self) -> Any:
        """The default of a function's `entanglement` argument, or None."""
        argument = self._arguments.get("entanglement")
        return None if argument is None or argument.default is argument.empty else argument.default

    @property
    def _arguments(self) -> Mapping[str, inspect.Parameter]:
        is_function = not isinstance(self.source, str | QuantumCircuit | Kernel)
        return inspect.signature(self.source).parameters if is_function else {}

    def kernel(self, qubits: int = 1, reps: int = 1, entanglement: Any = "full") -> Kernel:
        """The exact kernel. Settings that it does not take are ignored."""
        if self.is_one_of(["packed"]):  # `make_kernel` would count its angles, not its qubits
            return FidelityKernel(feature_map("packed", qubits, reps, entanglement))
        if self.built_in:
            return make_kernel(self.source, qubits, reps, entanglement)
        made = self.source
        if self.settings:
            named = {"reps": reps, "entanglement": entanglement}
            named = {name: value for name, value in named.items() if name in self._arguments}
            made = made(qubits, **named) if "reps" in named else made(qubits, reps, **named)
        if not isinstance(made, QuantumCircuit | Kernel):
            raise ValueError(f"{self.name}({qubits}, {reps}) must give a circuit or a kernel; got {made!r}.")
        kernel = made.replace(shots=None) if isinstance(made, Kernel) else FidelityKernel(made)
        require_named_weights(kernel.circuit, one_family_is_data=True)
        return kernel


def as_list(value: Any) -> list[Any]:
    several = isinstance(value, Sequence | Set | Iterator | np.ndarray | pd.Series | pd.Index)
    return list(value) if several and not isinstance(value, str) else [value]


def read_choices(
    entries: Any, known: Collection[str], what: str, taken: Collection[str] = ()
) -> list[Choice]:
    """A choice for each entry of a list, or of a mapping from names. `known` holds the built-in names.

    An entry is named after its file, function, circuit or class, and is numbered if that name is taken.
    """
    choices: dict[str, Choice] = {}
    pairs = entries.items() if isinstance(entries, Mapping) else [("", entry) for entry in as_list(entries)]
    reserved = {*taken, *(entry.lower() for _, entry in pairs if isinstance(entry, str))}
    for given, entry in pairs:
        if isinstance(entry, str) and entry.lower() in known:
            choices[given or entry.lower()] = Choice(given or entry.lower(), entry.lower())
            continue
        loaded = _load(str(entry), known, what) if isinstance(entry, str | Path) else [(_name(entry), entry)]
        for own_name, source in loaded:
            if not (isinstance(source, QuantumCircuit) or callable(source) or hasattr(source, "fit")):
                raise ValueError(f"{what} must hold names, circuits, kernels or functions; got {source!r}.")
            if inspect.isclass(source) and hasattr(source, "fit"):
                source = source()
            name = stem = str(given or own_name)
            number = 1
            while name in choices or (name in reserved and not given):
                number += 1
                name = f"{stem} {number}"
            choices[name] = Choice(name, source)
    if not choices:
        raise ValueError(f"{what} must list one or more of {', '.join(known)}, or your own.")
    return list(choices.values())


def fingerprint(kernel: Kernel) -> str:
    """A hash that is the same in every process. QPY's bytes are not, since they hold random identifiers."""
    try:
        gates = circuit_to_json(kernel.circuit) | {"name": ""}
    except ValueError:  # a gate that has no standard form; its cells are then never taken for saved ones
        return uuid.uuid4().hex
    return content_hash(type(kernel).__name__, kernel.get_params() | {"circuit": gates})


def _name(source: Any) -> str:
    while isinstance(source, Kernel | partial):
        source = source.circuit if isinstance(source, Kernel) else source.func
    if isinstance(source, QuantumCircuit):
        return re.sub(r"^circuit-[\d-]+$", "circuit", source.name)  # Qiskit's number differs from run to run
    return getattr(source, "__name__", type(source).__name__).replace("<lambda>", "function")


def _load(entry: str, known: Collection[str], what: str) -> list[tuple[str, Any]]:
    path = Path(entry).expanduser()
    if path.suffix.lower() in (".qpy", ".qasm", ".qasm3"):
        return [(path.stem, circuit) for circuit in _read_circuits(path)]
    module, _, name = entry.rpartition(":")
    if not module:
        hint = suggestion(entry, known)
        raise ValueError(
            f"{what} must be built in, a .qpy or .qasm file, or module:function; got {entry!r}. {hint}"
        )
    # A file of the user's is read afresh, so that an edit counts, and what it defines reaches Dask by value.
    file = Path(module if module.endswith(".py") else module.replace(".", os.sep) + ".py").expanduser()
    try:
        names = (
            runpy.run_path(str(file)) if file.is_file() else dict(inspect.getmembers(import_module(module)))
        )
    except ImportError as error:
        raise ValueError(f"{entry} cannot be imported from {Path.cwd()}: {error}.") from error
    if name not in names:
        raise ValueError(f"{module} has no {name!r}. {suggestion(name, names, 'Check its spelling.')}")
    return [(name, names[name])]


def _read_circuits(path: Path) -> list[QuantumCircuit]:
    data, is_qpy = path.read_bytes(), path.suffix.lower() == ".qpy"
    try:
        return qpy.load(io.BytesIO(data)) if is_qpy else [_with_vectors(qasm3.loads(decode(data, path)))]
    except Exception as error:  # both parsers raise many kinds
        kind = "QPY" if is_qpy else "OpenQASM 3"
        raise ValueError(f"{path} cannot be read as {kind}: {str(error) or 'a syntax error.'}") from error


def _with_vectors(circuit: QuantumCircuit) -> QuantumCircuit:
    """OpenQASM spells x[10] as _x_10_, which sorts before _x_2_ and so would get another column."""
    found = {p: match for p in circuit.parameters if (match := re.fullmatch(r"_(\w+)_(\d+)_", p.name))}
    length = max((int(match[2]) + 1 for match in found.values()), default=0)
    vectors = {stem: ParameterVector(stem, length) for stem in {match[1] for match in found.values()}}
    return circuit.assign_parameters({p: vectors[match[1]][int(match[2])] for p, match in found.items()})
