"""Tensors on a GPU as users meet them: moving, printing, gradients and errors."""

import concurrent.futures
import copy
import operator
import pickle

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._cli import demo
from nbtensor._runtime.cuda import discovery
from tests.checks import run_python
from tests.cuda.checks import (
    Interface,
    assert_agrees,
    assert_as_on_cpu,
    dense,
    sample,
    transposed,
)

pytestmark = pytest.mark.gpu


def test_moving_is_differentiable_both_ways():
    x = nbt.Tensor([1.0, 2.0], requires_grad=True)
    there = x.to("CUDA:0")
    (there * there).to("cpu").sum().backward()
    assert (x.grad.device, x.grad.tolist()) == ("cpu", [2, 4])
    assert (there.device, there.grad.device) == ("cuda", "cuda")
    assert there.to("cuda") is there


def test_a_second_gpu():
    if nbt.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = nbt.Tensor([1.0, 2.0], device="cuda", requires_grad=True)
    y = x.to("cuda:1")
    assert (y * y).sum().gradient(x)[0].tolist() == [2, 4]
    with pytest.raises(ValueError, match="cuda and cuda:1"):
        x + y


def test_a_gpu_that_is_not_there():
    with pytest.raises(RuntimeError, match="no device 'cuda:99'"):
        nbt.ones(1, device="cuda:99")


@pytest.mark.parametrize(
    "mix",
    [
        operator.add,
        operator.iadd,
        operator.matmul,
        operator.getitem,
        nbt.take,
        nbt.searchsorted,
        nbt.isin,
        nbt.repeat,
        nbt.quantile,
        lambda a, b: nbt.pad(a, 1, constant_values=b[0]),
        np.add,
        lambda a, b: nbt.concat([a, b]),
        lambda a, b: a.__setitem__(..., b),
    ],
)
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
def test_mixing_devices_raises(mix, devices):
    with pytest.raises(ValueError, match=r"tensors are on c\w+ and c\w+; move one"):
        mix(*(nbt.arange(3, device=device) for device in devices))


def test_arrays_lists_and_numbers_join_the_tensor():
    x = nbt.arange(3, device="cuda")
    assert_agrees((np.ones(3, int) + x * [1, 2, 3] - 1)[[2, 1]], np.array([6, 2]))


@pytest.mark.parametrize(
    "leak",
    [nbt.Tensor.numpy, np.asarray, np.array, np.roots],
)
def test_nothing_reaches_numpy_unasked(leak):
    with pytest.raises(TypeError, match=r"\.to\('cpu'\)"):
        leak(nbt.ones(3, device="cuda"))


def test_a_list_of_tensors_is_stacked_on_their_device():
    stacked = nbt.asarray([*nbt.ones(2, device="cuda"), 3.0])
    assert (stacked.device, stacked.tolist()) == ("cuda", [1, 1, 3])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nbt.clip([3, -1], x),
        lambda x: nbt.take([4, 5], x),
        lambda x: nbt.take_along_axis(np.array([4, 5]), x),
        lambda x: nbt.index_add([4, 5], [1, 1], x),
        lambda x: nbt.bincount([1, 1], x),
        lambda x: nbt.trapezoid([1, 3], x),
        lambda x: nbt.diff([1, 3], prepend=x),
        lambda x: nbt.quantile([1, 3], x),
        lambda x: nbt.pad([1, 3], 1, constant_values=x),
        lambda x: nbt.linspace(*x, 3),
        lambda x: nbt.add([1, 3], 1, out=x),
        lambda x: nbt.add(1, 2, out=x),
        lambda x: nbt.matmul([[1, 2], [3, 4]], [1, 1], out=x),
        lambda x: nbt.random.default_rng(0).choice(2, 3, p=x),
    ],
)
def test_a_tensor_in_any_place_brings_the_work_to_its_device(function):
    assert_as_on_cpu(function, np.array([0, 1]))


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("keep", [False, True])
def test_masks_with_no_axes(shape, keep):
    def masked(x, mask):
        picked = x[mask]
        x[mask] = 7
        return picked, x, x[keep]

    assert_as_on_cpu(masked, sample("float32", *shape), np.array(keep))


def test_numpy_functions_that_we_have_stay_on_the_gpu():
    x = nbt.ones((2, 3), device="cuda")
    assert_agrees(np.concatenate([x, np.square(x)]).sum(0), np.full(3, 4.0))
    assert (np.shape(x), np.ndim(x), np.size(x), np.result_type(x)) == ((2, 3), 2, 6, np.float64)


