"""Each family of CPU kernels, on arrays large enough to reach it with the usual thresholds."""

import os
import platform

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.special

import nbtensor as nbt
from nbtensor import Tensor, quant, ragged
from nbtensor._runtime import blas_threads, disk_cache
from nbtensor.nn import functional
from tests.platforms.check import check, integers, normal, single, wide, with_gradients
from tests.samples import layers, resizing

X, Y = normal(300, 257), normal(300, 257, seed=1)


@check("vector_loop", "move", "tile_loops")
def elementwise():
    yield Tensor(X) + Y, X + Y, 0
    yield Tensor(X).T * Y.T.copy(), (X * Y).T, 0
    yield nbt.exp(X), single(np.exp(wide(X)))
    yield nbt.tanh(wide(X)), np.tanh(wide(X))
    yield nbt.sin(wide(X) * 1e9), np.sin(wide(X) * 1e9)
    yield nbt.where(Tensor(X) > 0, X, Y), np.where(X > 0, X, Y), 0
    yield Tensor(X) % Y, X % Y, 0


@check()
def integer_widths():
    """On Windows C's `long` has 32 bits, so other type numbers and codes stand for these widths."""
    for dtype in (np.intc, np.long, np.longlong, np.ulong):
        x = integers(1000, 300, 257, dtype=dtype)
        yield nbt.asarray(x) // 7, x // 7
        yield nbt.sort(x), np.sort(x)
        yield nbt.asarray(x[:80]) @ x[:80].T, x[:80] @ x[:80].T


@check()
def halves_and_complex_numbers():
    for dtype in (nbt.float16, nbt.bfloat16):
        yield Tensor(X).astype(dtype), X.astype(dtype), 0
        yield Tensor(wide(X)).astype(dtype), X.astype(dtype), 0
        yield Tensor(half := X.astype(dtype)) * half, (wide(half) ** 2).astype(dtype), 0
    z = X + 1j * Y
    yield Tensor(z) * z[::-1], z * z[::-1]
    yield nbt.exp(z.astype(complex)), np.exp(z.astype(complex))
    yield Tensor(z).sum(0), single(z.astype(complex).sum(0))


@check("scipy_loops")
def library_loops():
    """These ops call NumPy's and SciPy's own loops by address, so this checks the calls, not the maths."""
    yield nbt.tan(X), single(np.tan(wide(X)))
    yield nbt.pow(abs(wide(X)), wide(Y)), abs(wide(X)) ** wide(Y)
    yield nbt.special.jv(1.5, abs(wide(X[:30]))), scipy.special.jv(1.5, abs(wide(X[:30])))


@check("fold", "reduce", "scan")
def reductions():
    for axis in (None, 0, 1):
        yield Tensor(X).sum(axis), single(wide(X).sum(axis))
    yield Tensor(X).argmax(1), X.argmax(1)
    yield Tensor(X).std(0), single(wide(X).std(0))
    yield Tensor(X).cumsum(0), single(wide(X).cumsum(0))
    yield Tensor(X).ravel().cumsum(0), single(wide(X).cumsum())


@check("banded_convolution", "pointwise", "depthwise", "pooling")
def convolutions():
    image = normal(2, 16, 12, 12)
    for weight, groups in ((normal(24, 16, 3, 3), 1), (normal(24, 16, 1, 1), 1), (normal(16, 1, 3, 3), 16)):
        yield from with_gradients(
            lambda x, w, groups=groups: functional.conv2d(x, w, groups=groups),
            lambda x, w, groups=groups: layers.conv2d(x, w, groups=groups),
            image,
            weight,
        )
    window = (2, 2), (2, 2), (0, 0), (1, 1)
    yield from with_gradients(
        lambda x: functional.max_pool2d(x, *window), lambda x: layers.max_pool(x, *window), image
    )


@check("attention", "attention_gradient")
def attention():
    yield from with_gradients(
        lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True),
        lambda *qkv: layers.attention(*qkv, is_causal=True),
        *(normal(1, 2, 130, 32, seed=seed) for seed in range(3)),
    )


