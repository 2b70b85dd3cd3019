"""`Symbol`, a graph of ops on named inputs, and `CachedOp`, which evaluates one."""

from __future__ import annotations

import collections
import inspect
import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from nbtensor._base.graphs import topological_order
from nbtensor.compat.mxnet._state import State, store
from nbtensor.compat.mxnet.base import MXNetError, unsupported
from nbtensor.compat.mxnet.ndarray import _binary, _layers, _unary

_numbers: dict[str, Any] = collections.defaultdict(itertools.count)


def _arithmetic(op: Any, reflected: bool = False) -> Any:
    def method(x: Symbol, y: Any) -> Any:
        if not isinstance(y, Symbol | numbers.Real):
            return NotImplemented
        return Symbol(None, op, {"lhs": y, "rhs": x} if reflected else {"lhs": x, "rhs": y})

    return method


class Symbol:
    """A node of a graph: an op on other symbols and plain values, or an input if it has no op."""

    def __init__(self, name: str | None, op: Any = None, arguments: dict[str, Any] | None = None) -> None:
        self.name, self._op, self._arguments = name or _fresh(op), op, arguments or {}

    def list_arguments(self) -> list[str]:
        """Return the names of the inputs, in the order that `CachedOp` takes them."""
        return [symbol.name for symbol in self._every() if symbol._op is None]

    def _every(self) -> list[Symbol]:
        return topological_order(
            [self], lambda symbol: [x for x in symbol._arguments.values() if isinstance(x, Symbol)]
        )

    def __neg__(self) -> Symbol:
        return Symbol(None, _unary.negative, {"data": self})

    def __repr__(self) -> str:
        return f"<Symbol {self.name}>"

    def __getattr__(self, name: str) -> Any:
        unsupported("Symbol")(name)

    __add__, __radd__ = _arithmetic(_binary.add), _arithmetic(_binary.add, True)
    __sub__, __rsub__ = _arithmetic(_binary.subtract), _arithmetic(_binary.subtract, True)
    __mul__, __rmul__ = _arithmetic(_binary.multiply), _arithmetic(_binary.multiply, True)
    __truediv__, __rtruediv__ = _arithmetic(_binary.divide), _arithmetic(_binary.divide, True)
    __mod__, __rmod__ = _arithmetic(_binary.modulo), _arithmetic(_binary.modulo, True)
    __pow__, __rpow__ = _arithmetic(_binary.power), _arithmetic(_binary.power, True)


def _fresh(op: Any) -> str:
    return f"{op.__name__.lower()}{next(_numbers[op.__name__])}"


def Variable(name: str, shape: Any = None, dtype: Any = None) -> Symbol:
    """Return a named input.

    `shape` and `dtype` are ignored, and come from the array that is passed for it.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"Variable: needs a name, not {name!r}")
    return Symbol(name)


var = Variable


def _layer(op: Any) -> Callable[..., Symbol]:
    signature = inspect.signature(op)

    def layer(*arguments: Any, name: str | None = None, **options: Any) -> Symbol:
        given, name = signature.bind_partial(*arguments, **options).arguments, name or _fresh(op)
        unused = {"bias": given.get("no_bias"), "gamma": given.get("act_type") != "prelu"}
        wanted = [
            key
            for key in ("data", "weight", "bias", "gamma")
            if key in signature.parameters and not unused.get(key)
        ]
        inputs = {key: Variable(f"{name}_{key}") if given.get(key) is None else given[key] for key in wanted}
        if not all(isinstance(x, Symbol) for x in inputs.values()):
            raise TypeError(f"{op.__name__}: its inputs must be symbols; mx.nd has the op for arrays")
        return Symbol(
            name, op, inputs | {key: x for key, x in given.items() if key not in (*inputs, *unused)}
        )

    layer.__name__ = op.__name__
    layer.__doc__ = f"Return `mx.nd.{op.__name__}` as a symbol. Each missing input becomes a new variable."
    return layer


Activation = _layer(_layers.Activation)
Convolution = _layer(_layers.Convolution)
FullyConnected = _layer(_layers.FullyConnected)
LeakyReLU = _layer(_layers.LeakyReLU)
Pooling = _layer(_layers.Pooling)


class CachedOp:
    """A symbol as a function of arrays, which are given in the order of its `list_arguments`."""

    def __init__(self, sym: Symbol, flags: Sequence[Any] = ()) -> None:
        if not isinstance(sym, Symbol):
            raise TypeError(f"CachedOp: needs a Symbol, not {type(sym).__name__}")
        self._symbols = sym._every()

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        variables = [symbol for symbol in self._symbols if symbol._op is None]
        if len(inputs) != len(variables) or not all(isinstance(x, State) for x in inputs):
            raise MXNetError(
                f"CachedOp: needs an NDArray for each of {[x.name for x in variables]}, "
                f"not {len(inputs)} inputs"
            )
        values = dict(zip(variables, inputs, strict=True))
        for symbol in (symbol for symbol in self._symbols if symbol._op is not None):
            values[symbol] = symbol._op(
                **{key: values[x] if isinstance(x, Symbol) else x for key, x in symbol._arguments.items()}
            )
        result = values[self._symbols[-1]]
        return result if out is None else store(out, result, "CachedOp")
