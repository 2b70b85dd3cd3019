"""The stack of saved values, its checkpoints, and the generated code."""

import gc
import math
import subprocess
import sys

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._njit import memory
from nbtensor._runtime import buffer_pool
from tests.njit.checks import check
from tests.njit.examples import RANDOM, X, smooth


def diffuse(u, steps):
    old = u.copy()
    for _ in range(steps):
        new = old.copy()
        new[1:-1] += 0.1 * np.sin(old[2:] - old[:-2])
        u += 0.01 * new * new
        old = new
    return old


@pytest.fixture
def stack_sizes(monkeypatch):
    """Record the size of the stack in bytes each time that it grows."""
    sizes, grow = [], memory.CallMemory._stack_slab_size

    def watched(self, wanted):
        size = grow(self, wanted)
        sizes.append(self.stack_bytes)
        return size

    monkeypatch.setattr(memory.CallMemory, "_stack_slab_size", watched)
    return sizes


def test_checkpoints_keep_the_stack_small_and_the_gradient_exact(stack_sizes):
    def gradient(**options):
        compiled = nbt.njit(diffuse, **options)
        stack_sizes.clear()
        found = nbt.grad(lambda u: compiled(u.copy(), 3000).sum())(np.linspace(-0.02, 0, 500))
        return found, max(stack_sizes)

    (expected, whole), (found, cut) = gradient(), gradient(stack_budget=1 << 20)
    np.testing.assert_array_equal(found, expected)
    assert cut < 2 << 20 < whole / 10


def test_checkpoints_around_parallel_loops_and_products(monkeypatch):
    def stepped(u, m):
        while u[0] < 1.5:
            for i in nbt.prange(len(m)):
                m[i] = np.sin(np.cumsum(m[i] * u))
            u[:] = np.abs(np.cos(m @ u)) / 5 + u[0]

    monkeypatch.setattr(memory.CallMemory, "_checkpoint_bytes", lambda _: 0)
    check(stepped, X / 9, RANDOM.normal(size=(6, 6)) / 9, stack_budget=64)


def test_the_stack_is_reused(monkeypatch):
    x, gradient = np.ones(300_000), nbt.grad(lambda x: smooth(x, 0.1)[-1])
    gradient(x), gradient(x)  # the second call takes one slab where the first took several
    gc.collect()
    monkeypatch.setattr(buffer_pool, "_allocate", None)
    assert gradient(x)[-1] == pytest.approx(0.1 * math.cos(1))


def test_running_out_of_memory(monkeypatch):
    with pytest.raises(MemoryError, match="local array"):
        nbt.njit(lambda n: np.ones(n)[-1])(1 << 50)

    def refuse(*_):
        raise MemoryError

    x = nbt.ones(600, requires_grad=True)
    nbt.empty_cache()
    monkeypatch.setattr(buffer_pool, "_allocate", refuse)
    with pytest.raises(MemoryError, match="values that the gradient needs"):
        nbt.njit(lambda x: np.sin(np.exp(x * x[:, None])).sum())(x)


def test_the_source_shows_both_sweeps():
    text = smooth.source(X, 0.5)
    assert text.startswith("def forward(")
    assert "def reverse(" in text
    assert "cos(" in text


def test_a_second_process_compiles_nothing(tmp_path):
    (script := tmp_path / "program.py").write_text(
        "import sys, numpy as np, nbtensor as nbt\n"
        "f = nbt.njit(lambda x: (x[1:] * x[:-1]).sum())\n"
        "print(nbt.grad(f)(np.arange(3.0)), 'nbtensor._runtime.direct.compiler' in sys.modules)\n"
    )
    runs = [
        subprocess.run([sys.executable, script], capture_output=True, text=True, check=True) for _ in range(2)
    ]
    assert runs[1].stdout == "[1. 2. 1.] False\n"
