"""Write `nbtensor/_kernels/scalar/coefficients.py`: `python tools/fit_polynomials.py`. Needs mpmath.

Each polynomial interpolates its function at Chebyshev nodes, which is within a fraction of a bit of
the best fit. The degrees are the lowest that keep the fit's error well under one ulp.
"""

import functools
import textwrap
from collections.abc import Callable
from pathlib import Path

import mpmath as mp
from mpmath import sqrt

mp.mp.dps = 60
TARGET = Path(__file__).parent.parent / "nbtensor/_kernels/scalar/coefficients.py"
HEADER = '''"""(float32, float64) polynomials, constant term first. Made by tools/fit_polynomials.py."""

# fmt: off
'''
LN2 = mp.log(2)
SQRT2 = sqrt(2)
PSI_ROOT = mp.findroot(mp.digamma, 1.46)
Curve = Callable[[mp.mpf], mp.mpf]


def scaled_erfc(t: mp.mpf) -> mp.mpf:
    x = 2 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x)


def scaled_tail(t: mp.mpf) -> mp.mpf:
    x = 3 * (1 + t) / (1 - t)
    return mp.ncdf(-x) * mp.exp(x * x / 2)


def mapped_tail(start: float, shift: float, function: Curve) -> Curve:
    """Return `function` on [start, inf) as a function on [-1, 1), in `floats.tail_variable`."""
    return lambda t: function(2 * (start + shift) / (1 - t) - shift)


def erfcx_remainder(order: int) -> Curve:
    def abs_derivative(x: mp.mpf) -> mp.mpf:
        return mp.factorial(order) / sqrt(mp.pi) * mp.hyperu(mp.mpf(order + 1) / 2, 0.5, x * x)

    return mapped_tail(
        0,
        4,
        lambda x: (abs_derivative(x) * (x + 1) ** (order + 1) - abs_derivative(mp.mpf(1e-70))) * (x + 4) / x,
    )


def erfinv_near(u: mp.mpf) -> mp.mpf:
    x = sqrt(-mp.expm1(-u - 3))
    return mp.erfinv(x) / x


def erfinv_far(v: mp.mpf) -> mp.mpf:
    w = (1 / (v + mp.mpf(0.15625)) - 1) ** 2
    log_tail = -w - mp.log(1 + sqrt(-mp.expm1(-w)))
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) - log_tail, sqrt(w)) / sqrt(w)


def stirling_remainder(x: mp.mpf) -> mp.mpf:
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def k_remainder(order: int, z: mp.mpf) -> mp.mpf:
    x = sqrt(z)
    return (mp.besselk(order, x) + (-1) ** order * mp.log(x / 2) * mp.besseli(order, x)) * x**order


def bessel_fits(n: int) -> list[tuple[str, str, Curve, tuple[float, float], tuple[int, int]]]:
    return [
        (
            f"I{n}_NEAR",
            f"(i{n}(x){' / (x / 2)' * n} - 1) / x**2, in x**2",
            lambda z: (mp.hyp0f1(n + 1, z / 4) - 1) / z,
            (0, 64),
            (8, 14),
        ),
        (
            f"I{n}_FAR",
            f"i{n}e(x) * sqrt(x), in tail_variable(x, 8, 0)",
            mapped_tail(8, 0, lambda x: mp.besseli(n, x) * mp.exp(-x) * sqrt(x)),
            (-1, 1),
            (5, 22),
        ),
        (
            f"K{n}_NEAR",
            ("k0(x) + log(x / 2) * i0(x)", "(k1(x) - log(x / 2) * i1(x)) * x")[n] + ", in x**2",
            functools.partial(k_remainder, n),
            (0, 1),
            (4, 7),
        ),
        (
            f"K{n}_FAR",
            f"k{n}e(x) * sqrt(x), in tail_variable(x, 1, 1)",
            mapped_tail(1, 1, lambda x: mp.besselk(n, x) * mp.exp(x) * sqrt(x)),
            (-1, 1),
            (9, 21),
        ),
    ]


