"""What control flow and `vmap` refuse, and the errors of the ops within them."""

import collections
import weakref

import numpy as np
import pytest

import nbtensor as nbt

ONES = nbt.ones(3)


def scanned(step, init=ONES, **options):
    return nbt.scan(lambda carry, _: (step(carry), None), init, length=2, **options)[0]


def looped(step, init=ONES):
    return nbt.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, step(s[1])), (0, init))[1]


def branched(step, init=ONES):
    return nbt.fuse(lambda flag, x: nbt.cond(flag, step, lambda x: x, x))(nbt.Tensor(True), init)


def batched(step, init=ONES):
    return nbt.vmap(step)(init[None])[0]


LOOPS = pytest.mark.parametrize("loop", [scanned, looped])
EACH = pytest.mark.parametrize("run", [scanned, looped, branched, batched])


@LOOPS
@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (
            lambda s: {"u": s["u"][:2], "v": s["v"]},
            ValueError,
            r"\['u'\] has shape \(3,\) at first, but \(2,\)",
        ),
        (
            lambda s: {"u": s["u"], "v": s["v"] > 0},
            TypeError,
            r"\['v'\] has dtype float64 at first, but bool",
        ),
        (lambda s: {"u": s["u"]}, TypeError, r"must keep its structure, but has .*\['v'\] at first"),
    ],
)
def test_a_carry_that_changes_is_named(loop, step, error, message):
    with pytest.raises(error, match=message):
        loop(step, {"u": ONES, "v": ONES})


