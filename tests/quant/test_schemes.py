"""Each scheme against its reference, through the fused kernels and the passes."""

import itertools

import gguf
import ml_dtypes
import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import quant
from tests.checks import assert_same, tracked
from tests.quant.references import BLOCKS, FLOAT8, GGUF, NAMES, blockwise, normal, round_trip

FREE = [name for name in NAMES if name not in BLOCKS]  # the schemes that allow any axes and block size
every = pytest.mark.parametrize("name", NAMES)
layouts = pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])


@every
@layouts
def test_values_are_those_of_the_reference(name, layout, parallel):
    x = normal(3, 5, 1088) * np.float32(10) ** np.arange(-2, 3, dtype=np.float32)[:, None]
    q = quant.quantize(layout(x), name)
    assert_same(q.dequantize(), blockwise(x, name, q.block_size or 1088))


@pytest.mark.parametrize("name", ["int4", "int5", "int6", "nf4", "fp8_e4m3"])
@pytest.mark.parametrize("length", [1, 33, 70, 4099])
def test_any_axes_blocks_and_odd_lengths(name, length):
    x = normal(3, 5, length)
    for axis in (None, (1, 2), (0, 2)):
        assert_same(quant.quantize(x, name, axis).dequantize(), round_trip(x, name, axis))
    for axis, size in ((-1, 3), (-1, 32), (-1, 48), (-1, 5000), (1, 2), (0, 3)):
        assert_same(quant.quantize(x, name, axis, size).dequantize(), blockwise(x, name, size, axis))


def test_mxfp4_pads_a_short_block():
    q = quant.quantize(normal(2, 37), "mxfp4")
    assert (q.shape, q.codes.shape, q.scale.shape) == ((2, 37), (2, 32), (2, 2))
    assert_same(q.dequantize(), blockwise(normal(2, 37), "mxfp4", 32))


@pytest.mark.parametrize("name", ["q8_0", "q5_0", "q4_0"])
@layouts
def test_gguf_schemes_match_its_package_byte_for_byte(name, layout):
    x = normal(600, 128)
    x[:200] = np.rint(x[:200] * 3) / 2  # ties, and peaks of both signs
    x[200:300] = np.random.default_rng(0).integers(-254, 255, (100, 128)) / 2
    x[200:300, ::32], x[300, :32], x[301, :32], x[302] = 127, 0, -0.0, 1e-7
    np.testing.assert_array_equal(
        quant.to_gguf(quant.quantize(layout(x), name)), gguf.quants.quantize(x, GGUF[name]), strict=True
    )


def test_gguf_reads_our_mxfp4():
    q = quant.quantize(normal(4, 64), "mxfp4")
    assert_same(q.dequantize(), gguf.quants.dequantize(quant.to_gguf(q), GGUF["mxfp4"]))


@pytest.mark.parametrize("name", FLOAT8)
def test_float8_codes_are_those_of_ml_dtypes_for_every_half(name):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    x = halves[np.abs(halves) <= float(ml_dtypes.finfo(FLOAT8[name]).max)]
    expected = x.astype(FLOAT8[name])
    for q in (
        quant.quantize(x, name, scale=1.0),
        quant.quantize(x, name),
    ):  # the maximum of x makes the measured scale 1 too
        assert_same(q.codes, expected.view(np.uint8))
        assert_same(q.dequantize(), expected.astype(np.float32))


@layouts
def test_four_bits_are_packed_as_each_format_says(layout):
    def codes(name, row):
        return quant.quantize(layout(np.float32([row, row])), name).codes[1].tolist()

    assert codes("int4", [1, -2, 7]) == [0xE1, 0x07]
    assert codes("nf4", [-1, 1, 1]) == [0x0F, 0xF7]
    assert codes("mxfp4", [6, *[0] * 15, -0.5])[:2] == [0x97, 0]


@pytest.mark.parametrize("bits", [5, 6])
@layouts
def test_five_and_six_bits_are_packed_with_their_high_bits_first(bits, layout):
    top = 2 ** (bits - 1) - 1
    levels = np.random.default_rng(0).integers(-top, top + 1, (3, 70))
    levels[:, 0] = top
    runs = np.pad(levels % 2**bits, ((0, 0), (0, 26))).reshape(3, 3, 32)
    tops = np.zeros((3, 3, 4 * (bits - 4)), int)
    for j in range(32):
        byte, bit = (j // 8, j % 8) if bits == 5 else (j % 8, 2 * (j // 8))
        tops[..., byte] += runs[..., j] // 16 << bit
    expected = np.concatenate([tops, runs[..., :16] % 16 + runs[..., 16:] % 16 * 16], -1)
    q = quant.quantize(layout(np.float32(levels)), f"int{bits}")
    assert_same(q.codes, np.uint8(expected).reshape(3, -1))


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("int4", 4.125),
        ("int5", 5.125),
        ("nf4", 4.5),
        ("q4_0", 4.5),
        ("q6_0", 6.5),
        ("mxfp4", 4.25),
        ("q8_0", 8.5),
    ],
)
def test_the_size_is_what_the_format_takes(name, bits):
    q = quant.quantize(normal(4, 256), name)
    assert (q.bits_per_value, q.nbytes) == (bits, 128 * bits)
    assert f"{name!r}, shape=(4, 256)" in repr(q) and f"bits_per_value={bits}," in repr(q)


