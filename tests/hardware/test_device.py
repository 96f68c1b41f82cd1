"""The real client classes against the stand-in service."""

import shutil
import traceback

import numpy as np
import pytest
from hardware.standin import BILL, INSTANCES, TOKEN
from qiskit_ibm_runtime import QiskitRuntimeService, Session

import qlab
from qlab import hardware
from qlab.hardware import collection
from qlab.hardware.ledger import Ledger
from qlab.hardware.planning import PLAIN


def test_all_jobs_are_sent_before_any_wait_and_collected_as_they_finish(ibm, send, folder, assert_exact):
    started = ibm.clock.now
    assert send().states == {"QUEUED": 3}
    waiting = hardware.collect(folder)
    assert not waiting.complete and ibm.clock.now == started
    ibm.finish("job2")
    ibm.finish("job1", status="Running")
    partial = hardware.collect(folder)
    assert [job.state for job in partial.jobs] == ["RUNNING", "COLLECTED", "QUEUED"]
    for name in ("train", "test", "raw_train", "raw_test"):
        with pytest.raises(hardware.IncompleteRun, match="1 collected, 1 running, 1 queued"):
            getattr(partial, name)
    ibm.finish("job1", "job3")
    assert hardware.status(folder).states == {"DONE": 2, "COLLECTED": 1}
    result = hardware.collect(folder)
    assert_exact(result)
    assert result.qpu_seconds == 3 * BILL and result.plan.origin == "device ibm_manila"
    assert ibm.requests.count(("GET", "jobs", "job2", "results")) == 1


def test_a_complete_run_needs_no_network_account_or_budget(ibm, send, folder, monkeypatch, assert_exact):
    send()
    ibm.finish()
    hardware.collect(folder)
    monkeypatch.delenv("QISKIT_IBM_TOKEN")
    ibm.requests.clear()
    assert send(budget_seconds=None).complete and hardware.resume(folder, retry_failed=True).complete
    assert_exact(hardware.collect(shutil.move(folder, folder.with_name("moved"))))
    assert not ibm.requests


def test_collect_can_wait(ibm, send, folder):
    send()
    started = ibm.clock.now
    assert not hardware.collect(folder, wait=40).complete
    assert ibm.clock.now - started == pytest.approx(40)


@pytest.mark.parametrize("budget", [None, 0, 12, 20.9, -1, float("nan"), float("inf"), True, "600"])
def test_a_device_needs_a_budget_that_fits(ibm, send, budget):
    with pytest.raises(hardware.BudgetError):
        send(budget_seconds=budget)
    assert not ibm.jobs
    assert send(budget_seconds=21, shots=999).plan.qpu_seconds == 12  # the refusal left the folder free


def test_ibm_is_told_to_hold_the_jobs_to_the_budget(ibm, send):
    send(budget_seconds=25)
    assert [job["cost"] for job in ibm.jobs.values()] == [8, 8, 9]


def test_the_default_backend_is_a_model_even_with_an_account(ibm, problem, folder):
    assert not hardware.submit(*problem, folder=folder, budget_seconds=600).plan.on_device
    with pytest.raises(ValueError, match="Unknown backend"):
        hardware.plan(*problem, backend="torino")
    assert not ibm.requests


@pytest.mark.parametrize("usage", [{"usage_limit_reached": True}, {"usage_consumed_seconds": 580}])
def test_an_exhausted_quota_stops_the_run_before_it_starts(ibm, send, usage):
    plenty, ibm.usage = ibm.usage, ibm.usage | usage
    with pytest.raises(hardware.BudgetError, match="quota left"):
        send()
    assert not ibm.jobs
    ibm.usage = plenty
    assert send().states == {"QUEUED": 3}


def test_a_quota_that_runs_out_midway_stops_the_rest(ibm, send, folder):
    ibm.on_accept = lambda: ibm.usage.update(usage_limit_reached=True)
    with pytest.raises(hardware.BudgetError):
        send()
    assert hardware.status(folder).states == {"QUEUED": 1, "PLANNED": 2}


def test_twelve_jobs_keep_to_the_rate_across_a_restart_and_are_all_found_again(
    ibm, send, folder, assert_exact
):
    ibm.answers = [None] * 4 + [(403, False)]
    with pytest.raises(hardware.ServiceError, match="4 of 12"):
        send(max_executions=2000)
    send(max_executions=2000)
    assert len(ibm.jobs) == 12 and not ibm.refused_for_rate
    (folder / "ledger.json").unlink()
    assert send(max_executions=2000).states == {"QUEUED": 12} and len(ibm.jobs) == 12
    ibm.finish()
    assert_exact(hardware.collect(folder))


