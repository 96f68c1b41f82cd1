"""What IBM's documentation says of quotas, limits, calibrations and sessions, as the stand-in enforces it."""

import shutil

import numpy as np
import pytest
from hardware.standin import BILL, INSTANCES, SECONDS_A_UNIT
from qiskit_ibm_runtime import QiskitRuntimeService

import qlab
from qlab import hardware
from qlab.hardware import device, planning
from qlab.hardware.device import instance_of

UNITS = {"usage_limit_ru": 10, "usage_consumed_ru": 1}


@pytest.mark.parametrize(
    "usage",
    [
        UNITS | {"usage_consumed_ru": 10},
        UNITS | {"usage_consumed_ru": 10, "usage_limit_seconds": 600, "usage_consumed_seconds": 0},
        UNITS | {"usage_limit_seconds": 600, "usage_consumed_seconds": 599},
        {"usage_limit_ru": 0, "usage_consumed_ru": 0},
    ],
)
def test_a_quota_that_is_used_up_in_either_unit_stops_the_run_whatever_the_user_says(ibm, send, usage):
    ibm.usage = usage
    with pytest.raises(hardware.BudgetError, match="quota left"):
        send(quota_seconds=600)
    assert not ibm.jobs


@pytest.mark.parametrize(
    ("usage", "pricing"),
    [
        (UNITS, "free"),
        (UNITS, "paygo"),
        ({}, "paygo"),
        ({"usage_allocation_ru": 2, "usage_consumed_ru": 3}, "free"),
        ({"usage_allocation_seconds": 600, "usage_consumed_seconds": 700}, "free"),
    ],
)
def test_an_unknown_quota_is_asked_for(ibm, send, usage, pricing):
    ibm.usage, ibm.pricing = usage, pricing
    with pytest.raises(hardware.BudgetError, match=r"not known.*quota_seconds=21"):
        send()
    with pytest.raises(hardware.BudgetError, match="20 QPU seconds of quota left"):
        send(quota_seconds=20)
    assert not ibm.jobs
    assert send(quota_seconds=21).states == {"QUEUED": 3}


@pytest.mark.parametrize(
    ("usage", "pricing"),
    [
        ({"usage_consumed_ru": 1}, "paygo"),
        ({"usage_allocation_seconds": 600, "usage_consumed_seconds": 700}, "subscription"),
        ({"usage_allocation_seconds": 600, "usage_consumed_seconds": 100}, "free"),
    ],
)
def test_an_instance_may_have_no_limit_and_an_allocation_is_none(ibm, send, usage, pricing):
    ibm.usage, ibm.pricing = usage, pricing
    assert send().states == {"QUEUED": 3}


@pytest.mark.parametrize("miscount", [-1, 1])
def test_a_wrong_count_neither_hangs_the_listing_nor_hides_a_job(ibm, send, folder, miscount, monkeypatch):
    monkeypatch.setattr(device, "PAGE_JOBS", 2)
    ibm.miscount = miscount
    send()
    (folder / "ledger.json").unlink()
    assert send().states == {"QUEUED": 3} and len(ibm.jobs) == 3
    monkeypatch.setattr(device, "MOST_LISTED", 2)
    with pytest.raises(hardware.ServiceError, match="more than 2 jobs"):
        hardware.status(folder)


def test_a_service_that_was_opened_on_another_instance_finds_the_run(ibm, send, folder, assert_exact):
    send()
    ibm.finish()
    assert_exact(hardware.collect(folder, service=QiskitRuntimeService(instance=INSTANCES[1])))


def test_jobs_billed_only_in_units_count_at_their_limits(ibm, send, folder):
    ibm.bills_in_seconds = False
    send(budget_seconds=30)
    ibm.finish("job1", status="Failed")
    ibm.finish()
    assert hardware.collect(folder).resource_units == pytest.approx(3 * BILL / SECONDS_A_UNIT)
    with pytest.raises(hardware.BudgetError, match=r"at most 30.*budget_seconds=37"):
        hardware.resume(folder, retry_failed=True, budget_seconds=30)


def test_the_least_budget_survives_sub_jobs_and_an_overrun(ibm, folder):
    rows = np.random.default_rng(0).random((25, 2))
    request = {"circuit": qlab.feature_map("zz", 2), "X_train": rows, "backend": "ibm_manila", "shots": 200}
    plan = hardware.plan(**request)
    with pytest.raises(hardware.BudgetError, match=f"budget_seconds={plan.budget_seconds} or more"):
        hardware.submit(**request, folder=folder, budget_seconds=plan.qpu_seconds)
    hardware.submit(**request, folder=folder, budget_seconds=plan.budget_seconds)
    ibm.run(lambda circuits, shots: 2 * np.ceil(circuits / 300) + 1.15 * 0.00035 * circuits * shots)
    assert ibm.states() == ["Completed"] and ibm.jobs["job1"]["cost"] == plan.budget_seconds


