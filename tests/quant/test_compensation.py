"""GPTQ, against the method as its paper derives it."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import quant
from nbtensor.quant import _compensation
from nbtensor.quant._format import Format
from tests.checks import assert_same
from tests.quant.references import NAMES, normal


def inputs(count, length, seed=1):
    """Return correlated inputs of unequal variance, whose covariance is the same for every seed."""
    mixing = normal(length, length, seed=9) * np.float32(0.9) ** np.arange(length, dtype=np.float32)[:, None]
    return normal(count, length, seed=seed) @ mixing * np.exp(normal(length, seed=8) / 4)


def output_error(w, q, x):
    return np.linalg.norm(np.float64(x) @ (np.float64(w) - q.dequantize().numpy()).T)


def damped(x):
    gram = np.float64(x).T @ x
    energy = gram.diagonal()
    return gram + np.diag(0.01 * energy + 0.3 * np.median(energy))


def surgeon(w, hessian, scale, offset, low, high):
    """Levels by optimal brain surgery: fix one input, then solve for the others with a new inverse."""
    w, levels, left = np.float64(w), np.zeros(w.shape), list(np.argsort(-hessian.diagonal()))
    while left:
        j, inverse = left[0], np.linalg.inv(hessian[np.ix_(left, left)])
        levels[:, j] = np.rint((w[:, j] - offset[:, j]) / scale[:, j]).clip(low, high)
        error = w[:, j] - (levels[:, j] * scale[:, j] + offset[:, j])
        w[:, left] -= np.outer(error, inverse[0] / inverse[0, 0])
        left.pop(0)
    return levels


def spread(q, part):
    return np.float64(part.numpy()).repeat(q.block_size or q.shape[1], 1)[:, : q.shape[1]]


@pytest.mark.parametrize(
    ("name", "length", "options", "low", "high"),
    [
        ("q5_0", 160, {}, -16, 15),
        ("int8", 70, {"clip": 0.9}, -127, 127),
        ("int4", 131, {"block_size": 48, "symmetric": False}, -8, 7),
        ("int4", 70, {"scale": 0.5}, -7, 7),
    ],
)
def test_levels_are_those_of_the_reference(name, length, options, low, high, parallel, monkeypatch):
    monkeypatch.setattr(_compensation, "CHUNK", 40 * length)
    w, x = normal(75, length), inputs(300, length)
    q = quant.quantize(w, name, calibration=x, **options)
    scale = spread(q, q.scale)
    offset = 0 * scale if q.offset is None else spread(q, q.offset)
    levels = np.rint((q.dequantize().numpy() - offset) / scale)
    # A value within float32's error of a tie may go either way, and the rest of its row then differs.
    assert (levels != surgeon(w, damped(x), scale, offset, low, high)).any(1).sum() <= 1


def test_each_scale_minimizes_the_error_weighted_by_input_energy():
    w, x = normal(20, 32) ** 3, inputs(300, 32) * np.exp(normal(32, seed=3))

    def errors(scale):
        return (np.rint(w / scale).clip(-8, 7) * scale - w) ** 2 @ damped(x).diagonal()

    peak = np.take_along_axis(w, abs(w).argmax(1, keepdims=True), 1)
    tried = [errors(np.float64(np.float16(peak * share / -8))) for share in _compensation.SEARCH_RATIOS]
    found = quant.quantize(w, "q4_0", calibration=x).scale.numpy()
    np.testing.assert_allclose(errors(np.float64(found)), np.min(tried, 0), 1e-4)


def test_a_given_clip_or_scale_is_kept():
    w, x = normal(5, 40), inputs(50, 40)
    plain = quant.quantize(w, "int4", symmetric=False, clip=0.8)
    for options in ({"clip": 0.8, "symmetric": False}, {"scale": plain.scale, "offset": plain.offset}):
        q = quant.quantize(w, "int4", calibration=x, **options)
        assert_same(q.scale, plain.scale.numpy())
        assert_same(q.offset, plain.offset.numpy())


@pytest.mark.parametrize("name", NAMES)
def test_outputs_on_unseen_inputs_beat_round_to_nearest(name):
    w, unseen = normal(40, 96), inputs(500, 96, seed=2)
    q = quant.quantize(w, name, calibration=inputs(600, 96).reshape(3, 200, 96))
    assert output_error(w, q, unseen) < 0.5 * output_error(w, quant.quantize(w, name), unseen)


def test_dead_repeated_and_too_few_inputs():
    w, x = normal(40, 96), inputs(20, 96)
    x[:, 5], x[:, 7:9] = 0, x[:, 6:7]
    q = quant.quantize(w, "int4", scale=0.5, calibration=x)
    plain = quant.quantize(w, "int4", scale=0.5)
    assert_same(q.dequantize()[:, 5], plain.dequantize()[:, 5].numpy())
    assert output_error(w, q, x) < output_error(w, plain, x)
    assert quant.error(w, q).relative < 2 * quant.error(w, plain).relative
    assert_same(quant.quantize(w, "int4", scale=0.5, calibration=0 * x).codes, plain.codes.numpy())


def test_one_outlier_sample_does_not_dominate_the_calibration():
    w, x, unseen = normal(40, 96), inputs(600, 96), inputs(500, 96, seed=2)
    x[0, 7:9] = 1e6
    q = quant.quantize(w, "q4_0", calibration=x)
    assert output_error(w, q, unseen) < output_error(w, quant.quantize(w, "q4_0"), unseen)


@pytest.mark.parametrize("power", [-100, 100])
def test_the_size_of_the_weights_and_inputs_does_not_matter(power):
    w, x, factor = normal(8, 70), inputs(90, 70), np.float32(2.0**power)
    expected = quant.quantize(w, "int4", calibration=x).codes.numpy()
    assert_same(quant.quantize(w * factor, "int4", calibration=x * factor).codes, expected)


def test_zeros_and_the_largest_floats_survive():
    x = inputs(90, 64)
    for shape in ((3, 64), (0, 64), (3, 0)):
        zeros = np.zeros(shape, np.float32)
        assert_same(quant.quantize(zeros, "q4_0", calibration=x[:, : shape[1]]).dequantize(), zeros)
    w = normal(8, 64).clip(-1, 1) * np.finfo(np.float32).max
    assert output_error(w, quant.quantize(w, "int4", calibration=x), x) < 0.1 * np.linalg.norm(
        np.float64(x) @ w.T
    )


def test_any_layout_and_float_type():
    w, x = np.float32(np.float16(normal(19, 70))), inputs(90, 70)
    expected = quant.quantize(w, "int4", calibration=x).codes.numpy()
    for weights in (np.asfortranarray(w), np.float16(w), np.float64(w)):
        assert_same(quant.quantize(weights, "int4", calibration=x).codes, expected)


def test_one_factorization_serves_several_schemes(monkeypatch):
    w, x = nbt.asarray(normal(8, 64)), np.float64(inputs(90, 64))
    gram = _compensation.Gram(nbt.asarray(x.T @ x))
    for name, expected in [(name, quant.quantize(w, name, calibration=x)) for name in ("q4_0", "q5_0")]:
        q = _compensation.quantize_gptq(w, gram, Format.of(name, w.shape, -1, None, False, "quantize"))
        assert_same(q.codes, expected.codes.numpy())
        monkeypatch.setattr(np.linalg, "cholesky", None)


def test_under_fuse_and_vmap():
    def rounded(w, x):
        return quant.quantize(w, "q4_0", calibration=x).dequantize()

    ws, xs = nbt.asarray(normal(3, 8, 64)), nbt.asarray(inputs(150, 64).reshape(3, 50, 64))
    expected = nbt.stack([*map(rounded, ws, xs)]).numpy()
    assert_same(nbt.stack([*map(nbt.fuse(rounded, strict=True), ws, xs)]), expected)
    with pytest.warns(nbt.PerformanceWarning, match="for each example"):
        assert_same(nbt.vmap(rounded)(ws, xs), expected)


@pytest.mark.parametrize(
    ("w", "x", "options", "message"),
    [
        (normal(4, 32), normal(9, 31), {}, r"inputs of shape \(..., 32\)"),
        (normal(4, 32), normal(0, 32), {}, "at least one"),
        (normal(32), normal(9, 32), {}, "needs a matrix"),
        (normal(4, 32), normal(9, 32), {"scheme": "int4", "axis": 0}, "along its last axis"),
        (normal(4, 32), np.full(32, np.nan), {}, "inputs must be finite"),
        ([[0, np.nan] * 16], normal(9, 32), {}, r"\(0, 1\) is nan"),
        ([[0, 1e6] * 16], normal(9, 32), {}, "must be smaller"),
    ],
)
def test_bad_input_is_refused(w, x, options, message):
    with pytest.raises(ValueError, match=f"quantize: .*{message}"):
        quant.quantize(w, calibration=x, **{"scheme": "q4_0"} | options)