def test_a_429_is_waited_out_and_a_lasting_one_can_be_resumed(ibm, send, folder):
    ibm.answers = [(429, False), None] + [(429, False)] * 4
    with pytest.raises(hardware.ServiceError, match=r"(?s)429.*1 of 3"):
        send()
    with pytest.raises(hardware.BudgetError, match="8 QPU seconds on ibm_manila, on top of at most 33"):
        hardware.resume(folder)
    assert hardware.resume(folder, budget_seconds=47).states == {"QUEUED": 3} and len(ibm.jobs) == 3


@pytest.mark.parametrize(("asked", "waited"), [("120", 120), ("86400", 300), ("soon", 5)])
def test_the_pause_that_a_429_asks_for_is_kept(ibm, send, asked, waited):
    ibm.answers, ibm.retry_after, start = [(429, False)], asked, ibm.clock.time()
    assert send().states == {"QUEUED": 3}
    assert ibm.jobs["job2"]["at"] - start == pytest.approx(waited)


@pytest.mark.parametrize(("status", "made"), [(0, True), (0, False), (408, True), (502, True), (503, False)])
def test_a_lost_answer_never_doubles_or_loses_a_job(ibm, send, status, made):
    ibm.answers, ibm.listing_delay = [None, (status, made)], 10
    with pytest.raises(hardware.ServiceError):
        send()
    assert len(ibm.jobs) == 1 + made  # left alone, IBM's client would have posted it again
    assert {job.id for job in send().jobs} == set(ibm.jobs) and len(ibm.jobs) == 3


def test_a_dropped_connection_is_not_mistaken_for_the_refusal_being_handled(ibm, send):
    ibm.answers, ibm.listing_delay = [(403, False), (0, True)], 10
    try:
        send()
    except hardware.ServiceError:
        with pytest.raises(hardware.ServiceError):
            send()
    send()
    assert len(ibm.jobs) == 3


@pytest.fixture
def twins(ibm, send):
    """Two jobs for one chunk: the first was listed so late that it was sent again."""
    ibm.answers, ibm.listing_delay = [(504, True)], 1000
    with pytest.raises(hardware.ServiceError):
        send()
    send()
    ibm.clock.sleep(1000)


@pytest.mark.parametrize("first_ran", [False, True])
def test_the_twin_of_a_job_listed_very_late_is_cancelled(ibm, twins, folder, first_ran):
    if first_ran:
        ibm.finish("job1")
    kept, dropped = ("job1", "job2") if first_ran else ("job2", "job1")
    assert hardware.status(folder).jobs[0].id == kept
    assert ibm.jobs[dropped]["state"]["status"] == "Cancelled" and ibm.states().count("Cancelled") == 1


def test_twins_that_both_ran_are_both_billed_and_either_result_will_do(ibm, twins, folder, assert_exact):
    ibm.finish()
    ibm.jobs["job2"]["empty"] = True
    assert_exact(result := hardware.collect(folder))
    assert result.jobs[0].id == "job1" and result.qpu_seconds == 4 * BILL


def test_a_cancelled_twin_does_not_hide_a_result_that_was_refused_once(ibm, twins, folder, assert_exact):
    hardware.status(folder)
    ibm.finish()
    ibm.refusals = {("GET", "jobs", "job2", "results"): 403}
    assert "403" in str(hardware.collect(folder))
    ibm.refusals = {}
    assert_exact(hardware.collect(folder))


def test_a_job_called_off_before_it_was_listed_is_cancelled_when_it_shows(ibm, send, folder):
    ibm.answers, ibm.listing_delay = [(504, True)], 100
    with pytest.raises(hardware.ServiceError):
        send()
    hardware.cancel(folder)
    hardware.resume(folder, retry_failed=True, budget_seconds=100)
    ibm.clock.sleep(100)
    hardware.status(folder)
    assert ibm.states() == ["Cancelled", "Queued", "Queued", "Queued"]


@pytest.mark.parametrize("call", [hardware.status, hardware.cancel])
def test_a_cancelled_run_still_stops_a_job_that_is_listed_late(ibm, send, folder, call):
    ibm.answers, ibm.listing_delay = [(504, True)], 100
    with pytest.raises(hardware.ServiceError):
        send()
    assert hardware.cancel(folder).states == {"CANCELLED": 3} and ibm.states() == ["Queued"]
    ibm.clock.sleep(100)
    assert call(folder).states == {"CANCELLED": 3} and ibm.states() == ["Cancelled"]