@check("resample")
def interpolation():
    image = normal(2, 4, 40, 40)
    expected = resizing.interpolate(wide(image), (64, 50), "bilinear")
    yield functional.interpolate(image, (64, 50), mode="bilinear"), single(expected)


@check("softmax", "standardize", "cross_entropy", "update")
def rows():
    yield from with_gradients(nbt.softmax, lambda x: scipy.special.softmax(x, -1), X)
    yield from with_gradients(
        lambda x: functional.layer_norm(x, 257), lambda x: layers.standardize(x, -1, 1e-5), X
    )
    labels = integers(257, 300)
    yield functional.cross_entropy(Tensor(X), Tensor(labels)), single(layers.cross_entropy(wide(X), labels))
    weight = Tensor(X, requires_grad=True)
    (weight * Y).sum().backward()
    nbt.optim.SGD([weight], lr=0.5).step()
    yield weight.detach(), single(X - 0.5 * wide(Y))


@check("index", "mask", "ordered_scatter", "search")
def gather_and_scatter():
    picks = integers(300, 300)
    yield Tensor(X)[picks], X[picks], 0
    yield Tensor(X)[Y > 0], X[Y > 0], 0
    np.add.at(expected := wide(X), picks, Y)
    yield nbt.index_add(X, picks, Y), single(expected)
    target, places = np.zeros(400_000, np.float32), integers(400_000, 20_000)
    yield (
        nbt.index_add(target, places, X.ravel()[:20_000]),
        single(np.bincount(places, X.ravel()[:20_000], 400_000)),
    )
    yield nbt.searchsorted(np.sort(Y[0]), X), np.searchsorted(np.sort(Y[0]), X)


@check("sort", "merge_sort", "partition", "radix", "top_k")
def sorting():
    long = normal(200_000)
    yield nbt.sort(X), np.sort(X), 0
    yield nbt.sort(long), np.sort(long), 0
    yield nbt.argsort(long), np.argsort(long, stable=True)
    yield nbt.top_k(long, 5).indices, np.argsort(-long)[:5]


@check("tiled_product", "row_dots", "vector_product")
def float_products():
    """On a processor with narrow registers, the first product goes to BLAS on our threads."""
    half = Y.astype(np.float16)
    for a, b in ((X, Y.T), (X[:4], Y.T), (X[:60], half.T), (normal(600, 500), normal(500))):
        yield Tensor(a) @ b, single(wide(a) @ wide(b))
    yield normal(600) @ Tensor(normal(600, 500)), single(wide(normal(600)) @ normal(600, 500))


@check("library_product")
def shared_blas():
    a, b = normal(60_000, 20), normal(20, 5)  # too narrow for a register tile
    yield Tensor(a) @ b, single(wide(a) @ b)
    if np.show_config("dicts")["Build Dependencies"]["blas"]["name"] == "scipy-openblas":  # as in most wheels
        assert blas_threads.can_limit()


@check("quantize", "coded", "compensation")
def quantization():
    x = normal(128, 256)
    scale = abs(x).max(1, keepdims=True) / np.float32(127)
    yield quant.quantize(x, "int8").dequantize(), np.rint(x / scale) * scale
    samples, weights = normal(200, 64).cumsum(1), normal(32, 64)
    plain, calibrated = (quant.quantize(weights, "q4_0", calibration=given) for given in (None, samples))
    errors = [np.linalg.norm(samples @ (wide(q.dequantize()) - weights).T) for q in (plain, calibrated)]
    yield errors[1] < errors[0] / 2, True
    yield quant.linear(samples, calibrated), single(samples @ wide(calibrated.dequantize()).T)


@check("coded_dots", "coded_tiles", "byte_tiles", "linear")
def quantized_products():
    for scheme, block in (("int8", None), ("q4_0", 32)):
        weights = quant.quantize(normal(128, 256), scheme)
        decoded = wide(weights.dequantize()).T
        for x in (normal(2, 256), normal(64, 256)):
            rounded = wide(quant.fake_quantize(x, "int8", block_size=block))
            yield quant.linear(x, weights), single(x @ decoded)
            yield quant.linear(x, weights, activations="int8"), single(rounded @ decoded)
    weights = quant.quantize(normal(128, 256), "nf4")  # its levels are looked up in a register
    yield quant.linear(normal(2, 256), weights), single(normal(2, 256) @ wide(weights.dequantize()).T)


