import psutil
import pytest

from qlab._base import limits

GIGABYTE = 10**9
NESTED = {
    "0::/users/job\n": {
        "users/memory.max": 50 * GIGABYTE,
        "users/cpu.max": "150000 100000",
        "users/job/memory.max": "max",
        "users/job/cpu.max": "max 100000",
    },
    "4:memory:/users/job\n2:cpu,cpuacct:/users/job\n0::/\n": {
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "memory/users/job/memory.limit_in_bytes": 50 * GIGABYTE,
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/users/cpu.cfs_quota_us": 200000,
        "cpu,cpuacct/users/cpu.cfs_period_us": 100000,
    },
}


@pytest.fixture
def large_server(tmp_path, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=500 * GIGABYTE)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr("joblib.cpu_count", lambda: 64)
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIPS", tmp_path / "memberships")


@pytest.mark.parametrize("memberships", NESTED, ids=["version 2", "version 1"])
def test_the_limits_of_any_group_above_the_process_hold(large_server, tmp_path, memberships):
    for name, content in {"memberships": memberships, **NESTED[memberships]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    assert limits.allowed_cores.__wrapped__() == 2
    assert 40 * GIGABYTE < limits.available_memory() < 50 * GIGABYTE


def test_without_control_groups_the_whole_machine_counts(large_server):
    assert (limits.allowed_cores.__wrapped__(), limits.available_memory()) == (64, 500 * GIGABYTE)
