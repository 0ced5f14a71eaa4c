import psutil
import pytest
import torch

from specdec_core.backends import hardware
from specdec_core.backends.hardware import HUGE_PAGE, lazy_zeros


@pytest.mark.parametrize("size", [HUGE_PAGE // 2, HUGE_PAGE + 4096])
def test_many_small_tensors_take_little_more_than_their_size(size):
    before = psutil.Process().memory_info().rss
    tensors = [lazy_zeros((size,), torch.uint8).add_(1) for _ in range(32)]
    assert psutil.Process().memory_info().rss - before < 1.4 * size * len(tensors)
    assert all(tensor.min() == tensor.max() == 1 for tensor in tensors)


V1 = "4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc\n0::/\n"
V1_PERIOD = {"cpu/cpu.cfs_period_us": 100_000}


@pytest.fixture
def host_of_64_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(hardware, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


@pytest.mark.parametrize(
    ("files", "num_cores"),
    [
        ({}, 64),
        ({"own": "0::/", "cpu.max": "max 100000"}, 64),
        ({"own": "0::/", "cpu.max": "250000 100000"}, 3),
        ({"own": "0::/a.slice/b", "a.slice/cpu.max": "200000 100000", "a.slice/b/cpu.max": "max 100000"}, 2),
        ({"own": V1, "cpu/cpu.cfs_quota_us": -1} | V1_PERIOD, 64),
        ({"own": V1, "cpu/cpu.cfs_quota_us": 400_000} | V1_PERIOD, 4),  # a container sees its own group as the root
        ({"own": V1, "cpu/docker/abc/cpu.cfs_quota_us": 10_000, "cpu/docker/abc/cpu.cfs_period_us": 50_000}, 1),
    ],
)
def test_threads_keep_to_a_cpu_quota_of_either_cgroup_version(host_of_64_cores, files, num_cores):
    host_of_64_cores(files)
    assert hardware.num_cores() == num_cores


@pytest.mark.parametrize(("own", "name"), [("0::/", "memory.max"), (V1, "memory/memory.limit_in_bytes")])
def test_free_memory_keeps_to_a_limit_of_either_cgroup_version(host_of_64_cores, own, name):
    host_of_64_cores({"own": own, name: psutil.Process().memory_info().rss + 2**26})
    assert 0 < hardware.free_host_bytes() < 2**27
