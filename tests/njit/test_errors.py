"""What `njit` raises, and that it names the line."""

import numpy as np
import pytest

import nbtensor as nbt
from tests.njit.checks import defined
from tests.njit.examples import X, assert_same


def failing(line):
    return nbt.njit(
        defined(f"def f(x, n):\n    total = 0.0\n    for i in range(n):\n        {line}\n    return total\n")
    )


@pytest.mark.parametrize(
    ("line", "kind", "message"),
    [
        ("total += x[i]", IndexError, "index 6 is out of bounds for an axis of size 6"),
        ("total += x[-i]", IndexError, "index -7 is out of bounds"),
        ("total += x[int(x[0] * 1e30)]", IndexError, "out of bounds"),
        ("total += x[i * 6364136223846793005 // 2**24 * (i == 2)]", IndexError, "index -"),
        ("total += x[np.arange(n)].sum()", IndexError, "index 6 is out of bounds"),
        ("total += x[1:][5]", IndexError, "index 5 is out of bounds for an axis of size 5"),
        ("total += x[x[1:] > 0].sum()", IndexError, "mask of size 5"),
        ("total += (x[:2] + x).sum()", ValueError, "size 2 with one of size 6"),
        ("total += x @ x[1:]", ValueError, "inner sizes, not 6 and 5"),
        ("total += x[:i].max()", ValueError, "empty array has no max"),
        ("total += x.reshape(n, -1)[0, 0]", ValueError, "cannot reshape 6"),
        ("total += np.zeros(3 - i).sum()", ValueError, "size -1"),
        ("total += x[0] * (n // i)", ZeroDivisionError, "divided by zero"),
        ("total += np.zeros((n << 40, n << 40))[0, 0]", MemoryError, "larger than any memory"),
        ("total += np.linalg.inv(np.zeros((2, 2)))[0, 0]", np.linalg.LinAlgError, "singular"),
        ("assert i < 2, 'too {many}'", AssertionError, "too {many}"),
        ("if i: raise KeyError('gone')", KeyError, "gone"),
    ],
)
def test_an_error_at_run_time_names_the_line(line, kind, message):
    for x in (X, nbt.Tensor(X, requires_grad=True)):
        with pytest.raises(kind, match=f"(?s){message}.*line 4"):
            failing(line)(x, 9)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("total += np.random.rand()", "cannot be compiled"),
        ("total += np.linalg.eigvalsh(x)[0]", "cannot be compiled"),
        ("total += x.view(np.int64)[0]", "cannot be compiled"),
        ("total += x[0] * 1j", "complex"),
        ("total += x.sum(where=True)", r"only as np.sum\(a, axis=None, dtype=None, \*, keepdims=False\)"),
        ("total += np.cumsum(x, axis=0)[0]", r"only as np.cumsum\(a\): got an unexpected keyword"),
        ("total += np.exp(x, where=True)[0]", r"only as np.exp\(x, out=None\)"),
        ("total += pow(n, 2, 3)", r"only as pow\(x, y\)"),
        ("total += np.linalg.det(x)", "2-d array, not a 1-d one"),
        ("total += np.linalg.norm(x.reshape(2, 3), 1, axis=(0, 1))", "is a matrix norm"),
        ("total += nbt.deg2rad(total, 2)", "takes 1 positional argument"),
        ("total += math.exp2(total, 2)", "takes 1 positional argument"),
        ("np.max(x.reshape(2, 3), 0, x[:3])", r"only as np.max\(a, axis=None, \*, keepdims=False\)"),
        ("total, _ = 1, 2, 3", "needs 2 values, but gets 3"),
        ("total += later; later = 1", "`later` has no value"),
        ("total += np.reciprocal(n)", "needs floats"),
        ("total += x[0.5]", "an integer is needed"),
        ("total += x[0, 0]", "too many"),
        ("total += np.trace(x)", "np.trace can be compiled only for a 2-d array"),
        ("total += f(x, n - 1)", "recursion"),
        ("[].append(i)", "no `append`"),
        ("total += sum([y for y in x])", "`for` loop in place of the comprehension"),
        ("if x > 0: total = 1", "this is a 1-d array"),
        ("total += missing", "`missing` is not defined"),
        ("x[::2].reshape(3, 1)[::2].ravel()[0] = 1", "write would be lost"),
    ],
)
def test_code_that_cannot_be_compiled_names_the_line(line, message):
    with pytest.raises(TypeError, match=f"(?s)njit: .*{message}.*line 4"):
        failing(line)(X, 3)


def test_a_variable_that_was_never_set():
    @nbt.njit
    def last(x):
        for value in x:
            found = value
        return found

    assert last(X) == X[-1]
    with pytest.raises(UnboundLocalError, match="`found`"):
        last(X[:0])


def test_checks_can_be_turned_off():
    unchecked = nbt.njit(lambda x, i: x[i] * x[-i], boundscheck=False)
    assert "fail(" not in unchecked.source(X, 1)
    assert "fail(" in nbt.njit(unchecked).source(X, 1)
    assert_same(nbt.grad(unchecked)(X, 1), [0, X[-1], 0, 0, 0, X[1]])
