"""Kinds of mistake that other array libraries have made."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import Tensor, inf, nan
from tests.checks import assert_close, assert_same, tracked

pytestmark = pytest.mark.usefixtures("path")


def gradient(function, values, dtype=None):
    x = tracked(values, dtype)
    return function(x).sum().gradient(x)[0]


def test_nan_sorts_last_whatever_its_sign():
    x = Tensor([nan, inf, 3, -nan, 1])
    assert_same(nbt.sort(x), [1, 3, inf, nan, nan])
    assert_same(nbt.top_k(x, 2).values, [inf, 3])
    assert_same(nbt.top_k(x, 4, mode="smallest").indices, [4, 2, 1, 0])


def test_ties_go_to_the_lowest_index():
    assert_same(nbt.top_k([7, 7, 7, 7], 2).indices, [0, 1])


def test_descending_order_does_not_negate():
    assert nbt.sort(Tensor([-128, 0, 5], nbt.int8), descending=True).tolist() == [5, 0, -128]


def test_overlapping_assignment_reads_before_it_writes():
    a = Tensor([[0, 1, 2, 3, 4, 5]])
    a[0, 2:6] = a[0, 1:5]
    assert_same(a, [[0, 1, 1, 2, 3, 4]])


def test_advanced_indices_split_by_a_slice_go_first():
    assert nbt.zeros((5, 6, 7, 8))[:, [0, 1], :, 0].shape == (2, 5, 7)


def test_an_index_out_of_range_writes_nothing():
    x = nbt.arange(3)
    with pytest.raises(IndexError, match="index 7 is out of bounds for axis 0 with size 3"):
        x[[7]]
    with pytest.raises(IndexError, match="index 7"):
        x[[0, 7]] = 9
    assert_same(x, [0, 1, 2])


def test_read_only_memory_is_not_written():
    array = np.zeros(3)
    array.flags.writeable = False
    x = nbt.asarray(array)
    with pytest.raises(ValueError, match="read-only"):
        x += 1
    with pytest.raises(ValueError, match="read-only"):
        x[[0]] = 1
    assert not array.any()


def test_byte_order_is_converted():
    assert nbt.sum(np.ones(10, ">f4")).item() == 10
    assert_same(nbt.arange(3)[np.array([2], ">i4")], [2])


def test_no_elements():
    assert nbt.zeros((0, 4)).max(axis=1).shape == (0,)
    with pytest.raises(ValueError, match="no elements"):
        nbt.zeros((0, 4)).max(axis=0)
    assert_same(nbt.zeros((2, 0)) @ nbt.zeros((0, 2)), np.zeros((2, 2)))
    assert_same(nbt.zeros((2, 0)).mean(axis=1), [nan, nan])
    assert_same(nbt.zeros((2, 0)).var(axis=1), [nan, nan])
    assert_same(nbt.logsumexp(nbt.zeros((2, 0)), axis=1), [-inf, -inf])
    assert_same(nbt.linalg.vector_norm(nbt.zeros(0)), 0.0)


@pytest.mark.parametrize(
    ("dtype", "scale"), [("float32", 1e20), ("float32", 1e-30), ("float64", 1e300), ("float64", 1e-300)]
)
def test_norms_neither_overflow_nor_underflow(dtype, scale):
    values, direction = np.array([3 * scale, 4 * scale], dtype), np.array([0.6, 0.8], dtype)
    assert_close(nbt.linalg.vector_norm(values) / scale, np.array(5, dtype))
    assert_close(nbt.linalg.vector_norm(values, ord=20) / scale, np.array((3**20 + 4**20) ** 0.05, dtype))
    assert_close(gradient(nbt.linalg.vector_norm, values), direction)
    assert_close(nbt.normalize(values), direction)


def test_normalize_survives_a_norm_that_does_not_fit():
    rows = np.array([[2.4e38, 3.2e38], [3 * 2.0**-149, 4 * 2.0**-149], [3, 4]], np.float32)
    assert_close(nbt.normalize(rows), np.array([[0.6, 0.8]] * 3, np.float32))


def test_norms_of_special_values():
    rows = Tensor([[inf, 1], [nan, inf], [0, 0]])
    for ord in (1, 2, 3, inf):
        assert_same(nbt.linalg.vector_norm(rows, axis=1, ord=ord), [inf, nan, 0])


def test_small_integers():
    one = Tensor([1], nbt.uint8)
    assert (one < 256).item() and (one > -1).item() and (one != 2**70).item()
    with pytest.raises(OverflowError, match="300 does not fit uint8"):
        one + 300
    assert (Tensor([200], nbt.uint8) + Tensor([100], nbt.uint8)).item() == 44
    assert nbt.clip(one, -5, 999).item() == 1


def test_signed_and_unsigned_compare_exactly():
    signed, unsigned = Tensor([-1, 2**63 - 1, 2**62 + 1]), Tensor([2**64 - 1, 2**63, 2**62], nbt.uint64)
    assert_same(signed < unsigned, [True, True, False])
    assert_same(unsigned == signed, [False] * 3)


def test_integer_division_does_not_trap():
    assert_same(Tensor([-(2**63), 7]) // Tensor([-1, 0]), [-(2**63), 0])
    assert_same(Tensor([-(2**63), 7]) % Tensor([-1, 0]), [0, 0])


def test_a_repeated_gather_adds_its_gradients():
    assert_same(gradient(lambda x: x[[0, 0, 2]], [1.0, 2, 3]), [2.0, 0, 1])


def test_a_repeated_assignment_gives_the_winner_the_gradient():
    z, v = nbt.zeros(2), tracked([1.0, 2])
    z[[0, 0]] = v
    assert_same(z, [2.0, 0])
    assert_same(z.sum().gradient(v)[0], [0.0, 1])


def test_the_branch_not_taken_leaks_no_nan():
    assert_same(gradient(lambda x: nbt.where(x > 0, nbt.sqrt(x), 0), [-1.0, 0, 4]), [0, 0, 0.25])
    assert_same(gradient(lambda x: nbt.where(x > 0, nbt.log(x) / x, 0), [-1.0, 0, 1]), [0.0, 0, 1])


def test_singular_points():
    assert_same(gradient(nbt.linalg.vector_norm, [0.0, 0]), [0.0, 0])
    assert_same(gradient(nbt.normalize, [0.0, 0]), [0.0, 0])
    assert_same(gradient(nbt.std, [2.0, 2]), [0.0, 0])
    assert_same(gradient(nbt.prod, [0.0, 5, 2]), [10.0, 0, 0])
    assert_same(gradient(nbt.relu, [nan, 0, 1]), [nan, 0, 1])
    assert_same(gradient(lambda x: x**0.0 + 0.0**x, [0.5, 2]), [0.0, 0])
    assert_same(gradient(nbt.max, [1.0, 3, 3]), [0, 0.5, 0.5])


def test_the_curvature_at_a_zero_residual_is_kept():
    x = tracked(0.0)
    (slope,) = (nbt.sin(x) ** 2).gradient(x, create_graph=True)
    assert slope.gradient(x)[0].item() == 2


def test_infinities_in_softmax():
    assert_same(nbt.logsumexp([[-inf, -inf], [inf, 1], [nan, inf], [0, -inf]], axis=1), [-inf, inf, nan, 0])
    row = [0.0, -inf, -inf, -inf]
    assert_same(nbt.softmax([row, [-inf] * 4]), [[1, 0, 0, 0], [nan] * 4])
    assert_same(gradient(lambda x: nbt.log_softmax(x)[0], row), [0.0, 0, 0, 0])


def test_a_reused_batch_buffer_does_not_change_the_gradient():
    batch, w = np.array([1.0, 2]), tracked([1.0, 1])
    y = (w * nbt.asarray(batch)).sum()
    batch[:] = 9
    y.backward()
    assert_same(w.grad, [1.0, 2])


def test_a_large_mean_costs_the_variance_nothing():
    assert nbt.var(Tensor([1e9 + 1, 1e9 + 2, 1e9 + 3]), correction=1).item() == 1


def test_a_product_that_stays_in_range_in_order_does_so_in_vector_lanes(path):
    assert nbt.prod(np.resize([2, 0.5], 40_000)).item() == 1
    assert nbt.prod(np.append(0, np.full(40_000, 10.0))).item() == 0


def test_running_sums_do_not_stall_and_never_fall(path):
    assert (
        nbt.cumulative_sum(np.append(2**24, np.ones(100_000)).astype(np.float32))[-1].item()
        == 2**24 + 100_000
    )
    assert (nbt.diff(nbt.cumulative_sum(np.random.default_rng(0).random(100_000) ** 99)) >= 0).all()


def test_quantiles_keep_infinities_and_do_not_overflow():
    assert_same(nbt.quantile([1, np.inf, np.inf], [0, 0.25, 0.5, 1]), [1, np.inf, np.inf, np.inf])
    assert_same(nbt.median([[1.5e308, -1.5e308], [1.5e308, 1.5e308], [1, np.nan]], 1), [0, 1.5e308, np.nan])


def test_a_slice_of_nothing_but_nan_leaks_none_into_the_gradient(path):
    x = nbt.Tensor([[np.nan, np.nan], [1, 3]], requires_grad=True)
    for op, slope in [
        (nbt.nanmean, [0.5, 0.5]),
        (nbt.nanstd, [-0.5, 0.5]),
        (nbt.nanmax, [0, 1]),
        (nbt.nanmedian, [0.5, 0.5]),
    ]:
        y = op(x, 1)
        assert np.isnan(y[0].item()) and y[1].gradient(x)[0].tolist() == [[0, 0], slope]


def test_gradients_at_singular_points_of_products_and_matrices():
    assert nbt.grad(lambda x: nbt.cumulative_prod(x).sum())([2.0, 0, 3]).tolist() == [1, 8, 0]
    np.testing.assert_allclose(nbt.grad(nbt.linalg.det)([[1.0, 2], [2, 4]]), [[4, -2], [-2, 1]])
    np.testing.assert_allclose(nbt.grad(lambda x: nbt.linalg.eigvalsh(x).sum())(np.eye(3)), np.eye(3))
    with pytest.raises(RuntimeError, match="extra columns"):
        nbt.grad(lambda x: nbt.linalg.svd(x).U.sum())(np.arange(6.0).reshape(3, 2))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cube_roots_are_exact_for_cubes_and_close_everywhere(dtype, parallel):
    roots, info = np.arange(-200, 200, dtype=dtype), np.finfo(dtype)
    assert_same(nbt.cbrt(roots * roots * roots), roots)
    x = np.append(
        np.geomspace(info.smallest_subnormal, info.max / 2, 5000), [info.max, np.inf, np.nan]
    ).astype(dtype)
    np.testing.assert_allclose(
        nbt.cbrt(x).numpy(), np.cbrt(x.astype(np.longdouble)).astype(dtype), 2 * info.eps
    )


def test_interpolation_keeps_flat_stretches_flat_and_takes_infinite_ends():
    assert (nbt.interp(np.linspace(0, 1, 1001), [0, 1], [0.1, 0.1]) == 0.1).all()
    assert_same(nbt.interp([-1, 5], [-np.inf, 0, 1, np.inf], [0, 1, 2, 3]), [1.0, 2])


def test_membership_is_exact_between_signed_and_unsigned():
    assert_same(nbt.isin([2**62 + 1, -1, 2**62], np.uint64([2**62, 2**64 - 1])), [False, False, True])
    assert_same(nbt.isin(np.int8([44, -1, 7]), np.uint64([300, 255, 7])), [False, False, True])


def test_einsum_of_halves_does_not_overflow_on_the_way():
    assert nbt.einsum("ij,j->", np.full((1024, 2), 128, np.float16), np.float16([2**-10] * 2)).item() == 256
