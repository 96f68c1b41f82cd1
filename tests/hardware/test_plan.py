from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from qiskit import QuantumCircuit, qpy
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import efficient_su2, pauli_feature_map
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import Statevector
from qiskit_ibm_runtime.utils.validations import validate_isa_circuits

import qlab
from qlab import hardware
from qlab.hardware.circuits import pair_templates, row_templates
from qlab.hardware.methods import Pairs
from qlab.hardware.noise import NoisyTile
from qlab.hardware.planning import cut_into_chunks
from qlab.hardware.request import Request
from qlab.hardware.tomography import basis_angles
from qlab.quantum.maps import ENTANGLEMENTS, MAP_NAMES

ROWS = np.random.default_rng(0).random((30, 4))
PAPER = qlab.feature_map("zz", 4), ROWS[:20], ROWS[20:]


def fidelity(circuit, x, y):
    return (
        abs(Statevector(circuit.assign_parameters(x)).inner(Statevector(circuit.assign_parameters(y)))) ** 2
    )


def assert_templates_are_exact(circuit, as_written=False):
    rows = np.random.default_rng(1).uniform(-3, 3, (2, circuit.num_parameters))
    for template in pair_templates(circuit) + pair_templates(circuit, rewrite=False) * as_written:
        bound = template.assign_parameters([rows.flat[parameter.index] for parameter in template.parameters])
        bound.remove_final_measurements()
        assert Statevector(bound).probabilities()[0] == pytest.approx(fidelity(circuit, *rows), abs=1e-10)
    bases = np.arange(circuit.num_qubits)[None] % 3
    values = np.r_[rows[0], basis_angles(bases, bases % 2)[0]]
    expected = circuit.assign_parameters(rows[0])
    for qubit, basis in enumerate(bases[0]):
        for gate in (["h"], ["sdg", "h", "x"], [])[basis]:
            getattr(expected, gate)(qubit)
    for template in row_templates(circuit) + row_templates(circuit, rewrite=False) * as_written:
        bound = template.assign_parameters([values[parameter.index] for parameter in template.parameters])
        wires = [bound.find_bit(step.qubits[0]).index for step in bound.get_instructions("measure")]
        found = Statevector(bound.remove_final_measurements(inplace=False)).probabilities(wires)
        np.testing.assert_allclose(found, Statevector(expected).probabilities(), atol=1e-10)


@given(st.sampled_from(MAP_NAMES), st.integers(1, 5), st.integers(1, 3), st.sampled_from(ENTANGLEMENTS))
def test_templates_of_the_maps_are_exact(name, qubits, reps, entanglement):
    assert_templates_are_exact(qlab.feature_map(name, qubits, reps, entanglement))


@pytest.mark.parametrize(("qubits", "reps"), [(3, 3), (4, 1), (4, 2), (5, 2)])
def test_the_line_of_parities_is_exact(qubits, reps):
    circuit = qlab.feature_map("zz", qubits, reps)
    assert len(pair_templates(circuit)) == len(row_templates(circuit)) == 2
    assert_templates_are_exact(circuit)


GATES = st.sampled_from(["h", "cx", "rz", "rzz", "ry", "cz", "swap", "t"])


@given(st.lists(st.tuples(GATES, st.permutations(range(3))), max_size=14), st.booleans())
def test_templates_of_any_circuit_are_exact(gates, opens_with_h):
    x, circuit = ParameterVector("x", 2), QuantumCircuit(3)
    if opens_with_h:
        circuit.h(range(3))
    for index, (name, qubits) in enumerate([("rz", [0]), *gates]):
        angle = [x[index % 2] * (index + 1)] * name.startswith("r")
        getattr(circuit, name)(*angle, *qubits[: 2 if name in ("cx", "rzz", "cz", "swap") else 1])
    assert_templates_are_exact(circuit, as_written=True)


@pytest.mark.parametrize(
    "circuit", [efficient_su2(3, reps=1), pauli_feature_map(3, paulis=["Z", "ZZ", "ZZZ"])]
)
def test_many_parameters_bind_in_order_after_transpiling(circuit):
    rows = np.random.default_rng(2).random((2, circuit.num_parameters))
    plan = hardware.plan(circuit, rows, backend="fake_manila")
    (chances,) = NoisyTile(plan, plan.layout[0]).probabilities(plan.bindings(0))
    assert chances[:, 0, 0] == pytest.approx([fidelity(circuit, *rows), plan.inputs.calibration_values[0]])


