"""Products with quantized weights."""

import dataclasses
import platform
import re

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import quant
from nbtensor.quant import _linear
from tests.checks import assert_same, guarded, run_python, tracked
from tests.quant.references import BLOCKS, normal

WEIGHTS = [
    ("int8", {}),
    ("int8", {"axis": None}),
    ("int8", {"axis": 0}),
    ("int8", {"block_size": 64, "symmetric": False}),
    ("int4", {}),
    ("int4", {"block_size": 96, "symmetric": False}),
    ("int4", {"block_size": 10}),
    ("int5", {"block_size": 64, "symmetric": False}),
    ("q8_0", {}),
    ("q6_0", {}),
    ("q4_0", {}),
    ("nf4", {}),
]


def exact(x, weights, activations="float"):
    if activations == "int8":
        x = quant.fake_quantize(x, "int8", block_size=weights.block_size and 32)
    return nbt.asarray(x, "float64").numpy() @ weights.dequantize().numpy().astype(np.float64).T


@pytest.mark.parametrize(("name", "options"), WEIGHTS, ids=str)
@pytest.mark.parametrize("activations", ["float", "int8"])
@pytest.mark.parametrize("vectors", [1, 3, 70, 600])
def test_products_are_those_of_the_dequantized_weights(name, options, activations, vectors, parallel):
    for outputs, inputs in ((53, 928 if name in BLOCKS else 931), (5, 32)):
        x, weights = normal(vectors, inputs, seed=1), quant.quantize(normal(outputs, inputs), name, **options)
        out = quant.linear(x, weights, activations=activations)
        assert out.dtype == nbt.float32
        np.testing.assert_allclose(out, exact(x, weights, activations), 1e-5, 1e-5 * inputs**0.5)


@pytest.mark.parametrize("inputs", [64, 128, 224])
def test_blocks_of_nibbles_need_not_fill_whole_registers(inputs):
    x, weights = normal(2, inputs, seed=1), quant.quantize(normal(7, inputs), "q4_0")
    np.testing.assert_allclose(quant.linear(x, weights, None, "int8"), exact(x, weights, "int8"), 0, 1e-4)


@pytest.mark.parametrize("name", ["q5_0", "int6", "mxfp4", "fp8_e4m3"])
@pytest.mark.parametrize("vectors", [1, 16])
def test_each_code_of_the_other_schemes_is_decoded_exactly(name, vectors):
    weights, picks = quant.quantize(normal(70, 64), name), np.eye(64, dtype=np.float32)
    found = [quant.linear(picks[k : k + vectors], weights) for k in range(0, 64, vectors)]
    np.testing.assert_array_equal(nbt.concat(found), weights.dequantize().T)


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_every_count_of_vectors_gives_the_same_bits_on_any_threads(activations, parallel):
    weights = quant.quantize(normal(35, 96), "q8_0")
    for count in (*range(1, 11), 400):
        x = normal(count, 96, seed=count)
        nbt.set_num_threads(3)
        out = quant.linear(x, weights, None, activations)
        np.testing.assert_allclose(out, exact(x, weights, activations), 0, 1e-4)
        nbt.set_num_threads(1)
        assert_same(quant.linear(x, weights, None, activations), out.numpy())


@pytest.mark.parametrize(("name", "expected"), [("q8_0", 1016), ("int8", 0)])
def test_an_outlier_among_int8_activations_coarsens_only_its_own_block(name, expected):
    x, table = np.float32([1e4, *[0] * 31, *[0.25] * 32]), np.float32([[0] * 32 + [127] * 32])
    np.testing.assert_allclose(quant.linear(x, quant.quantize(table, name), None, "int8"), [expected], 1e-6)


@pytest.mark.parametrize("name", ["q8_0", "int8"])
def test_sums_do_not_overflow_before_they_are_scaled(name):
    x, weights = normal(1, 64, seed=1) * np.float32(1e37), quant.quantize(normal(9, 64) / 100, name)
    np.testing.assert_allclose(quant.linear(x, weights), exact(x, weights), 0, 1e31)
    x[0, 40] = np.nan
    assert nbt.isnan(quant.linear(x, weights)).all()


def test_vmap_batches_examples_into_one_product():
    x, weights = nbt.Tensor(normal(4, 2, 64, seed=1)), quant.quantize(normal(5, 64), "q8_0")
    gradient_of = nbt.grad(lambda x: nbt.square(quant.linear(x, weights)).sum())
    mapped = nbt.vmap(gradient_of, in_axes=1, out_axes=1)
    np.testing.assert_allclose(mapped(x), gradient_of(x), 0, 1e-3)
    assert not any(step.loop for step in nbt.explain(nbt.fuse(mapped), x).steps)


