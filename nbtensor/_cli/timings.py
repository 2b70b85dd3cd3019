"""A few kernels timed beside NumPy on this machine. `benchmarks/` has the full comparison."""

from __future__ import annotations

import timeit
from collections.abc import Callable

import numpy as np

import nbtensor as nbt
from nbtensor._base.dtypes import Array

SIDE = 2000


def run() -> None:
    a = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
    t, a_mask = nbt.asarray(a), a > 0
    rows: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "x + x.T": (lambda: a + a.T, lambda: t + t.T),
        "exp": (lambda: np.exp(a), lambda: nbt.exp(t)),
        "softmax": (lambda: _softmax(a), lambda: nbt.softmax(t)),
        "x[mask]": (lambda: a[a_mask], lambda: t[a_mask]),
        "top 5": (lambda: np.argpartition(a, -5)[:, -5:], lambda: nbt.top_k(t, 5)),
        "stable argsort": (lambda: np.argsort(a, stable=True), lambda: nbt.argsort(t)),
        "quantize to int8": (lambda: _quantize(a), lambda: nbt.quant.quantize(t, "int8")),
    }
    print(f"\nMilliseconds on {SIDE} x {SIDE} float32, best of 5; threads: {nbt.get_num_threads()}")
    print(f"  {'':18}{'NumPy':>7}{'nbtensor':>10}")
    for name, calls in rows.items():
        theirs, ours = (1e3 * min(timeit.repeat(call, number=1, repeat=5)) for call in calls)
        print(f"  {name:18}{theirs:7.1f}{ours:10.1f}{theirs / ours:7.1f}x", flush=True)


def _softmax(a: Array) -> Array:
    powers = np.exp(a - a.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _quantize(a: Array) -> Array:
    return np.rint(a / (np.abs(a).max(axis=1, keepdims=True) / 127)).astype(np.int8)
