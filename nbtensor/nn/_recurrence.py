"""The LSTM and GRU cell equations, and the `scan` that runs a cell along a sequence."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive, like_first
from nbtensor._core.tracing import tracing
from nbtensor._ops.exponential import sigmoid
from nbtensor._ops.hyperbolic import tanh
from nbtensor._ops.join import concat, split
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._linear import linear

State: TypeAlias = tuple[Tensor, ...]  # the first item is also the output

MAX_CHUNK_LENGTH = 64  # in time steps. Longer chunks mean fewer calls, but more traces to compile


class Weights(NamedTuple):
    """The weights of one layer in one direction, in PyTorch's order."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    weight_hr: Tensor | None


class CellType(NamedTuple):
    """What sets LSTM and GRU apart: the number of gates, the state, and the equations of a time step."""

    gates: int
    states: str  # one letter for each tensor in the state
    step: Callable[[Tensor, State, Weights], State]  # takes the input already multiplied by `weight_ih`


def _add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """Add a bias inside the step, where it fuses. Outside, it would cost a pass over every step's gates."""
    return x if bias is None else x + bias


def _lstm_step(inputs: Tensor, state: State, weights: Weights) -> State:
    h, c = state
    gates = _add_bias(inputs, weights.bias_ih) + _add_bias(linear(h, weights.weight_hh), weights.bias_hh)
    input_gate, forget_gate, candidate, output_gate = split(gates, 4, -1)
    c = sigmoid(forget_gate) * c + sigmoid(input_gate) * tanh(candidate)
    h = sigmoid(output_gate) * tanh(c)
    return h if weights.weight_hr is None else linear(h, weights.weight_hr), c


def _gru_step(inputs: Tensor, state: State, weights: Weights) -> State:
    (h,) = state
    x_reset, x_update, x_new = split(_add_bias(inputs, weights.bias_ih), 3, -1)
    h_reset, h_update, h_new = split(_add_bias(linear(h, weights.weight_hh), weights.bias_hh), 3, -1)
    candidate = tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
    return (candidate + sigmoid(x_update + h_update) * (h - candidate),)


LSTM_CELL, GRU_CELL = CellType(4, "hc", _lstm_step), CellType(3, "h", _gru_step)


def run_sequence(cell: CellType, x: Tensor, state: State, weights: Weights) -> tuple[State, Tensor]:
    """Return the final state and all outputs, for `x` of shape (length, batch, features).

    A trace is specialized to one shape. So outside `fuse`, the sequence is split into chunks whose lengths
    are powers of two, and a few traces cover every length.
    """
    if tracing() is not None:
        return _scan_cell(cell, x, state, weights)
    x, outputs = apply(_CONTIGUOUS, x), []
    for chunk in _chunks(x):
        state, output = _fused_scan(cell, chunk.shape, weights.weight_hh.shape)(cell, chunk, state, weights)
        outputs.append(output)
    return state, apply(_CONTIGUOUS, concat(outputs) if outputs[1:] else outputs[0])


def _chunks(x: Tensor) -> Iterator[Tensor]:
    start = 0
    while start < len(x):
        size = min(MAX_CHUNK_LENGTH, 1 << (len(x) - start).bit_length() - 1)
        yield x[start : start + size]
        start += size


# A C-contiguous copy whose gradient is also one. In other layouts, the strides can depend on the length.
_CONTIGUOUS: Primitive = Primitive(
    "copy", lambda kernels, x: kernels.elementwise.copy(x), lambda g: apply(_CONTIGUOUS, g), shape=like_first
)


@functools.lru_cache(maxsize=256)
def _fused_scan(*_: Any) -> Callable[..., tuple[State, Tensor]]:
    """Return a separate fused function for each distinct set of arguments, as each caches few traces."""
    from nbtensor._compile.fuse import fuse  # a top-level import would double `nn`'s import time

    return fuse(_scan_cell)


def _scan_cell(cell: CellType, x: Tensor, state: State, weights: Weights) -> tuple[State, Tensor]:
    from nbtensor._control.scan import scan

    def body(state: State, inputs: Tensor) -> tuple[State, Tensor]:
        state = cell.step(inputs, state, weights)
        return state, state[0]

    return scan(body, state, linear(x, weights.weight_ih))
