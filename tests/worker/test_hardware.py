"""Finding GPUs through the driver's library, here a small one that is compiled for the test."""

import ctypes
import shutil
import subprocess

import pytest
import torch

from reelq.spec.errors import CannotServe
from reelq.worker import hardware
from reelq.worker.hardware import Driver, Gpu, Machine

GIB = 1 << 30
LIBRARY = """
#include <stdio.h>
#include <string.h>
int init_status, memory_status;
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuInit(unsigned flags) { return init_status; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index + 1; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "Card %d", device);
    return 0;
}
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0, 16); uuid[15] = device; return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 80UL << 30; return memory_status; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? 8 : attribute == 76 ? 5 + device : -1;
    return 0;
}
"""


@pytest.fixture
def cuda(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    path = tmp_path / "libcuda.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=LIBRARY, text=True, check=True)
    library, second = ctypes.CDLL(path), "GPU-00000000-0000-0000-0000-000000000002"
    monkeypatch.setattr(hardware, "load_cuda", lambda: library)
    monkeypatch.setattr(hardware, "torch_cuda_version", lambda: "12.6")
    monkeypatch.setattr(hardware, "free_gpu_memory", lambda: {second: 10 * GIB})
    return library


def test_each_gpu_is_described_with_the_memory_that_others_hold(cuda):
    machine = Machine.detect()
    assert machine.driver == Driver((12, 8), "12.6")
    assert machine.gpus == (
        Gpu("Card 1", 80 * GIB, (8, 6)),
        Gpu("Card 2", 80 * GIB, (8, 7), used=70 * GIB),
    )


@pytest.mark.parametrize("torch_cuda", [None, "13.0"])
def test_gpus_that_this_pytorch_cannot_use_do_not_count(cuda, monkeypatch, torch_cuda):
    monkeypatch.setattr(hardware, "torch_cuda_version", lambda: torch_cuda)
    assert Machine.detect().gpus == ()


def test_a_driver_that_does_not_start_has_no_gpus(cuda):
    ctypes.c_int.in_dll(cuda, "init_status").value = 100
    assert Machine.detect().gpus == ()


def test_a_gpu_that_fails_is_named(cuda):
    ctypes.c_int.in_dll(cuda, "memory_status").value = 999
    with pytest.raises(CannotServe, match="GPU 0 answers with CUDA error 999"):
        Machine.detect()


def test_pytorchs_version_of_cuda_is_read_from_its_files():
    assert hardware.torch_cuda_version() == torch.version.cuda
