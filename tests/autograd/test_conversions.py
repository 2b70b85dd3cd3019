"""Code that converts a tracked tensor gives the right gradient, or a warning at its line."""

import array
import cmath
import collections
import json
import logging
import math
import warnings

import numba
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
import sklearn.metrics

import nbtensor as nbt
from tests.checks import run_python

total = numba.njit(lambda x: x.sum())


def stored(t):
    values = np.zeros(2)
    values[0] = t[0] * 2
    return values.sum()


HIDDEN = {
    "scipy": lambda t: scipy.stats.norm.logpdf(t).sum(),
    "list": lambda t: np.mean([t[0], t[1]]),
    "method": lambda t: np.ones(len(t)).dot(t),
    "sparse": lambda t: (scipy.sparse.eye_array(len(t)).tocsr() @ t).sum(),
    "njit": lambda t: total(t),
    "math": lambda t: math.exp(t[0]),
    "cmath": lambda t: cmath.exp(t[0]).real,
    "store": stored,
    "logarithm": lambda t: np.log(math.exp(t[0])),
    "remainder": lambda t: math.exp(t[0]) % 3,
    "literal": lambda t: np.array([[nbt.cos(t[0]), 0], [0, 1]], float).sum(),
    "frame": lambda t: (pd.DataFrame(np.ones((1, len(t)))) @ t).sum(),
    "series": lambda t: (pd.Series(np.ones(len(t))) * t).sum(),
}


@pytest.mark.parametrize("size", [2, 20_000])
@pytest.mark.parametrize("name", HIDDEN)
def test_a_hidden_conversion_in_a_loss_warns_at_its_line(name, size):
    t = nbt.ones(size, requires_grad=True)
    with pytest.warns(nbt.GradientWarning, match="lacks") as caught:
        (HIDDEN[name](t) + (t * t).sum()).backward()
    line = HIDDEN[name].__code__.co_firstlineno + 2 * (name == "store")
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, line)]


def test_the_warning_can_be_an_error_that_leaves_gradients_alone():
    t = nbt.ones(2, requires_grad=True)
    with warnings.catch_warnings(action="error", category=nbt.NbtensorWarning):
        for walk in (nbt.Tensor.backward, lambda loss: loss.gradient(t)):
            with pytest.raises(nbt.GradientWarning):
                walk(HIDDEN["scipy"](t) + t.sum())
    assert t.grad is None


def test_printing_and_logging_in_a_training_loop_stay_quiet(capsys):
    w, data = nbt.Tensor([1.0, 2.0], requires_grad=True), np.arange(8.0).reshape(4, 2)
    losses, weights = [], np.zeros((3, 2))
    for step in range(3):
        prediction = data[[0, 1, step]] @ w
        error = ((prediction - 1) ** 2).mean()
        print(prediction, float(error), f"{error:.2f} {math.sqrt(error)}", "%.2f" % error)  # noqa: UP031
        logging.getLogger(__name__).warning("%.2f", error)
        seen = np.asarray(prediction), np.array(error), prediction.numpy(), error.item()
        sklearn.metrics.r2_score(seen[0], prediction)
        with nbt.no_grad():
            scipy.stats.zscore(prediction)
        loss = error + 0.1 * (w * w).sum() + scipy.stats.norm.logpdf(w.detach()).sum()
        assert not math.isnan(loss)
        loss.backward()
        with nbt.no_grad():
            w -= 0.01 * w.grad
        w.grad = None
        losses.append(loss)
        weights[step] = w
        assert np.mean(losses) > 0
        print(math.exp(w[0]), *map(float, w))
    assert capsys.readouterr().out.count("Tensor") == 3


@pytest.mark.parametrize("convert", [math.exp, cmath.exp])
def test_a_number_made_within_a_transform_warns_at_once(convert):
    with pytest.warns(nbt.GradientWarning, match="drops its gradient"):
        nbt.grad(lambda t: t.sum() * convert(t[0]).real)(np.ones(2))


@pytest.mark.parametrize("container", [list, tuple, collections.deque, collections.UserList])
def test_a_sequence_of_tracked_tensors_is_stacked(container):
    t = nbt.Tensor(1.0, requires_grad=True)
    assert nbt.mean(container([t, 2 * t])).gradient(t)[0].item() == 1.5
    matrix = nbt.asarray(container([container([t, 3]), [4.0, t * t]]), nbt.float32)
    assert (matrix.tolist(), matrix.dtype) == ([[1, 3], [4, 1]], nbt.float32)
    assert matrix.sum().gradient(t)[0].item() == 3


