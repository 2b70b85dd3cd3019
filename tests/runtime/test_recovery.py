"""Ctrl-C, and running out of memory."""

import sys
import tracemalloc

import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import assert_same, run_python

INTERRUPTING = """
    import os, signal, threading

    def interrupted(work, seconds):
        try:
            threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                work()
        except KeyboardInterrupt:
            pass

    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Python drops an interrupt that arrives in a finalizer, and a user would press again.
    sys.unraisablehook = lambda _: threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_during_the_first_compile_leaves_the_library_usable(tmp_path):
    code = """
    x = nbt.asarray(np.ones(50_000))
    for step in range(1, 9):
        interrupted(lambda: x + x, step / 20)
    print((x + x).numpy().sum())
    """
    assert run_python(INTERRUPTING + code, NBTENSOR_CACHE_DIR=tmp_path) == "100000.0"


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_at_any_moment_of_training_leaves_all_ambient_state_as_it_was():
    code = """
    import contextvars, random, signal, threadpoolctl
    from nbtensor._base import critical_sections
    from nbtensor._core import storage
    from nbtensor._runtime import blas_threads
    from nbtensor.compat import mxnet

    model, x, square = nbt.nn.Linear(3, 2), nbt.ones((4, 3), nbt.float32), nbt.ones((70, 70))
    optimizer = nbt.optim.SGD(model.parameters(), lr=1e-6)
    double = nbt.fuse(lambda w: (w + w).sum())

    def train():
        optimizer.zero_grad()
        nbt.autograd.checkpoint(model)(x).sum().backward()
        optimizer.step()

    def evaluate():
        with nbt.no_grad(), nbt.autograd.detect_anomaly(), mxnet.autograd.record():
            model(x)

    steps = [train, evaluate, lambda: square @ square, lambda: nbt.grad(double)(x), lambda: nbt.fuse(abs)(x)]
    expected = [step() for step in steps]
    libraries = threadpoolctl.ThreadpoolController().lib_controllers

    def state():
        counts = [library.get_num_threads() for library in libraries]
        locks = len(critical_sections._busy), len(blas_threads._borrowers), storage._pruning.locked()
        return dict(contextvars.copy_context()), np.geterr(), signal.getsignal(signal.SIGINT), counts, locks

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = lambda _: None  # an interrupt in a finalizer is dropped, and the next try is due
    before, changed, count = state(), 0, 0
    random.seed(0)
    while count < 5000:
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
            for step in random.choices(steps, k=50):
                step()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:  # whose traceback is still alive here, as a notebook keeps it
            count, changed = count + 1, changed + (state() != before)
    print(changed, all(bool((step() == value).all()) for step, value in list(zip(steps, expected))[2:]))
    """
    assert run_python(code) == "0 True"


def test_an_interrupt_while_a_tensor_is_printed_leaves_numpys_error_state():
    def interrupt(frame, event, _):
        if frame.f_code is np.errstate.__exit__.__code__:
            raise KeyboardInterrupt

    x, tracer = nbt.Tensor([1.0, 2.0]), sys.gettrace()
    with np.errstate(all="warn"):
        sys.settrace(interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):
                repr(x)
        finally:
            sys.settrace(tracer)
        assert set(np.geterr().values()) == {"warn"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_a_failed_allocation_leaves_the_library_usable():
    code = """
        import resource

        x = nbt.ones((20_000, 1), requires_grad=True)
        loss = lambda y: (x * y).sum()
        nbt.sort(x, axis=0), loss(x).gradient(x)
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (500 << 20), resource.RLIM_INFINITY))
        wide = nbt.broadcast_to(x, (20_000, 20_000))
        for work in (lambda: loss(x.T), lambda: nbt.sort(wide), lambda: nbt.to_shared(wide), lambda: x @ x.T):
            try:
                work()
            except MemoryError:
                print(loss(x).gradient(x)[0].sum().item())
    """
    assert run_python(code).split() == ["40000.0"] * 4


@pytest.mark.parametrize(
    "work",
    [
        lambda x: nbt.nearest(x[:3], x, 5).indices,
        lambda x: nbt.nearest(x[:40], x, 5, "cosine").indices,
        lambda x: nbt.nearest(x[:40], x, 5, "l2").indices,
        lambda x: nbt.quant.quantize(x, "int8").codes,
        lambda x: nbt.quant.quantize(x, "int8", None).codes,
        lambda x: nbt.quant.quantize(x, "nf4").codes,
    ],
)
def test_a_mapped_file_is_streamed(work, mapped):
    expected = work(np.array(mapped)).numpy().copy()
    nbt.empty_cache()
    tracemalloc.start()
    found = work(mapped)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(found, expected)
    assert peak < mapped.nbytes / 3.5


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    path = tmp_path_factory.mktemp("mapped") / "rows.npy"
    np.save(path, np.random.default_rng(0).standard_normal((200_000, 128), np.float32))
    yield nbt.load(path, mmap=True)
    path.unlink()
