"""What the sample table does not reach: extremes, full sizes, and memory."""

import tracemalloc

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn
from nbtensor.nn import functional
from tests.checks import assert_close, assert_gradients, assert_same, guarded, tracked
from tests.quant.references import normal
from tests.samples import layers


def gradients(function, *arrays):
    inputs = [tracked(a) for a in arrays]
    out = function(*inputs)
    return out, *out.gradient(*inputs, gradient=normal(*out.shape, seed=9))


LARGE = [
    (lambda x, w: functional.conv2d(x, w, None, (1, 2), 2, (2, 1)), [(3, 20, 50, 70), (37, 20, 3, 3)]),
    (lambda x, w: functional.conv1d(x, w, dilation=1500), [(1, 2, 9000), (70, 2, 3)]),
    (lambda x: functional.max_pool2d(x, 3, 2, 1), [(3, 5, 130, 70)]),
    (lambda x, w, b: functional.layer_norm(x, 700, w, b), [(300, 700), (700,), (700,)]),
    (lambda x, w, b: functional.batch_norm(x, None, None, w, b, True), [(9, 12, 30, 31), (12,), (12,)]),
]


@pytest.mark.parametrize(("function", "shapes"), LARGE)
def test_large_inputs_are_correct_and_independent_of_the_thread_count(function, shapes):
    arrays = [normal(*shape, seed=k) for k, shape in enumerate(shapes)]
    runs = [nbt.set_num_threads(count) or gradients(function, *arrays) for count in (1, 5)]
    exact = gradients(function, *(a.astype(float) for a in arrays))
    for one, many, wide in zip(*runs, exact, strict=True):
        assert_same(many, one)
        assert nbt.linalg.vector_norm(one - wide) < 1e-5 * nbt.linalg.vector_norm(wide)
    assert_gradients(lambda *inputs: function(*inputs) / 1000, [a.astype(float) for a in arrays])


def test_a_large_convolution_matches_the_reference():
    x, weight = normal(2, 90, 40, 45).astype(float), normal(13, 90, 3, 2, seed=1).astype(float)
    assert_close(functional.conv2d(x, weight, padding=(1, 3)), layers.conv2d(x, weight, padding=(1, 3)), 1000)


def test_a_convolution_allocates_little_beyond_its_results():
    x, weight = tracked(normal(1, 16, 400, 400)), tracked(normal(16, 16, 7, 7))
    seed = functional.conv2d(x, weight, padding=3).detach()
    functional.conv2d(x[..., :9, :9], weight).sum().backward()
    nbt.empty_cache()
    tracemalloc.start()
    try:
        functional.conv2d(x, weight, padding=3).gradient(x, weight, gradient=seed)
        assert tracemalloc.get_traced_memory()[1] < 2 * x.nbytes + (6 << 20)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("at_end", [False, True])
