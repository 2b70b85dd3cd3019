"""Fused kernels and scalar functions."""

import pytest
from hypothesis import given, settings

import nbtensor as nbt
from tests.cuda.checks import assert_as_on_cpu, sample, turned
from tests.fusion.functions import CASES
from tests.fusion.graphs import GRAPHS, assert_fuses
from tests.fusion.programs import PROGRAMS, assert_runs_alike
from tests.fusion.replays import assert_trains_alike

pytestmark = pytest.mark.gpu


def with_slopes(function):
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
        with_slopes(density),
        sample(dtype, 40, 3),
        sample(dtype, 500, 3, seed=1),
        ulps=4,
        scale=10,
        layout=turned,
    )


@pytest.mark.parametrize(("function", "arrays"), CASES, ids=[function.__name__ for function, _ in CASES])
def test_scalar_functions(function, arrays):
    assert_as_on_cpu(with_slopes(nbt.elementwise(function)), *arrays, ulps=1e4)
