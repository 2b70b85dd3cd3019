"""The MXNet dialect, against NumPy and against cases that are worked out here."""

import pickle

import numpy as np
import pytest

import nbtensor as nbt
import nbtensor.compat.mxnet as mx
from nbtensor.compat.mxnet import autograd, nd
from tests.checks import assert_close, assert_same

CUBE = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
GRID = np.float32([[3, 1, 2], [0, 5, 5]])
IMAGE = np.arange(9, dtype=np.float32).reshape(1, 1, 3, 3)


def assert_holds(x, expected, dtype=np.float32):
    assert_close(nbt.asarray(x.asnumpy()), np.asarray(expected, dtype), 16)


def test_float32_is_the_default_and_every_result_has_an_axis():
    assert_holds(nd.array(np.arange(2)), [0, 1])
    assert_holds(nd.array(nd.ones(2, dtype="int8")), [1, 1], np.int8)
    assert_holds(nd.arange(1, 3, repeat=2), [1, 1, 2, 2])
    assert_holds(nd.array(GRID).sum(), [16])
    assert_holds(nd.array(GRID)[1, 2], [5])
    assert_holds(nd.array(GRID) > 2, GRID > 2)
    assert_holds(nd.array(GRID).argmax(1), [0, 1])


@pytest.mark.parametrize(
    ("codes", "reverse", "shape"),
    [
        ((0, -1), False, (2, 12)),
        ((-2, 1), False, (2, 3, 4, 1)),
        ((-3, 0), False, (6, 4)),
        ((0, 0, -4, -1, 2), False, (2, 3, 2, 2)),
        ((-1, 0), True, (6, 4)),
    ],
)
def test_reshape_understands_mxnets_special_sizes(codes, reverse, shape):
    assert_holds(nd.array(CUBE).reshape(codes, reverse=reverse), CUBE.reshape(shape))


@pytest.mark.parametrize("name", ["sum", "mean", "prod", "max", "min", "nansum", "nanprod"])
def test_reductions_work_as_functions_and_methods(name):
    x, reference = nd.array(CUBE), getattr(np, name)
    assert_holds(getattr(nd, name)(x, axis=(0, 2), keepdims=True), reference(CUBE, (0, 2), keepdims=True))
    assert_holds(getattr(x, name)(axis=1, exclude=True), reference(CUBE, (0, 2)))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x: nd.topk(x, k=2), [[0, 2], [1, 2]]),
        (lambda x: x.topk(axis=0, ret_typ="value", is_ascend=True), [[0, 1, 2]]),
        (lambda x: nd.topk(x, k=2, ret_typ="mask"), [[1, 0, 1], [0, 1, 1]]),
        (lambda x: nd.topk(x, ret_typ="both")[0], [[3], [5]]),
        (lambda x: nd.sort(x, axis=None, is_ascend=False), [5, 5, 3, 2, 1, 0]),
        (lambda x: nd.take(x, nd.array([-1, 7])), GRID),
        (lambda x: nd.take(x, nd.array([-1, 3]), axis=1, mode="wrap"), [[2, 3], [5, 0]]),
        (lambda x: nd.pick(x, nd.array([2, 9])), [2, 5]),
        (lambda x: nd.one_hot(x[0], 3, on_value=2), [[0, 0, 0], [0, 2, 0], [0, 0, 2]]),
        (lambda x: nd.slice(x, (None, 2), (1, None), (1, -1)), [[2, 1, 3]]),
        (lambda x: nd.norm(x, ord=1, axis=1), [6, 10]),
        (lambda x: nd.where(nd.array([0, 1]), x, -x), [[-3, -1, -2], [0, 5, 5]]),
        (lambda x: nd.broadcast_maximum(x, x[:1]), [[3, 1, 2], [3, 5, 5]]),
        (lambda x: nd.concat(x, x[:, :1]), [[3, 1, 2, 3], [0, 5, 5, 0]]),
        (lambda x: nd.split(x, 3, squeeze_axis=True)[1], [1, 5]),
        (lambda x: nd.dot(x, x, transpose_b=True), GRID @ GRID.T),
        (lambda x: nd.batch_dot(nd.stack(x, x), nd.stack(x, x), True)[1], GRID.T @ GRID),
        (lambda x: nd.round(x / 2), [[2, 1, 1], [0, 3, 3]]),
        (lambda x: nd.FullyConnected(x, x[:1], nd.ones(1), num_hidden=1), [[15], [16]]),
        (lambda x: nd.LeakyReLU(x - 1), [[2, 0, 1], [-0.25, 4, 4]]),
        (lambda x: nd.Activation(x, "softsign"), GRID / (1 + GRID)),
    ],
)
def test_ops_give_the_expected_values(call, expected):
    assert_holds(call(nd.array(GRID)), expected)


