"""A fitted classifier in one NPZ file: its arrays, and JSON for all else. Nothing in a file is ever run."""

import ast
import json
import operator
from collections.abc import Mapping
from dataclasses import fields
from datetime import date
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import ParameterExpression, ParameterVector
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit.exceptions import QiskitError
from sklearn.base import BaseEstimator

import qlab
from qlab._base.checks import require_count
from qlab._base.storage import read_arrays, write_arrays
from qlab.quantum.kernel import FidelityKernel, Kernel
from qlab.quantum.maps import plain_name
from qlab.quantum.projected import ProjectedKernel
from qlab.quantum.resolve import KERNEL_NAMES, RBFKernel, has_weights
from qlab.quantum.trainable import TrainableFidelityKernel
from qlab.svm.columns import Categories, ColumnEncoder
from qlab.svm.solvers import Solution

Part = TypeVar("Part", bound=type)

VERSION = 2
MOST_QUBITS = 100_000
REMEDY = "Train the model again."
# All that a file can ask to be built. The classes that import this module join through `storable`.
PARTS: dict[str, Any] = {
    part.__name__: part
    for part in (ColumnEncoder, Categories, Solution, FidelityKernel, ProjectedKernel, RBFKernel)
}
GATES = {
    name: gate.base_class
    for name, gate in get_standard_gate_name_mapping().items()
    if name not in ("measure", "reset", "delay")
}
OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}
FUNCTIONS = {name: name for name in ("sin", "cos", "tan", "exp", "log", "abs", "sign")}
FUNCTIONS |= {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "conj": "conjugate"}


def storable(part: Part) -> Part:
    """Let files hold instances of this class. Its name and attributes then are part of the format.

    Changing them needs a new `VERSION`, and a static method `_upgrade(attributes, version)` on the class,
    which turns the attributes from a file of an older version into today's. Inner parts are upgraded first.
    """
    PARTS[part.__name__] = part
    return part


def save(model: BaseEstimator, path: str | Path) -> None:
    arrays: dict[str, np.ndarray] = {}
    content = {"format": "qlab model", "qlab": qlab.__version__, "model": _to_json(model, arrays)}
    write_arrays(path, VERSION, json=np.frombuffer(json.dumps(content).encode(), np.uint8), **arrays)


def read_model(path: str | Path) -> Any:
    """What `save` stored, once it has shown that it can score."""
    arrays = read_arrays(path, VERSION, REMEDY)
    try:
        model = _from_json(json.loads(arrays["json"].tobytes())["model"], arrays)
        # Parts that do not fit together should fail here, and not halfway through a user's table.
        if not np.isfinite(model._try_out()).all():
            raise ValueError("The model gives no score.")
    except (
        *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError),
        *(SyntaxError, RecursionError, QiskitError),
    ) as error:
        raise ValueError(f"{path} is damaged or is not a qlab model. {REMEDY}") from error
    return model


