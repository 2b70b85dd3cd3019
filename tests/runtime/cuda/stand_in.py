"""Two GPUs behind NVIDIA's C interface (`stand_in.c`), and the little of CuPy that we use.

The simulator does the arithmetic. This adds what a real driver is strict about: each thread has its own
current context, a kernel or a handle belongs to one context, and the host cannot read a GPU's memory. The
numbers are those of NVIDIA's headers, and are not taken from the code under test.
"""

import contextlib
import ctypes
import itertools
import mmap
import threading
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np

from nbtensor._base.device_array import DeviceArray, unsafe_numpy_view
from nbtensor._runtime.cuda.simulator import Simulator

MEMORY = 1 << 26  # bytes in each GPU
CONTEXTS = [0x7E00_0000_1000, 0x7E00_0000_2000]  # handles are wide, so that one which is cut to an int fails
CAPABILITY = {75: 0, 76: 1}  # by attribute. No card has it, so none finds these kernels in the disk cache
DEVICE_ORDINAL, DISABLE_TIMING, FULL_PRECISION_SUMS = 9, 2, 16
OUT_OF_MEMORY, ILLEGAL_ADDRESS, UNKNOWN = 2, 700, 999
MESSAGES = {OUT_OF_MEMORY: b"out of memory", ILLEGAL_ADDRESS: b"an illegal memory access was encountered"}

Answer = ctypes.CFUNCTYPE(c_int, c_char_p, ctypes.POINTER(c_int64), c_int)


def put(address, kind, value):
    kind.from_address(address).value = value


class Thread(threading.local):
    context = 0
    kernel = None  # the simulator's handle of the one that is being loaded


class Driver:
    """A method for each C function. One that is misused notes why in `misuses`, and returns an error."""

    def __init__(self, library):
        self.calls, self.misuses = [], []
        self.failures = {}  # by function, the status that its next call returns
        self.thread, self.simulator = Thread(), Simulator("cuda", 0)
        self.kernels, self.math_modes, self.events, self.waits = {}, {}, {}, []
        self._owners, self._handles = {}, itertools.count(0x7F00_0000_0000, 16)
        self._memory, self._lock = mmap.mmap(-1, 2 * MEMORY), threading.RLock()
        self._start, self._used = ctypes.addressof(ctypes.c_char.from_buffer(self._memory)), [0, 0]
        self._protect = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_int)(("mprotect", ctypes.CDLL(None)))
        self._protect(self._start, 2 * MEMORY, 0)
        self._callback = Answer(self._answer)
        c_void_p.in_dll(library, "answer").value = ctypes.cast(self._callback, c_void_p).value

    def _answer(self, name, words, count):
        self.calls.append(name := name.decode())
        try:
            return self.failures.pop(name, 0) or getattr(self, name)(*words[:count]) or 0
        except BaseException as error:  # which ctypes would only print
            self.misuses.append(f"{name}: {error!r}")
            return UNKNOWN

    @property
    def number(self):
        """The number of the GPU whose context is current."""
        assert self.thread.context, "there is no context"
        return CONTEXTS.index(self.thread.context)

    def allocate(self, size):
        with self._lock:
            start, end = self._used[self.number], self._used[self.number] + (size + 511 & -512)
            if end > MEMORY:
                raise MemoryError
            self._used[self.number] = end
            return self._start + self.number * MEMORY + start

    @contextlib.contextmanager
    def readable(self):
        """Let the host read and write the current GPU's memory, and no other's."""
        with self._lock:
            self._protect(self._start + self.number * MEMORY, MEMORY, mmap.PROT_READ | mmap.PROT_WRITE)
            try:
                yield
            finally:
                self._protect(self._start, 2 * MEMORY, 0)

    def _number_at(self, address):
        assert 0 <= address - self._start < 2 * MEMORY, "not a GPU's address"
        return (address - self._start) // MEMORY

    def _create(self, address):
        put(address, c_void_p, handle := next(self._handles))
        self._owners[handle] = self.number
        return handle

    def _use(self, handle):
        assert self._owners[handle] == self.number, "a handle of another context"
        return handle

    def _simulate(self, name, *words):
        with self.readable():
            if self.simulator.function(name)(*words):
                raise self.simulator.error(1)

    def cuInit(self, flags):
        assert not flags

    def cuGetErrorString(self, status, text):
        put(text, c_char_p, MESSAGES.get(status))

    def cuDeviceGetCount(self, count):
        put(count, c_int, len(CONTEXTS))

    def cuDeviceGet(self, device, number):
        put(device, c_int, 10 + number)

    def cuDeviceGetName(self, name, room, device):
        put(name, ctypes.c_char * room, b"Stand-in %d" % (device - 10))

    def cuDeviceGetAttribute(self, value, which, device):
        put(value, c_int, CAPABILITY[which])

    def cuDevicePrimaryCtxRetain(self, context, device):
        put(context, c_void_p, CONTEXTS[device - 10])

    def cuCtxGetCurrent(self, context):
        put(context, c_void_p, self.thread.context)

    def cuCtxSetCurrent(self, context):
        assert context in (0, *CONTEXTS)
        self.thread.context = context

    def cuCtxSynchronize(self):
        self.waits.append(("host", self.number))

    def cuModuleLoadData(self, module, image):
        self.kernels[self._create(module)] = ctypes.string_at(image), self.thread.kernel

    def cuModuleGetFunction(self, kernel, module, name):
        image, simulated = self.kernels[self._use(module)]
        assert ctypes.string_at(name) == image
        self.kernels[self._create(kernel)] = simulated

    def cuLaunchKernel(self, kernel, *rest):
        _, grid_y, grid_z, _, block_y, block_z, shared, stream, _, extra = rest
        assert (grid_y, grid_z, block_y, block_z, shared, stream, extra) == (1, 1, 1, 1, 0, 0, 0)
        self._simulate("cuLaunchKernel", self.kernels[self._use(kernel)], *rest)

    def cuMemcpyHtoD_v2(self, to, source, size):
        assert self._number_at(to) == self.number
        with self.readable():
            ctypes.memmove(to, source, size)

    def cuMemcpyHtoDAsync_v2(self, to, source, size, stream):
        assert not stream
        self.cuMemcpyHtoD_v2(to, source, size)

    def cuMemcpyDtoH_v2(self, to, source, size):
        assert self._number_at(source) == self.number
        with self.readable():
            ctypes.memmove(to, source, size)

    def cuPointerGetAttribute(self, value, which, address):
        assert which == DEVICE_ORDINAL
        put(value, c_int, self._number_at(address))

    def cuEventCreate(self, event, flags):
        assert flags == DISABLE_TIMING
        self.events[self._create(event)] = None

    def cuEventRecord(self, event, stream):
        self.events[self._use(event)] = stream

    def cuStreamWaitEvent(self, stream, event, flags):
        self.waits.append((stream, self.events[event]))

    def cuEventDestroy_v2(self, event):
        del self.events[event]

    def cublasCreate_v2(self, handle):
        self.math_modes[self._create(handle)] = 0

    def cublasDestroy_v2(self, handle):
        del self.math_modes[self._use(handle)]

    def cublasSetMathMode(self, handle, mode):
        self.math_modes[self._use(handle)] = mode

    def cublasGemmStridedBatchedEx(self, handle, *rest):
        assert self.math_modes[self._use(handle)] == FULL_PRECISION_SUMS
        self._simulate("cublasGemmStridedBatchedEx", handle, *rest)