def test_a_copy_of_the_folder_does_not_pay_again(ibm, send, folder):
    ibm.answers = [None, (403, False)]
    with pytest.raises(hardware.ServiceError):
        send()
    copy = shutil.copytree(folder, folder.with_name("copy"))
    send()
    assert send(folder=copy).states == {"QUEUED": 3} and len(ibm.jobs) == 3


def test_only_failed_chunks_are_sent_again_and_only_on_request(ibm, send, folder, assert_exact):
    send()
    ibm.finish("job1", status="Failed", reason="The fridge warmed up")
    ibm.finish("job2", status="Cancelled")
    ibm.finish("job3")
    failed = hardware.collect(folder)
    assert not failed.complete and "The fridge warmed up" in str(failed)
    send()
    hardware.resume(folder, budget_seconds=100)
    with pytest.raises(hardware.BudgetError, match=f"on top of at most {2 * BILL}"):
        hardware.resume(folder, retry_failed=True, budget_seconds=17)
    assert len(ibm.jobs) == 3
    for _ in range(2):
        hardware.resume(folder, retry_failed=True, budget_seconds=18)
    assert len(ibm.jobs) == 5
    ibm.finish()
    assert_exact(hardware.collect(folder))


def test_a_job_or_result_that_ibm_lost_can_be_sent_again(ibm, send, folder, assert_exact):
    send()
    ibm.finish()
    del ibm.jobs["job1"]
    ibm.jobs["job2"]["empty"] = ibm.jobs["job3"]["empty"] = True
    assert hardware.collect(folder).states == {"MISSING": 3}
    ibm.jobs["job3"]["empty"] = False
    assert hardware.resume(folder, retry_failed=True, budget_seconds=100).states == {
        "QUEUED": 2,
        "COLLECTED": 1,
    }
    ibm.finish()
    assert_exact(hardware.collect(folder))


def test_cancel_stops_sent_unconfirmed_and_unsent_jobs_and_keeps_finished_ones(ibm, send, folder):
    ibm.answers = [None, None, (502, True)]
    with pytest.raises(hardware.ServiceError):
        send(max_executions=4000)
    ibm.finish("job1")
    assert hardware.cancel(folder).states == {"DONE": 1, "CANCELLED": 3}
    send(max_executions=4000)
    assert ibm.states() == ["Completed", "Cancelled", "Cancelled"]


@pytest.mark.parametrize(
    ("mode", "kind", "lifetime"), [("batch", "batch", None), ("session", "dedicated", 99)]
)
def test_batches_and_sessions_are_used_and_closed_even_after_a_refusal(ibm, send, mode, kind, lifetime):
    ibm.answers = [None, (400, False)]
    with pytest.raises(hardware.ServiceError):
        send(mode=mode)
    send(mode=mode)
    assert [job["session_id"] for job in ibm.jobs.values()] == ["session0", "session1", "session1"]
    assert [(s["mode"], s["accepting_jobs"]) for s in ibm.sessions.values()] == [(kind, False)] * 2
    assert ibm.sessions["session0"].get("max_ttl") == lifetime


def test_the_callers_open_session_does_not_take_over_the_billing(ibm, send):
    with (
        Session(QiskitRuntimeService().backend("ibm_manila")),
        pytest.raises(ValueError, match="open Session"),
    ):
        send()
    assert not ibm.jobs


def test_least_busy_is_chosen_once(ibm, send):
    assert send(backend="least_busy").plan.backend == "ibm_guadalupe"
    send(backend="least busy")
    send(backend="ibm_guadalupe")
    assert len(ibm.jobs) == 3


def test_a_backend_object_brings_its_own_service(ibm, send, folder, monkeypatch, assert_exact):
    backend = QiskitRuntimeService().backend("ibm_manila")
    monkeypatch.delenv("QISKIT_IBM_TOKEN")
    send(backend=backend)
    ibm.finish()
    assert_exact(hardware.collect(folder))


