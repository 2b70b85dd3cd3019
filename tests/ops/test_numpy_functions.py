"""Edge cases of the functions that follow NumPy's: options, dtypes, special values and errors."""

import tracemalloc
import warnings
from inspect import isfunction

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._ops import convolution, sliding_windows
from tests.checks import assert_close, assert_gradients, assert_same, tracked

RANDOM = np.random.default_rng(0)
GRID = RANDOM.uniform(1, 9, (3, 4))
SPECIAL = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -2.5, 5e-324, 3e-310, 1.7e308, 1e-40, 7.0])
windows = np.lib.stride_tricks.sliding_window_view


# Each takes `GRID` in some dtype.
CALLS = [
    lambda x: np.append(x, x[:1], 0),
    lambda x: np.apply_along_axis(lambda line: line[:2, None] * line, 0, x),
    lambda x: np.apply_over_axes(np.sum, x, -1),
    lambda x: np.around(x, 1),
    lambda x: np.round(x * 7, -1),
    lambda x: np.array_split(x, 6, 1),
    lambda x: np.array_split(x, [-1, 9]),
    lambda x: np.atleast_1d(x[0, 0], x, 2),
    lambda x: np.atleast_3d(x[0, 0]),
    lambda x: np.average(x, returned=True),
    lambda x: np.average(x, 1, returned=True, keepdims=True),
    lambda x: np.average(x, (1, 0), x.T),
    lambda x: np.average(x, -1, np.arange(4, dtype=np.int8), True),
    lambda x: np.block([[[x]], [[x]]]),
    lambda x: np.block([x[0], 1, x[0, 0]]),
    lambda x: np.block(x),
    lambda x: np.choose([[5], [-1]], [x[0], 2], mode="wrap"),
    lambda x: np.choose([5, -1, 1, 0], x, mode="clip"),
    lambda x: np.compress([0, 1], x),
    lambda x: np.concatenate([x, x], dtype=np.complex128),
    lambda x: np.corrcoef(x[0]),
    lambda x: np.corrcoef(x, x[0] * x[1]),
    lambda x: np.cov(x[0], bias=True),
    lambda x: np.cov(x, x[:, 0], rowvar=False, ddof=2),
    lambda x: np.cov(x[:1], rowvar=False),
    lambda x: np.cov(x, fweights=[1, 0, 2, 5], ddof=0),
    lambda x: np.cov(x, aweights=[1, 0.5, 2, 5]),
    lambda x: np.cov(x[:0]),
    lambda x: np.cross(x, x[:, 0], axis=0),
    lambda x: np.delete(x, slice(None, None, 2), 1),
    lambda x: np.delete(x, [-1, 3, 3]),
    lambda x: np.diagflat(x[:2, :2], -1),
    lambda x: np.ediff1d(x, x[0, :2], x[1, 1]),
    lambda x: np.fmax(x, 3),
    lambda x: np.float_power(x, 2),
    lambda x: np.geomspace(x[0], x[1, 0], 4, False, axis=-1),
    lambda x: np.geomspace(-1.0 * x[0, 0], -9, 1),
    lambda x: np.gradient(x),
    lambda x: np.gradient(x, 2, edge_order=2),
    lambda x: np.gradient(x, [0, 1, 3], axis=0),
    lambda x: np.gradient(x[:2], np.float64(2), [0.0, 1, 3, 7], axis=(0, -1)),
    lambda x: np.hsplit(x[0], 2),
    lambda x: np.inner(x[0, 0], x),
    lambda x: np.inner(x[None], x),
    lambda x: np.insert(x, [1], x[:, :2], 1),
    lambda x: np.insert(x, [7, 0, 7], 2.5),
    lambda x: np.kron(x[0], x[None]),
    lambda x: np.kron(2, x),
    lambda x: np.kron(x[:0], x),
    lambda x: np.linspace(x[0, 0], 20, 5, retstep=True),
    lambda x: np.linspace(x[0], x[:, :1], 3, False, axis=-1),
    lambda x: np.linspace(x[0], 2, 1, retstep=True),
    lambda x: np.linspace(x[0], 2, 0),
    lambda x: np.linspace(x[0], -7, 4, dtype=int),
    lambda x: np.logspace(0, x[0], 3, base=x[:, :1], axis=1),
    lambda x: np.logspace(x[0, 0], 2, 3),
    lambda x: np.nan_to_num(x),
    lambda x: np.piecewise(x, [x.real > 4], [lambda t, k: t * k, 3], 2),
    lambda x: np.polyadd(x[0], x[1, :2]),
    lambda x: np.polyder(x[0], 2),
    lambda x: np.polyder(x[0], 5),
    lambda x: np.polyint(x[0], 2, [1, 2]),
    lambda x: np.polyval([1, 2], x),
    lambda x: np.polyval(x, x[0]),
    lambda x: np.polyval(x[0], 2),
    lambda x: np.polyval([], x),
    lambda x: np.ptp(x, 1, keepdims=True),
    lambda x: np.resize(x, (2, 9)),
    lambda x: [np.rollaxis(x[None], 1, start) for start in range(-3, 4)],
    lambda x: [np.rot90(x[None], k, (2, 1)) for k in range(-1, 4)],
    lambda x: np.select([x.real > 6, x[0].real > 3], [1, x], 0.5),
    lambda x: np.sinc(x),
    lambda x: np.trace(x[None], -1, 2, 1),
    lambda x: np.trim_zeros(x[0] * np.array([0, 1, 0, 0], x.dtype), "b"),
    lambda x: np.unique(np.append(x, x[0]), True, True, True),
    lambda x: np.unwrap(x, period=4),
    lambda x: np.unwrap(x, 5, 0, period=2.5),
    lambda x: np.vander(x[0], 3, True),
    lambda x: np.vander(x[0], 0),
    lambda x: np.vdot(x, x.T),
    lambda x: windows(x, (2, 2), (1, 1)),
    lambda x: windows(x, 0, 0),
    # What NumPy refuses
    lambda x: np.average(x, 0, x[0]),
    lambda x: np.block([x, [x]]),
    lambda x: np.block([(x, x)]),
    lambda x: np.block([[x], []]),
    lambda x: np.choose([3], x),
    lambda x: np.cov(x, fweights=[1, 1.5, 1, 1]),
    lambda x: np.cov(x, aweights=[1, 1]),
    lambda x: np.cov(x[None]),
    lambda x: np.correlate(x[0, 0], x[0]),
    lambda x: np.gradient(x, [1, 2], axis=0),
    lambda x: np.gradient(x[:1]),
    lambda x: np.hstack([x, x], dtype=bool),
    lambda x: np.partition(x, 4),
    lambda x: np.rot90(x, 1, (0, 0)),
    lambda x: np.select([x.real > 1], [x, x]),
    lambda x: np.vdot(x, x[0]),
]
FITS = [
    lambda x: np.polyfit(x[0], x[1:].T, 2, w=x[1]),
    lambda x: np.polyfit(x[0], x[1], 0),
    lambda x: np.poly(x[0]),
    lambda x: np.unique(np.append(x, [np.nan, np.nan]), return_inverse=True, return_counts=True),
]