def cupy_modules(driver):
    """Stand-ins for CuPy's modules, by name.

    As in CUDA's runtime, a thread with no context gets the first GPU's.
    """

    def current_device():
        driver.thread.context = driver.thread.context or CONTEXTS[0]
        return driver.number

    @contextlib.contextmanager
    def device(number):
        before, driver.thread.context = current_device(), CONTEXTS[number]
        try:
            yield
        finally:
            driver.thread.context = CONTEXTS[before]

    def array(shape, dtype, data):
        strides = np.empty(shape, dtype).strides
        return SimpleNamespace(shape=shape, dtype=dtype, data=data, strides=strides)

    def on_host(x):
        return unsafe_numpy_view(DeviceArray(driver.simulator, None, x.data.ptr, x.shape, x.dtype))

    def like(function):
        def call(*arrays, **options):
            with driver.readable():
                result = function(*map(on_host, arrays), **options)
                outs = []
                for part in result if isinstance(result, tuple) else [result]:
                    outs.append(array(part.shape, part.dtype, cuda.alloc(part.nbytes)))
                    np.copyto(on_host(outs[-1]), part)
            return tuple(outs) if isinstance(result, tuple) else outs[0]

        return call

    cuda = SimpleNamespace(
        runtime=SimpleNamespace(getDevice=current_device),
        get_current_stream=lambda number: SimpleNamespace(ptr=0),
        alloc=lambda size: SimpleNamespace(ptr=driver.allocate(size)),
        Device=device,
        Stream=SimpleNamespace(null=contextlib.nullcontext()),
        UnownedMemory=lambda address, size, owner, number: address,
        MemoryPointer=lambda address, offset: SimpleNamespace(ptr=address + offset),
    )
    pool = SimpleNamespace(free_all_blocks=lambda: driver.calls.append("free_all_blocks"))
    return {
        "cupy": SimpleNamespace(cuda=cuda, ndarray=array, get_default_memory_pool=lambda: pool),
        "cupy.linalg": SimpleNamespace(qr=like(np.linalg.qr), inv=like(np.linalg.inv)),
        "cupyx": SimpleNamespace(errstate=lambda linalg: contextlib.nullcontext()),
    }
