import pytest
from monitor.traffic import traffic


@pytest.fixture(scope="session")
def history():
    return traffic(28)


@pytest.fixture(scope="session")
def week():
    return traffic(7, 28)
