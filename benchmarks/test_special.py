"""Special functions of a million float64, under SciPy and nbtensor, and with nbtensor's gradients."""

import numpy as np
import pytest
import scipy.special

import nbtensor as nbt

pytestmark = pytest.mark.benchmark(max_time=0.1, min_rounds=3)

SIZE = 1_000_000
REAL, POSITIVE, UNIT, ORDER = (-8, 8), (0.1, 20), (0, 1), 2.25

# For each argument, a constant or the range of its values.
ARGUMENTS = {
    **dict.fromkeys(
        ("ndtr", "log_ndtr", "erfcx", "log_expit", "j0", "j1", "i0", "i1", "i0e", "i1e"), (REAL,)
    ),
    **dict.fromkeys(("ndtri", "erfinv", "erfcinv", "logit", "entr"), (UNIT,)),
    **dict.fromkeys(("gamma", "digamma", "y0", "y1", "k0", "k1", "k0e", "k1e"), (POSITIVE,)),
    **dict.fromkeys(("xlogy", "xlog1py", "beta", "betaln", "gammainc", "gammaincc"), (POSITIVE, POSITIVE)),
    **dict.fromkeys(("jv", "yv", "iv", "ive", "kv", "kve"), (ORDER, POSITIVE)),
    "polygamma": (1, POSITIVE),
    "betainc": (POSITIVE, POSITIVE, UNIT),
}


def arguments(name, convert=np.asarray):
    random = np.random.default_rng(0)
    return [convert(random.uniform(*x, SIZE)) if isinstance(x, tuple) else x for x in ARGUMENTS[name]]


@pytest.mark.parametrize("library", [scipy, nbt], ids=["scipy", "nbtensor"])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_value(benchmark, name, library):
    function, given = getattr(library.special, name), arguments(name)
    benchmark.group = f"special {name}"
    np.testing.assert_allclose(function(*given), getattr(scipy.special, name)(*given), 1e-12, 1e-13)
    benchmark(function, *given)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_gradient(benchmark, name):
    given = arguments(name, lambda x: nbt.Tensor(x, requires_grad=True))
    leaves = [x for x in given if isinstance(x, nbt.Tensor)]

    def gradient():
        return getattr(nbt.special, name)(*given).sum().gradient(*leaves)

    benchmark.group = f"special {name}"
    assert all(nbt.isfinite(x).all() for x in gradient())
    benchmark(gradient)
