import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import assert_same

HALVES = pytest.mark.parametrize("dtype", [nbt.float16, nbt.bfloat16], ids=str)


def bits(x):
    wide = np.asarray(x).astype(np.float32)
    return np.where(wide == wide, wide.view(np.int32), -1)


@HALVES
def test_every_half_widens_exactly_and_every_boundary_rounds_to_even(dtype):
    with np.errstate(all="ignore"):
        every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        np.testing.assert_array_equal(bits(nbt.astype(every, nbt.float32)), bits(every))
        middles = ((every[:-1].astype(float) + every[1:].astype(float)) / 2).astype(np.float32)
        singles = np.concat(
            [middles, np.nextafter(middles, 0), np.nextafter(middles, np.inf), np.float32([65520, 3.4e38])]
        )
        np.testing.assert_array_equal(bits(nbt.astype(singles, dtype)), bits(singles.astype(dtype)))


@HALVES
def test_each_kernel_family_takes_halves_and_accumulates_wider(dtype, parallel):
    ones, x = nbt.ones(5000, dtype), nbt.asarray(np.float32([3, -1, np.nan, 2] * 20).astype(dtype))
    totals = [
        ones.sum(),
        ones.cumsum()[-1],
        ones @ ones,
        nbt.index_add(ones[:1] * 0, ones.astype(int) - 1, ones)[0],
    ]
    assert [(total.dtype, total.item()) for total in totals] == [(dtype, float(dtype.type(5000)))] * 4
    assert (
        nbt.softmax(ones[:64]).tolist() == [1 / 64] * 64 and nbt.normalize(ones[:64]).tolist() == [1 / 8] * 64
    )
    assert (nbt.sort(x)[0].item(), nbt.top_k(x, 2).indices.tolist(), x[x > 2].tolist()) == (
        -1,
        [0, 4],
        [3] * 20,
    )
    assert nbt.quant.quantize(x[:2], "int8").codes.tolist() == [127, -42]


@HALVES
def test_halves_have_gradients_of_their_own_type(dtype, path):
    w = nbt.ones(4, dtype, requires_grad=True)
    nbt.logsumexp(w[[0, 0, 1, 2]] * 2).backward()
    assert (w.grad.dtype, w.grad.tolist()) == (dtype, [1, 0.5, 0.5, 0])


def test_promotion():
    bfloat16 = nbt.bfloat16
    cases = [
        ((bfloat16, 1.5), bfloat16),
        ((bfloat16, nbt.float16), nbt.float32),
        ((bfloat16, nbt.int8), bfloat16),
        ((nbt.float32, 1j), nbt.complex64),
    ]
    for kinds, expected in cases:
        x, y = (nbt.ones(1, kind) if isinstance(kind, np.dtype) else kind for kind in kinds)
        assert nbt.result_type(*kinds) == (x + y).dtype == expected
    assert nbt.can_cast(bfloat16, nbt.float32) and not nbt.can_cast(bfloat16, nbt.float16)


def test_questions_about_dtypes():
    assert (nbt.finfo(nbt.bfloat16).eps, nbt.finfo(nbt.ones(1, nbt.complex64)).dtype) == (2**-7, nbt.float32)
    assert nbt.isdtype(nbt.bfloat16, "real floating") and not nbt.isdtype(nbt.bool, "numeric")
    assert list(nbt.__array_namespace_info__().dtypes(kind="real floating")) == ["float32", "float64"]
    assert nbt.ones(1).__array_namespace__() is nbt
    for bad in (
        lambda: nbt.finfo(nbt.int8),
        lambda: nbt.iinfo(nbt.float32),
        lambda: nbt.isdtype(nbt.int8, "int"),
    ):
        with pytest.raises(ValueError, match=r"info|isdtype"):
            bad()


def test_a_float_out_widens_a_sum(path):
    assert_same(nbt.sum(np.full(40_000, 10, np.float16), out=nbt.zeros((), nbt.float32)), np.float32(400_000))


@pytest.mark.parametrize("size", [3e38, 1e-40])
def test_complex_vectors_normalize_at_any_size(size):
    np.testing.assert_allclose(nbt.normalize(np.full(4, size * 1j, np.complex64)).numpy(), 0.5j, 1e-6)


def test_an_imaginary_part_is_never_dropped_silently():
    for drop in (
        lambda z: z.astype(nbt.float64),
        lambda z: nbt.zeros(1).__setitem__(..., z),
        nbt.sort,
        nbt.max,
    ):
        with pytest.raises(TypeError, match="real or imag"):
            drop(nbt.Tensor([1j]))
