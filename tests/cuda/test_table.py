"""Every row of the sample table, on the GPU."""

import inspect
import re

import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import ROOT
from tests.cuda.checks import as_tuple, assert_agrees, dense, spaced, transposed
from tests.fusion.replays import assert_row_replays
from tests.samples import TABLE, linalg
from tests.samples.row import Make

pytestmark = pytest.mark.gpu

MISSING = {
    "betainc", "eig", "eigvals", "gammainc", "gammaincc", "iv", "ive", "j0", "j1", "jv", "kv", "kve",
    "nextafter", "sparse.solve", "y0", "y1", "yv",
}  # fmt: skip
MISSING_FOR_COMPLEX = {"cumulative_prod", "isin", "prod"}  # of the rows that have complex samples
SIGNS_ARE_FREE = {"eigh", "qr", "svd"}  # cuSOLVER need not choose those of LAPACK; see test_libraries.py
ROWS = [row for row in TABLE if row.name not in MISSING]


def rows(condition):
    return pytest.mark.parametrize("row", [row for row in ROWS if condition(row)], ids=lambda row: row.name)


@rows(lambda row: "float64" in row.dtypes and row.name not in SIGNS_ARE_FREE)
def test_a_fused_call_replays(row):
    assert_row_replays(row, "float64", "cuda")


def run(row, call, layout=None):
    """Call the row's function on the GPU in this `layout`, or on the CPU if that is None."""
    arguments = [(layout or nbt.Tensor)(a) if isinstance(a, np.ndarray) else a for a in call.arguments]
    if layout and "device" in inspect.signature(row.function).parameters:
        return row.function(*arguments, **call.options | {"device": "cuda"})
    return row.function(*arguments, **call.options)


def comparable(row, result):
    """The result without what is arbitrary in it: signs, and the vectors that only make a factor square."""
    if row.name not in SIGNS_ARE_FREE:
        return result
    if row.name == "svd":
        rank = result[1].shape[-1]
        result = result[0][..., :rank], result[1], result[2][..., :rank, :]
    if row.name == "qr":
        result = result[0][..., : min(result[1].shape[-2:])], result[1]
    return [abs(part) for part in result]


def ulps_for(row):
    """NumPy factorizes float32 matrices in float64, and cuSOLVER does not."""
    return 1024 if any(row is other for other in linalg.ROWS) else 32


def _weighted_sum(vector):
    phases = np.exp(1j * np.arange(vector.size))
    return (vector * (phases if vector.dtype.kind == "c" else phases.real)).sum().real


def uses_gpu(row, call):
    return (
        any(isinstance(a, np.ndarray) for a in call.arguments)
        or "device" in inspect.signature(row.function).parameters
    )


@pytest.mark.parametrize(
    ("row", "dtype"),
    [pytest.param(row, dtype, id=f"{row.name}-{dtype}") for row in ROWS for dtype in row.dtypes],
)
def test_values_match_the_reference_in_every_layout(row, dtype):
    calls = [call for call in row.calls(Make(dtype, row.domain)) if uses_gpu(row, call)]
    if dtype.startswith("complex") and row.name in MISSING_FOR_COMPLEX:
        with pytest.raises(NotImplementedError, match="of complex numbers has no CUDA kernel"):
            [run(row, call, dense) for call in calls]
        return
    for call in calls:
        with np.errstate(all="ignore"):
            expected = row.reference(*call.arguments, **call.options)
        for layout in (dense, transposed, spaced):
            assert_agrees(comparable(row, run(row, call, layout)), comparable(row, expected), ulps_for(row))


@rows(lambda row: row.halves and "float32" in row.dtypes)
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_halves_match_the_cpu(row, half):
    for call in row.calls(Make(getattr(nbt, half), row.domain)):
        if uses_gpu(row, call):
            ours, expected = comparable(row, run(row, call, spaced)), comparable(row, run(row, call))
            for got, wanted in zip(as_tuple(ours), as_tuple(expected), strict=True):
                assert_agrees(got, wanted, ulps=1 if np.asarray(wanted).itemsize == 2 else ulps_for(row))


@pytest.mark.parametrize(
    ("row", "dtype"),
    [
        pytest.param(row, dtype, id=f"{row.name}-{dtype}")
        for row in ROWS
        for dtype in row.differentiated
        if dtype == "float64" or row.name not in MISSING_FOR_COMPLEX
    ],
)
def test_derivatives_match_the_cpu(row, dtype):
    """The CPU's are checked by finite differences. Only untracked gradients take the fused rules."""

    def derivatives(call, device):
        arguments = [nbt.Tensor(a, device=device) if isinstance(a, np.ndarray) else a for a in call.arguments]
        inputs = [a.requires_grad_() for a in arguments if isinstance(a, nbt.Tensor) and a.dtype.kind in "fc"]
        results = as_tuple(comparable(row, row.function(*arguments, **call.options)))
        values = nbt.concat([result for result in results if result.dtype.kind in "fc"], None)
        loss = _weighted_sum(values)
        found = loss.gradient(*inputs)
        if row.order > 1:
            grads = nbt.concat(loss.gradient(*inputs, create_graph=True) + inputs, None)
            found += _weighted_sum(grads).gradient(*inputs)
        return found

    for call in row.calls(Make(dtype, row.domain)):
        assert_agrees(derivatives(call, "cuda"), derivatives(call, "cpu"), ulps=1e6)


@rows(lambda row: row.bad)
def test_bad_input_raises_and_names_the_op(row):
    for error, call in row.bad:
        with pytest.raises(error, match=row.name):
            run(row, call, lambda a: dense(a) if a.dtype.kind in "biufc" else a)


@pytest.mark.parametrize("row", [row for row in TABLE if row.name in MISSING], ids=lambda row: row.name)
def test_an_op_with_no_kernel_says_so(row):
    with pytest.raises(NotImplementedError, match=f"{row.name} has no CUDA kernel"):
        run(row, row.calls(Make("float64", row.domain))[0], dense)


def test_the_manual_lists_what_is_missing():
    section = (ROOT / "docs/cuda.md").read_text().partition("## What has no kernel")[2].partition("\n## ")[0]
    assert set(re.findall(r"`(?:linalg\.|special\.)?([\w.]+)`", section)) >= MISSING | MISSING_FOR_COMPLEX
