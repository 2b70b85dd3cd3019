"""What the benchmarks cost at their real sizes, in launches, waits and local memory. Nothing is run."""

import re

import pytest

from benchmarks.gpu.workloads import WORKLOADS
from nbtensor._runtime.cuda import images
from tests.cuda import dry, sm90

pytestmark = pytest.mark.gpu


@pytest.fixture
def compiled(request):
    if not request.config.getoption("--sm90"):
        pytest.skip("needs --sm90")
    return lambda kernels: {
        description: sm90.check(name, description, make, threads)
        for description, (name, make, threads) in kernels.items()
    }


@pytest.mark.parametrize("name", WORKLOADS)
def test_no_kernel_of_a_benchmark_uses_local_memory(compiled, name):
    events, kernels = dry.run_workload(name)
    assert events
    for description, (_, stack, spilled, registers) in compiled(kernels).items():
        assert stack == spilled == 0, f"with {registers} registers: {description}"


def test_a_spill_is_seen(compiled):
    (kernel,) = compiled(dry.run_workload("softmax")[1]).values()
    assert images.assembled(kernel.code, sm90.CAPABILITY).startswith(b"\x7fELF")
    starved = sm90.assembled(kernel.code.replace(".maxntid 256", ".maxntid 256\n.minnctapersm 8"))
    assert starved.stack and starved.spilled


def test_softmax_reads_long_rows_twice_by_vectors(compiled):
    """A thread has four vectors in each pass, and at most one element from the ends of the row."""
    (kernel,) = compiled(dry.run_workload("softmax_long_rows")[1]).values()
    moves = sorted(re.findall(r"(ld|st)\.global(?:\.nc)?(\.v4)?", kernel.code))
    assert moves == [("ld", ""), *[("ld", ".v4")] * 8, ("st", ""), *[("st", ".v4")] * 4]


@pytest.mark.parametrize(
    ("name", "launches", "waits"),
    [
        ("softmax_long_rows", 1, 0),
        ("quantize", 2, 1),
        ("gather_rows", 2, 1),
        ("index_add", 11, 1),
        ("sort", 12, 0),
    ],
)
def test_launches_and_waits(name, launches, waits):
    events, _ = dry.run_workload(name)
    assert (len(events) - events.count(dry.WAIT), events.count(dry.WAIT)) == (launches, waits), events


def test_exported_tensors_cost_a_backward_pass_one_wait():
    with dry.running() as gpu:
        w, factors = dry.empty(1 << 20).requires_grad_(), [dry.empty(1 << 20) for _ in range(3)]
        assert all(x.__cuda_array_interface__ for x in factors)
        loss = (w * factors[0] * factors[1] * factors[2]).sum()
        assert (gpu.events.count("sample"), gpu.events.count(dry.WAIT)) == (3, 0)
        loss.backward()
        assert gpu.events.count(dry.WAIT) == 1
