import numpy as np
import pytest

import nbtensor as nbt
from nbtensor.quant import dequantize, quantize
from tests.checks import assert_same

pytestmark = pytest.mark.usefixtures("path")
VALUES = np.random.default_rng(0).standard_normal((3, 5, 70), np.float32)
both = pytest.mark.parametrize("symmetric", [True, False])


@pytest.mark.parametrize("axis", [-1, 0, (1, 2), (0, 2), None])
@pytest.mark.parametrize(
    "x", [VALUES, np.asfortranarray(VALUES), VALUES.astype(np.float64)], ids=["C", "F", "wide"]
)
def test_symmetric_codes_are_those_of_the_formula(x, axis):
    q, scale = quantize(x, "int8", axis), abs(VALUES).max(axis, keepdims=True) / np.float32(127)
    assert_same(q.scale, scale)
    assert_same(q.codes, np.rint(VALUES / scale).astype(np.int8))
    assert_same(dequantize(q), q.codes.numpy() * scale)
    assert (q.offset, q.shape, q.nbytes) == (None, x.shape, x.size + scale.nbytes)


@pytest.mark.parametrize("axis", [-1, 0, None])
def test_asymmetric_codes_span_the_range_and_round_to_the_nearest(axis):
    x = VALUES + 3
    q = quantize(x, "int8", axis, symmetric=False)
    assert (q.codes.min(axis) == -128).all() and (q.codes.max(axis) == 127).all()
    assert (abs(q.dequantize() - x) <= q.scale / 2 + np.spacing(x.max())).all()


@both
@pytest.mark.parametrize(("axis", "size"), [(-1, 35), (-1, 32), (1, 2), (-1, 99)])
def test_each_block_is_quantized_as_if_alone(axis, size, symmetric):
    q = quantize(VALUES, "int8", axis, size, symmetric)
    blocks = np.split(VALUES, range(size, VALUES.shape[axis], size), axis)
    alone = [quantize(block, "int8", axis, symmetric=symmetric) for block in blocks]
    for part in (lambda q: q.codes, lambda q: q.scale, dequantize):
        assert_same(part(q), nbt.concat(map(part, alone), axis).numpy())


def test_a_partial_block_takes_its_scale_from_its_own_values():
    assert quantize([1000.0] * 64 + [127], "int8", block_size=64).scale.tolist()[-1] == 1


@both
@pytest.mark.parametrize("value", [0, -4])
@pytest.mark.parametrize("length", [2, 40])
def test_constant_rows_round_trip_exactly(value, length, symmetric):
    assert quantize([value] * length, "int8", symmetric=symmetric).dequantize().tolist() == [value] * length


@both
@pytest.mark.parametrize("peak", [np.finfo(np.float32).max, 1e-42])
def test_the_extremes_of_float32_round_trip_within_half_a_step(peak, symmetric):
    x = np.array([-peak, 0, peak / 3, peak], np.float32)
    q = quantize(x, "int8", symmetric=symmetric)
    assert (abs(q.dequantize().numpy().astype(float) - x) <= q.scale.item() * 0.501).all()


@both
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf, 1e300])
def test_a_value_that_is_not_finite_is_located(bad, symmetric):
    x = VALUES.astype(np.float64)
    x[1, 2, 33] = bad
    with pytest.raises(ValueError, match=r"\(1, 2, 33\)"):
        quantize(x, "int8", symmetric=symmetric)


@both
@pytest.mark.parametrize("shape", [(0, 4), (4, 0), ()])
def test_degenerate_shapes(shape, symmetric):
    assert_same(
        quantize(np.zeros(shape), "int8", None, symmetric=symmetric).dequantize(), np.zeros(shape, np.float32)
    )


@pytest.mark.parametrize("arguments", [("int3",), ("int8", 3), ("int8", -1, 0), ("int8", None, 8)])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match="quantize"):
        quantize(VALUES, *arguments)