def test_jobs_are_sent_to_and_found_in_the_instance_that_was_planned(ibm, send, folder, monkeypatch):
    monkeypatch.delenv("QISKIT_IBM_INSTANCE")
    with pytest.raises(ValueError, match="another instance"):
        send(backend=QiskitRuntimeService().backend("ibm_manila", instance=INSTANCES[1]))
    collection.services.clear()
    ibm.answers = [(502, True)]
    with pytest.raises(hardware.ServiceError):
        send()
    send()
    assert [job["instance"] for job in ibm.jobs.values()] == [INSTANCES[1]] * 3


def test_without_an_account_the_message_says_how_to_get_one(problem):
    with pytest.raises(hardware.ServiceError, match="save_account"):
        hardware.plan(*problem, backend="ibm_fez")


def test_the_token_and_account_reach_no_file_message_or_output(ibm, send, folder, capfd, caplog):
    ibm.answers = [None, (401, False)]
    with pytest.raises(hardware.ServiceError, match="Refused for key") as refusal:
        send()
    sent = send()
    ibm.finish("job1", status="Failed", reason=f"Bad key {TOKEN}")
    ibm.finish()
    seen = [*traceback.format_exception(refusal.value), sent, sent.plan, hardware.collect(folder)]
    seen += [*capfd.readouterr(), caplog.text, (folder / "ledger.json").read_text()]
    seen += [array.tolist() for path in folder.rglob("*.npz") for array in np.load(path).values()]
    assert "Bad key <token>" in str(seen) and TOKEN not in str(seen) and "acc0unt" not in str(seen)


@pytest.mark.parametrize("name", ["pauli", "zzphi"])
def test_every_map_survives_the_wire_side_by_side(ibm, folder, name):
    circuit, rows = qlab.feature_map(name, 3), np.random.default_rng(1).random((3, 3))
    numpy_integers = {"shots": np.int64(2000), "tiles": np.int64(2), "budget_seconds": np.int64(60)}
    sent = hardware.submit(circuit, rows, backend="ibm_guadalupe", folder=folder, **numpy_integers)
    ibm.finish()
    assert len(sent.plan.layout) == 2
    np.testing.assert_allclose(hardware.collect(folder).train, qlab.FidelityKernel(circuit)(rows), atol=0.04)


def test_counts_wider_than_a_byte_are_stored_as_measured(ibm, folder):
    hardware.submit(
        qlab.feature_map("z", 10),
        np.eye(10)[:2],
        backend="ibm_guadalupe",
        folder=folder,
        budget_seconds=9,
        **PLAIN,
    )
    ibm.spoil = lambda bits: np.broadcast_to(np.arange(10) % 9 == 0, bits.shape)
    ibm.finish()
    hardware.collect(folder, mitigate=False)
    counts = Ledger(folder).load_counts(0)[1]
    assert counts.outcome.tolist() == [0b1000000001] * 2 and counts.times.tolist() == [1000] * 2


def test_frequencies_use_the_shots_that_came_back(ibm, send, folder, assert_exact):
    send()
    ibm.spoil = lambda bits: np.concatenate([bits, bits], axis=1)
    ibm.finish()
    assert_exact(hardware.collect(folder, mitigate=False))


def test_each_job_is_corrected_by_its_own_diagonal(ibm, send, folder, assert_exact):
    send(shots=4000, max_executions=20_000)
    random = np.random.default_rng(0)
    for id, share in zip(ibm.jobs, (0, 0.2, 0.4), strict=True):
        ibm.spoil = lambda bits, share=share: np.where(
            random.random((*bits.shape[:2], 1)) < share, random.random(bits.shape) < 0.5, bits
        )
        ibm.finish(id)
        result = hardware.collect(folder)
    np.testing.assert_allclose(result.diagonals.ravel(), [1, 0.85, 0.7], atol=0.02)
    assert_exact(result)


def test_random_bits_are_refused_with_the_cause_and_kept(ibm, send, folder):
    send()
    ibm.spoil = lambda bits: np.random.default_rng(0).random(bits.shape) < 0.5
    ibm.finish()
    with pytest.raises(hardware.OnlyNoise, match=r"only noise on qubits.*random bits give up to 0\.(29|3)"):
        hardware.collect(folder)
    np.testing.assert_allclose(hardware.collect(folder, mitigate=False).test, 0.25, atol=0.06)


def test_damaged_counts_are_named_and_fetched_again(ibm, send, folder, assert_exact):
    send()
    ibm.finish()
    hardware.collect(folder)
    path = Ledger(folder).counts_path(1)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        hardware.collect(folder)
    path.unlink()
    assert_exact(hardware.collect(folder))
    assert len(ibm.jobs) == 3
