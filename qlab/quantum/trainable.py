"""Which parameters of a circuit are weights, and a kernel that holds values for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector
from qiskit_machine_learning.kernels import TrainableKernel

from qlab.quantum.kernel import FidelityKernel
from qlab.quantum.maps import split_name

Weights: TypeAlias = Sequence[Parameter | ParameterVector | str] | Parameter | ParameterVector | str
# In a trained circuit's metadata, which goes with it into another kernel or a QPY file.
TRAINED_MARK = "qlab_trained"


class CircuitWeights:
    """The `parameters` of a circuit that are weights, in the order given. The others take the columns."""

    def __init__(self, circuit: QuantumCircuit, weights: Weights) -> None:
        self.circuit = circuit
        self.parameters = _find_weights(circuit, weights)
        positions = {parameter: position for position, parameter in enumerate(circuit.parameters)}
        self.positions = [positions.pop(weight) for weight in self.parameters]
        self.data_positions = list(positions.values())

    def in_order(self, given: Any, present: np.ndarray | None = None) -> np.ndarray:
        """A value for each weight, from one number, one for each, or a dict of changes to the `present`."""
        count = len(self.parameters)
        if isinstance(given, Mapping):
            by_weight = {} if present is None else dict(zip(self.parameters, present, strict=True))
            for key, value in given.items():
                weights = _find_weights(self.circuit, key)
                if np.size(value) not in (1, len(weights)):
                    raise ValueError(f"{key} has {len(weights)} weights; got {np.size(value)} numbers.")
                by_weight.update(zip(weights, np.broadcast_to(value, len(weights)), strict=True))
            given = [by_weight.get(weight, np.nan) for weight in self.parameters]
        values = np.ravel(given).astype(float) if np.ndim(given) else np.full(count, float(given))
        if len(values) != count or not np.isfinite(values).all():
            raise ValueError(f"The {count} weights need a number each; got {np.isfinite(values).sum()}.")
        return values

    def beside(self, angles: np.ndarray, values: np.ndarray) -> np.ndarray:
        """All the circuit's parameters for each row of `angles`, with the weights at `values`."""
        table = np.empty((len(angles), self.circuit.num_parameters))
        table[:, self.data_positions] = angles
        table[:, self.positions] = values
        return table

    def bind(self, values: np.ndarray) -> QuantumCircuit:
        bound = self.circuit.assign_parameters(dict(zip(self.parameters, values.tolist(), strict=True)))
        bound.name = self.circuit.name
        bound.metadata = self.circuit.metadata | {TRAINED_MARK: True}
        return bound


@dataclass(eq=False, repr=False)
class TrainableFidelityKernel(FidelityKernel, TrainableKernel):
    """A `FidelityKernel` with weights, for qiskit-machine-learning's `QuantumKernelTrainer`.

    Parameters
    ----------
    circuit : QuantumCircuit
        A unitary circuit with parameters for the data and for the weights.
    training_parameters : Parameter, ParameterVector, str, or a list of them
        The weights. Columns bind the other parameters, in order.
    bandwidth : float
        The factor on the data. It does not scale the weights.
    shots, seed, simulator, max_bond
        As for `FidelityKernel`.
    initial : float, array-like or dict, optional
        The weights' values. It follows each assignment.
    """

    training_parameters: Any = ()
    initial: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._weights = CircuitWeights(self.circuit, self.training_parameters)
        self._num_features = len(self._weights.data_positions)
        self._training_parameters = self._weights.parameters
        initial = None if self.initial is None else self._weights.in_order(self.initial)
        vars(self).update(training_parameters=self._weights.parameters, initial=initial)

    @property
    def parameter_values(self) -> np.ndarray:
        """The weights' present values."""
        if self.initial is None:
            raise ValueError("The weights have no values yet. Train them, or pass initial.")
        return np.array(self.initial)

    def assign_training_parameters(self, parameter_values: Any) -> None:
        """Give the weights new values.

        Parameters
        ----------
        parameter_values : float, array-like or dict
            One number for all weights, one for each in their order, or a dict of those that change. A key
            may be a whole vector or a name, as in Qiskit's `assign_parameters`.
        """
        self._configure({"initial": self._weights.in_order(parameter_values, self.initial)})

    def bound(self) -> FidelityKernel:
        """Return a plain kernel, whose circuit has the present weights in it, as its `weights_`."""
        kernel = self._plain(circuit=self._weights.bind(self.parameter_values))
        kernel.weights_ = self.parameter_values
        return kernel

    def _plain(self, **changes: Any) -> FidelityKernel:
        settings = self.get_params() | changes
        del settings["training_parameters"], settings["initial"]
        return FidelityKernel(**settings)

    def _parameter_values(self, rows: np.ndarray) -> np.ndarray:
        return self._weights.beside(self.bandwidth * rows, self.parameter_values)


def _find_weights(circuit: QuantumCircuit, weights: Weights) -> list[Parameter]:
    """The weights in the order given, or in the circuit's order if they come as a set."""
    parameters = list(circuit.parameters)
    # A kernel renames parameters that Qiskit would misorder, so w[3] is also found as _w_3_ or w3.
    named: dict[Any, list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        family, number = split_name(parameter.name)
        named[family, number].append(parameter)
        named[family].append(parameter)
    named.update({parameter.name: [parameter] for parameter in parameters})
    found: list[Parameter] = []
    for entry in [weights] if isinstance(weights, Parameter | str) else weights:
        for name in map(str, entry if isinstance(entry, ParameterVector) else [entry]):
            matches = named.get(name) or named.get(split_name(name))
            if not matches:
                raise ValueError(f"The weight {name} is not a parameter of the circuit.")
            found += matches
    if isinstance(weights, set | frozenset):
        found.sort(key=parameters.index)
    if len(set(found)) < len(found):
        raise ValueError("A weight is named twice.")
    if not 0 < len(found) < len(parameters):
        raise ValueError(
            f"Of the circuit's {len(parameters)} parameters, some must be weights and some must be "
            f"left for the data; got {len(found)} weights."
        )
    return found
