"""Every path learns about an elementwise op from its record, and derives the cost of its expression."""

import importlib
import math
import pkgutil

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._exchange.numpy_table import TABLE
from nbtensor._kernels import scalar
from nbtensor._kernels.scalar.cost import Cost, expression_cost
from nbtensor._kernels.scalar.scope import public_functions, scalar_scope
from tests.checks import assert_close


def test_no_two_scalar_modules_define_a_function_of_the_same_name():
    scope = scalar_scope()
    for module in pkgutil.iter_modules(scalar.__path__, f"{scalar.__name__}."):
        functions = public_functions(vars(importlib.import_module(module.name)))
        assert [name for name, function in functions.items() if scope[name] is not function] == []


@pytest.mark.parametrize(
    ("expression", "level", "divides", "vectorizes"),
    [
        ("select(x < like(x, 0), np.float32(abs(x)), chain(x, y))", Cost.TRIVIAL, False, True),
        ("x / y", Cost.TRIVIAL, True, True),
        ("sign(x) % y", Cost.MODERATE, False, True),
        ("math.sqrt(x)", Cost.TRANSCENDENTAL, False, True),
        ("logaddexp(x, y)", Cost.TRANSCENDENTAL, False, True),  # inherited from the functions that it calls
        ("x + sin(y)", Cost.TRANSCENDENTAL, False, False),
        ("math.atan(x)", Cost.TRANSCENDENTAL, False, False),
        ("x**y", Cost.TRANSCENDENTAL, False, False),
    ],
)
def test_an_expression_costs_as_much_as_its_most_expensive_part(expression, level, divides, vectorizes):
    assert expression_cost(expression) == (level, divides, vectorizes)


def test_every_ufunc_whose_name_we_export_dispatches_to_our_op():
    ufuncs = [vars(np)[name] for name in nbt.__all__ if isinstance(vars(np).get(name), np.ufunc)]
    assert [ufunc for ufunc in ufuncs if ufunc not in TABLE] == []
    assert np.save not in TABLE


def ops_that_no_front_end_names(x, y):
    return np.heaviside(x, y) + np.logaddexp2(x, 1) + nbt.sinc(y) + np.rad2deg(x) + math.fabs(y)


@pytest.mark.parametrize("compiler", [nbt.elementwise, nbt.njit])
def test_scalar_code_can_call_a_float_op_from_its_record_alone(compiler):
    compiled = compiler(ops_that_no_front_end_names)
    for x, y in ((0.0, 0.25), (1.5, -2.5)):
        assert_close(nbt.asarray(compiled(x, y)), np.asarray(ops_that_no_front_end_names(x, y)))