@LOOPS
def test_a_python_number_takes_the_dtype_that_the_body_gives_it(loop):
    assert loop(lambda x: x + 0.25, 1).item() == 1.5
    assert loop(lambda x: nbt.Tensor(0.5, nbt.float32), 1.0).dtype == nbt.float32


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nbt.scan(max, 0, {"a": ONES, "b": ONES[1:]}), ValueError, r"3 steps, but xs\['b'\] gives 2"),
        (lambda: nbt.scan(max, 0, ONES, 4), ValueError, "length gives 4 steps, but xs gives 3"),
        (lambda: nbt.scan(max, 0), ValueError, "pass xs or length"),
        (lambda: nbt.scan(max, 0, length=-1), ValueError, "0 or more, not -1"),
        (lambda: nbt.scan(max, 0, ONES[0]), ValueError, "xs has no axis"),
        (lambda: nbt.scan(lambda c, x: c, 0, ONES), TypeError, r"must return the pair \(carry, y\)"),
        (lambda: nbt.scan(None, 0, ONES), TypeError, "f must be a function"),
        (
            lambda: nbt.while_loop(lambda x: x < 2, nbt.exp, ONES),
            ValueError,
            "condition must have one element",
        ),
        (lambda: nbt.cond(ONES, nbt.exp, nbt.exp, ONES), ValueError, "pred must have one element"),
        (
            lambda: branched(lambda x: x[:1]),
            ValueError,
            r"result has shape \(1,\) if true, but \(3,\) if false",
        ),
        (lambda: nbt.vmap(max)(ONES, {"w": ONES[1:]}), ValueError, r"0 has 3 .* argument 1\['w'\] has 2"),
        (lambda: nbt.vmap(nbt.exp, None)(ONES), ValueError, "no argument an axis"),
        (lambda: nbt.vmap(nbt.exp, 1)(ONES), (ValueError, IndexError), "vmap, for argument 0"),
        (lambda: nbt.vmap(nbt.exp, 0, None)(ONES), ValueError, "depends on the example"),
        (lambda: nbt.vmap(lambda x: x[x > 0])(ONES[None]), RuntimeError, "vmap: .* depends on values"),
        (
            lambda: nbt.vmap(nbt.nn.functional.dropout)(ONES),
            NotImplementedError,
            "draw random numbers outside",
        ),
        (lambda: nbt.grad(nbt.sum, has_aux=True)(ONES), TypeError, r"the pair \(result, aux\)"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@EACH
def test_python_cannot_branch_on_a_traced_value(run):
    with pytest.raises(
        RuntimeError, match=r"needs a tensor's value; use nbt.where, nbt.cond(.|\n)*test_errors.py"
    ):
        run(lambda x: x if x.sum() > 0 else -x)


@EACH
def test_a_captured_tensor_cannot_be_written(run):
    outside = nbt.zeros(3)

    def step(x):
        outside[0] = x[0]
        return x

    with pytest.raises(RuntimeError, match="writes to a tensor from outside"):
        run(step)
    assert not outside.any()


@EACH
@pytest.mark.filterwarnings("ignore::nbtensor.PerformanceWarning")
def test_a_tensor_that_leaves_its_function_has_no_values(run):
    kept = []

    def step(x):
        kept.append(x * 2)
        return x

    with pytest.raises(RuntimeError, match="trace"):
        run(step)
        kept[0].numpy()


@pytest.mark.parametrize("size", [3, 300])
def test_a_bad_index_raises_from_any_step_and_the_loop_can_run_again(size):
    source = nbt.arange(float(size))

    def total(indices):
        return nbt.scan(lambda u, k: (u + source[k], None), nbt.zeros(size), indices)[0]

    with pytest.raises(IndexError, match=str(size + 5)):
        total(nbt.Tensor([0, size + 5, 1]))
    assert total(nbt.Tensor([0, 2, 1]))[0] == 3


@pytest.mark.parametrize("side", [2, 12])
@pytest.mark.parametrize("op", [nbt.linalg.inv, nbt.linalg.cholesky])
def test_a_singular_matrix_raises_from_any_step(op, side):
    with pytest.raises(np.linalg.LinAlgError):
        nbt.scan(lambda u, x: (u + op(nbt.eye(side) * x), None), nbt.eye(side), nbt.Tensor([1.0, 0.0, 1.0]))


def test_code_that_does_not_run_raises_nothing():
    far = nbt.Tensor(7)

    @nbt.fuse(strict=True)
    def guarded(k):
        picked = nbt.cond(k < 3, lambda: ONES[k], lambda: -1.0)
        return nbt.while_loop(lambda x: x > 0, lambda x: x - ONES[far], picked)

    assert guarded(far) == -1
    picks = nbt.vmap(lambda k: nbt.cond(k < 3, lambda: ONES[k], lambda: -1.0))(nbt.Tensor([0, 7]))
    assert picks.tolist() == [1, -1]


@LOOPS
@pytest.mark.parametrize(("number", "dtype"), [(1000, nbt.int8), (-1, nbt.uint8), (-1, nbt.uint64)])
def test_a_python_integer_must_fit_the_dtype_that_it_takes(loop, number, dtype):
    one = nbt.ones((), dtype)
    assert loop(lambda _: one, 0).dtype == dtype
    with pytest.raises(OverflowError, match=f"{number} does not fit"):
        loop(lambda _: one, number)


def test_a_python_integer_from_either_branch_takes_the_dtype_of_the_other():
    x = nbt.Tensor(3, nbt.uint8)
    chosen = nbt.fuse(lambda flag, n: nbt.cond(flag, lambda _: n, lambda x: x, x), strict=True)
    assert [chosen(nbt.Tensor(flag), 7).item() for flag in (True, False)] == [7, 3]
    with pytest.raises(OverflowError, match="300 does not fit"):
        chosen(nbt.Tensor(True), 300)


def test_named_tuples_match_by_their_fields():
    point, swapped, other = (collections.namedtuple("Point", fields) for fields in ("x y", "y x", "u v"))
    assert scanned(lambda p: swapped(x=p.x + 1, y=p.y), point(0.0, 5.0)) == (2, 5)
    with pytest.raises(TypeError, match=r"carry\.x, carry\.y at first and carry\.u, carry\.v after"):
        scanned(lambda p: other(*p), point(0.0, 5.0))


@pytest.mark.parametrize("prepared", [lambda function: function, nbt.fuse])
def test_the_result_of_cond_shares_no_memory_with_an_operand(prepared):
    def function(x):
        nbt.cond(x[0] > 0, lambda x: x, lambda x: -x, x)[0] = 5
        return x + 0

    assert prepared(function)(nbt.ones(2)).tolist() == [1, 1]


@EACH
@pytest.mark.parametrize("view_of", [lambda x: x[1:], lambda x: nbt.broadcast_to(x[1], (2,))])
def test_a_view_taken_before_a_write_keeps_its_gradient(run, view_of):
    def loss(x, run):
        base = x * 1
        view = view_of(base)
        base *= x
        return run(lambda total: total * view, nbt.ones(2)).sum()

    def plain(step, init):
        return step(step(init)) if run in (scanned, looped) else step(init)

    for x in nbt.Tensor([1.0, 2.0, 3.0]), nbt.Tensor([2.0, 5.0, 4.0]):
        assert nbt.grad(loss)(x, run).tolist() == nbt.grad(loss)(x, plain).tolist()


@pytest.mark.parametrize("sizes", [(1e200, 1e200, -1e-200), (1e-200, 1e-200, 1e200), (1e200, 1e200, 0)])
def test_a_small_determinant_does_not_overflow_on_the_way(sizes):
    matrix = nbt.Tensor(np.diag(sizes))
    found = scanned(lambda x: nbt.linalg.det(matrix + 0 * x), 0.0).item()
    assert found == pytest.approx(np.linalg.det(matrix.numpy()), rel=1e-12, abs=0)


@pytest.mark.filterwarnings("ignore::nbtensor.PerformanceWarning")
def test_a_written_view_that_the_guards_cannot_find_is_refused():
    base = nbt.ones(3, requires_grad=True) * 1
    view = base[:]
    base *= 3
    hidden = weakref.ref(view)
    with pytest.raises(RuntimeError, match="a view that is not reachable"):
        scanned(lambda x: x + hidden())
