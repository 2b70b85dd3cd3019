"""Quantization gives the bits of the CPU. Its products, searches and files agree too."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._kernels.schemes import SCHEMES
from tests.cuda.checks import assert_agrees, assert_as_on_cpu, dense, sample, transposed

pytestmark = pytest.mark.gpu


def assert_quantizes(x, name, layout=dense, **options):
    def parts(x):
        q = nbt.quant.quantize(x, name, **options)
        return q.codes, q.scale, q.dequantize(), *([] if q.offset is None else [q.offset])

    assert_as_on_cpu(parts, x, layout=layout)


def awkward(dtype="float32"):
    x = sample(dtype, 160, 256)
    x[3], x[4], x[5:40] = 0, 7, np.rint(x[5:40] * 3) / 2
    return x


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("layout", [dense, transposed])
def test_every_scheme(name, layout):
    assert_quantizes(awkward(), name, layout)


@pytest.mark.parametrize("name", ["int8", "int4"])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    "options", [{"axis": None}, {"block_size": 32, "clip": 0.7}, {"block_size": 101}], ids=str
)
def test_groups(name, symmetric, options):
    assert_quantizes(awkward(), name, symmetric=symmetric, **options)


@pytest.mark.parametrize(("name", "dtype"), [("int8", "float16"), ("q4_0", "bfloat16"), ("int8", "float64")])
def test_other_floats(name, dtype):
    assert_quantizes(awkward(dtype), name)


@pytest.mark.parametrize("options", [{"clip": "mse"}, {"scale": 0.25}], ids=str)
def test_searched_and_given_scales(options):
    assert_quantizes(sample("float32", 9, 33), "int4", **options)


def test_short_runs_of_five_bits_with_offsets():
    assert_quantizes(sample("float32", 9, 44), "int5", symmetric=False)


def test_calibrated_weights_stay_on_their_device():
    def parts(w, x):
        q = nbt.quant.quantize(w, "q4_0", calibration=x)
        return q.codes, q.scale

    inputs = np.rint(4 * sample("float32", 50, 64, seed=1))  # whose products are exact
    assert_as_on_cpu(parts, sample("float32", 9, 64), inputs)


@pytest.mark.parametrize("name", ["int8", "q4_0", "mxfp4"])
def test_a_value_that_is_not_finite_is_located(name):
    x = np.ones((3, 64), np.float32)
    x[1, 7] = np.nan
    with pytest.raises(ValueError, match=r"\(1, 7\) is nan"):
        nbt.quant.quantize(dense(x), name)


@pytest.mark.parametrize(("name", "symmetric"), [("int8", False), ("q4_0", True), ("nf4", True)])
@pytest.mark.parametrize(("vectors", "activations"), [(3, "float"), (1, "int8"), (20, "float")])
def test_linear_and_its_gradient(name, symmetric, vectors, activations):
    def both(x, w):
        out = nbt.quant.linear(
            x.requires_grad_(), nbt.quant.quantize(w, name, symmetric=symmetric), None, activations
        )
        return out.detach(), *out.sum().gradient(x)

    assert_as_on_cpu(
        both, sample("float32", vectors, 672, seed=1), sample("float32", 21, 672), ulps=64, scale=26
    )


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_nearest(metric):
    def search(queries, corpus):
        return *nbt.nearest(queries, corpus, 4, metric), *nbt.nearest(
            queries, nbt.quant.quantize(corpus, "int8"), 4, metric
        )

    assert_as_on_cpu(search, sample("float32", 13, 32, seed=1), sample("float32", 700, 32), ulps=64)


def test_products_with_six_bits():
    def product(x, w):
        return nbt.quant.linear(x, nbt.quant.quantize(w, "q6_0"))

    assert_as_on_cpu(
        product, sample("float32", 3, 672, seed=1), sample("float32", 21, 672), ulps=64, scale=26
    )


def test_moving_saving_and_loading(tmp_path):
    q = nbt.quant.quantize(awkward(), "q4_0")
    nbt.save(tmp_path / "f", [q.to("cuda")[[5, 1]], transposed(awkward())])
    rows, values = nbt.load(tmp_path / "f", device="cuda")
    assert_agrees((rows.dequantize(), values), (q.dequantize()[[5, 1]], awkward()))