def test_convolution_and_pooling_give_the_expected_values():
    x, full = nd.array(IMAGE), {"kernel": (2, 2), "stride": (2, 2), "pooling_convention": "full"}
    assert_holds(
        nd.Convolution(x, nd.ones((1, 1, 2, 2)), kernel=(2, 2), no_bias=True), [[[[8, 12], [20, 24]]]]
    )
    assert_holds(nd.Pooling(x, **full), [[[[4, 5], [7, 8]]]])
    assert_holds(nd.Pooling(x, pool_type="avg", **full), [[[[2, 3.5], [6.5, 8]]]])
    assert_holds(nd.Pooling(x, pool_type="sum", global_pool=True), [[[[36]]]])


def test_rows_reshapes_and_exports_share_memory_but_columns_and_transposes_copy():
    x = nd.array(GRID)
    x[1][:] = 7
    x.reshape((-1,))[0] = 8
    x.to_tensor()[0, 1] = 9
    nd.from_dlpack(x.to_dlpack_for_write())[0, 2] = 6
    x.T[:], x.asnumpy()[:], x[:, 1][:] = 0, 0, 0
    assert_holds(x, [[8, 9, 6], [7, 7, 7]])
    tensor = nbt.zeros(2, nbt.float32)
    assert nd.exp(nd.zeros(2), out=nd.from_tensor(tensor)).shape == (2,)
    assert_same(tensor, np.ones(2, np.float32))


def test_an_array_takes_the_current_context_and_survives_pickling():
    with mx.cpu(1):
        x = nd.array(GRID)
    assert x.context == mx.cpu(1) and x.as_in_context(mx.cpu(1)) is x
    assert x.as_in_context(mx.cpu()).context == mx.current_context()
    assert_holds(pickle.loads(pickle.dumps(x)), GRID)


@pytest.mark.parametrize(("request_", "times"), [("write", 1), ("add", 2)])
def test_gradients_are_written_or_added(request_, times):
    x = nd.array(GRID)
    x.attach_grad(request_)
    for _ in range(2):
        with autograd.record():
            with autograd.pause():
                constant = x * 3
            y = x * constant + x * x
        y.backward(nd.full(x.shape, 2))
    assert_holds(x.grad, 10 * GRID * times)
    x -= 0.5 * x.grad
    assert_holds(x, GRID - 5 * GRID * times)


def test_only_what_is_recorded_has_gradients_and_only_once():
    x = nd.array(GRID)
    x.attach_grad()
    with autograd.record():
        y = x.sum()
    y.backward()
    for head in (y, x * 2):
        with pytest.raises(mx.MXNetError, match="record"):
            head.backward()


def test_a_cached_op_has_gradients():
    net = (
        mx.sym.Activation(mx.sym.FullyConnected(mx.sym.var("x"), num_hidden=1, name="fc"), act_type="relu")
        * 2
    )
    assert net.list_arguments() == ["x", "fc_weight", "fc_bias"]
    weight = nd.array([[1, -1, 0]])
    weight.attach_grad()
    with autograd.record():
        y = nd.CachedOp(net)(nd.array(GRID), weight, nd.zeros(1))
    y.backward()
    assert_holds(y, [[4], [0]])
    assert_holds(weight.grad, 2 * GRID[:1])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + x.astype("float64"),
        lambda x: nd.elemwise_add(x, x[:1]),
        lambda x: x.reshape((7,)),
        lambda x: nd.topk(x, k=4),
        lambda x: nd.exp(x, out=nd.zeros(2)),
    ],
)
def test_bad_input_raises_the_error_of_mxnet(call):
    with pytest.raises(mx.MXNetError):
        call(nd.array(GRID))


@pytest.mark.parametrize(
    ("owner", "name"), [(mx, "gluon"), (nd, "RNN"), (mx.sym, "load"), (autograd, "get_symbol")]
)
def test_a_name_that_is_not_supported_says_so(owner, name):
    with pytest.raises(AttributeError, match=f"{name} is not supported"):
        getattr(owner, name)


