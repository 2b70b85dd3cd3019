"""A GPU that records launches and waits but runs nothing, so that tests can use the benchmarks' sizes."""

import contextlib
import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

import nbtensor as nbt
from benchmarks.gpu.workloads import WORKLOADS
from nbtensor._runtime.cuda import discovery, gpu
from nbtensor._runtime.cuda.simulator import ALIGNMENT, Simulator

DEVICE = "cuda:9"
WAIT = "wait"


class DryGpu(Simulator):
    """`events` has each launch, as its kernel's name, and each wait. Addresses are made up."""

    def __init__(self):
        super().__init__(DEVICE, 9)
        self.events, self.kernels, self._free = [], {}, 1 << 40
        self._functions["cuMemcpyDtoH_v2"] = self._as_function([ctypes.c_int64] * 3, self._read_flag)

    def allocate(self, size):
        address, self._free = self._free, self._free + size + ALIGNMENT & -ALIGNMENT
        return address, object()

    def write(self, address, source):
        pass

    def read(self, address, target):
        """No flag is set, and a count or an index is 1."""
        self.events.append(WAIT)
        target[...] = target.dtype == np.int64

    def load(self, name, description, make, most_threads):
        def launch(blocks, threads, arguments):
            self.events.append(name.removeprefix("nbtensor_"))
            self.kernels[description] = name, make, most_threads

        self._kernels.append((launch, 0))
        return gpu.LoadedKernel(launch, len(self._kernels) - 1)

    def _read_flag(self, target, source, size):
        self.events.append(WAIT)
        ctypes.memset(target, 0, size)

    def _multiply(self, *_):
        self.events.append("cublas")


_dry = DryGpu()  # one for all tests, since fused functions keep their kernels


@contextlib.contextmanager
def running():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(discovery.opened, DEVICE, _dry)
        _dry.events, _dry.kernels = [], {}
        yield _dry


def empty(*shape, dtype="float32"):
    return nbt.empty(shape, dtype, device=DEVICE)


def run_workload(name):
    """The events and kernels of one call of a benchmark, not counting the creation of its inputs."""
    workload = WORKLOADS[name]
    with running() as dry:
        random = SimpleNamespace(integers=lambda low, high, size: empty(size, dtype="int64"))
        inputs = [
            x.astype(workload.dtype) if x.dtype.kind == "f" else x for x in workload.inputs(empty, random)
        ]
        dry.events, dry.kernels = [], {}
        workload.nbtensor(nbt, *inputs)
        return dry.events, dry.kernels
