"""Each kernel family against NumPy, over sizes, dtypes, axes and layouts: `python -m benchmarks.sweep`.

It prints NumPy's time divided by ours. A figure far below its neighbours shows a missing fast path.
"""

import argparse
import math
import timeit

import numpy as np
import scipy.special

import nbtensor as nbt


def _assign(xp, x, key):
    x[key] = 1


def _top(xp, x, axis):
    k = min(5, x.shape[axis])
    return nbt.top_k(x, k, axis) if xp is nbt else np.argpartition(x, -k, axis)


# Each takes the namespace, a matrix, a mask of its shape, and a shuffle of its rows.
ANY_DTYPE = {
    "add": lambda xp, x, *_: x + x,
    "scale": lambda xp, x, *_: x * 3,
    "add row": lambda xp, x, *_: x + x[0],
    "add column": lambda xp, x, *_: x + x[:, :1],
    "compare": lambda xp, x, *_: x > 0,
    "where": lambda xp, x, mask, _: xp.where(mask, x, 0),
    "clip": lambda xp, x, *_: xp.clip(x, 0, 1),
    "cast": lambda xp, x, *_: x.astype(np.float64),
    "concat": lambda xp, x, *_: xp.concat([x, x], axis=1),
    "pad": lambda xp, x, *_: xp.pad(x, 1),
    "sum": lambda xp, x, *_: x.sum(),
    "gather rows": lambda xp, x, _, rows: x[rows],
    "set rows": lambda xp, x, _, rows: _assign(xp, x, rows),
    "mask": lambda xp, x, mask, _: x[mask],
    "set mask": lambda xp, x, mask, _: _assign(xp, x, mask),
    "nonzero": lambda xp, x, mask, _: xp.nonzero(mask),
    "unique": lambda xp, x, *_: xp.unique_counts(x),
    "vecdot": lambda xp, x, *_: xp.vecdot(x, x),
}
FLOATS = {"exp": lambda xp, x, *_: xp.exp(x), "tanh": lambda xp, x, *_: xp.tanh(x)}
for k in (0, 1):
    ANY_DTYPE |= {
        f"sum {k}": lambda xp, x, *_, k=k: x.sum(k),
        f"max {k}": lambda xp, x, *_, k=k: x.max(k),
        f"argmax {k}": lambda xp, x, *_, k=k: x.argmax(k),
        f"cumsum {k}": lambda xp, x, *_, k=k: x.cumsum(k),
        f"sort {k}": lambda xp, x, *_, k=k: xp.sort(x, axis=k),
        f"argsort {k}": lambda xp, x, *_, k=k: xp.argsort(x, axis=k, stable=True),
        f"top-k {k}": lambda xp, x, *_, k=k: _top(xp, x, k),
    }
    FLOATS |= {
        f"var {k}": lambda xp, x, *_, k=k: x.var(k),
        f"norm {k}": lambda xp, x, *_, k=k: xp.linalg.vector_norm(x, axis=k),
        f"softmax {k}": lambda xp, x, *_, k=k: (nbt if xp is nbt else scipy.special).softmax(x, k),
        f"median {k}": lambda xp, x, *_, k=k: xp.median(x, axis=k),
    }

LAYOUTS = {
    "square": lambda make, n: make(math.isqrt(n), math.isqrt(n)),
    "tall": lambda make, n: make(n // 3, 3),
    "wide": lambda make, n: make(3, n // 3),
    "transposed": lambda make, n: make(math.isqrt(n), math.isqrt(n)).T,
    "strided": lambda make, n: make(math.isqrt(n), 2 * math.isqrt(n))[:, ::2],
}


def seconds(call):
    call()
    once = timeit.timeit(call, number=1)
    number = max(1, int(1e-3 / once))
    return min(timeit.repeat(call, number=number, repeat=5 if once < 0.01 else 1)) / number


def speedup(function, inputs):
    tensors, saved = [*map(nbt.asarray, inputs)], inputs[0].copy()
    ours = seconds(lambda: function(nbt, *tensors))
    inputs[0][...] = saved
    theirs = seconds(lambda: function(np, *inputs))
    inputs[0][...] = saved
    return theirs / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="the first words of their names; all by default")
    parser.add_argument("--powers", nargs="+", type=int, default=range(1, 8), help="sizes, as powers of ten")
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS, choices=LAYOUTS)
    options, random = parser.parse_args(), np.random.default_rng(0)
    np.seterr(all="ignore")
    for dtype in map(np.dtype, options.dtypes):
        ops = ANY_DTYPE | (FLOATS if dtype.kind == "f" else {})
        ops = {name: op for name, op in ops.items() if not options.ops or name.split()[0] in options.ops}

        def make(*shape, dtype=dtype):
            scale = 1 if dtype.kind == "f" else 40
            return (scale * random.standard_normal(shape, np.float32)).astype(dtype)

        for layout in options.layouts:
            matrices = [LAYOUTS[layout](make, 10**power) for power in options.powers]
            cases = [(x, x > 0, random.permutation(len(x))) for x in matrices]
            print(f"{f'{dtype}, {layout}':20}", *(f"{f'1e{power}':>5}" for power in options.powers))
            for name, op in ops.items():
                print(f"  {name:18}", *(f"{speedup(op, inputs):5.2f}" for inputs in cases), flush=True)


if __name__ == "__main__":
    main()
