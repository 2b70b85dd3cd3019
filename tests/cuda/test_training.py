"""Layers and optimizers, at sizes and in ways that the sample table does not reach."""

import copy

import numpy as np
import pytest

import nbtensor as nbt
import nbtensor.compat.mxnet as mx
from nbtensor import nn, optim, ragged
from nbtensor.nn import functional
from tests.cuda.checks import assert_agrees, assert_as_on_cpu, dense, sample

pytestmark = pytest.mark.gpu


def with_gradients(function):
    def run(*inputs):
        out = function(*(x.requires_grad_() for x in inputs))
        return out.detach(), *(out * out).sum().gradient(*inputs)

    return run


@pytest.mark.parametrize("im2col_elements", [40, 400, 1500])
def test_a_convolution_in_parts(sizes, im2col_elements):
    sizes(im2col_elements=im2col_elements)
    convolve = with_gradients(lambda x, w, b: functional.conv2d(x, w, b, (2, 1), (4, 1), (1, 2), 2))
    assert_as_on_cpu(
        convolve,
        sample("float64", 3, 4, 5, 6),
        sample("float64", 6, 2, 2, 3),
        sample("float64", 6),
        ulps=64,
        scale=100,
    )


@pytest.mark.parametrize("shape", [(70, 512), (5, 1001), (35, 1001), (4, 20_000), (5, 20_001)])
def test_layer_norm_of_rows_in_registers_and_beyond(shape):
    arrays = (
        sample("float32", *shape),
        sample("float32", shape[1], seed=1),
        sample("float32", shape[1], seed=2),
    )
    assert_as_on_cpu(
        with_gradients(lambda x, w, b: functional.layer_norm(x, shape[1], w, b)), *arrays, ulps=64, scale=30
    )


def test_skewed_segments():
    lengths = np.array([0, 5000, 1, 64, 65])
    for function in (ragged.segment_sum, ragged.segment_max, ragged.segment_argmax):
        assert_as_on_cpu(lambda x, f=function: f(x, lengths), sample("float32", lengths.sum(), 3), ulps=1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "make",
    [lambda params: optim.SGD(params, 0.1, 0.9), lambda params: optim.AdamW(params, 0.1, amsgrad=True)],
)
def test_steps(make, dtype):
    def stepped(x, g):
        x.grad, optimizer = g, make([x])
        optimizer.step(), optimizer.step()
        return x

    assert_as_on_cpu(stepped, sample(dtype, 700), sample(dtype, 700, seed=1), ulps=2)


def test_a_model_trains_as_on_the_cpu():
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.GELU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(16, 3),
    )
    images, labels = sample("float64", 5, 1, 6, 6), np.array([0, 1, 2, 0, 1])

    def trained(device):
        own = copy.deepcopy(model).to(device, nbt.float64)
        optimizer = optim.SGD(own.parameters(), 0.1, 0.5)
        nn.manual_seed(0)
        for _ in range(3):
            optimizer.zero_grad()
            functional.cross_entropy(own(images), labels).backward()
            nn.utils.clip_grad_norm_(own.parameters(), 0.5)
            optimizer.step()
        return own.eval()(images).detach(), *own.state_dict().values()

    assert_agrees(trained("cuda"), trained("cpu"), ulps=1e4)


@pytest.mark.parametrize("hard", [False, True])
def test_attention_over_ragged_rows(hard):
    layer, rows = nn.ParametricAttention(3, hard, dtype=nbt.float64), sample("float64", 6, 3)
    expected = layer(ragged.Ragged(rows, [4, 0, 2])).to_padded().detach()
    assert_agrees(
        layer.to("cuda")(ragged.Ragged(dense(rows), [4, 0, 2])).to_padded().detach(), expected, ulps=32
    )


def test_the_mxnet_dialect_keeps_arrays_and_gradients_on_the_gpu():
    x = mx.nd.array([[1, 2], [3, 4]]).as_in_context(mx.gpu())
    x.attach_grad()
    with mx.autograd.record():
        y = (x * x).sum(1)
    y.backward()
    mx.nd.waitall()
    assert (y.context, x.grad.to_tensor().device) == (mx.gpu(), "cuda")
    assert x.grad.asnumpy().tolist() == [[2, 4], [6, 8]]
