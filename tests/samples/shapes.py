"""Ops that create tensors, view them, join them or cast them, and `matmul`."""

import numpy as np
from numpy.exceptions import AxisError

import nbtensor as nbt
from tests.samples.row import FLOATS, Call, Row

DTYPES = (*FLOATS, "int8")
PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
MATRIX = np.ones((2, 3))


def array_row(function, reference, shape, *argument_lists, bad=(), order=2):
    """Return a row with a call on one array of `shape` for each list of further arguments.

    Each item of `bad` is an exception type, and then the arguments that raise it when they follow `MATRIX`.
    """

    def calls(make):
        return [Call(make(*shape), *arguments) for arguments in argument_lists]

    bad_calls = [(error, Call(MATRIX, *rest)) for error, *rest in bad]
    return Row(function, reference, calls, DTYPES, order=order, bad=bad_calls)


def creation_row(function, reference, *calls, bad=()):
    """Return the row of a function that takes no array, so that its calls are fixed."""
    return Row(function, reference, lambda make: calls, ("float64",), order=0, bad=bad)


def concat(*parts, axis):
    return (np if isinstance(parts[0], np.ndarray) else nbt).concat(parts, axis=axis)


def stack(*parts, axis):
    return (np if isinstance(parts[0], np.ndarray) else nbt).stack(parts, axis=axis)


def concat_calls(make):
    return [Call(make(2, 3), make(2, 0), make(2, 70), axis=-1), Call(make(2, 3), make(4), axis=None)]


def matmul_calls(make):
    pairs = [((4,), (4,)), ((3, 4), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (4, 5)), ((2, 1, 3, 4), (5, 4, 2))]
    return [Call(make(*a), make(*b)) for a, b in [*pairs, ((2, 0), (0, 2))]]


def zero_filled(function):
    """Wrap `function` to replace the values that it leaves uninitialized."""

    def run(*arguments):
        result = function(*arguments)
        result[...] = 0
        return result

    run.__name__ = function.__name__
    return run


