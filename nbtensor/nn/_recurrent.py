"""Recurrent layers and cells."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._core.state import TensorLike
from nbtensor._ops.creation import zeros
from nbtensor._ops.join import concat, stack
from nbtensor._tensor import Tensor
from nbtensor.nn import functional
from nbtensor.nn._module import Module
from nbtensor.nn._parameter import uniform_parameter
from nbtensor.nn._recurrence import GRU_CELL, LSTM_CELL, CellType, State, Weights, run_sequence
from nbtensor.nn.functional._arguments import as_floats, as_fraction, as_sizes, as_type, require_shape


def _is_pair(hx: Any) -> bool:
    return isinstance(hx, tuple | list) and len(hx) == 2 and all(part is not None for part in hx)


class _Recurrent(Module):
    """The base of recurrent layers and cells. Each suffix, such as "_l0", names one set of `Weights`."""

    _cell: CellType
    proj_size = 0

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        (self.input_size,) = as_sizes(input_size, 1, "input_size", type(self).__name__)
        (self.hidden_size,) = as_sizes(hidden_size, 1, "hidden_size", type(self).__name__)
        self.bias = bias

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._repr_fields)

    def _add_weights(self, suffix: str, inputs: int, device: str | None, dtype: DTypeLike | None) -> None:
        hidden, projected = self.hidden_size, self.proj_size
        rows = self._cell.gates * hidden
        bias = (rows,) if self.bias else None
        projection = (projected, hidden) if projected else None
        shapes = (rows, inputs), (rows, projected or hidden), bias, bias, projection
        for name, shape in zip(Weights._fields, shapes, strict=True):
            setattr(self, name + suffix, uniform_parameter(shape, hidden, device, dtype) if shape else None)

    def _operands(
        self, input: TensorLike, hx: Any, suffixes: list[str]
    ) -> tuple[Tensor, list[Tensor], list[Weights], DType]:
        """Return the input, the given state and the weights in the compute dtype, and the result's dtype."""
        op, count = type(self).__name__, len(Weights._fields)
        if hx is None:
            state = []
        elif self._cell is not LSTM_CELL:
            state = [hx]
        elif _is_pair(hx):
            state = list(hx)
        else:
            raise TypeError(f"{op}: hx must be the pair of tensors (h, c), not {hx!r:.60}")
        parameters = [getattr(self, name + suffix) for suffix in suffixes for name in Weights._fields]
        (x, *rest), dtype = as_floats(op, input, *parameters, *state)
        return (
            x,
            rest[len(parameters) :],
            [Weights(*rest[k : k + count]) for k in range(0, len(parameters), count)],
            dtype,
        )

    def _initial_state(self, given: list[Tensor], leading: Shape, x: Tensor) -> State:
        widths = {"h": self.proj_size or self.hidden_size, "c": self.hidden_size}
        shapes = {name: (*leading, widths[name]) for name in self._cell.states}
        if not given:
            return tuple(zeros(shape, x.dtype, device=x.device) for shape in shapes.values())
        for part, (name, shape) in zip(given, shapes.items(), strict=True):
            require_shape(part, shape, f"the state {name}", type(self).__name__)
        return tuple(given)


class _Cell(_Recurrent):
    _repr_fields = ("input_size", "hidden_size", "bias")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)

    def _next_state(self, input: TensorLike, hx: Any) -> list[Tensor]:
        x, given, (weights,), dtype = self._operands(input, hx, [""])
        if x.ndim not in (1, 2) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{type(self).__name__}: the input must have shape (batch, {self.input_size}) or "
                f"({self.input_size},), not {x.shape}"
            )
        inputs = functional.linear(x, weights.weight_ih)
        state = self._initial_state(given, x.shape[:-1], x)
        return [as_type(part, dtype) for part in self._cell.step(inputs, state, weights)]


class LSTMCell(_Cell):
    """A long short-term memory cell, which computes one time step of `LSTM`.

    It maps an input of shape (batch, input_size) and a state ``(h, c)`` to the next state. `h` and `c` have
    shape (batch, hidden_size), and default to zeros. The batch axis is optional. The parameters are those of
    `LSTM`.

    Examples
    --------
    >>> h, c = nbt.nn.LSTMCell(3, 8)(nbt.ones((2, 3), nbt.float32))
    >>> h.shape
    (2, 8)
    """

    _cell = LSTM_CELL

    def forward(
        self, input: TensorLike, hx: tuple[TensorLike, TensorLike] | None = None
    ) -> tuple[Tensor, Tensor]:
        h, c = self._next_state(input, hx)
        return h, c


class GRUCell(_Cell):
    """A gated recurrent unit cell, which computes one time step of `GRU`.

    It maps an input of shape (batch, input_size) and a hidden state to the next hidden state. The state has
    shape (batch, hidden_size), and defaults to zeros. The batch axis is optional. The parameters are those of
    `LSTM`.

    Examples
    --------
    >>> nbt.nn.GRUCell(3, 8)(nbt.ones((2, 3), nbt.float32)).shape
    (2, 8)
    """

    _cell = GRU_CELL

    def forward(self, input: TensorLike, hx: TensorLike | None = None) -> Tensor:
        return self._next_state(input, hx)[0]


