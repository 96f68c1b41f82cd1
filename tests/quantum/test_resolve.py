import numpy as np
import pytest
from qiskit import QuantumCircuit, qasm3, qpy
from qiskit.circuit import Parameter
from qiskit.quantum_info import Statevector
from qiskit.transpiler import CouplingMap
from qiskit_ibm_runtime.fake_provider import FakeManilaV2
from sklearn.metrics.pairwise import rbf_kernel

import qlab
from qlab.quantum import resolve_kernel
from qlab.quantum.maps import ENTANGLEMENTS, MAPS

ROWS = np.random.default_rng(0).random((4, 12))


def pairs_of(circuit):
    wires = ([circuit.find_bit(qubit).index for qubit in step.qubits] for step in circuit.data)
    return [tuple(pair) for pair in wires if len(pair) == 2]


def test_the_iqp_map_has_its_closed_form():
    x = ROWS[0, :3]
    signs = 1 - 2 * (np.arange(8)[:, None] >> np.arange(3) & 1)
    pairs = ((signs @ x) ** 2 - x @ x) / 2
    state = Statevector(qlab.feature_map("iqp", 3, reps=1).assign_parameters(x))
    np.testing.assert_allclose(state, np.exp(-0.5j * (signs @ x + pairs)) / np.sqrt(8), atol=1e-12)


def test_the_hardware_efficient_map_is_layers_of_ry_and_cz():
    circuit = QuantumCircuit(3)
    for _ in range(2):
        for qubit in range(3):
            circuit.ry(ROWS[0, qubit], qubit)
        circuit.cz([0, 1], [1, 2])
    ours = qlab.feature_map("Hardware-efficient", 3).assign_parameters(ROWS[0, :3])
    assert Statevector(ours) == Statevector(circuit)


def test_the_covariant_map_cannot_tell_a_stabiliser_from_nothing():
    nothing, stabiliser, other = np.pi / 2 * np.array([[0] * 6, [0, 1, 1, 0, 0, 1], [0, 1, 0, 0, 0, 0]])
    K = resolve_kernel("covariant", columns=6)([nothing], [stabiliser, other])
    np.testing.assert_allclose(K, [[1, 0]], atol=1e-12)
    angle = Parameter("θ")
    trainable = qlab.feature_map("covariant", 3, angle=angle)
    assert trainable.assign_parameters({angle: np.pi / 2}).num_parameters == 6


@pytest.mark.parametrize("layout", [FakeManilaV2(), CouplingMap.from_line(7)])
def test_each_coupler_of_a_backend_is_entangled_once(layout):
    assert pairs_of(qlab.feature_map("iqp", 4, 1, layout)) == [(0, 1), (1, 2), (2, 3)]
    with pytest.raises(ValueError, match="coupling map has"):
        qlab.feature_map("zz", 8, entanglement=layout)


@pytest.mark.parametrize("shape", [(2000,), (10**9, 1, "linear"), (3, 10**9)])
def test_an_absurd_size_is_refused(shape):
    with pytest.raises(ValueError, match=r"5,000|200,000"):
        qlab.feature_map("zz", *shape)


@pytest.mark.parametrize("name", MAPS)
def test_a_name_gets_the_fewest_qubits_that_take_the_columns(name):
    for layout in ENTANGLEMENTS:
        kernel = resolve_kernel(name, columns=7, entanglement=layout)
        narrower = qlab.feature_map(name, kernel.circuit.num_qubits - 1, entanglement=layout)
        assert narrower.num_parameters < 7 <= kernel.num_features


@pytest.mark.parametrize("spelling", ["x[{}]", "x{}", "x_{}"])
def test_numbered_inputs_keep_their_columns_by_every_route(spelling, tmp_path):
    circuit = QuantumCircuit(12)
    for qubit in range(12):
        circuit.ry((qubit + 1) / 5 * Parameter(spelling.format(qubit)), qubit)
    halves = (ROWS[:, None] - ROWS) * np.arange(1, 13) / 10
    (tmp_path / "map.qasm").write_text(qasm3.dumps(circuit))
    with (tmp_path / "map.qpy").open("wb") as file:
        qpy.dump(circuit, file)
    kernels = [resolve_kernel(each) for each in (circuit, tmp_path / "map.qasm", str(tmp_path / "map.qpy"))]
    for kernel in *kernels, qlab.FidelityKernel(qasm3.loads(qasm3.dumps(circuit))):
        np.testing.assert_allclose(kernel(ROWS), np.prod(np.cos(halves) ** 2, axis=2), atol=1e-12)


def test_a_function_gets_the_settings_that_it_takes():
    by_place = resolve_kernel(lambda n, layers: qlab.feature_map("iqp", n, layers), qubits=2, reps=3)
    assert len(pairs_of(by_place.circuit)) == 3
    own_default = resolve_kernel(lambda n, layers=5: qlab.feature_map("iqp", n, layers), qubits=2)
    assert len(pairs_of(own_default.circuit)) == 5
    assert resolve_kernel(lambda n: qlab.feature_map("z", n), columns=5, reps=3).num_features == 5


@pytest.mark.parametrize(
    ("description", "message"),
    [("zzz", "Did you mean 'zz'"), ("zz", "number of qubits"), (3, "a circuit or a kernel")],
)
def test_a_bad_description_is_named(description, message):
    with pytest.raises(ValueError, match=message):
        resolve_kernel(description)


def test_the_rbf_kernel_is_scikit_learns():
    kernel = resolve_kernel("RBF", columns=12).replace(bandwidth=0.5)
    np.testing.assert_allclose(kernel(ROWS), rbf_kernel(ROWS, gamma=0.25))
