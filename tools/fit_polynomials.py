"""Write `nbtensor/_kernels/scalar/coefficients.py`: `python tools/fit_polynomials.py`. Needs mpmath.

Each polynomial interpolates its function at Chebyshev nodes, which is within a fraction of a bit of
the best fit. The degrees are the lowest that keep the fit's error well under one ulp.
"""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import mpmath as mp

mp.mp.dps = 60
TARGET = Path(__file__).parent.parent / "nbtensor/_kernels/scalar/coefficients.py"
HEADER = '''"""(float32, float64) polynomials, constant term first. Made by tools/fit_polynomials.py."""
'''
LN2, ROOT2, root = mp.log(2), mp.sqrt(2), mp.sqrt


def scaled_erfc(t: mp.mpf) -> mp.mpf:
    x = 2 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x)


# name, what it approximates, the function, its interval, and the degrees for float32 and float64
FITS = [
    ("EXP", "(exp(r) - 1 - r) / r**2", lambda r: mp.hyp1f1(1, 3, r) / 2, (-LN2 / 2, LN2 / 2), (4, 10)),
    (
        "LOG",
        "(2 * atanh(s) - 2 * s) / s**3, in s**2",
        lambda z: 2 * (mp.atanh(root(z)) / root(z) - 1) / z,
        (0, ((ROOT2 - 1) / (ROOT2 + 1)) ** 2),
        (2, 6),
    ),
    (
        "TANH",
        "(tanh(x) - x) / x**3, in x**2",
        lambda z: (mp.tanh(root(z)) / root(z) - 1) / z,
        (0, 0.625**2),
        (4, 10),
    ),
    (
        "SIN",
        "(sin(r) - r) / r**3, in r**2",
        lambda z: (mp.sinc(root(z)) - 1) / z,
        (0, (mp.pi / 4) ** 2),
        (2, 5),
    ),
    (
        "COS",
        "(cos(r) - 1) / r**2, in r**2",
        lambda z: (mp.cos(root(z)) - 1) / z,
        (0, (mp.pi / 4) ** 2),
        (3, 6),
    ),
    ("ERF", "erf(x) / x - 1, in x**2", lambda z: mp.erf(root(z)) / root(z) - 1, (0, 1), (6, 12)),
    ("ERFC", "erfc(x) * exp(x**2), in (x - 2) / (x + 2)", scaled_erfc, (-mp.mpf(1) / 3, 0.5), (6, 15)),
]


def main() -> None:
    blocks = [HEADER]
    for name, meaning, function, interval, degrees in FITS:
        fits = [mp.chebyfit(function, interval, degree + 1, error=True) for degree in degrees]
        pair = tuple(tuple(float(c) for c in reversed(coefficients)) for coefficients, _ in fits)
        blocks.append(f"# {meaning}\n{name} = {pair}\n")
        print(name, "errors:", *(mp.nstr(error, 2) for _, error in fits))
    TARGET.write_text("\n".join(blocks))
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", TARGET], check=True)


if __name__ == "__main__":
    main()