@pytest.mark.parametrize(
    "name", ["fake_algiers", "fake_cairo", "fake_brisbane", "fake_fractional", "fake_london"]
)
def test_every_map_is_valid_and_exact_on_each_family_of_chips(name):
    backend = hardware.get_backend(name)
    for map_name in ("zz", "pauli", "zzphi", "z"):
        circuit = qlab.feature_map(map_name, 3)
        plan = hardware.plan(circuit, ROWS[:2, :3], backend=backend)
        validate_isa_circuits([plan.circuit], backend.target)
        (chances,) = NoisyTile(plan, plan.layout[0]).probabilities(plan.bindings(0))
        known = plan.inputs.calibration_values[0]
        assert chances[:, 0, 0] == pytest.approx([fidelity(circuit, *ROWS[:2, :3]), known])


def test_the_papers_390_jobs_are_one(torino):
    plan = replace(hardware.plan(*PAPER, backend=torino), replan=None)  # other prices have their own test
    assert (plan.jobs, plan.paper_jobs, len(plan.method)) == (1, 390, 390)
    assert plan.qpu_seconds == round(2 + 0.00035 * plan.executions) == 142
    assert plan.two_qubit_gates == plan.circuit.count_ops()["cz"] <= 36
    assert "142 s" in str(plan) and "390 jobs and 916 s" in str(plan) and "paper" not in str(plan)
    assert plan.costs()["unbatched_seconds"] == round(390 * 2.35) and "retired" in plan._repr_html_()


@pytest.mark.parametrize(("rows", "method"), [(5, "pairs"), (30, "states")])
def test_the_cheapest_way_includes_tiles_and_costs_what_it_says(rows, method):
    problem = qlab.feature_map("zz", 2), ROWS[:rows, :2]
    plan = hardware.plan(*problem, backend="fake_guadalupe")
    way = dict(plan.cheapest)
    price = way.pop("qpu_seconds")
    assert way["method"] == method and way["tiles"] > 1 and price < min(plan.prices.values())
    assert hardware.plan(*problem, backend="fake_guadalupe", **way).qpu_seconds == price
    assert f'{price} s, with method="{method}", tiles={way["tiles"]}' in str(plan)


def test_every_description_of_a_kernel_gives_the_same_plan(tmp_path):
    circuit, rows = qlab.feature_map("zz", 2), ROWS[:3, :2]
    with (tmp_path / "map.qpy").open("wb") as file:
        qpy.dump(circuit, file)
    plan = hardware.plan(circuit, rows, backend=0.01)
    for same in (
        "zz",
        tmp_path / "map.qpy",
        lambda n: qlab.feature_map("zz", n),
        qlab.FidelityKernel(circuit),
    ):
        plan.require_for(same, rows)
    scaled = qlab.ProjectedKernel(circuit, gamma="scale")
    assert hardware.plan(scaled, rows, backend=0.01).inputs.gamma == scaled.with_scale(rows).gamma != 1


def test_the_circuit_is_the_same_on_every_system(torino):
    # Qiskit's resynthesis of two-qubit blocks gave 58 SX and 2 X gates on Linux, and 58 and 5 on Windows.
    gates = hardware.plan(*PAPER, backend=torino).circuit.count_ops()
    assert (gates["cz"], gates["sx"], gates.get("x", 0)) == (36, 58, 0)


def test_a_plan_takes_no_budget_that_it_would_ignore():
    with pytest.raises(ValueError, match="takes no budget_seconds"):
        hardware.plan(*PAPER, budget_seconds=600)


def test_tiles_are_300_times_cheaper_and_never_touch(torino):
    plan = hardware.plan(*PAPER, backend=torino, tiles=12)
    assert plan.qpu_seconds < 390 * 15 / 300  # the paper measured 15 s a job
    tile_of = {qubit: index for index, tile in enumerate(plan.layout) for qubit in tile}
    assert len(tile_of) == 48
    assert all(tile_of[a] == tile_of[b] for a, b in torino.coupling_map if a in tile_of and b in tile_of)


def test_named_qubits_are_used_and_chosen_ones_are_better(torino):
    named = hardware.plan(*PAPER, backend=torino, qubits=np.array([3, 1, 2, 0]))
    assert named.layout == [[0, 1, 2, 3]]
    assert hardware.plan(*PAPER, backend=torino).survival > named.survival