def leaf(values, dtype=None, grad_req="write"):
    x = nd.array(values, dtype=dtype)
    x.attach_grad(grad_req)
    return x


def test_a_recorded_array_that_is_rewritten_gives_its_new_values():
    x, buffer = leaf([1, 2]), nd.zeros(2)
    with autograd.record():
        buffer[:] = x * 3
    buffer[:] = 10
    with autograd.record():
        y = buffer * buffer
    assert_holds(y, [100, 100])
    y /= 2
    y.backward()
    assert_holds(x.grad, [60, 60])


def test_a_recorded_write_to_part_of_an_array_is_refused():
    x, buffer = leaf([1, 2]), nd.zeros((2, 2))
    with autograd.record(), pytest.raises(mx.MXNetError, match="Inplace"):
        buffer[0][:] = x


def test_gradients_pass_through_casts_to_integers_and_infinite_extremes():
    x, whole, extreme = leaf([1.5, 2.5]), leaf([1, 2], "int32"), leaf([np.inf, 1, np.inf])
    with autograd.record():
        heads = [x.astype("int32") * 3, whole * 2.5, extreme.max()]
    autograd.backward(heads)
    assert_holds(x.grad, [3, 3])
    assert_holds(whole.grad, [2, 2], np.int32)
    assert_holds(extreme.grad, [1, 0, 1])


def test_an_array_over_a_transposed_tensor_takes_chained_writes():
    x = nd.from_tensor(nbt.zeros((2, 2), dtype=nbt.float32).T)
    x[0][1] = 7
    assert_holds(x, [[0, 7], [0, 0]])


def test_huge_indices_clip_to_the_last():
    assert_holds(nd.take(nd.arange(3), nd.array([1e20, -1e20])), [2, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nd.take(x, [0]), "take: indices must be an NDArray"),
        (lambda x: x.sum(dim=1), r"sum\(\) got an unexpected"),
        (lambda x: x.backward(np.ones(3)), "needs NDArrays"),
        (lambda x: nd.zeros(2, stype="csr"), "sparse"),
    ],
)
def test_errors_say_which_argument_is_wrong(call, message):
    with pytest.raises((TypeError, mx.MXNetError), match=message):
        call(nd.arange(3))


def test_grad_gives_a_list_and_leaves_the_buffers_alone():
    x, y = leaf([1, 2]), leaf([3, 4], dtype="int32")
    with autograd.record():
        z = x * x * y.astype("float32")
    (by_x,) = autograd.grad(z, x, retain_graph=True)
    assert_holds(by_x, [6, 16])
    assert_holds(autograd.grad([z], [x, y], [nd.array([1, 10])])[1], [1, 40], np.int32)
    assert_holds(x.grad, [0, 0])
    for spent in (z, by_x):
        with pytest.raises(mx.MXNetError, match="not in a graph"):
            autograd.grad(spent, x)


def test_grad_needs_variables_that_the_heads_came_from():
    x, unused, frozen = leaf([1]), leaf([1]), leaf([1], grad_req="null")
    with autograd.record():
        middle = x * frozen
        z = middle + nd.round(x)
    for variables, message in [
        (unused, "not computed"),
        (middle, "attach_grad"),
        (frozen, "require"),
        ([], "one"),
    ]:
        with pytest.raises(mx.MXNetError, match=message):
            autograd.grad(z, variables)
    with pytest.raises(mx.MXNetError, match="shapes"):
        autograd.grad(z, x, nd.ones(2))
    assert_holds(autograd.grad(z, x)[0], [1])


@pytest.mark.parametrize(
    ("function", "second"),
    [
        (lambda x: x**3, [6, -12]),
        (lambda x: 2 * x, [0, 0]),
        (lambda x: nd.relu(x) * x, [2, 0]),
        (lambda x: nd.max(x) ** 2, [2, 0]),
        (lambda x: nd.maximum(x, 0) * nd.abs(x) + nd.clip(x, -3, 0) ** 2, [2, 2]),
    ],
)
def test_create_graph_gives_second_derivatives(function, second):
    x = leaf([1, -2])
    with autograd.record():
        (slope,) = autograd.grad(function(x), [x], create_graph=True)
    slope.backward()
    assert_holds(x.grad, second)


