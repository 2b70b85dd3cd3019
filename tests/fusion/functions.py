"""Scalar functions, each with arguments at which it is smooth."""

import math

import numpy as np

import nbtensor as nbt

COEFFICIENTS = [0.5, -1, 2]


def kepler(mean, eccentricity):
    anomaly = mean
    for _ in range(8):
        anomaly -= (anomaly - eccentricity * math.sin(anomaly) - mean) / (
            1 - eccentricity * math.cos(anomaly)
        )
    return anomaly


def branches(x, y):
    if x < 0.5 < y or not y > 0.2:
        return x * y
    elif x > 1.5:
        z = math.sqrt(x - 1.5)
    else:
        z = 3
    return max(z, y) if x > y else -z + min(x, 1) ** 3


def series(x, terms):
    total, term = 0, 1
    for k in range(1, terms + 1):
        term *= x / k
        if k % 3 == 0:
            continue
        if abs(term) < 1e-3:
            break
        total += term
    return total


def halved(x):
    """This would never end for a negative number."""
    count = 0
    while True:
        if 0 <= x < 0.1:
            return x * x, count
        x, count = x * 0.5 - (x < 0), count + 1


def guarded_loop(x, y):
    if x > y:
        rest, count = halved(x - y)
        return rest + count * y
    return math.log(y, 2)


@nbt.elementwise
def square_root(a, tolerance=1e-13):
    x = 1.0
    while abs(x * x - a) > tolerance:
        x = (x + a / x) / 2
    return x


def nested(x, steps):
    total = x
    for k in range(steps, 0, -2):
        for _ in range(k):
            total = square_root(total + x)
        if total > 1.9:
            return total / k
    return total


def polynomial(x, y):
    total = 0.0
    for k in range(len(COEFFICIENTS)):
        total = total * x + COEFFICIENTS[k]
    for weight, value in zip((2, 3), (x, y)):  # noqa: B905
        total += weight * np.tanh(value) ** -2
    return total + math.floor(y) + divmod(x, 0.75)[1] + x**y + math.atan2(x, y)


def steps_to_one(n):
    steps = 0
    while n != 1:
        n, steps = 3 * n + 1 if n & 1 else n // 2, steps + 1
    return steps, steps > 8


RANDOM = np.random.default_rng(0)
COLUMN, ROW, COUNTS = (
    RANDOM.uniform(0.3, 2, (5, 1)),
    RANDOM.uniform(0.1, 0.9, 270),
    RANDOM.integers(0, 9, 270),
)
CASES = [
    (kepler, (COLUMN, ROW)),
    (branches, (COLUMN, ROW)),
    (series, (COLUMN, COUNTS)),
    (guarded_loop, (COLUMN, ROW * 2)),
    (nested, (COLUMN, COUNTS)),
    (polynomial, (COLUMN, ROW)),
    (lambda x, y: x * x if y > 0.5 else 1.0, (COLUMN, ROW)),
]


def in_python(function, *arrays):
    """Apply `function` in Python, one element at a time."""
    global square_root
    compiled, square_root = square_root, square_root.__wrapped__
    try:
        return np.vectorize(function, [float])(*arrays)
    finally:
        square_root = compiled