BAD_JOINS = [(ValueError, Call(MATRIX, np.ones((3, 2)), axis=0)), (AxisError, Call(MATRIX, MATRIX, axis=3))]
ROWS = [
    array_row(
        nbt.reshape, np.reshape, (3, 4), [(2, -1)], [12], bad=[(ValueError, (4, -1)), (ValueError, (-1, -1))]
    ),
    array_row(
        nbt.permute_dims,
        np.permute_dims,
        (2, 3, 4),
        [(1, -1, 0)],
        bad=[(ValueError, (0,)), (ValueError, (0, 0))],
    ),
    array_row(nbt.matrix_transpose, np.matrix_transpose, (2, 3, 4), []),
    array_row(nbt.moveaxis, np.moveaxis, (2, 3, 4), [0, -1], [(0, 1), (2, 0)], bad=[(ValueError, 0, (0, 1))]),
    array_row(nbt.expand_dims, np.expand_dims, (2, 3), [-1], [(0, 2)], bad=[(AxisError, 3)]),
    array_row(nbt.squeeze, np.squeeze, (1, 3, 1), [], [-1], bad=[(ValueError, 0)]),
    array_row(nbt.broadcast_to, np.broadcast_to, (3, 1), [(2, 3, 4)], [(3, 0)], bad=[(ValueError, (3,))]),
    array_row(nbt.flip, np.flip, (3, 4), [], [1], bad=[(AxisError, 2)]),
    array_row(nbt.unstack, lambda x, axis: np.unstack(x, axis=axis), (3, 4), [0], [-1], bad=[(AxisError, 2)]),
    array_row(nbt.transpose, np.transpose, (2, 3, 4), [], [(1, 0, 2)]),
    array_row(nbt.swapaxes, np.swapaxes, (2, 3, 4), [0, -1], [1, 1], bad=[(AxisError, 0, 2)]),
    array_row(
        nbt.split, lambda *given: tuple(np.split(*given)), (4, 3), [2], [[1, 2], -1], bad=[(ValueError, 3)]
    ),
    array_row(nbt.tile, np.tile, (2, 3), [2], [(2, 1, 3)], [0], bad=[(ValueError, -1)]),
    array_row(
        nbt.repeat,
        np.repeat,
        (2, 3),
        [2],
        [3, 1],
        [[2, 0, 1], -1],
        bad=[(ValueError, [1, 2], 1), (ValueError, -1)],
    ),
    array_row(
        nbt.roll, np.roll, (3, 4), [5], [-1, 0], [(1, 2), (0, 1)], [(1, 2), 1], bad=[(AxisError, 1, 2)]
    ),
    array_row(
        nbt.pad,
        np.pad,
        (2, 3),
        [1],
        *[[[(0, 1), (7, 2)], mode] for mode in PAD_MODES],
        bad=[(ValueError, -1), (ValueError, 1, "mean")],
    ),
    Row(nbt.pad, np.pad, lambda make: [Call(make(2, 3), (1, 2), constant_values=[(1, 2), (3, 4)])], DTYPES),
    array_row(nbt.tril, np.tril, (2, 3, 4), [], [-1], [9]),
    array_row(nbt.triu, np.triu, (2, 3, 4), [], [2], [-9]),
    array_row(nbt.diag, np.diag, (3,), [], [-1], [2]),
    array_row(nbt.diag, np.diag, (3, 4), [], [1]),
    Row(
        nbt.broadcast_arrays,
        np.broadcast_arrays,
        lambda make: [Call(make(2, 1), make(3))],
        DTYPES,
        bad=[(ValueError, Call([1, 2], MATRIX))],
    ),
    Row(
        nbt.meshgrid,
        np.meshgrid,
        lambda make: [Call(make(2), make(3), make(4), indexing=order) for order in ("xy", "ij")],
        DTYPES,
    ),
    array_row(nbt.from_dlpack, np.copy, (3, 4), []),
    array_row(nbt.copy, np.copy, (3, 70), []),
    array_row(nbt.asarray, np.asarray, (3, 4), [], [np.float64], bad=[(TypeError, object)]),
    array_row(
        nbt.astype, np.astype, (3, 70), [np.float32], [np.int32], [bool], order=0, bad=[(TypeError, str)]
    ),
    Row(concat, concat, concat_calls, DTYPES, bad=BAD_JOINS),
    Row(
        stack,
        stack,
        lambda make: [Call(make(2, 3), make(2, 3), axis=axis) for axis in (0, -1)],
        DTYPES,
        bad=BAD_JOINS,
    ),
    Row(
        nbt.matmul,
        np.matmul,
        matmul_calls,
        DTYPES,
        bad=[(ValueError, Call(MATRIX, b)) for b in (MATRIX, 2.0)]
        + [(ValueError, Call(np.ones((2, 1, 1)), np.ones((3, 1, 1))))],
    ),
    creation_row(zero_filled(nbt.empty), np.zeros, Call((2, 3)), bad=[(TypeError, Call(1.5))]),
    creation_row(nbt.zeros, np.zeros, Call(3), Call((2, 0), np.int8), bad=[(ValueError, Call(-1))]),
    creation_row(nbt.ones, np.ones, Call(()), Call((2, 70), bool), bad=[(TypeError, Call(2, "V2"))]),
    creation_row(
        nbt.full, np.full, Call(3, 7), Call((2, 2), [1.5, 2]), bad=[(OverflowError, Call(2, 300, np.uint8))]
    ),
    creation_row(
        nbt.arange,
        np.arange,
        Call(4),
        Call(1, 2, 0.25),
        Call(5, 0, -2, dtype="int8"),
        bad=[(ValueError, Call(0, 1, 0))],
    ),
    creation_row(
        nbt.linspace,
        np.linspace,
        Call(0, 1, 5),
        Call(0, 1, 4, endpoint=False),
        bad=[(TypeError, Call(0, 1, 2.5))],
    ),
    creation_row(nbt.eye, np.eye, Call(3), Call(2, 4, k=1, dtype="int8"), bad=[(ValueError, Call(-1))]),
    array_row(zero_filled(nbt.empty_like), np.zeros_like, (2, 3), [], order=0),
    array_row(nbt.zeros_like, np.zeros_like, (2, 3), [], [bool], order=0),
    array_row(nbt.ones_like, np.ones_like, (2, 3), [], order=0),
    array_row(nbt.full_like, np.full_like, (2, 3), [7], order=0),
]
