"""A planted fault for each of the doctor's checks of the machine."""

import sysconfig
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from reelq.doctor import machine, services
from reelq.engine.parallel.mesh import Axis
from reelq.spec.errors import CannotServe
from reelq.spec.memory import GIB
from reelq.worker.hardware import Driver, Gpu, Machine
from reelq.worker.ranks import collective
from reelq.worker.ranks.group import RankGroup
from reelq.worker.ranks.processes import RankProcesses, RanksLost

H100, DRIVER = Gpu("H100", 80 * GIB), Driver((13, 0), "13.0")


@pytest.fixture
def node(doctor, monkeypatch):
    """Makes the doctor see these GPUs. They pass its collective, and services are left out."""
    monkeypatch.setattr(RankGroup, "time_collective", lambda group: 2e11)
    monkeypatch.setattr(services.ServiceChecks, "run", lambda checks: ())
    monkeypatch.setattr(machine, "MIN_SHARED_MEMORY", 1)

    def detect(*gpus, driver=DRIVER):
        found = Machine(gpus, 512 * GIB, 64, driver)
        monkeypatch.setattr(Machine, "detect", lambda with_gpus: found)

    return detect


def test_a_fresh_machine_with_no_gpu_passes_and_keeps_no_file(reelq, tmp_path):
    lines = reelq("doctor").out.splitlines()
    assert lines[0].startswith("warning driver") and "Remedy: Install version 580" in lines[1]
    assert lines[-1].startswith("ok      link") and not list(tmp_path.iterdir())


def test_a_sound_node_passes(doctor, node):
    node(H100, H100)
    found = doctor()
    assert all(line.startswith("ok") for line in found.values())
    assert "2 x H100" in found["gpus"] and "200 GB/s" in found["collective"]


def test_a_driver_that_is_too_old_or_missing(doctor, node):
    node(driver=Driver((12, 4), "13.0"))
    assert "Upgrade the driver to version 580" in doctor(faults=["driver"])["driver"]
    node(driver=None)
    assert "No NVIDIA driver" in doctor("--device", "cuda", faults=["driver"])["driver"]


def test_a_gpu_that_is_too_old_or_in_use(doctor, node):
    node(H100, Gpu("T4", 15 * GIB, (7, 5)))
    assert "GPU 1, a T4, has no bfloat16" in doctor(faults=["gpus"])["gpus"]
    node(H100, replace(H100, used=30 * GIB))
    found = doctor()
    assert found["gpus"].startswith("warning: Other processes hold 30 GiB of GPU 1")
    assert found["collective"].startswith("skipped")


def test_a_missing_compiler_or_missing_headers(doctor, node, monkeypatch, tmp_path):
    node(H100)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert "Python.h" in doctor(faults=["compiler"])["compiler"]
    assert "there is no no-cc" in doctor(faults=["compiler"], CC="no-cc")["compiler"]
    node(driver=None)
    assert doctor()["compiler"].startswith("warning")


def test_a_containers_small_shared_memory_matters_only_with_several_gpus(doctor, node, monkeypatch):
    monkeypatch.setattr(machine, "MIN_SHARED_MEMORY", 1 << 60)
    node(H100, H100)
    assert "--shm-size" in doctor(faults=["shared_memory"])["shared_memory"]
    node(H100)
    assert doctor()["shared_memory"].startswith("ok")


def test_a_full_disk(doctor, node):
    assert "for temporary files" in doctor(faults=["disk"], min_free_disk_mb=10**12)["disk"]


def test_a_setting_that_is_wrong(doctor, node):
    assert "REELQ_REDIS_URL" in doctor(faults=["settings"], redis_url="host:1")["settings"]


def test_a_collective_that_hangs(doctor, monkeypatch):
    """The rank is a mock here. test_group.py freezes a real one."""

    def exchange(group, commands, seconds, late):
        if commands == {0: None, 1: None}:
            raise RanksLost(f"Rank 1 {late}")

    monkeypatch.setattr(RankProcesses, "_spawn", lambda group, listener: None)
    monkeypatch.setattr(RankProcesses, "exchange", exchange)
    found = doctor("--ulysses-degree", 2, faults=["collective"])["collective"]
    assert "Rank 1 did not answer within 300 s. On a node whose GPUs share PCIe" in found


def test_a_collective_that_garbles_its_data():
    collective.check_exchange(Axis(), torch.device("cpu"))
    lossy = SimpleNamespace(rank=0, size=1, all_to_all=torch.zeros_like, gather=lambda x: x)
    with pytest.raises(CannotServe, match="not what the other ranks sent"):
        collective.check_exchange(lossy, torch.device("cpu"))
