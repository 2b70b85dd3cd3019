"""MediaPipe's dialect, against its rules written out in NumPy."""

import numpy as np
import pytest

from nbtensor.compat import mediapipe
from tests.quant.references import FLOAT8, normal

X = normal(6, 32)


@pytest.mark.parametrize("bits", [4, 8])
def test_symmetric_codes_are_the_rounded_quotients(bits):
    codes, scale = mediapipe.quantize_tensor(X.astype(np.float64), [1], factor=0.5, number_bits=bits)
    top = 2 ** (bits - 1) - 1
    np.testing.assert_array_equal(scale, np.abs(X).max(1) * np.float32(0.5) / top, strict=True)
    np.testing.assert_array_equal(
        codes, np.rint(X / scale[:, None]).clip(~top, top).astype(np.int8), strict=True
    )


@pytest.mark.parametrize("use_fp", [False, True])
def test_asymmetric_codes_decode(use_fp):
    codes, scale, zero = mediapipe.quantize_tensor(X[:, None], [2], sym=False, use_fp=use_fp)
    assert (codes.dtype, scale.shape, zero.shape) == (np.int8, (6,), (6,))
    levels = codes[:, 0].view(FLOAT8["fp8_e4m3"] if use_fp else np.int8).astype(np.float32)
    assert (
        np.abs(levels * scale[:, None] - zero[:, None] - X) <= scale[:, None] * (16.01 if use_fp else 0.501)
    ).all()


def test_blocks_keep_their_axis_and_leave_the_argument_alone():
    axis = [-1]
    codes, scale = mediapipe.quantize_tensor(X, axis, block_size=16)
    assert (codes.shape, scale.shape, axis) == ((6, 2, 16), (6, 2), [-1])


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_search_picks_the_bound_with_the_least_error(per_channel):
    x, factors = X.T**3, np.linspace(1, 0.5, 11, dtype=np.float32)
    bound = np.abs(x).max(0, keepdims=True)
    steps = bound * factors[:, None, None] / 7
    errors = ((np.rint(x / steps).clip(-8, 7) * steps - x) ** 2).mean(1 if per_channel else (1, 2))
    _, scale = mediapipe.quantize_tensor(
        x, [0], number_bits=4, optimization_on_bound=True, p_value=2, per_channel=per_channel
    )
    np.testing.assert_allclose(scale, bound[0] * factors[errors.argmin(0)] / 7, 1e-6)


def test_mse_scales_are_proportional_to_the_root_mean_square():
    codes, scale = mediapipe.quantize_tensor(X, [1], number_bits=4, use_mse_quant=True)
    np.testing.assert_allclose(scale, 0.37755 * np.sqrt((X**2).mean(1)), 1e-6)
    np.testing.assert_array_equal(codes, np.rint(X / scale[:, None]).clip(-7, 7))


def test_random_rounding_is_unbiased_and_seeded():
    x = np.r_[127, np.full(4000, 0.25)]
    first, second = (
        mediapipe.reduce_precision(x, None, random_rounding=True, key=[0, 7])[0] for _ in range(2)
    )
    assert (first == second).all() and first[1:].mean() == pytest.approx(0.25, abs=0.03)


def test_conversion_to_unsigned_codes_shifts_the_zero_points():
    codes, scale, zero = mediapipe.update_to_uint4(np.int8([[-8, 7]]), np.array([1.0]), np.array([-3.909]))
    assert (codes.tolist(), scale.dtype, zero.shape, zero) == ([[0, 15]], np.float32, (), 5)
    assert mediapipe.update_to_uint4(np.zeros((3, 2), np.int8), np.ones(3))[2].tolist() == [8, 8, 8]


def test_packing_puts_the_first_code_in_the_lowest_bits():
    assert mediapipe.pack_4bit(np.int8([1, 2, 3, 4, 5, 6, 7, -8])[:, None], 0).tolist() == [[-2023406815]]
    assert mediapipe.pack_4bit(np.int8([[1], [-2]]), 0, np.int8).tolist() == [[-31]]


def test_bad_options_raise_assertion_errors_and_a_bad_axis_a_value_error():
    for options in (
        {"number_bits": 2},
        {"block_size": 5},
        {"optimization_on_bound": True, "per_channel": True},
    ):
        with pytest.raises(AssertionError):
            mediapipe.quantize_tensor(X, [1], **options)
    with pytest.raises(ValueError, match="before the last"):
        mediapipe.pack_4bit(np.zeros((8, 8), np.int8), 1)
