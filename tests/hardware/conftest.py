import os
import socket
import ssl
import time

import numpy as np
import pytest
from hardware.standin import StandIn, loopback_only
from qiskit_ibm_runtime.accounts import management

import qlab
from qlab import hardware
from qlab.hardware import collection, device, submission
from qlab.hardware.planning import PLAIN

SERVICES = {}  # signing in takes longer than most tests


class Clock:
    """Sleeping moves it on, so that waits take no time."""

    def __init__(self):
        self.now = time.time()

    def time(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture(autouse=True)
def no_account_and_no_network(monkeypatch, tmp_path):
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only())
    monkeypatch.setattr(management, "_DEFAULT_ACCOUNT_CONFIG_JSON_FILE", str(tmp_path / "home" / "ibm.json"))
    monkeypatch.delenv("QISKIT_IBM_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(
        ssl.SSLContext, "load_default_certs", lambda *_: None
    )  # slow, and loopback has no TLS


@pytest.fixture(scope="session")
def server():
    standin = StandIn()
    yield standin
    standin.stop()


@pytest.fixture
def ibm(server, monkeypatch, no_account_and_no_network):
    server.reset(Clock())
    for module in (collection, submission):
        monkeypatch.setattr(module, "time", server.clock)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)

    def signed_in_once(connect=device.connect, **account):
        key = server, server.pricing, *map(os.environ.get, server.environment), *account.items()
        if key not in SERVICES:
            SERVICES[key] = connect(**account)
        return SERVICES[key]

    monkeypatch.setattr(device, "connect", signed_in_once)
    return server


@pytest.fixture
def torino():
    return device.current_backend("fake_torino")[0]


@pytest.fixture
def problem():
    """12 pairs on 2 qubits."""
    rows = np.random.default_rng(0).random((5, 2))
    return qlab.feature_map("zz", 2), rows[:3], np.vstack([rows[3:], rows[:1] / 2])


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def send(ibm, problem, folder):
    """Submit the problem to the stand-in, by default as three jobs of four pairs and 4 s each.

    Error suppression is left to its own tests, since IBM's client takes long to prepare it.
    """

    def submit(**changes):
        settings = {"backend": "ibm_manila", "budget_seconds": 100, "max_executions": 5000, "folder": folder}
        return hardware.submit(*problem, **settings | PLAIN | changes)

    return submit


@pytest.fixture
def assert_exact(problem):
    def check(result):
        circuit, train, test = problem
        kernel = qlab.FidelityKernel(circuit)
        np.testing.assert_allclose(result.train, kernel(train), atol=0.06)
        np.testing.assert_allclose(result.test, kernel(test, train), atol=0.06)

    return check