def assert_as_numpy(call, array, tensor):
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = call(array)
        except Exception as error:
            with pytest.raises(type(error)):
                call(tensor)
            return
        found = call(tensor)
    if not isinstance(expected, list | tuple):
        expected, found = [expected], [found]
    assert type(found) is type(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(nbt.asarray(ours), theirs, 256)


def line_of(call):
    return f"line {call.__code__.co_firstlineno}"


@pytest.mark.parametrize("call", CALLS + FITS, ids=line_of)
def test_a_tracked_tensor_gives_what_an_array_does(call):
    assert_as_numpy(call, GRID, tracked(GRID))


@pytest.mark.parametrize("call", CALLS, ids=line_of)
@pytest.mark.parametrize("dtype", ["float32", "int8", "complex128"])
def test_an_untracked_tensor_gives_what_an_array_does(call, dtype):
    array = (GRID + 1j * GRID[::-1] if dtype == "complex128" else GRID).astype(dtype)
    assert_as_numpy(call, array, nbt.Tensor(array))


@pytest.mark.parametrize("path", ["small", "serial"], indirect=True)
@pytest.mark.parametrize("name", ["exp2", "frexp", "modf", "fmax", "fmin", "fmod", "heaviside", "logaddexp2"])
def test_special_values(name, path):
    ufunc = getattr(np, name)
    operands = (SPECIAL[:, None], SPECIAL)[: ufunc.nin]
    with np.errstate(all="ignore"):
        expected = np.asarray(ufunc(*operands))
    found = nbt.asarray(getattr(nbt, name)(*operands)).numpy()
    np.testing.assert_allclose(found, expected, 1e-15, strict=True)
    if name in ("frexp", "modf", "fmod"):
        assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ldexp_rounds_once_over_the_whole_range(dtype, path):
    with np.errstate(all="ignore"):
        x = np.append(SPECIAL, RANDOM.uniform(1, 2, 20)).astype(dtype)[:, None]
        exponents = np.append(np.arange(-2200, 2200), [-(2**63), 2**63 - 1])
        assert_same(nbt.ldexp(x, exponents), np.ldexp(x, exponents))


def test_sinc_has_accurate_derivatives_at_and_near_zero():
    mpmath = pytest.importorskip("mpmath")
    x = tracked([0.0, 1e-9, 1e-4, 0.05, 0.199, 0.201, -3.0])
    (slope,) = nbt.sinc(x).sum().gradient(x, create_graph=True)
    for order, found in enumerate([slope, *slope.sum().gradient(x)], 1):
        with mpmath.workdps(60):
            expected = [float(mpmath.diff(mpmath.sincpi, t, order)) for t in x.tolist()]
        np.testing.assert_allclose(found.numpy(), expected, 1e-13)


def test_what_is_skipped_or_replaced_gets_no_gradient():
    x, y = tracked([np.nan, 2.0, np.inf, 3.0]), tracked([1.0, np.nan, 0.0, 3.0])
    assert [g.tolist() for g in nbt.fmax(x, y).sum().gradient(x, y)] == [[0, 1, 1, 0.5], [1, 0, 0, 0.5]]
    assert nbt.nan_to_num(x * x, posinf=0).sum().gradient(x)[0].tolist() == [0, 4, 0, 6]
    assert nbt.select([x == 2], [nbt.log(x)]).sum().gradient(x)[0].tolist() == [0, 0.5, 0, 0]


@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
def test_nan_to_num_in_place(dtype):
    array = SPECIAL[:7].astype(dtype)
    array.view(array.real.dtype)[:2] = -np.inf, np.nan
    x = nbt.Tensor(array)
    assert nbt.nan_to_num(x, False, 2) is x
    assert_same(x, np.nan_to_num(array, nan=2))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("name", ["convolve", "correlate"])
@pytest.mark.parametrize("band", [2, 512])
def test_convolutions_of_all_short_lengths_keep_infinities_from_the_padding(name, mode, band, monkeypatch):
    monkeypatch.setattr(convolution, "BAND", band)
    ours, theirs = getattr(nbt, name), getattr(np, name)
    for n, k in np.ndindex(7, 7):
        x, y = RANDOM.normal(size=n + 1), RANDOM.normal(size=k + 1)
        assert_close(ours(x + 1j * x[::-1], y * (2 - 1j), mode), theirs(x + 1j * x[::-1], y * (2 - 1j), mode))
        assert_gradients(lambda x, y: ours(x, y, mode), [x, y])
        x[n // 2], y[RANDOM.integers(k + 1)] = -0.0, np.inf
        assert_close(ours(x, y, mode), theirs(x, y, mode))


@pytest.mark.parametrize("dtype", ["bool", "int8"])
def test_convolutions_of_integers_keep_their_type(dtype):
    x, y = np.array([100, 0, 0, 0, -90], dtype), np.array([3, 2], dtype)
    assert_same(nbt.convolve(x, y), np.convolve(x, y))


def test_windows_and_their_gradients_need_little_memory(monkeypatch):
    monkeypatch.setattr(sliding_windows, "BLOCK", 1 << 14)
    x, taps = tracked(RANDOM.normal(size=4000)), tracked(RANDOM.normal(size=2000))

    def slopes():
        return nbt.convolve(x, taps).sum().gradient(x, taps), windows(x, 2000).sum().gradient(x)

    slopes()  # compile first
    nbt.empty_cache()
    tracemalloc.start()
    (by_x, by_taps), (counts,) = slopes()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 2000 * 8 / 20
    np.testing.assert_allclose(by_x.numpy(), taps.numpy().sum())
    np.testing.assert_allclose(by_taps.numpy(), x.numpy().sum())
    assert_same(counts, np.convolve(np.ones(2001), np.ones(2000)))


def test_windows_are_a_read_only_view_that_sees_later_writes():
    w, x = tracked([2.0]), nbt.arange(4.0)
    view = windows(x, 2)
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 1
    x[1:2] = 3 * w
    assert view.tolist() == [[0, 6], [6, 2], [2, 3]]
    assert view.sum().gradient(w)[0].tolist() == [6]


def test_gradient_on_even_coordinates_steps_over_a_nan():
    f, points = np.array([1, 2, np.nan, 4, 7.0]), np.arange(5.0)
    assert_same(nbt.gradient(f, points), np.gradient(f, points))


def test_spaced_numbers_end_exactly_and_can_be_fused():
    start, stop = nbt.asarray(0.1), nbt.asarray(0.7)
    for function in (nbt.linspace, nbt.geomspace):
        assert nbt.fuse(function, strict=True)(start, stop, 38)[::37].tolist() == [0.1, 0.7]


def test_a_polynomial_of_a_polynomial_is_left_to_numpy():
    assert np.polyval(nbt.Tensor([1.0, 2]), np.poly1d([3, 4])) == np.poly1d([3, 6])


def test_each_alias_gives_what_numpy_does_under_that_name():
    aliases = [name for name in nbt.__all__ if isfunction(f := getattr(nbt, name)) and f.__name__ != name]
    assert "arctan2" in aliases
    for name in aliases:
        theirs, x = getattr(np, name), GRID.astype(int) if "shift" in name or name == "invert" else GRID / 5
        operands = (x, x[0])[: getattr(theirs, "nin", 1)]
        with warnings.catch_warnings(action="ignore"):
            assert_close(getattr(nbt, name)(*operands), theirs(*operands))