@pytest.mark.parametrize("shape", [(), (3,), (0, 2), (2000,), (7, 300), (50, 2, 40)])
def test_printing_shows_what_the_cpu_does(shape):
    a = sample("bfloat16", *shape)
    assert repr(dense(a)) == repr(nbt.asarray(a))[:-1] + ", device='cuda')"


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x, 5))])
def test_pickles_and_copies_come_back_on_the_gpu(clone):
    a = sample("bfloat16", 3, 4)
    x = transposed(a).requires_grad_()
    x.sum().backward()
    twin = clone(x)
    with nbt.no_grad():
        x += 1
    assert twin.requires_grad
    assert_agrees((twin.detach(), twin.grad), (a, np.ones_like(a)))


def test_random_numbers_are_those_of_the_cpu():
    def drawn(device):
        random = nbt.random.default_rng(0)
        x = random.normal(1.0, 2.0, 5, device=device)
        return x, random.poisson(abs(x)), random.permutation(x), random.uniform(size=2, device=device)

    assert_agrees(drawn("cuda"), drawn("cpu"), ulps=2)


@pytest.mark.parametrize("layout", [dense, transposed])
def test_gradients_through_views_and_writes(layout):
    def gradient_of(x):
        y = x.requires_grad_() * 2
        flat, row = y.T.reshape(-1), y[1]
        y[[0, 0, 2], 1:] = x[:3, :3] ** 2
        y[y > 2] = 0
        row *= x[2]
        flat[::5] += x[0, 0]
        return ((y * y).sum() + flat[3:9].sum() + row.sum()).gradient(x)

    a = sample("float64", 4, 4)
    assert_agrees(
        gradient_of(layout(a)),
        gradient_of(nbt.asarray(a.copy("F" if layout is transposed else "C"))),
        ulps=32,
    )


def test_an_overwritten_value_is_noticed():
    x = nbt.ones(4, device="cuda", requires_grad=True)
    y = nbt.exp(x)
    y[1:2] += 1
    with pytest.raises(RuntimeError, match="overwritten"):
        y.sum().backward()


def test_transforms():
    def derivatives(x):
        def f(x):
            return nbt.autograd.checkpoint(lambda x: nbt.sin(x[::-1]) * x)(x).cumsum()

        return nbt.jacobian(f)(x), nbt.hessian(lambda x: f(x).sum())(x), nbt.jvp(f, (x,), (x,))[1]

    assert_as_on_cpu(derivatives, sample("float64", 3), ulps=32)
    assert nbt.autograd.gradcheck(lambda x: x.softmax(), dense(sample("float64", 3)))


def test_an_anomaly_is_found():
    with nbt.autograd.detect_anomaly(), pytest.raises(FloatingPointError, match="sqrt"):
        nbt.sqrt(-nbt.ones(2, device="cuda"))


def test_running_out_of_memory_is_clear_and_does_no_harm():
    with pytest.raises(MemoryError, match=r"cuda is out of memory: no room for 268,435,456.0 MiB of float32"):
        nbt.empty(1 << 46, nbt.float32, device="cuda")
    nbt.empty_cache()
    assert nbt.ones(3, device="cuda").sum().item() == 3


def test_threads_work_at_once():
    def work(k):
        return [(nbt.full(1000, k, device="cuda") + step).sum().item() for step in range(20)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[1000 * (k + step) for step in range(20)] for k in range(4)]


def test_a_new_process_reads_kernels_from_disk_and_imports_no_compiler(tmp_path):
    code = """
        value = (nbt.ones(5, device="cuda") * 2).tolist()[0]
        print(value, any(name in sys.modules for name in ("numba", "nbtensor._runtime.direct.translator")))
    """
    environment = {"NBTENSOR_CACHE_DIR": tmp_path, "NUMBA_ENABLE_CUDASIM": int(discovery.is_simulated())}
    assert [run_python(code, **environment) for _ in range(2)] == ["2.0 True", "2.0 False"]


def test_offsets_and_positions_beyond_32_bits():
    if discovery.is_simulated():  # pages that are never touched take no memory
        memory = np.zeros(2**32 + 2**20, np.int8)
        x = nbt.asarray(Interface(memory.ctypes.data, memory.shape, "|i1", owner=memory))
    else:
        x = nbt.zeros(2**32 + 2**20, nbt.int8, device="cuda")
        x[-3:] += 1
        assert (x.argmax().item(), nbt.nonzero(x)[0].tolist()[-1], x.cumsum(dtype=nbt.int8)[-1].item()) == (
            x.size - 3,
            x.size - 1,
            3,
        )
    x[:: 2**20] = nbt.arange(4097, device="cuda") % 100
    x[[2**32 + 1, 5]] = [7, 8]
    assert x[[2**32, 2**32 + 1]].tolist() == [96, 7]
    assert x[:: 2**20].sum().item() == sum(k % 100 for k in range(4097))


def test_the_demo_learns(monkeypatch, capsys):
    if discovery.is_simulated():
        monkeypatch.setattr(demo, "STEPS", 3)
    assert demo.run("cuda") == pytest.approx(demo.run("cpu"), abs=0.01)
