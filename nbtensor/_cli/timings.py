"""A few kernels timed beside NumPy on this machine. `benchmarks/` has the full comparison."""

from __future__ import annotations

import timeit
from collections.abc import Callable

import numpy as np

import nbtensor as nbt
from nbtensor._base.devices import is_cuda
from nbtensor._base.dtypes import Array
from nbtensor._runtime.cuda.discovery import is_simulated

SIDE = 2000


def run(device: str = "cpu") -> None:
    if is_cuda(device) and is_simulated():
        print("\nNothing is timed, since the GPU is simulated.")
        return
    a = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
    t = nbt.asarray(a, device=device)
    a_mask, t_mask = a > 0, t > 0
    rows: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "x + x.T": (lambda: a + a.T, lambda: t + t.T),
        "exp": (lambda: np.exp(a), lambda: nbt.exp(t)),
        "softmax": (lambda: _softmax(a), lambda: nbt.softmax(t)),
        "x[mask]": (lambda: a[a_mask], lambda: t[t_mask]),
        "top 5": (lambda: np.argpartition(a, -5)[:, -5:], lambda: nbt.top_k(t, 5)),
        "stable argsort": (lambda: np.argsort(a, stable=True), lambda: nbt.argsort(t)),
        "quantize to int8": (lambda: _quantize(a), lambda: nbt.quant.quantize(t, "int8")),
    }
    where = nbt.cuda.device_name(device) if is_cuda(device) else f"threads: {nbt.get_num_threads()}"
    print(f"\nMilliseconds on {SIDE} x {SIDE} float32, best of 5; {where}")
    print(f"  {'':18}{'NumPy':>7}{'nbtensor':>10}")
    for name, calls in rows.items():
        theirs, ours = map(_milliseconds, calls)
        print(f"  {name:18}{theirs:7.2f}{ours:10.2f}{theirs / ours:7.1f}x", flush=True)


def _milliseconds(call: Callable[[], object]) -> float:
    def finished() -> None:
        call()
        nbt.cuda.synchronize()

    return 1e3 * min(timeit.repeat(finished, number=1, repeat=5))


def _softmax(a: Array) -> Array:
    powers = np.exp(a - a.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _quantize(a: Array) -> Array:
    return np.rint(a / (np.abs(a).max(axis=1, keepdims=True) / 127)).astype(np.int8)
