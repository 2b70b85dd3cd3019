"""Functions whose work is in `prange` loops, one for each way in which iterations can share memory."""

import math

import numpy as np

from nbtensor import prange


def rows(m, x):
    out = np.empty(len(m))
    for i in prange(len(m)):
        total = 0.0
        for j in range(m.shape[1]):
            total = math.tanh(total + m[i, j] * x[j])
        out[i] = total
    return out


def reductions(m, x):
    total, product, least, count = x[0], 1.0, math.inf, 0
    for i in prange(len(m)):
        for j in range(m.shape[1]):
            if m[i, j] > 0:
                total -= m[i, j] * x[j]
                count += 1
        product *= 1 + m[i, 0] / 10
        least = min(least, m[i, 1] * x[1])
    return total, product, least, count


def stencil(m, x):
    old, new = m.copy(), np.zeros_like(m)
    for _ in range(5):
        for i in prange(1, len(m) - 1):
            for j in range(m.shape[1]):
                new[i, j] = old[i - 1, j] * x[j] + math.sin(old[i + 1, j] - old[i, j - 1])
        old, new = new, old
    return old


def periodic(m, x):
    out = np.empty(len(m))
    for i in prange(len(m)):
        out[i] = m[i - 1, 0] * m[i, 0] * x[0]
    return out


def far_stencil(m, x):
    out = np.zeros(m.size)
    for i in prange(3, len(m) - 3):
        for j in range(m.shape[1]):
            if m[0, j] > -9:
                out[i * m.shape[1] + j] = m[i - 3, j] * m[i + 3, j] * x[j]
    return out


def histogram(m, x):
    bins, totals, counts = np.zeros(4), np.zeros(len(x)), np.zeros(3, np.int32)
    for i in prange(len(m)):
        bins[int(abs(m[i, 0]) * 7) % 4] += m[i, 1] * m[(i * 7) % len(m), 2]
        totals += m[i] * x
        counts[i % 3] += 2 if m[i].sum() > 0 else 1
    return bins, totals, counts


def local_arrays(m, x):
    for i in prange(len(m)):
        state, steps = m[i].copy(), 0
        while steps < 2 + i % 3:
            state, steps = np.sin(state * x) + state @ x / 9, steps + 1
        m[i] = state


def whole_arrays(m, x):
    scaled = m * x - m.mean(0)
    return (scaled @ x).sum() * x[1], scaled.max(1), m[m[:, 0] > 0].sum()


def in_place(m, x):
    for _ in range(5):
        for i in prange(len(m)):
            for j in range(m.shape[1]):
                for k in range(j):
                    m[i, j] += 0.1 * math.sin(m[i, k] * x[k])


PROGRAMS = [rows, reductions, stencil, periodic, far_stencil, histogram, local_arrays, whole_arrays, in_place]


def arguments(count):
    random = np.random.default_rng(count)
    return random.normal(size=(count, 5)), random.normal(0, 0.5, 5)