def test_the_limits_of_a_resumed_run_still_add_up_to_the_budget(ibm, send):
    ibm.answers = [None, (403, False)]
    with pytest.raises(hardware.ServiceError):
        send()
    send()
    assert sum(job["cost"] for job in ibm.jobs.values()) == 100


def test_jobs_found_by_their_tags_count_at_the_limits_that_ibm_holds(ibm, send, folder):
    ibm.answers = [None, None, (403, False)]
    with pytest.raises(hardware.ServiceError):
        send()
    (folder / "ledger.json").unlink()
    send()
    assert sum(job["cost"] for job in ibm.jobs.values()) == 100


def test_ibms_reason_for_stopping_a_job_is_passed_on(ibm, send, folder):
    send()
    ibm.finish("job1", status="Cancelled", reason="Instance usage limit reached")
    ibm.jobs["job2"]["state"] = {"status": "Cancelled", "reason": "Ran too long.", "reason_code": 1305}
    now = hardware.status(folder)
    assert [job.state for job in now.jobs] == ["CANCELLED", "ERROR", "QUEUED"]
    assert "Chunk 0: Instance usage limit reached" in str(now) and "larger budget" in str(now)


@pytest.mark.parametrize(("mode", "refused"), [("session", False), ("batch", False), ("session", True)])
def test_no_pause_falls_inside_a_session_or_batch(ibm, send, mode, refused):
    ibm.batch_seconds, ibm.answers = 30, [None, *[(429, False)] * 3 * refused]
    send(mode=mode, max_executions=2000, budget_seconds=72)
    assert ibm.states() == ["Queued"] * 12 and not ibm.refused_for_rate
    assert not any(session["accepting_jobs"] for session in ibm.sessions.values())
    assert refused or sum(session.get("max_ttl") or 0 for session in ibm.sessions.values()) <= 72


@pytest.mark.parametrize("status", [403, 404])
def test_a_lasting_refusal_of_results_costs_only_that_job(ibm, send, folder, status, assert_exact):
    send()
    ibm.finish("job1", status="Failed", reason="Out of luck")
    ibm.finish("job2")
    ibm.refusals = {("GET", "jobs", id, "results"): status for id in ("job1", "job2")}
    result = hardware.collect(folder)
    assert [job.state for job in result.jobs] == ["ERROR", "MISSING", "QUEUED"]
    assert "Out of luck" in str(result) and "result of job job2" in str(result)
    assert hardware.cancel(folder).jobs[2].state == "CANCELLED"
    hardware.resume(folder, retry_failed=True, budget_seconds=100)
    ibm.finish()
    assert_exact(hardware.collect(folder))


def test_a_batch_that_cannot_be_closed_blocks_nothing(ibm, send, folder, assert_exact):
    ibm.refusals = {("PATCH", "sessions", "session0"): 409}
    assert "Could not close the batch" in str(send(mode="batch"))
    ibm.finish()
    assert_exact(hardware.collect(folder))


def test_a_job_that_cannot_be_cancelled_or_read_does_not_shield_the_others(ibm, send, folder):
    send()
    ibm.refusals = {("POST", "jobs", "job1", "cancel"): 403, ("GET", "jobs", "job1"): 403}
    assert "job job1" in str(hardware.cancel(folder))
    assert ibm.states() == ["Queued", "Cancelled", "Cancelled"]
    assert hardware.status(folder).states == {"QUEUED": 1, "CANCELLED": 2}


def test_a_passing_failure_is_not_taken_for_a_lost_result(ibm, send, folder):
    send()
    ibm.finish()
    ibm.refusals = {("GET", "jobs", "job1", "results"): 429}
    with pytest.raises(hardware.ServiceError):
        hardware.collect(folder)
    assert hardware.status(folder).states == {"DONE": 3}


def break_tile(ibm, tile, fault):
    if fault == "qubit":
        ibm.faulty_qubits.add(tile[1])
    else:
        ibm.dead_couplers.add(tuple(tile))


@pytest.mark.parametrize("fault", ["qubit", "coupler"])
def test_a_fault_between_two_jobs_moves_the_rest(ibm, send, folder, fault, assert_exact):
    ibm.on_accept = lambda: len(ibm.jobs) == 1 and break_tile(ibm, sorted(ibm.qubits_used("job1")), fault)
    assert "Placed anew, on other qubits than planned: 2" in str(send(decoupling=True))
    assert ibm.qubits_used("job1") != ibm.qubits_used("job2") == ibm.qubits_used("job3")
    (folder / "ledger.json").unlink()
    ibm.finish()
    assert_exact(hardware.collect(folder))
    assert len(ibm.jobs) == 3


