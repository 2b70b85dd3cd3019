"""Weight initialization."""

import math

import numpy as np
import pytest
import scipy.stats

import nbtensor as nbt
from nbtensor import nn
from nbtensor.nn import init
from tests.checks import assert_close, assert_same

FILLS = [name for name in init.__all__ if name not in ("calculate_gain", "constant_")]
DRAWS = [name for name in FILLS if name not in ("dirac_", "eye_", "ones_", "zeros_")]


def shape_for(name):
    return (4, 6) if name == "eye_" else (4, 2, 3)


def seeded(fill, tensor):
    nn.manual_seed(0)
    return fill(tensor)


@pytest.mark.parametrize(
    ("fill", "expected"),
    [
        (lambda w: init.uniform_(w, -1, 3), scipy.stats.uniform(-1, 4)),
        (lambda w: init.normal_(w, 2, 0.5), scipy.stats.norm(2, 0.5)),
        (lambda w: init.trunc_normal_(w), scipy.stats.truncnorm(-2, 2)),
        (lambda w: init.trunc_normal_(w, std=0.02), scipy.stats.norm(0, 0.02)),
        (lambda w: init.trunc_normal_(w, 1, 2, 0, math.inf), scipy.stats.truncnorm(-0.5, math.inf, 1, 2)),
        (lambda w: init.trunc_normal_(w, a=20, b=21), scipy.stats.truncnorm(20, 21)),
        (lambda w: init.trunc_normal_(w, a=-21, b=-20), scipy.stats.truncnorm(-21, -20)),
        (lambda w: init.xavier_uniform_(w, 2), scipy.stats.uniform(-0.2, 0.4)),
        (lambda w: init.xavier_normal_(w, 3), scipy.stats.norm(0, 3 / 300**0.5)),
        (lambda w: init.kaiming_uniform_(w, 2), scipy.stats.uniform(-(0.006**0.5), 2 * 0.006**0.5)),
        (lambda w: init.kaiming_normal_(w), scipy.stats.norm(0, 0.1)),
        (lambda w: init.kaiming_normal_(w, 0, "fan_out", "tanh"), scipy.stats.norm(0, 1 / 12)),
    ],
)
def test_distributions(fill, expected):
    """The fans are 200 and 400."""
    values = seeded(fill, nbt.empty((80, 40, 5))).numpy().ravel()
    assert scipy.stats.kstest(values, expected.cdf).statistic < 0.012
    assert expected.support()[0] <= values.min() < values.max() <= expected.support()[1]


@pytest.mark.parametrize("name", FILLS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_view_of_a_parameter_is_filled_alone(name, dtype):
    shape, fill = shape_for(name), getattr(init, name)
    w = nn.Parameter(nbt.full((8, *shape[1:]), 7, getattr(nbt, dtype)))
    view = w[::-2]
    assert seeded(fill, view) is view
    assert (w[::-2] == seeded(fill, nbt.empty(shape, w.dtype))).all()
    assert (w[::2] == 7).all()
    assert (view != 7).all()
    w.astype(nbt.float32).sum().backward()
    assert (w.grad == 1).all()


@pytest.mark.parametrize("name", DRAWS)
def test_an_explicit_generator_leaves_the_global_one_unchanged(name):
    fill, state = getattr(init, name), nn.get_rng_state()
    found = fill(nbt.empty((3, 4)), generator=nbt.random.default_rng(0))
    assert nn.get_rng_state() == state
    assert_same(found, seeded(fill, nbt.empty((3, 4))))


@pytest.mark.parametrize("name", FILLS)
def test_an_empty_tensor(name):
    shape = (0, *shape_for(name)[1:])
    assert getattr(init, name)(nbt.empty(shape)).shape == shape


@pytest.mark.parametrize("name", FILLS)
def test_nothing_is_drawn_under_skip_init(name):
    fill, state = getattr(init, name), nn.get_rng_state()
    with nn.skip_init():
        weight = fill((nn.Linear(3, 2) if name == "eye_" else nn.Conv1d(2, 2, 3)).weight)
    assert nn.get_rng_state() == state
    with pytest.raises(RuntimeError, match="skip_init"):
        fill(weight)


def test_default_initialization_is_pytorchs_kaiming_uniform():
    weight = seeded(lambda _: nn.Conv2d(3, 4, 2).weight, None)
    assert_close(seeded(lambda w: init.kaiming_uniform_(w, 5**0.5), nbt.empty_like(weight)), weight.numpy())


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (4, 2, 2)])
def test_orthogonal_rows_or_columns(shape):
    w = init.orthogonal_(nbt.empty(shape), 2).reshape(shape[0], -1)
    assert_close(w @ w.T if len(w) < w.shape[1] else w.T @ w, 4 * np.eye(min(w.shape)))