def test_a_gradient_penalty_reaches_other_leaves_and_the_weights():
    x, w, weights = leaf([1, 2]), leaf([3, 4]), leaf([1, 10])
    with autograd.record():
        y = w * x * x
        loss = y + autograd.grad(y, x, weights, create_graph=True)[0]
    loss.backward()
    assert_holds(w.grad, [1 + 2, 4 + 40])
    assert_holds(weights.grad, [6, 16])
    assert w._fresh_grad and not leaf([1])._fresh_grad


class Clipped(autograd.Function):
    """Its backward is not linear, so it must get all its gradients at once."""

    def forward(self, x, scale):
        assert not autograd.is_recording() and autograd.is_training()
        self.save_for_backward(scale)
        return x, nd.array(x.asnumpy() * scale.asnumpy())

    def backward(self, first, second):
        (scale,) = self.saved_tensors
        return nd.clip(first + second * scale, -3, 3), nd.ones_like(scale) * autograd.is_training()


@pytest.mark.parametrize("train_mode", [False, True])
def test_a_function_has_the_derivative_that_it_is_given(train_mode):
    x, scale = leaf([1, 2]), leaf([1, 5], grad_req="add")
    with autograd.record():
        same, scaled = Clipped()(x, scale)
    assert_holds(scaled, [1, 10])
    autograd.backward([same, scaled], train_mode=train_mode)
    assert_holds(x.grad, [2, 3])
    assert_holds(scale.grad, [train_mode] * 2)


def test_a_function_gets_zeros_for_an_unused_result_and_has_no_second_derivative():
    x = leaf([1, 2])
    with autograd.record():
        (slope,) = autograd.grad(Clipped()(x * x, nd.ones(2))[0], x, create_graph=True)
    assert_holds(slope, [2, 4])
    with pytest.raises(mx.MXNetError, match="Clipped: has a first derivative"):
        slope.backward()


@pytest.mark.parametrize(
    ("gradients", "message"),
    [(lambda g: (g, g), "1 gradients, not 2"), (lambda g: None, "NDArrays"), (lambda g: g.sum(), "shape")],
)
def test_a_function_that_is_misused_says_how(gradients, message):
    class Faulty(autograd.Function):
        def forward(self, x):
            return x + 1

        def backward(self, g):
            return gradients(g)

    function, x = Faulty(), leaf([1, 2])
    with autograd.record():
        y = function(x)
    with pytest.raises(mx.MXNetError, match=f"Faulty.*{message}"):
        y.backward()
    with pytest.raises(AssertionError, match="only once"):
        function(x)


def test_dropout_acts_in_training_and_its_gradient_has_the_same_mask():
    x = leaf(np.ones((50, 40)))
    assert_holds(nd.Dropout(x), x.asnumpy())
    with autograd.record():
        y = nd.Dropout(x, p=0.75)
    y.backward()
    assert set(np.unique(y.asnumpy())) == {0, 4} and 0.8 < y.mean().asscalar() < 1.2
    assert_holds(x.grad, y.asnumpy())
    shared = nd.Dropout(x, mode="always", axes=(0,)).asnumpy()
    assert (shared == shared[0]).all() and set(shared[0]) == {0, 2}
    assert_holds(nd.Dropout(x, p=1, mode="always"), np.zeros(x.shape))
    for bad in ({"p": 1.5}, {"mode": "never"}, {"axes": (2,)}):
        with pytest.raises(mx.MXNetError, match="Dropout"):
            nd.Dropout(x, **bad)


def test_uniform_draws_from_the_seeded_stream():
    mx.random.seed(3)
    first = nd.uniform(2, 3, shape=(4, 5))
    mx.random.seed(3)
    assert_holds(first, nd.random.uniform(2, 3, (4, 5)).asnumpy())
    values = first.asnumpy()
    assert values.min() >= 2 and values.max() < 3 and len(np.unique(values)) == 20


def test_from_numpy_takes_over_the_memory():
    source = np.arange(6).reshape(2, 3)
    copied = nd.from_numpy(source.T, zero_copy=False)
    with pytest.raises(ValueError, match="contiguous"):
        nd.from_numpy(source.T)
    shared = nd.from_numpy(source)
    shared += 1
    assert not source.flags.writeable
    assert_holds(shared, source, np.int64)
    assert_holds(copied, source.T - 1, np.int64)