def _to_json(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Plain values stay. Anything else becomes {its kind: its content}, and arrays go to `arrays`."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Path | date):
        return str(value)
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            return {"objects": _to_json(value.tolist(), arrays)}
        arrays[name := f"array_{len(arrays)}"] = value
        return {"array": name}
    if isinstance(value, Mapping):
        return {"mapping": _to_json(list(value.items()), arrays)}
    if isinstance(value, TrainableFidelityKernel):
        return _to_json(value.bound(), arrays)
    if isinstance(value, QuantumCircuit):
        return {"circuit": circuit_to_json(value)}
    if PARTS.get(kind := type(value).__name__) is type(value):
        return {kind: {name: _to_json(item, arrays) for name, item in _attributes(value).items()}}
    if isinstance(value, list | tuple | range | pd.Series | pd.Index):
        return [_to_json(item, arrays) for item in value]
    raise ValueError(f"A model that holds a {kind} cannot be stored as arrays and JSON.")


def _attributes(part: Any) -> dict[str, Any]:
    if isinstance(part, Kernel):
        # Which simulator ran does not change an exact kernel.
        settings = part.get_params() | {"simulator": None, "weights_": part.weights_}
        return {name: item for name, item in settings.items() if item is not None}
    if not isinstance(part, BaseEstimator):
        return {field.name: getattr(part, field.name) for field in fields(part)}
    attributes = {name: item for name, item in vars(part).items() if not name.startswith(("_sk", "_meta"))}
    if "feature_map" in attributes and not _describes_itself(part):
        kernel = part.kernel_.replace(circuit=part.kernel_.circuit, bandwidth=1.0)
        attributes |= {"feature_map": kernel, "weights": None, "initial": None}
        attributes |= {"entanglement": None} if "entanglement" in attributes else {}
    return attributes


def _describes_itself(model: Any) -> bool:
    """Whether a model's settings can be stored as they are. If not, the kernel that they gave stands in.

    Weights are stored as trained. A function or a file would be run or read by whoever fits the model again.
    """
    source, layout = model.feature_map, getattr(model, "entanglement", None)
    is_name = isinstance(source, str) and plain_name(source) in ("auto", *KERNEL_NAMES)
    is_plain = is_name or isinstance(source, QuantumCircuit | Kernel | RBFKernel)
    return is_plain and isinstance(layout, str | list | None) and not has_weights(model.weights)


def _from_json(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [_from_json(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "array":
        return arrays[content]
    if kind == "objects":
        return np.array(_from_json(content, arrays), object)
    if kind == "mapping":
        return dict(_from_json(content, arrays))
    if kind == "circuit":
        return _circuit_from_json(content)
    attributes = {name: _from_json(item, arrays) for name, item in content.items()}
    return _build(PARTS[kind], attributes, int(arrays["format_version"]))


def _build(part: Any, attributes: dict[str, Any], version: int) -> Any:
    if version < VERSION and hasattr(part, "_upgrade"):
        attributes = part._upgrade(attributes, version)
    if issubclass(part, Kernel):
        weights = attributes.pop("weights_", None)
        kernel = part(**attributes)
        kernel.weights_ = weights
        return kernel
    if not issubclass(part, BaseEstimator):
        return part(**attributes)
    if any(callable(getattr(part, name, None)) for name in attributes):
        raise ValueError("An attribute would hide a method.")
    estimator = part()
    vars(estimator).update(attributes)
    return estimator


def circuit_to_json(circuit: QuantumCircuit) -> dict[str, Any]:
    """Standard gates, with each angle as a formula in x[0], x[1] and so on."""
    plain = circuit.assign_parameters(ParameterVector("x", circuit.num_parameters)[:])
    if not all(step.is_standard_gate() or step.name == "barrier" for step in plain.data):
        try:
            plain = transpile(plain, basis_gates=["u", "cx"], optimization_level=0)
        except QiskitError as error:
            raise ValueError(
                f"Only a circuit that comes down to standard gates can be stored: {error}"
            ) from None
    gates = [
        [step.name, [plain.find_bit(qubit).index for qubit in step.qubits], list(map(str, step.params))]
        for step in plain.data
        if step.name != "barrier"
    ]
    sizes = {"qubits": circuit.num_qubits, "parameters": circuit.num_parameters}
    return {"name": circuit.name, **sizes, "phase": str(plain.global_phase), "gates": gates}


def _circuit_from_json(stored: dict[str, Any]) -> QuantumCircuit:
    qubits, parameters = (require_count(key, stored[key], 1, MOST_QUBITS) for key in ("qubits", "parameters"))
    x = ParameterVector("x", parameters)

    def angle(formula: str) -> Any:
        return _evaluate(ast.parse(formula, mode="eval").body, x)

    circuit = QuantumCircuit(qubits, name=stored["name"], global_phase=angle(stored["phase"]))
    for name, wires, formulas in stored["gates"]:
        circuit.append(GATES[name](*map(angle, formulas)), wires, copy=False)
    return circuit


def _evaluate(node: ast.expr, x: ParameterVector) -> ParameterExpression | float:
    """Arithmetic on numbers and parameters, and nothing else."""
    match node:
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.Subscript(ast.Name("x"), ast.Constant(int() as position)):
            return x[position]
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand, x)
        case ast.BinOp(left, operation, right):
            return OPERATORS[type(operation)](_evaluate(left, x), _evaluate(right, x))
        case ast.Call(ast.Name(name), [argument]):
            inner = _evaluate(argument, x)
            method = FUNCTIONS[name]
            return getattr(np, method)(inner) if isinstance(inner, float) else getattr(inner, method)()
    raise ValueError(f"An angle holds {ast.unparse(node)!r}.")