def test_a_slow_repetition_rate_is_priced():
    plan = hardware.plan(qlab.feature_map("z", 4), ROWS[:20], backend="fake_berlin")
    assert plan.qpu_seconds == round(2 + (0.004 + 0.0001) * 200_000)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"backend": "fake_kyoto"}, "only noise.*error of 1"),
        ({"backend": "fake_nowhere"}, "Unknown backend.*fake_torino"),
        ({"backend": object()}, "got a object"),
        ({"circuit": "rbf"}, "classical"),
        ({"twirl_gates": "no"}, "True or False"),
        ({"test_only": True, "X_test": None}, "needs test rows"),
        ({"backend": 0.01, "decoupling": True}, "no gate lengths"),
        ({"X_train": np.ones((60_000, 4)).cumsum(0), "method": "states"}, "29 GB.*landmarks"),
        ({"backend": GenericBackendV2(3, seed=0)}, "no 4 working qubits"),
        ({"qubits": [0, 1, 3, 4]}, "no 4 working qubits that are connected"),
        ({"qubits": [0, 1, 2, 9]}, "qubits 0 to 4"),
        ({"qubits": [0, 1, 1, 2]}, "twice"),
        ({"budget": 600}, "Unknown option 'budget'.*budget_seconds"),
        ({"shots": 0}, "shots must be"),
        ({"shots": 10.5}, "shots must be"),
        ({"shots": 10**7}, "max_executions is 10,000,000"),
        ({"method": "state"}, "Did you mean 'states'"),
        ({"method": "states", "max_executions": 8000}, "81 circuits at 100 shots"),
        ({"circuit": qlab.FidelityKernel(PAPER[0]), "method": "projected"}, "not measure a FidelityKernel"),
        ({"circuit": qlab.ProjectedKernel(PAPER[0]), "method": "pairs"}, "not measure a ProjectedKernel"),
        (
            {"circuit": qlab.feature_map("z", 8), "X_train": np.eye(8), "X_test": None, "method": "states"},
            "at most 7 qubits.*Pairs take 40",
        ),
        ({"backend": 1.5}, "from 0 to 1"),
        ({"mode": "sessions"}, "Did you mean 'session'"),
        ({"max_executions": 1999}, "2 circuits at 1,000 shots.*max_executions is 1,999"),
        ({"max_executions": 2000, "X_train": np.tile(ROWS, (2, 1)).cumsum(0)}, "jobs, and the limit"),
        ({"X_train": np.ones((5000, 4)).cumsum(0)}, 'landmarks.*method="states"'),
        ({"X_train": []}, "no rows"),
        ({"X_test": ROWS[:, :3]}, "X_test has 3 columns.*4 parameters"),
        ({"X_test": ROWS * np.nan}, "NaN"),
        ({"circuit": qlab.feature_map("zz", 4, reps=40)}, "only noise.*two-qubit gates"),
    ],
)
def test_bad_requests_are_refused_with_the_cause_and_leave_no_run(changes, cause, folder):
    request = dict(zip(("circuit", "X_train", "X_test"), PAPER, strict=True)) | {"backend": "fake_manila"}
    with pytest.raises(ValueError, match=cause):
        hardware.submit(folder=folder, **request | changes)
    assert not (folder / "plan.npz").exists()


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=9),
    st.lists(st.integers(0, 12), max_size=6),
    st.integers(1, 4),
    st.integers(2, 30),
    st.booleans(),
)
def test_chunks_cover_each_distinct_pair_once_and_calibrate_each_tile(
    train, test, tiles, most_rounds, test_only
):
    rows = np.array(train, float)[:, None], np.array(test, float)[:, None]
    test_only = test_only and bool(test)
    pairs, measured = Pairs(Request("", 1, "", np.empty(0), *rows, test_only=test_only)), []
    for chunk in cut_into_chunks(pairs, tiles, most_rounds):
        cells, rounds = pairs.values(chunk, tiles), chunk.rounds
        equal = cells[..., 0] == cells[..., 1]
        assert rounds <= most_rounds and equal.any(axis=0).all()
        measured += cells[~equal].tolist()
    wanted = test if test_only else train + test
    needed = {frozenset((a, b)) for a in wanted for b in train if a != b}
    assert pairs.indices.tolist() == sorted(pairs.indices.tolist())
    assert len(measured) == len(needed) and set(map(frozenset, measured)) == needed
    values = np.array([1 + abs(a - b) for a, b in measured])
    matrices = [pairs.matrix(values, test=False)] * (not test_only) + [pairs.matrix(values, test=True)]
    assert np.array_equal(np.vstack(matrices), 1 + abs(np.subtract.outer(wanted, train)))


def test_new_rows_against_many_take_memory_for_their_own_pairs_only():
    train, test = np.arange(300_000.0)[:, None], np.array([[-1.0], [7.0]])
    pairs = Pairs(Request("", 1, "", np.empty(0), train, test, test_only=True))
    distances = abs(np.diff(pairs.rows[pairs.indices, 0])).ravel()
    assert np.array_equal(pairs.matrix(1 + distances, test=True), 1 + abs(test - train.T))
