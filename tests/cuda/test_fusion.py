"""Fused kernels and scalar functions."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings

import nbtensor as nbt
from tests.cuda.checks import assert_agrees, assert_as_on_cpu, dense, sample, shifted, spaced, transposed
from tests.fusion.functions import CASES
from tests.fusion.graphs import GRAPHS, assert_fuses
from tests.fusion.programs import PROGRAMS, assert_runs_alike
from tests.fusion.replays import assert_alike, assert_trains_alike
from tests.fusion.slices import assert_like_numpy

pytestmark = pytest.mark.gpu


def with_gradients(function):
    def run(*inputs):
        floats = [x.requires_grad_() for x in inputs if x.dtype.kind in "fV"]
        out = function(*inputs)
        return out.detach(), *out.sum().gradient(*floats)

    return run


@settings(max_examples=8)
@given(GRAPHS)
def test_random_graphs(graph):
    assert_fuses(graph, "cuda")


@settings(max_examples=4)
@given(PROGRAMS)
def test_random_programs(description):
    assert_runs_alike(description, "cuda")


@pytest.mark.parametrize("seed", range(3))
def test_random_slice_assignments(seed):
    assert_like_numpy(seed, "cuda")


def test_a_training_step():
    assert_trains_alike(lambda parameters: nbt.optim.Adam(parameters, 0.01, eps=1e-4), "cuda")


def test_a_bad_index_raises():
    function, x = nbt.fuse(lambda x, index: x[index] * 2), nbt.arange(3.0, device="cuda")
    assert function(x, nbt.Tensor([2], device="cuda")).tolist() == [4]
    with pytest.raises(IndexError, match="index 3"):
        function(x, nbt.Tensor([3], device="cuda"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_kernel_sum_in_segments(dtype):
    density = nbt.fuse(lambda x, y: nbt.exp(-((x[:, None] - y) ** 2).sum(2) / 2).sum(1))
    assert_as_on_cpu(
        with_gradients(density),
        sample(dtype, 40, 3),
        sample(dtype, 500, 3, seed=1),
        ulps=4,
        scale=10,
        layout=transposed,
    )


@pytest.mark.parametrize(("function", "arrays"), CASES, ids=[function.__name__ for function, _ in CASES])
def test_scalar_functions(function, arrays):
    assert_as_on_cpu(with_gradients(nbt.elementwise(function)), *arrays, ulps=1e4)


@pytest.mark.parametrize("busy_threads", [64, 1 << 17])
@pytest.mark.parametrize("layout", [dense, transposed])
@pytest.mark.parametrize("shape", [(3, 2, 5), (70, 3, 130), (2, 2, 9001), (2100, 2, 3)], ids=str)
def test_reductions_over_any_axes_share_a_kernel_with_other_results(shape, layout, busy_threads, sizes):
    sizes(busy_threads=busy_threads)

    def function(x, y):
        z = x * y + 1
        return z.sum(), z.max(0), z.sum((0, 2)), (z > 1).sum(2), z.min(2), z[:, :, :3].prod(2), z

    x, y = sample("float32", *shape), sample("float32", shape[-1], seed=1)
    ours = nbt.fuse(function, strict=True)(layout(x), dense(y))
    assert_agrees(ours, function(nbt.Tensor(x), nbt.Tensor(y)), ulps=16, scale=10)


def library_ops(x, index):
    ordered = nbt.sort(x @ x.T).cumsum(1)
    return nbt.index_add(ordered, index, nbt.softmax(ordered, 1)), nbt.top_k(x, 3), x.argmax(1)


@pytest.mark.parametrize("layout", [dense, spaced, shifted])
def test_the_librarys_kernels_need_no_python(layout):
    fused = nbt.fuse(library_ops, strict=True)
    for seed in range(2):
        arguments = layout(sample("float64", 20, 300, seed=seed)), dense(sample("uint8", 20, seed=seed) % 20)
        assert_alike(fused(*arguments), library_ops(*arguments))
    assert not any(step.in_python for step in nbt.explain(fused, *arguments).steps)


def test_an_input_may_be_misaligned_at_a_later_call(sizes):
    sizes(small_size=1)

    def accumulate(x):
        x[...] = x.cumsum(0)
        return x.argmax()

    fused, values = nbt.fuse(accumulate, strict=True), sample("float32", 64)
    for layout in (dense, shifted, dense):
        ours, theirs = layout(values), layout(values)
        assert_alike((fused(ours), ours), (accumulate(theirs), theirs))


def test_threads_may_share_a_function():
    fused = nbt.fuse(lambda x: nbt.tanh(x @ x).sum(0), strict=True)
    inputs = [dense(sample("float64", 30, 30, seed=seed)) for seed in range(24)]
    expected = [*map(fused, inputs)]
    with ThreadPoolExecutor(4) as pool:
        assert_alike([*pool.map(fused, inputs)], expected, ulps=0)


def test_work_may_cross_devices():
    def function(x, y):
        return nbt.exp(x).sum(), (y * 2).to("cuda") + x, (x - 1).to("cpu") * y

    x, y = dense(sample("float64", 5)), nbt.Tensor(sample("float64", 5, seed=1))
    fused = nbt.fuse(function, strict=True)
    assert_alike([fused(x, y), fused(x, y)], [function(x, y)] * 2)
