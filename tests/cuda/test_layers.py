"""Layers that have no row in the sample table, on the GPU."""

import copy

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn
from tests.checks import assert_close, assert_same

pytestmark = pytest.mark.gpu

PADDING = [[False, False, True], [False, True, False]]


def attended(layer, x):
    return layer(x, x, x, PADDING, is_causal=True)[0] + layer(x, x, x, PADDING, False)[0]


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: nn.LSTM(4, 3, bidirectional=True), lambda layer, x: layer(x)[0]),
        (lambda: nn.GRU(4, 3), lambda layer, x: layer(x[:2])[1]),
        (lambda: nn.MultiheadAttention(4, 2, add_bias_kv=True), attended),
    ],
    ids=["LSTM", "GRU", "MultiheadAttention"],
)
def test_values_and_gradients_are_as_on_the_cpu(make, call):
    layer, values = make().to("float64"), np.random.default_rng(0).standard_normal((3, 2, 4))

    def results(device):
        own, x = copy.deepcopy(layer).to(device), nbt.Tensor(values, device=device, requires_grad=True)
        out = call(own, x)
        return out, *(out * out).sum().gradient(x, *own.parameters())

    for found, expected in zip(results("cuda"), results("cpu"), strict=True):
        assert found.device == "cuda"
        assert_close(found.to("cpu"), expected.numpy(), 256)


def test_labels_are_resized():
    found = nn.functional.interpolate(nbt.Tensor([[[7, 9]]], device="cuda"), 4)
    assert_same(found.to("cpu"), [[[7, 7, 9, 9]]])
