"""The values of the incomplete gamma and beta functions. They call SciPy, so the reference is mpmath."""

import itertools

import mpmath as mp
import numpy as np
import pytest

from nbtensor import special


@pytest.mark.parametrize(
    ("function", "reference", "count"),
    [
        (special.gammainc, lambda a, x: mp.gammainc(a, 0, x, regularized=True), 2),
        (special.gammaincc, lambda a, x: mp.gammainc(a, x, mp.inf, regularized=True), 2),
        (special.betainc, lambda a, b, x: mp.betainc(a, b, 0, x, regularized=True), 3),
    ],
    ids=["gammainc", "gammaincc", "betainc"],
)
def test_values_match_mpmath(function, reference, count):
    points = list(itertools.product(*[(0.25, 2.0, 30.0)] * (count - 1), (0.001, 0.4, 0.99)))
    with mp.workdps(30):
        expected = [float(reference(*point)) for point in points]
    np.testing.assert_allclose(function(*np.transpose(points)).numpy(), expected, rtol=1e-12)