@check("byte_tiles", "coded_tiles", "coded_dots")
def extreme_bytes():
    """Sums of these codes overflow 16 bits, which some instructions for byte products would saturate."""
    codes = np.int8([-128, -128, 127, 1])[integers(4, 50, 192)]
    x, scale = np.float32([-127, -127, 127])[integers(3, 100, 192)], nbt.ones((50, 1), "float32")
    weights = quant.QuantizedTensor(
        scheme="int8", codes=Tensor(codes), scale=scale, offset=None, axis=(1,), block_size=None, length=None
    )
    for part in (x, x[:8], x[:2]):  # one size for each kernel, at any register width
        yield quant.linear(part, weights, activations="int8"), single(part @ wide(codes).T), 0
    if platform.machine().lower() in ("aarch64", "arm64") and "NUMBA_CPU_NAME" not in os.environ:
        has_dots = np._core._multiarray_umath.__cpu_features__["ASIMDDP"]
        assert "+dotprod" in disk_cache.processor()[1] or not has_dots


@check("streamed_search", "nearest", "heaps")
def search():
    corpus = quant.quantize(normal(5000, 64), "int8")
    for queries in (normal(2, 64), normal(64, 64)):
        scores = queries @ wide(corpus.dequantize()).T
        yield nbt.nearest(queries, corpus, 3).indices, np.argsort(-scores)[:, :3]


@check("stockham")
def fft():
    z = normal(64, 240) + 1j * normal(64, 240, seed=1)
    yield nbt.fft.fft(z), single(np.fft.fft(z.astype(complex)))
    yield nbt.fft.rfft(wide(normal(64, 256))), np.fft.rfft(wide(normal(64, 256)))


@check("groups", "segments", "hashing")
def groups():
    ids, x = integers(50, X.size), X.ravel()
    yield ragged.segment_sum(x, ids=ids, num_segments=50), single(np.bincount(ids, x))
    yield ragged.segment_max(x, np.full(300, 257)), X.max(1), 0
    values, inverse = nbt.unique_inverse(ids << 40)
    yield values, np.unique(ids << 40)
    yield np.asarray(values)[inverse], ids << 40


@check("sparse")
def sparse_products():
    matrix, dense = scipy.sparse.csr_array(X * (Y > 1)), normal(257, 16)
    ours = nbt.sparse.asarray(matrix)
    yield from with_gradients(lambda x: ours @ x, lambda x: matrix @ x, dense)
    yield ours @ X[0], single(matrix @ wide(X[0]))


@check("fortran", "solvers")
def linear_algebra():
    """Check our calls by address of SciPy's LAPACK, whose integers have 32 bits, and of NumPy's loops."""
    a, b = wide(normal(150, 150)) + 30 * np.eye(150), wide(normal(150, 3))
    yield nbt.linalg.solve_triangular(a, b), scipy.linalg.solve_triangular(a, b)
    for matrix in (a, a + 1j * a.T):
        yield nbt.linalg.lu_solve(nbt.linalg.lu_factor(matrix), b), np.linalg.solve(matrix, b)
    yield nbt.linalg.cholesky(a @ a.T), np.linalg.cholesky(a @ a.T)
    bands = wide(normal(3, 150)) + np.array([[0], [9], [0]])
    yield nbt.linalg.solve_banded((1, 1), bands, b), scipy.linalg.solve_banded((1, 1), bands, b)
    small = a[:20, :20]
    solved, spectrum = nbt.fuse(lambda m, v: (nbt.linalg.solve(m, v), nbt.linalg.eigvalsh(m)), strict=True)(
        Tensor(small), Tensor(b[:20])
    )
    yield solved, np.linalg.solve(small, b[:20])
    yield spectrum, np.linalg.eigvalsh(small)
