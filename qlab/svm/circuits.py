"""From what a user lists as kernels (names, circuits, files and functions) to named quantum kernels."""

import io
import re
import runpy
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from importlib import import_module
from inspect import getmembers, isclass, signature
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from qiskit import QuantumCircuit, qasm3, qpy
from qiskit.circuit import ParameterVector

from qlab._base.checks import suggestion
from qlab._base.storage import decode
from qlab.quantum import FidelityKernel, Kernel, ProjectedKernel, feature_map
from qlab.quantum.maps import MAP_NAMES
from qlab.svm.qsvm import require_named_weights

QUANTUM = (*MAP_NAMES, "projected", "packed")


def as_list(value: Any) -> list[Any]:
    several = isinstance(value, Sequence | Set | Iterator | np.ndarray | pd.Series | pd.Index)
    return list(value) if several and not isinstance(value, str) else [value]


def read_sources(
    entries: Any, known: Collection[str], what: str, taken: Collection[str] = ()
) -> dict[str, Any]:
    """Each entry of a list or a mapping by name, as one of the `known` words or as an object, loaded.

    An entry without a name is called after its file, function, circuit or class, with a number if need be.
    """
    pairs = entries.items() if isinstance(entries, Mapping) else [("", entry) for entry in as_list(entries)]
    reserved = {*taken, *(entry.lower() for _, entry in pairs if isinstance(entry, str))}
    sources: dict[str, Any] = {}
    for given, entry in pairs:
        if isinstance(entry, str) and entry.lower() in known:
            sources[given or entry.lower()] = entry.lower()
            continue
        for own_name, source in _load(entry, known, what):
            if not (isinstance(source, QuantumCircuit) or callable(source) or hasattr(source, "fit")):
                raise ValueError(f"{what} must hold names, circuits, kernels or functions; got {source!r}.")
            name, number = str(given or own_name), 1
            while name in sources or (name in reserved and not given):
                number += 1
                name = f"{given or own_name} {number}"
            sources[name] = source() if isclass(source) and hasattr(source, "fit") else source
    if not sources:
        raise ValueError(f"{what} must list one or more of {', '.join(known)}, or your own.")
    return sources


def build_kernel(
    source: Any, qubits: int, reps: int | None, entanglement: Any, default_entanglement: str
) -> tuple[Kernel, dict[str, Any]]:
    """The exact kernel of a name, a function, a circuit or a kernel, and the settings that it took."""
    settings: dict[str, Any] = {"reps": (1 if source == "packed" else 2) if reps is None else reps}
    if isinstance(source, str):
        if source != "z":
            settings["entanglement"] = entanglement or default_entanglement
        if source == "projected":
            return ProjectedKernel(feature_map("zz", qubits, **settings)), settings
        return FidelityKernel(feature_map(source, qubits, **settings)), settings
    if isinstance(source, QuantumCircuit | Kernel):
        made, settings = source, {}
    else:
        arguments = signature(source).parameters
        if entanglement and "entanglement" in arguments:
            settings["entanglement"] = entanglement
        made = source(qubits, **settings) if "reps" in arguments else source(qubits, *settings.values())
    if not isinstance(made, QuantumCircuit | Kernel):
        raise ValueError(f"{_name(source)} must give a circuit or a kernel; got {made!r}.")
    kernel = made.replace(shots=None) if isinstance(made, Kernel) else FidelityKernel(made)
    require_named_weights(kernel.circuit, one_family_is_data=True)
    return kernel, settings


def _name(source: Any) -> str:
    source = source.circuit if isinstance(source, Kernel) else source
    if isinstance(source, QuantumCircuit):
        return re.sub(r"^circuit-[\d-]+$", "circuit", source.name)  # Qiskit's number differs from run to run
    return getattr(source, "__name__", type(source).__name__).replace("<lambda>", "function")


def _load(entry: Any, known: Collection[str], what: str) -> list[tuple[str, Any]]:
    """What an entry stands for, with names. A QPY file may hold several circuits."""
    if not isinstance(entry, str | Path):
        return [(_name(entry), entry)]
    path = Path(entry).expanduser()
    if path.suffix.lower() in (".qpy", ".qasm", ".qasm3"):
        return [(path.stem, circuit) for circuit in _read_circuits(path)]
    module, _, name = str(entry).rpartition(":")
    if not module:
        forms = "built in, a .qpy or .qasm file, or module:function"
        raise ValueError(f"{what} must be {forms}; got {entry!r}. {suggestion(entry, known)}")
    # A file of the user's is read afresh, so that an edit counts.
    file = Path(module if module.endswith(".py") else module.replace(".", "/") + ".py").expanduser()
    try:
        names = runpy.run_path(str(file)) if file.is_file() else dict(getmembers(import_module(module)))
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