@pytest.mark.parametrize("flag", ["0", "1"])
def test_scipys_special_functions_keep_the_graph_with_or_without_its_array_api(flag):
    code = """
        import scipy.special

        t = nbt.Tensor([0.0], requires_grad=True)
        print((scipy.special.expit(t) + t).gradient(t)[0].item())
        for name in sorted({*nbt.special.__all__} - {"log_softmax", "logsumexp", "polygamma", "softmax"}):
            count = getattr(scipy.special._ufuncs, name, scipy.special._ufuncs.psi).nin
            theirs = lambda x: getattr(scipy.special, name)(*[1.5] * (count - 1), x)
            assert np.allclose(theirs(t + 0.5).numpy(), theirs(0.5)), name
            assert nbt.autograd.gradcheck(theirs, np.array([0.5]))
    """
    assert run_python(code, **{"SCIPY_ARRAY_API": flag} if flag == "1" else {}) == "1.25"


def test_the_constructor_refuses_a_list_whose_gradients_it_would_drop():
    t = nbt.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match=r"nbt\.array"):
        nbt.Tensor([[nbt.cos(t[0]), 0.0], [0.0, 1.0]])
    with pytest.raises(TypeError, match=r"nbt\.array"):
        nbt.grad(lambda x: (nbt.Tensor([x[0], x[1]]) * x).sum())(np.ones(2))
    with nbt.no_grad():
        assert nbt.Tensor([t, t]).tolist() == [[1, 1], [1, 1]]
    assert not nbt.Tensor(t).requires_grad


def test_an_array_that_can_be_indexed_is_not_read_item_by_item():
    class Described:
        def __init__(self, values):
            self.values, self.__array_interface__ = values, values.__array_interface__

        def __len__(self):
            return len(self.values)

        def __getitem__(self, key):
            return Described(self.values[key][None])

    class Buffer(array.array):
        def __iter__(self):
            raise AssertionError("the buffer was iterated")

    assert nbt.asarray(Described(np.ones(2))).tolist() == nbt.asarray(Buffer("d", [1, 1])).tolist() == [1, 1]
    with pytest.raises(TypeError, match="cannot make a tensor"):
        nbt.asarray(scipy.sparse.csr_matrix(np.eye(2)))


def test_a_gradient_that_stays_in_the_graph_does_not_end_the_step():
    x = nbt.ones(2, requires_grad=True)
    u = x * x
    before = scipy.stats.norm.logpdf(u).sum()
    (slope,) = u.sum().gradient(x, create_graph=True)
    after = scipy.stats.norm.logpdf(u).sum()
    with pytest.warns(nbt.GradientWarning) as caught:
        (slope.sum() + before + after).backward()
    assert len({w.lineno for w in caught}) == 2


def test_checks_and_reports_before_the_loss_is_scaled_stay_quiet(capsys):
    w, losses, log = nbt.ones(2, requires_grad=True), [], logging.getLogger(__name__)
    for _ in range(2):
        loss = (w * w).sum()
        assert math.isfinite(loss) and not math.isnan(loss) and not math.isclose(loss, 0)
        losses.append(loss)
        print(np.mean(losses), f"{scipy.stats.sem(w * 2)}")
        log.error("%f", math.exp(loss))
        log.log(logging.INFO, "%f", math.exp(loss))
        text = "%f %f" % (1, math.exp(loss))  # noqa: UP031
        row = list(map(float, w * 2)), np.float32(loss), json.dumps([loss], default=float), pd.Series(w * 2)
        (loss / 4).backward()
    assert (text, row[:3]) == ("1.000000 7.389056", ([2, 2], 2, "[2.0]"))
    assert w.grad.tolist() == [1, 1] and capsys.readouterr().out == "2.0 0.0\n" * 2


def test_a_conversion_matters_only_while_its_gradient_could_be_read():
    kept, t = nbt.ones(2, requires_grad=True), nbt.ones(2, requires_grad=True)
    math.exp(nbt.ones((), requires_grad=True) + 1)
    (t * 2).sum().backward()
    assert t.grad.tolist() == [2, 2]
    with pytest.warns(nbt.GradientWarning):
        (t.sum() + math.exp(kept[0])).backward()
    inner = nbt.ones(2, requires_grad=True) + 1
    with pytest.warns(nbt.GradientWarning):
        (inner.sum() + math.exp(inner[0])).gradient(inner)


def test_a_masked_array_cannot_drop_a_gradient_unseen():
    masked, w = np.ma.masked_array(np.ones(3)), nbt.ones(3, requires_grad=True)
    with pytest.warns(nbt.GradientWarning):
        (w.sum() + (masked * w).sum()).backward()
    assert (masked * w.detach()).sum() == 3
