import copy

import pytest
from monitor.traffic import traffic

import qlab


@pytest.fixture(scope="session")
def history():
    return traffic(28)


@pytest.fixture(scope="session")
def fitted(history):
    return qlab.Monitor().fit(history)


@pytest.fixture
def live(fitted):
    return copy.deepcopy(fitted)


@pytest.fixture(scope="session")
def week():
    return traffic(7, 28)
