"""Edge cases of interpolation, transposed convolution, group norm and `kl_div`."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn
from nbtensor.nn import functional
from tests.checks import assert_close, assert_same, guarded, tracked
from tests.samples.resizing import conv_transpose, group_norm

RAMP = np.arange(5.0).reshape(1, 1, 5)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


@pytest.mark.parametrize("dtype", ["float64", "int64", "uint8", "bool"])
@pytest.mark.parametrize(("mode", "picks"), [("nearest", [0, 1, 3]), ("nearest-exact", [0, 2, 4])])
def test_nearest_modes_keep_the_dtype(mode, picks, dtype):
    assert_same(nn.Upsample(3, mode=mode)(RAMP.astype(dtype)), RAMP[..., picks].astype(dtype))


def test_corners_and_scale_factors_place_the_results():
    def placed(**options):
        return functional.interpolate(RAMP, mode="linear", **options)[0, 0]

    assert_close(placed(size=9, align_corners=True), np.linspace(0, 4, 9))
    assert_close(placed(size=1, align_corners=True), [0.0])
    assert_close(placed(scale_factor=0.5), [0.5, 2.5])
    assert_close(placed(scale_factor=0.5, recompute_scale_factor=True), [0.75, 3.25])


@pytest.mark.parametrize(
    ("mode", "antialias", "expected"),
    [
        ("bicubic", False, np.array([0, 0, 19, -3, 0, 0]) / 32),
        ("bilinear", True, np.array([0, 0, 3, 1, 0, 0]) / 8),
        ("bicubic", True, np.array([0, -9, 111, 29, -3, 0]) / 256),
    ],
)
def test_the_response_to_one_bright_pixel(mode, antialias, expected):
    image = np.eye(1, 24, 11).reshape(1, 1, 1, 24)
    found = functional.interpolate(image, (1, 12), mode=mode, antialias=antialias)
    assert_close(found[0, 0, 0, 3:9], expected)


def test_an_infinite_sample_reaches_only_its_neighbours():
    found = functional.interpolate([[[0, 1, np.inf]]], 5, mode="linear", align_corners=True)
    assert_same(found, [[[0, 0.5, 1, np.inf, np.inf]]])


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("size", [(3, 7), (9, 7), (5, 17)])
def test_interpolation_reads_nothing_beyond_the_image(size, at_end):
    image = guarded(np.ones((1, 2, 5, 7)), at_end)
    assert_close(functional.interpolate(image, size, mode="bicubic"), np.ones((1, 2, *size)))


def test_the_same_size_gives_a_copy():
    x = nbt.Tensor(RAMP)
    functional.interpolate(x, 5)[...] = 0
    assert_same(x, RAMP)


def test_empty_batches():
    x = tracked(np.ones((0, 2, 3, 3)))
    for layer, size in [(nn.Upsample(4), 4), (nn.GroupNorm(2, 2), 3), (nn.ConvTranspose2d(2, 2, 3), 5)]:
        assert layer(x).shape == (0, 2, size, size)
        assert layer(x).sum().gradient(x)[0].shape == x.shape


@pytest.mark.parametrize("shape", [(3, 1, 1), (3, 2, 4)])
def test_a_transposed_convolution_of_one_image(shape):
    x, weight = normal(*shape), normal(3, 2, 3, 2)
    assert_close(functional.conv_transpose2d(x, weight), conv_transpose(x[None], weight)[0])


def test_output_size_chooses_the_output_padding():
    layer, x = nn.ConvTranspose2d(2, 1, 3, 3, 1, bias=False, dtype="float64"), normal(1, 2, 2, 2)
    expected = conv_transpose(x, layer.weight.numpy(), None, 3, 1, (2, 1))
    assert_close(layer(x, (6, 5)), expected)
    assert_close(layer(x, (1, 1, 6, 5)), expected)
    with pytest.raises(ValueError, match=r"ConvTranspose2d.*from \(4, 4\) to \(6, 6\)"):
        layer(x, (7, 4))


def test_group_norm_of_long_channels_far_from_zero():
    x, weight, bias = 1e6 + normal(2, 4, 5000), normal(4), normal(4) + 1
    assert_close(functional.group_norm(x, 2, weight, bias), group_norm(x, 2, weight, bias), 1e8)


def test_an_impossible_class_adds_nothing_to_a_divergence():
    logs = tracked([[0.0, -np.inf]])
    for target, log_target in (([[1.0, 0.0]], False), ([[0.0, -np.inf]], True)):
        loss = nn.KLDivLoss(reduction="batchmean", log_target=log_target)(logs, target)
        assert loss.item() == 0
        assert_same(loss.gradient(logs)[0], [[-1.0, 0.0]])
    assert functional.kl_div(logs, [[0.5, 0.5]]).item() == np.inf
    assert np.isnan(functional.kl_div([0.0], [-1.0]).item())


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("GroupNorm", (3, 4)),
        ("GroupNorm", (0, 4)),
        ("ConvTranspose2d", (3, 4, 1, 1, 0, 0, 2)),
        ("ConvTranspose1d", (1, 1, 1, 1, 0, 0, 1, True, 1, "reflect")),
    ],
)
def test_bad_settings_raise(name, arguments):
    with pytest.raises(ValueError, match=name):
        getattr(nn, name)(*arguments)