# Each fit has a name, a description, the function, its interval, and the degrees for float32 and float64.
FITS = [
    ("EXP", "(exp(r) - 1 - r) / r**2", lambda r: mp.hyp1f1(1, 3, r) / 2, (-LN2 / 2, LN2 / 2), (4, 10)),
    (
        "LOG",
        "(2 * atanh(s) - 2 * s) / s**3, in s**2",
        lambda z: 2 * (mp.atanh(sqrt(z)) / sqrt(z) - 1) / z,
        (0, ((SQRT2 - 1) / (SQRT2 + 1)) ** 2),
        (2, 6),
    ),
    (
        "TANH",
        "(tanh(x) - x) / x**3, in x**2",
        lambda z: (mp.tanh(sqrt(z)) / sqrt(z) - 1) / z,
        (0, 0.625**2),
        (4, 10),
    ),
    (
        "SIN",
        "(sin(r) - r) / r**3, in r**2",
        lambda z: (mp.sinc(sqrt(z)) - 1) / z,
        (0, (mp.pi / 4) ** 2),
        (2, 5),
    ),
    (
        "COS",
        "(cos(r) - 1) / r**2, in r**2",
        lambda z: (mp.cos(sqrt(z)) - 1) / z,
        (0, (mp.pi / 4) ** 2),
        (3, 6),
    ),
    ("ERF", "erf(x) / x - 1, in x**2", lambda z: mp.erf(sqrt(z)) / sqrt(z) - 1, (0, 1), (6, 12)),
    ("ERFC", "erfc(x) * exp(x**2), in (x - 2) / (x + 2)", scaled_erfc, (-mp.mpf(1) / 3, 0.5), (6, 15)),
    ("NORMAL_TAIL", "ncdf(-x) * exp(x**2 / 2), in (x - 3) / (x + 3)", scaled_tail, (-1, 0.5), (8, 19)),
    *(
        (
            f"ERFCX{n}",
            f"(f(x) * (x + 1)**{n + 1} - f(0)) * (x + 4) / x for f = {name}, in tail_variable(x, 0, 4)",
            erfcx_remainder(n),
            (-1, 1),
            (11 + n, 23 + 2 * n),
        )
        for n, name in enumerate(("erfcx", "-erfcx'", "erfcx''"))
    ),
    ("ERFINV_NEAR", "erfinv(x) / x, in w - 3 for w = -log(1 - x**2)", erfinv_near, (-3, 3), (10, 23)),
    (
        "ERFINV_FAR",
        "erfinv(x) / sqrt(w), in 1 / (sqrt(w) + 1) - 0.15625",
        erfinv_far,
        (-0.121, 0.134),
        (10, 36),
    ),
    ("GAMMA", "(1 / gamma(1 + r) - 1) / r", lambda r: (mp.rgamma(1 + r) - 1) / r, (-0.5, 0.5), (7, 15)),
    (
        "STIRLING",
        "x * (lgamma(x) - Stirling's formula), in tail_variable(x, 1, 0.5)",
        mapped_tail(1, 0.5, stirling_remainder),
        (-1, 1),
        (5, 17),
    ),
    (
        "DIGAMMA_NEAR",
        "digamma(x) / (x - its root), in x - 1.5",
        lambda r: mp.digamma(r + 1.5) / (r + 1.5 - PSI_ROOT),
        (-0.5, 0.5),
        (9, 21),
    ),
    (
        "DIGAMMA_FAR",
        "x * (log(x) - digamma(x)), in tail_variable(x, 2, 1)",
        mapped_tail(2, 1, lambda x: x * (mp.log(x) - mp.digamma(x))),
        (-1, 1),
        (6, 14),
    ),
    *bessel_fits(0),
    *bessel_fits(1),
]


def nudged(function: Curve, x: mp.mpf) -> mp.mpf:
    """Evaluate just beside `x`, since mpmath also tries points where some functions have only a limit."""
    return function(x * (1 - mp.mpf(10) ** -25) + mp.mpf(10) ** -30)


def tuple_source(coefficients: list[mp.mpf]) -> str:
    terms = ", ".join(repr(float(c)) for c in reversed(coefficients))
    return textwrap.fill(f"({terms}),", 110, initial_indent=" " * 4, subsequent_indent=" " * 5)


def main() -> None:
    blocks = [HEADER]
    for name, meaning, function, interval, degrees in FITS:
        defined = functools.cache(functools.partial(nudged, function))
        fits = [mp.chebyfit(defined, interval, degree + 1) for degree in degrees]
        blocks.append("\n".join([f"# {meaning}", f"{name} = (", *map(tuple_source, fits), ")\n"]))
        exact = {x: function(x) for x in mp.linspace(*interval, 102)[1:-1]}
        errors = [
            max(abs(sum(c * x**k for k, c in enumerate(fit[::-1])) - y) for x, y in exact.items())
            for fit in fits
        ]
        print(name, "errors:", *(mp.nstr(error, 2) for error in errors))
    TARGET.write_text("\n".join(blocks))


if __name__ == "__main__":
    main()