def test_kernels_stay_within_their_input(at_end, path):
    def results(x, w):
        x, w = nbt.asarray(x, requires_grad=True), nbt.asarray(w, requires_grad=True)
        outs = (
            functional.conv2d(x, w, None, 2, 1),
            functional.max_pool2d(x, 2, ceil_mode=True),
            functional.layer_norm(x, 7),
        )
        return [*outs, *sum((out * out).sum() for out in outs).gradient(x, w)]

    arrays = normal(2, 3, 5, 7), normal(5, 3, 3, 3)
    for ours, theirs in zip(results(*(guarded(a, at_end) for a in arrays)), results(*arrays), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("classes", [3, 32, 70])
def test_cross_entropy_as_one_op_matches_its_parts(reduction, classes, path):
    scores, labels = normal(9, classes) * 30, nbt.arange(9) * 17 % classes
    scores[0, 1], scores[1, 0] = -np.inf, 1e30
    x = nbt.asarray(guarded(scores, True), requires_grad=True)
    parts = getattr(functional.cross_entropy(x, labels, reduction="none"), reduction)()
    whole = functional.cross_entropy(x, labels, reduction=reduction)
    labels[:] = 0  # which the gradient has a copy of
    np.testing.assert_allclose(whole.detach(), parts.detach(), 1e-6)
    np.testing.assert_allclose((3 * whole).gradient(x)[0], (3 * parts).gradient(x)[0], 1e-5, 1e-7)
    assert_gradients(lambda x: functional.cross_entropy(x, nbt.arange(2)), [normal(2, classes).astype(float)])
    for bad in (np.nan, np.inf):
        scores[2, -1] = bad
        assert nbt.isnan(functional.cross_entropy(nbt.asarray(scores), labels))


def test_max_pooling_at_ties_nan_and_minus_infinity():
    x = tracked([[-np.inf, -np.inf, 1, 1, 0, np.nan]])
    out = functional.max_pool1d(x, 2, 1, 1)
    assert_same(out, [[-np.inf, -np.inf, 1, 1, 1, np.nan, np.nan]])
    assert out.gradient(x, gradient=np.ones((1, 7)))[0].tolist() == [[2, 0, 2, 1, 0, 2]]


@pytest.mark.parametrize(("shift", "scale"), [(1e6, 1), (0, 1e30)])
def test_norms_survive_a_large_mean_or_scale(shift, scale):
    x = normal(40, 50) * np.float32(scale) + np.float32(shift)
    assert_close(
        functional.layer_norm(x, 50), layers.standardize(x.astype(float), 1, 1e-5).astype(np.float32), 4
    )
    assert_close(
        functional.batch_norm(x, None, None, training=True),
        layers.standardize(x.astype(float), 0, 1e-5).astype(np.float32),
        4,
    )


def test_cross_entropy_with_masked_classes_huge_logits_and_ignored_nan():
    x = tracked([[1e30, -np.inf, 1e30], [np.nan, 0, 0]], nbt.float32)
    loss = functional.cross_entropy(x, [2, -100])
    assert_close(loss, np.float32(np.log(2)))
    assert_close(loss.gradient(x)[0], np.float32([[0.5, 0, -0.5], [0, 0, 0]]))
    nothing = functional.cross_entropy(x, [-100, -100])
    assert nbt.isnan(nothing) and not nothing.gradient(x)[0].any()
    for label in (3, -1):
        with pytest.raises(IndexError, match=f"label {label} is not among the 3"):
            functional.cross_entropy(x, [0, label])


@pytest.mark.parametrize("function", [functional.silu, functional.gelu, lambda x: functional.gelu(x, "tanh")])
def test_silu_and_gelu_at_infinity(function):
    x = tracked([-np.inf, -1e30, 1e30, np.inf], nbt.float32)
    assert_same(function(x), x.detach().clip(0))
    assert function(x).gradient(x, gradient=np.ones(4))[0].tolist() == [0, 0, 1, 1]


def test_an_embedding_rejects_bad_indices_and_gives_padding_no_gradient():
    layer = nn.Embedding(4, 2, padding_idx=1)
    layer([[1, 3], [3, 0]]).sum().backward()
    assert layer.weight.grad[:, 0].tolist() == [1, 0, 0, 2]
    for index in (-1, 4):
        with pytest.raises(IndexError, match=f"embedding: index {index}"):
            layer([index])


def test_dropout_draws_independent_masks_and_is_off_in_eval():
    nn.manual_seed(1)
    layer, x = nn.Dropout(0.3), nbt.ones((500, 1024), nbt.float32)
    first, second = (layer(x).numpy() > 0 for _ in range(2))
    for both in (first & second, first[1:] & first[:-1], first[:, 1:] & first[:, :-1]):
        assert both.mean() == pytest.approx(0.49, abs=0.004)
    assert layer.eval()(x) is x and not functional.dropout(x * np.inf, 1).any()


def test_inplace_writes_and_still_differentiates():
    x = tracked([-1.0, 2.0])
    y = x * 3
    assert nn.LeakyReLU(0.5, inplace=True)(y) is y and y.tolist() == [-1.5, 6]
    assert y.sum().gradient(x)[0].tolist() == [1.5, 3]


def test_a_masked_nan_key_does_not_affect_the_result():
    keys = np.array([[1.0], [np.nan]])
    assert functional.scaled_dot_product_attention([[1.0]], keys, [[5.0], [7.0]], [True, False]).tolist() == [
        [5]
    ]


def test_a_checkpoint_replays_layers():
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.Dropout(), nn.Flatten(), nn.LayerNorm(12)
    )

    def found(f):
        nn.manual_seed(0)
        return f(normal(4, 2, 6, 6)).gradient(*model.parameters())

    def loss(x):
        return functional.cross_entropy(model(x), [0, 1, 2, 3]) ** 2

    for ours, theirs in zip(found(nbt.autograd.checkpoint(loss)), found(loss), strict=True):
        assert_close(ours, theirs)
