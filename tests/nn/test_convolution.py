"""The kernels for pointwise, depthwise and narrow grouped convolutions."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor.nn import functional
from tests.checks import assert_same, guarded
from tests.quant.references import normal
from tests.samples import layers

# The shapes of the input and the weight, and then the stride, the padding, the dilation and the groups.
CASES = {
    "pointwise, tiles that span images": ((5, 300, 3, 7), (103, 300, 1, 1), (1, 1), (0, 0), (1, 1), 1),
    "pointwise, long rows": ((9, 10, 20, 31), (14, 5, 1, 1), (1, 1), (0, 0), (1, 1), 2),
    "pointwise, strided": ((2, 7, 9, 10), (5, 7, 1, 1), (2, 3), (0, 0), (1, 1), 1),
    "pointwise, one pixel": ((3, 20, 1, 1), (9, 20, 1, 1), (1, 1), (0, 0), (1, 1), 1),
    "depthwise": ((3, 21, 7, 7), (21, 1, 7, 7), (1, 1), (3, 3), (1, 1), 21),
    "depthwise, strided, in bands": ((2, 9, 75, 70), (18, 1, 3, 3), (2, 2), (1, 1), (1, 1), 9),
    "depthwise, a sequence": ((2, 17, 1, 2500), (17, 1, 1, 4), (1, 1), (0, 3), (1, 2), 17),
    "narrow groups, inputs that meet no tap": ((2, 30, 9, 11), (20, 3, 2, 2), (3, 2), (4, 0), (1, 2), 10),
}


def results(arrays, seed, options, at_end):
    inputs = [nbt.asarray(guarded(a, at_end), requires_grad=True) for a in arrays]
    out = functional.conv2d(*inputs, *options)
    return [out.detach(), *out.gradient(*inputs[:2], gradient=guarded(seed, at_end))]


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_match_the_reference(case, path):
    (shape, filters), options = CASES[case][:2], CASES[case][2:]
    # Small integers, whose sums are exact in any order.
    x, weight, bias, dx, dweight = (
        np.rint(2 * normal(*own, seed=k))
        for k, own in enumerate((shape, filters, filters[:1], shape, filters))
    )
    expected = layers.conv2d(x, weight, bias, *options)
    seed = np.rint(2 * normal(*expected.shape, seed=9))
    for at_end in (False, True):
        out, x_gradient, weight_gradient = results((x, weight, bias), seed, options, at_end)
        assert_same(out, expected)
        for gradient, move, pair in (
            (x_gradient, dx, (dx, weight)),
            (weight_gradient, dweight, (x, dweight)),
        ):
            moved = layers.conv2d(*pair, None, *options)
            assert (gradient.numpy() * move).sum(dtype=float) == (moved * seed).sum(dtype=float)


@pytest.mark.parametrize("case", ["pointwise, long rows", "depthwise, strided, in bands"])
def test_threads_and_fusion_change_no_bit(case):
    (shape, filters), options = CASES[case][:2], CASES[case][2:]

    def gradients(x, weight):
        return nbt.grad(lambda pair: (functional.conv2d(*pair, None, *options) ** 2).sum())((x, weight))

    arrays = nbt.asarray(normal(*shape)), nbt.asarray(normal(*filters, seed=1))
    one, many = [nbt.set_num_threads(count) or gradients(*arrays) for count in (1, 5)]
    for first, second, fused in zip(one, many, nbt.fuse(gradients)(*arrays), strict=True):
        assert_same(second, first)
        assert_same(fused, first)