class _RecurrentLayers(_Recurrent):
    _repr_fields: tuple[str, ...] = (
        *_Cell._repr_fields,
        "num_layers",
        "batch_first",
        "dropout",
        "bidirectional",
    )

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        op = type(self).__name__
        (self.num_layers,) = as_sizes(num_layers, 1, "num_layers", op)
        self.dropout = as_fraction(dropout, "dropout", op)
        (self.proj_size,) = as_sizes(proj_size, 1, "proj_size", op, 0)
        if proj_size and self._cell is not LSTM_CELL:
            raise ValueError(f"{op}: only an LSTM takes a proj_size")
        if proj_size >= hidden_size:
            raise ValueError(f"{op}: proj_size {proj_size} must be less than hidden_size {hidden_size}")
        self.batch_first, self.bidirectional = batch_first, bool(bidirectional)
        directions = 2 if self.bidirectional else 1
        for k, suffix in enumerate(self._suffixes()):
            inputs = input_size if k < directions else directions * (proj_size or hidden_size)
            self._add_weights(suffix, inputs, device, dtype)

    def _suffixes(self) -> list[str]:
        directions = ("", "_reverse") if self.bidirectional else ("",)
        return [f"_l{layer}{direction}" for layer in range(self.num_layers) for direction in directions]

    def _run(self, input: TensorLike, hx: Any) -> list[Tensor]:
        """Return the outputs, followed by each tensor of the final state."""
        x, given, weights, dtype = self._operands(input, hx, self._suffixes())
        is_batch_first = self.batch_first and x.ndim == 3
        is_unbatched = x.ndim == 2
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size or not x.shape[1 if is_batch_first else 0]:
            axes, width = "batch, length" if self.batch_first else "length, batch", self.input_size
            raise ValueError(
                f"{type(self).__name__}: the input must have shape ({axes}, {width}) or (length, {width}), "
                f"with at least one step, not {x.shape}"
            )
        x = x.swapaxes(0, 1) if is_batch_first else x
        initial_state = self._initial_state(given, (len(weights), *x.shape[1:-1]), x)
        if is_unbatched:
            x, initial_state = x[:, None], tuple(part[:, None] for part in initial_state)
        x, final_states = self._through_layers(x, initial_state, weights)
        results = [x.swapaxes(0, 1) if is_batch_first else x, *final_states]
        return [as_type(part[:, 0] if is_unbatched else part, dtype) for part in results]

    def _through_layers(
        self, x: Tensor, initial_state: State, weights: list[Weights]
    ) -> tuple[Tensor, State]:
        directions = 2 if self.bidirectional else 1
        final_states = []
        for layer in range(self.num_layers):
            if layer:
                x = functional.dropout(x, self.dropout, self.training)
            outputs = []
            for k, backward in enumerate(range(directions), layer * directions):
                first = tuple(part[k] for part in initial_state)
                last, out = run_sequence(self._cell, x[::-1] if backward else x, first, weights[k])
                outputs.append(out[::-1] if backward else out)
                final_states.append(last)
            x = concat(outputs, axis=-1) if self.bidirectional else outputs[0]
        return x, tuple(stack(parts) for parts in zip(*final_states, strict=True))


class LSTM(_RecurrentLayers):
    """A multi-layer long short-term memory network, run as compiled loops.

    A call takes an input and an optional initial state ``(h, c)``, and returns ``outputs, (h, c)``. The input
    has shape (length, batch, input_size), or (batch, length, input_size) with `batch_first`, or (length,
    input_size) if unbatched. `outputs` has the same layout, and holds the last layer's `h` at each time step.
    `h` and `c` have shape (num_layers * directions, batch, hidden_size), and default to zeros.

    The weights are initialized uniformly within ``1 / sqrt(hidden_size)`` of zero. Their rows hold the input,
    forget, cell and output gates, in that order.

    Parameters
    ----------
    input_size, hidden_size
        The number of features in the input and in the hidden state.
    num_layers
        The number of stacked layers.
    bias
        Whether the gates have biases.
    batch_first
        Whether the batch axis comes first in the input and the outputs. It does not affect `h` and `c`.
    dropout
        The dropout probability between layers, during training.
    bidirectional
        Also run each layer in reverse with separate weights, and concatenate the two outputs.
    proj_size
        If not 0, `h` is projected to this width at each step.
    device, dtype
        The device and dtype of the parameters. The defaults are the CPU and float32.

    Examples
    --------
    >>> outputs, (h, c) = nbt.nn.LSTM(3, 8, num_layers=2)(nbt.ones((16, 4, 3), nbt.float32))
    >>> outputs.shape, h.shape
    ((16, 4, 8), (2, 4, 8))
    """

    _cell = LSTM_CELL
    _repr_fields = (*_RecurrentLayers._repr_fields, "proj_size")

    def forward(
        self, input: TensorLike, hx: tuple[TensorLike, TensorLike] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        outputs, h, c = self._run(input, hx)
        return outputs, (h, c)


class GRU(_RecurrentLayers):
    """A multi-layer gated recurrent unit network, run as compiled loops.

    It is used like `LSTM`, except that the state is `h` alone and there is no `proj_size`. The rows of the
    weights hold the reset, update and new gates. As in PyTorch, the reset gate is applied after `h` is
    multiplied by its weight.

    Examples
    --------
    >>> outputs, h = nbt.nn.GRU(3, 8, bidirectional=True)(nbt.ones((16, 3), nbt.float32))
    >>> outputs.shape, h.shape
    ((16, 16), (2, 8))
    """

    _cell = GRU_CELL

    def forward(self, input: TensorLike, hx: TensorLike | None = None) -> tuple[Tensor, Tensor]:
        outputs, h = self._run(input, hx)
        return outputs, h
