"""Slice assignments are single loops in the caller's memory, and a long loop of them compiles once."""

import functools
import itertools

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._base.windows import Window
from nbtensor._compile import program, schedule
from nbtensor._compile.footprints import border_of
from nbtensor._kernels.cpu import nest
from tests.fusion.slices import assert_like_numpy

SIDE, ITERATIONS = 50, 6
BYTES = 8 * SIDE * SIDE


def relaxed(a, b, c):
    for _ in range(ITERATIONS):
        b[1:-1, 1:-1] = 0.2 * (a[1:-1, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2] + a[2:, 1:-1] + a[:-2, 1:-1])
        a[1:-1, 1:-1] = 0.2 * (b[1:-1, 1:-1] + b[1:-1, 2:] + b[1:-1, :-2] + b[2:, 1:-1] + b[:-2, 1:-1])


def staggered(a, b, c):
    for _ in range(ITERATIONS):
        a[1:] -= 0.5 * (c[1:] - c[:-1])
        b[:, 1:] -= 0.5 * (c[:, 1:] - c[:, :-1])
        c[:-1, :-1] -= 0.7 * (b[:-1, 1:] - b[:-1, :-1] + a[1:, :-1] - a[:-1, :-1])


def in_stages(a, b, c):
    curve = a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2] - 4 * a[1:-1, 1:-1]
    flux = (curve[1:] - curve[:-1]) / 3
    b[2:-2, 1:-1] = c[2:-2, 1:-1] * (flux[1:] - flux[:-1])


def edges(a, b, c):
    a *= 3
    a[:, -1] = a[:, -2]
    a[0] = a[1]
    b[1::2] = b[::2]


def by_copies(a, b, c):
    for _ in range(ITERATIONS):
        old = a.copy()
        a[1:-1, 1:-1] = (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2]) / 4 - b[1:-1, 1:-1]


def onto_itself(a, b, c):
    a[1:] = a[:-1] + a[1:]


def substituted(a, b, c):
    for i in range(a.shape[0]):
        b[0, i] = (c[0, i] - a[i, :i] @ b[0, :i]) / 16
        b[1, :i] += b[0, i] * b[1, :i][::-1] / 16
        b[2, i:] = c[i:, 0] - b[2, i:].max() / 4


def explained(function, side=SIDE):
    arrays = np.random.default_rng(0).normal(size=(3, side, side))
    tensors = [nbt.Tensor(x.copy()) for x in arrays]
    explanation = nbt.explain(nbt.fuse(function, strict=True), *tensors)
    function(*arrays)
    np.testing.assert_allclose([x.numpy() for x in tensors], arrays, 1e-11, 1e-11)
    return explanation.steps


@pytest.mark.parametrize(
    ("function", "loops", "borders", "temporaries"),
    [
        (relaxed, 2 * ITERATIONS, 0, 0),
        (staggered, 3 * ITERATIONS, 0, 0),
        (in_stages, 1, 0, 0),
        (edges, 4, 0, 0),
        (by_copies, ITERATIONS, 3 * ITERATIONS, 2),
        (onto_itself, 2, 0, 1),
    ],
)
def test_kernels_and_intermediate_bytes(function, loops, borders, temporaries, monkeypatch):
    sizes, plan_offsets = [], program.plan_offsets

    def measured(uses, start, alignment):
        offsets, end = plan_offsets(uses, start, alignment)
        sizes.append(end - min(offsets.values(), default=end))
        return offsets, end

    monkeypatch.setattr(program, "plan_offsets", measured)
    steps = explained(function)
    copies = [step for step in steps if step.ops == ("copy",)]
    assert (len(steps) - len(copies), len(copies)) == (loops, borders)
    assert all(np.prod(step.shape) < 3 * SIDE for step in copies)
    assert sum(sizes) <= temporaries * (BYTES + 64)


@pytest.mark.parametrize("function", [relaxed, substituted])
def test_steps_share_their_planning(function, monkeypatch):
    """The steps of a triangular loop share one plan for each bucket of lengths."""
    planned, launches = [], nest.launches
    monkeypatch.setattr(nest, "launches", lambda x: planned.append(x) or launches(x))
    counts = []
    for side in (64, 128):
        steps = explained(function, side)
        counts.append((len(planned), len({step.source for step in steps})))
        planned.clear()
    assert counts[1][0] <= counts[0][0] + 32 and counts[0][0] < len(steps) / 2 and counts[1][1] <= 24


def test_a_long_chain_of_numbers_needs_a_few_short_kernels():
    def traced(a, b, c):
        b += sum(np.tanh(a[i, i]) for i in range(SIDE))

    sources = {step.source for step in explained(traced)}
    assert len(sources) <= 4 and max(source.count("tanh") for source in sources) < 10


def test_a_range_of_lengths_is_shared_among_tasks(parallel):
    def tapered(a, b, c):
        for i in range(33, 42):
            a[i, :i] = b[i, :i] * 3 - c[i, :i].sum()

    explained(tapered)


@pytest.mark.parametrize("seed", range(20))
def test_random_slice_assignments(seed, monkeypatch):
    monkeypatch.setattr(schedule, "MIN_DOUBLE_BUFFERED", (4, 4) if seed % 4 else schedule.MIN_DOUBLE_BUFFERED)
    assert_like_numpy(seed)


def test_an_array_keeps_what_it_was_given_midway():
    def handed_over(a, b, c):
        a[0] = 1.0
        b[...] = a
        a[1] = 2.0

    explained(handed_over)


def test_a_border_is_all_that_a_window_leaves():
    cube = np.arange(120).reshape(4, 5, 6)
    for key in itertools.product([slice(None), slice(1, -1), slice(None, None, -2), 2], repeat=3):
        for part in (np.asarray(cube[key]), np.asarray(cube[key]).T):
            window = Window(part.flat[0], part.shape, tuple(n // cube.itemsize for n in part.strides))
            pieces = [part, *(own.onto(cube) for own in border_of(window, cube.size))]
            assert sorted(np.concatenate([x.ravel() for x in pieces])) == list(range(cube.size))


def test_the_c_library_is_reached_through_numpy_s_loops():
    """A value therefore has NumPy's bits in a vector, alone, and in the scalar code of a loop."""

    def angles(x, y):
        last = nbt.scan(lambda angle, row: (nbt.atan2(angle, row), None), x[0], y)[0]
        return nbt.atan2(x, y), nbt.atan2(x[0], y[1]), last

    x, y = np.random.default_rng(0).normal(size=(2, 37))
    each, one, last = nbt.fuse(angles, strict=True)(x, y)
    np.testing.assert_array_equal(each.numpy(), np.arctan2(x, y))
    assert one.item() == np.arctan2(x[:1], y[1:2])[0]
    np.testing.assert_allclose(last.item(), functools.reduce(np.arctan2, y, x[0]), 1e-14)