CHECK_EXTREMES = """
    codes = np.random.default_rng(0).choice(np.int8([-128, -127, 0, 1, 64, 65, 127]), (50, 192))
    x = np.random.default_rng(1).choice(np.float32([-127, 127, 3]), (100, 192))
    for name, held in (("int8", codes), ("int4", codes.view(np.uint8)[:, :96])):
        weights = nbt.quant.QuantizedTensor(
            scheme=name, codes=nbt.asarray(held), scale=nbt.ones((50, 1), "float32"), offset=None,
            axis=(1,), block_size=None, length=192 if name == "int4" else None,
        )
        for part in (x, x[:20], x[:2]):
            product = nbt.quant.linear(part, weights, activations="int8").numpy()
            print((product == part @ weights.dequantize().numpy().T).all())
"""


@pytest.mark.parametrize("features", ["host", "avx2", "generic"])
def test_integer_products_never_saturate(features):
    if features == "avx2" and not np._core._multiarray_umath.__cpu_features__.get("AVX2"):
        pytest.skip("needs AVX2")
    settings = {
        "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"},
        "generic": {"NUMBA_CPU_NAME": "generic"},
    }
    assert run_python(CHECK_EXTREMES, **settings.get(features, {})).split() == ["True"] * 6


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
@pytest.mark.parametrize(
    ("cpu", "features", "register"),
    [
        ("cascadelake", "+avx2,+avx512f,+avx512vl,+avx512bw,+avx512vnni", "zmm"),
        ("alderlake", "+avx2,+avxvnni", "ymm"),
    ],
)
def test_vnni_is_used_where_there_is_some(cpu, features, register):
    code = """
        from nbtensor._kernels.cpu import byte_tiles
        from nbtensor._runtime.direct import compiler
        print(compiler.assembly(byte_tiles.multiplier.__wrapped__()))
    """
    assembly = run_python(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)
    assert re.search(f"vpdpbusd.*{register}", assembly) and "pmaddubsw" not in assembly


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_a_sum_of_the_largest_codes_is_exact(activations):
    assert quant.linear([127.0] * 4, quant.quantize([[127.0] * 4], "int8"), None, activations).tolist() == [
        64516
    ]


def test_weights_are_decoded_a_chunk_at_a_time_in_both_passes(monkeypatch):
    monkeypatch.setitem(_linear.DEQUANTIZE_CHUNK, "cpu", 200)
    x, bias = tracked(normal(2, 20, 64, seed=1)), tracked(normal(11))
    weights = quant.quantize(normal(11, 64), "q4_0")

    def gradients(y):
        first = nbt.tanh(y / 9).sum().gradient(x, bias, create_graph=True)
        return *first, *nbt.square(first[0]).sum().gradient(x)

    pairs = zip(
        gradients(quant.linear(x, weights, bias)), gradients(x @ weights.dequantize().T + bias), strict=True
    )
    for ours, expected in pairs:
        np.testing.assert_allclose(ours, expected, 1e-4, 1e-5)


def test_rounded_activations_pass_their_gradient_straight_through():
    x, weights = tracked(normal(3, 64, seed=1), "float16"), quant.quantize(normal(5, 64), "int8")
    out = quant.linear(x, weights, activations="int8")
    assert out.dtype == nbt.float16
    np.testing.assert_allclose(out.sum().gradient(x)[0][1], weights.dequantize().sum(0), 1e-3)


@pytest.mark.parametrize(("vectors", "outputs", "inputs"), [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_products(vectors, outputs, inputs):
    out = quant.linear(normal(vectors, inputs), quant.quantize(normal(outputs, inputs), "int8"), None, "int8")
    assert_same(out, np.zeros((vectors, outputs), np.float32))


def test_bad_arguments_are_refused():
    weights = quant.quantize(normal(2, 3), "int8")
    for arguments in (
        (normal(4), weights),
        (normal(3), weights, normal(3)),
        (normal(3), weights, None, "int4"),
    ):
        with pytest.raises(ValueError, match="linear"):
            quant.linear(*arguments)
    with pytest.raises(TypeError, match="must be a QuantizedTensor"):
        quant.linear(normal(3), normal(2, 3))
    with pytest.raises(ValueError, match=r"linear.*\(0, 1\) is nan"):
        quant.linear([1, np.nan, 1], weights, activations="int8")


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    ("name", "length"),
    [("int8", 67), ("int4", 33), ("int4", 161), ("int5", 70), ("q4_0", 96), ("q6_0", 96), ("mxfp4", 37)],
)
def test_kernels_stay_within_codes_and_scales(name, length, at_end):
    plain = quant.quantize(guarded(normal(49, length), at_end), name)
    parts = {part: nbt.asarray(guarded(getattr(plain, part).numpy(), at_end)) for part in ("codes", "scale")}

    def results(weights, x):
        products = [quant.linear(x, weights, activations=kind) for kind in ("float", "int8")]
        return weights.dequantize(), *products, *nbt.nearest(x, weights, 2)

    for many in (1, 20, 100):
        x = guarded(normal(many, length, seed=1), at_end)
        for ours, theirs in zip(
            results(dataclasses.replace(plain, **parts), x), results(plain, x), strict=True
        ):
            assert_same(ours, theirs.numpy())
