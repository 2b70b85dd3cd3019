"""The page on NumPy's functions is current, and what it calls differentiable is so."""

import operator
import re

import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import assert_close, assert_gradients, tracked
from tools import numpy_coverage
from tools.numpy_calls import CALLS, MATRIX, inexact_parts

TEXT = numpy_coverage.PAGE.read_text("utf-8")
ROWS = [
    (re.findall(r"`([\w.]+)`", names), status)
    for names, status in re.findall(r"(?m)^\| (`.*?) \| ([\w ]+)\*? \|", TEXT)
]
DIFFERENTIABLE = [names for names, status in ROWS if status == numpy_coverage.DIFFERENTIABLE]
INSTALLED = dict(numpy_coverage.functions())


def test_the_page_is_what_make_docs_would_write():
    """Another NumPy may have other functions. Then the rows of those that both have must agree."""
    page, listed = numpy_coverage.page(), {name for names, _ in ROWS for name in names}
    if listed == {name for names in numpy_coverage.synonyms() for name in names}:
        assert page == TEXT, "run `make docs`"
    for names in numpy_coverage.synonyms():
        if listed.issuperset(names):
            assert numpy_coverage.row(names, numpy_coverage.status(names)) in TEXT


def test_most_functions_are_differentiable():
    assert len(DIFFERENTIABLE) > len(ROWS) // 2 >= 130


def test_each_call_is_of_a_function_in_the_page():
    assert set(CALLS) <= {name for names, _ in ROWS for name in names}


@pytest.mark.parametrize("name", [name for names in DIFFERENTIABLE for name in names if name in CALLS])
def test_a_differentiable_function_gives_numpys_value_and_its_gradient(name):
    if name not in INSTALLED:
        pytest.skip(f"this NumPy has no {name}")

    def parts(x):
        return inexact_parts(CALLS[name](operator.attrgetter(name)(np), x))

    def joined(x):
        return nbt.concat([part.real + 2 * part.imag for part in parts(x)], None)

    for ours, theirs in zip(parts(tracked(MATRIX)), parts(MATRIX), strict=True):
        assert_close(ours, theirs, 256)
    assert_gradients(joined, [MATRIX])