def test_orthogonal_matrices_favour_no_sign():
    nn.manual_seed(0)
    assert 30 < sum(init.orthogonal_(nbt.empty((3, 3))).item(0) > 0 for _ in range(100)) < 70


def test_dirac_makes_a_convolution_pass_its_input():
    layer, x = nn.Conv1d(4, 4, 3, padding=1, groups=2, bias=False), np.float32(np.arange(20)).reshape(1, 4, 5)
    init.dirac_(layer.weight, 2)
    assert_same(layer(x), x)


def test_a_fused_function_draws_afresh():
    def refill(w):
        return init.trunc_normal_(w).sum() + init.xavier_uniform_(w).sum()

    runs = [
        seeded(lambda w, f=f: nbt.stack([f(w) for _ in range(3)]), nn.Parameter(nbt.zeros((2, 3))))
        for f in (refill, nbt.fuse(refill, strict=True))
    ]
    assert_close(runs[1], runs[0].numpy())


def test_filling_a_saved_weight_is_noticed():
    w = nn.Parameter([1.0, 2.0])
    loss = (w * w).sum()
    init.zeros_(w)
    with pytest.raises(RuntimeError, match="multiply"):
        loss.backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: init.zeros_(None), TypeError, "zeros_: needs a tensor"),
        (lambda w: init.normal_(w.numpy()), TypeError, "normal_: needs a tensor"),
        (lambda w: init.normal_(w.astype(int)), TypeError, "normal_: the tensor must hold real floats"),
        (lambda w: init.normal_(w, std=-1), ValueError, "normal_: the standard deviation"),
        (lambda w: init.normal_(w, generator=0), TypeError, "normal_: needs a generator"),
        (lambda w: init.uniform_(w, 1, 0), ValueError, "uniform_: cannot draw"),
        (lambda w: init.trunc_normal_(w, a=1, b=0), ValueError, "a below b"),
        (lambda w: init.trunc_normal_(w, a=50, b=60), ValueError, "rounds to zero"),
        (lambda w: init.xavier_normal_(w[0]), ValueError, "xavier_normal_: needs 2 or more axes"),
        (lambda w: init.orthogonal_(w[0]), ValueError, "orthogonal_: needs 2 or more axes"),
        (lambda w: init.eye_(w[None]), ValueError, "eye_: needs 2 axes"),
        (lambda w: init.dirac_(w), ValueError, "dirac_: needs 3 to 5 axes"),
        (lambda w: init.dirac_(w[..., None], 2), ValueError, "groups=2 must divide"),
        (lambda w: init.kaiming_normal_(w, mode="fan"), ValueError, "kaiming_normal_: mode"),
        (lambda w: init.kaiming_normal_(w, nonlinearity="gelu"), ValueError, "'gelu' is not one of"),
        (lambda w: init.calculate_gain("leaky_relu", "a"), ValueError, "the slope"),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    w = nbt.ones((3, 2))
    with pytest.raises(error, match=message):
        call(w)
    assert_same(w, np.ones((3, 2)))


def test_gains_and_dirac_match_pytorch():
    torch = pytest.importorskip("torch")
    for name in ("linear", "conv_transpose2d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"):
        assert init.calculate_gain(name) == pytest.approx(torch.nn.init.calculate_gain(name))
    for shape, groups in [((6, 2, 4), 2), ((2, 5, 3, 2), 1), ((3, 3, 1, 2, 3), 3)]:
        expected = torch.nn.init.dirac_(torch.empty(shape), groups).numpy()
        assert_same(init.dirac_(nbt.empty(shape, nbt.float32), groups), expected)