@pytest.mark.parametrize("bits", [4, 5])
@layouts
def test_asymmetric_integers_span_the_range(bits, layout):
    x = normal(4, 64) + 3
    q = quant.quantize(layout(x), f"int{bits}", block_size=32, symmetric=False)
    gaps = abs(q.dequantize() - x).reshape(4, 2, 32)
    assert (gaps.max(2) <= q.scale * 0.5001).all()
    np.testing.assert_allclose(q.scale, np.ptp(x.reshape(4, 2, 32), 2) / (2**bits - 1), 1e-6)


@every
def test_zeros_come_back_and_what_is_not_finite_is_located(name):
    x = np.zeros((3, 64), np.float32)
    assert_same(quant.quantize(x, name).dequantize(), x)
    for bad, layout in itertools.product((np.nan, -np.inf), (np.ascontiguousarray, np.asfortranarray)):
        x[1, 33] = bad
        with pytest.raises(ValueError, match=r"\(1, 33\) is .* finite"):
            quant.quantize(layout(x), name)


@pytest.mark.parametrize("name", [*FREE, "mxfp4"])
@pytest.mark.parametrize("peak", [np.finfo(np.float32).max, 1e-37])
def test_the_extremes_of_float32_survive(name, peak):
    x = np.float32([-peak, peak / 2, 0] + [peak] * 29)
    assert quant.error(x / 2, quant.quantize(x / 2, name)).relative < 0.3
    assert nbt.isfinite(quant.quantize(x, name).dequantize()).all()


def test_a_value_too_large_for_a_float16_scale_is_located():
    with pytest.raises(ValueError, match=r"\(3,\) is 1000000.0, and must be smaller"):
        quant.quantize([0, 0, 0, 1e6] + [0] * 28, "q4_0")


@every
@pytest.mark.parametrize("shape", [(0, 32), (4, 0)])
def test_empty_tensors_round_trip(name, shape):
    assert_same(quant.quantize(np.zeros(shape), name).dequantize(), np.zeros(shape, np.float32))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_halves_are_read_as_they_are(half):
    x = nbt.asarray(normal(4, 64), half)
    assert_same(quant.quantize(x, "q4_0").codes, quant.quantize(x.astype("float32"), "q4_0").codes.numpy())


def test_a_given_scale_saturates_and_still_refuses_infinity():
    assert quant.quantize([465.0, -1e30], "fp8_e4m3", scale=1.0).dequantize().tolist() == [448, -448]
    assert quant.quantize([1e30, -1e30], "int8", scale=1e-30).codes.tolist() == [127, -127]
    with pytest.raises(ValueError, match=r"\(1,\) is inf"):
        quant.quantize([1, np.inf], "int8", scale=1.0)


@pytest.mark.parametrize("symmetric", [True, False])
def test_scales_are_reused_from_a_calibration_set(symmetric):
    x = normal(50, 7)
    calibrated = quant.quantize(x, "int4", 0, symmetric=symmetric)
    again = quant.quantize(x[:9], "int4", 0, scale=calibrated.scale, offset=calibrated.offset)
    assert_same(again.dequantize(), calibrated.dequantize()[:9].numpy())


@layouts
def test_clipping_shrinks_the_range(layout):
    x = layout(np.float32([[-8, 0, 1, 14]] * 2))
    assert quant.quantize(x, "int4", clip=0.5).dequantize()[0].tolist() == [-7, 0, 1, 7]
    ends = quant.quantize(x, "int8", symmetric=False, clip=0.5).dequantize()[0, ::3]
    np.testing.assert_allclose(ends, [-2.5, 8.5], 1e-6)


@pytest.mark.parametrize(("name", "symmetric"), [("int4", True), ("int4", False), ("q4_0", True)])
def test_the_search_finds_each_groups_least_error(name, symmetric):
    x = normal(20, 32) ** 3

    def errors(clip):
        return nbt.square(quant.quantize(x, name, symmetric=symmetric, clip=clip).dequantize() - x).sum(1)

    np.testing.assert_allclose(errors("mse"), nbt.stack([errors(0.95**k) for k in range(24)]).min(0), 1e-5)
    assert errors("mse").sum() < errors(1).sum()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("q4_0", {"axis": 0}, "blocks of 32 along the last axis"),
        ("mxfp4", {"block_size": 16}, "blocks of 32"),
        ("q6_0", {"block_size": 8}, "blocks of 32"),
        ("q8_0", {}, "multiple of 32"),
        ("nf4", {"symmetric": False}, "always symmetric"),
        ("int8", {"clip": 0}, "clip must be"),
        ("int8", {"clip": "best"}, "clip must be"),
        ("mxfp4", {"scale": 1.0}, "takes no scale"),
        ("int8", {"scale": 0.0}, "positive"),
        ("int8", {"scale": [1.0, 2.0, 3.0]}, "does not fit"),
        ("int8", {"scale": 1.0, "symmetric": False}, "with an offset"),
    ],
)
def test_what_a_scheme_does_not_allow_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        quant.quantize(normal(32, 40), name, **options)


def test_fake_quantize_rounds_and_passes_the_gradient_straight_through():
    x = tracked(normal(3, 64), "float64")
    y = quant.fake_quantize(x, "nf4", clip=0.8)
    assert_same(y, quant.quantize(x, "nf4", clip=0.8).dequantize().numpy().astype(np.float64))
    assert_same((y * y).sum().gradient(x)[0], 2 * y.numpy())


def test_the_error_is_reported_three_ways():
    x = [7.0, 0.5, 0.0, -7.0]
    assert quant.error(x, quant.quantize(x, "int4")) == pytest.approx((0.5, 0.25, 0.5 / 98.25**0.5))
    assert quant.error([0.0], quant.quantize([0.0], "int8")) == (0, 0, 0)