def test_a_backend_object_is_not_planned_on_its_old_calibration(ibm, problem):
    backend = QiskitRuntimeService().backend("ibm_manila")
    (before,) = hardware.plan(*problem, backend=backend).layout
    break_tile(ibm, before, "coupler")
    assert hardware.plan(*problem, backend=backend).layout != [before]


@pytest.mark.parametrize("method", ["pairs", "states"])
def test_the_rest_runs_on_fewer_tiles_if_it_must(ibm, send, folder, method, assert_exact):
    settings = {"tiles": 2, "method": method, "max_executions": 9000 if method == "states" else 4000}
    ibm.answers = [None, (403, False)]
    with pytest.raises(hardware.ServiceError):
        send(**settings)
    ibm.faulty_qubits = {1}
    assert len(send(**settings).plan.layout) == 2 and len(ibm.qubits_used("job3")) == 2
    ibm.finish()
    assert_exact(result := hardware.collect(folder))
    assert np.isnan(result.diagonals[1:, 1]).all()
    (folder / "ledger.json").unlink()
    assert np.array_equal(hardware.collect(folder).test, result.test)  # the counts name their placement


def test_a_copy_that_lacks_the_new_placement_says_so_and_sends_nothing(ibm, send, folder):
    ibm.answers = [(403, False)]
    with pytest.raises(hardware.ServiceError):
        send()
    copy = shutil.copytree(folder, folder.with_name("copy"))
    break_tile(ibm, hardware.saved_plan(folder).layout[0], "qubit")
    send()
    with pytest.raises(FileNotFoundError, match="placed anew"):
        send(folder=copy)
    assert len(ibm.jobs) == 3


def test_named_qubits_are_left_only_for_other_named_ones(ibm, send, folder, assert_exact):
    ibm.on_accept = lambda: ibm.faulty_qubits.add(1)
    with pytest.raises(ValueError, match=r"no longer work.*with other qubits"):
        send(qubits=[0, 1])
    hardware.resume(folder, qubits=[3, 4], budget_seconds=100)
    assert [ibm.qubits_used(id) for id in ibm.jobs] == [{0, 1}, {3, 4}, {3, 4}]
    ibm.finish()
    assert_exact(hardware.collect(folder))


@pytest.mark.parametrize(("suppress", "most"), [(False, 1000), (True, 15_000)])
def test_jobs_are_cut_to_the_instructions_that_a_qubit_may_have(
    ibm, send, problem, monkeypatch, suppress, most
):
    ibm.most_instructions = most
    monkeypatch.setattr(planning, "MAX_INSTRUCTIONS", most)
    assert send(max_executions=10**7, **dict.fromkeys(planning.PLAIN, suppress)).plan.jobs > 1 and set(
        ibm.states()
    ) == {"Queued"}
    monkeypatch.setattr(planning, "MAX_INSTRUCTIONS", 100)
    with pytest.raises(ValueError, match="instructions a qubit"):
        hardware.plan(*problem, backend="fake_manila")


def test_many_rounds_of_few_shots_keep_to_the_real_limit_on_instructions():
    rows = np.random.default_rng(0).random((600, 2))
    plan = hardware.plan(qlab.feature_map("zz", 2, reps=6), rows, backend="fake_manila", shots=1)
    two_qubit_gates_alone = 5 * plan.two_qubit_gates + 50 + 17 + 10
    assert plan.jobs > 1 and plan.chunks[0].rounds * two_qubit_gates_alone < 26_800_000


def test_shots_above_the_backends_max_shots_are_allowed(problem):
    backend = hardware.get_backend("fake_manila")
    assert hardware.plan(*problem, backend=backend, shots=2 * backend.configuration().max_shots).jobs == 1


def test_a_retired_device_is_named_as_such(ibm, problem):
    with pytest.raises(hardware.ServiceError, match=r"retired ibm_torino.*fake_torino"):
        hardware.plan(*problem, backend="ibm_torino")


def test_the_clients_private_name_for_a_backends_instance(ibm, monkeypatch):
    monkeypatch.delenv("QISKIT_IBM_INSTANCE")
    service = QiskitRuntimeService()
    one, two, again = (instance_of(service.backend("ibm_manila", INSTANCES[n])) for n in (0, 1, 0))
    assert one == again != two
