"""Generating the kernel that takes a row through all the stages of a `Recipe`.

If the row length is not a multiple of the vector width, the elements before a row's first whole vector and
after its last are peeled off, one to a thread. Passes over a long row alternate in direction, so each starts
with what is still in cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import DType, float64
from nbtensor._kernels.cuda import team, tuning
from nbtensor._kernels.cuda.operands import CONSTANT, Reader, compound, define_direct, loop
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._kernels.scalar.program import Program, formula, in_memory, stored
from nbtensor._kernels.scalar.recipe import Recipe
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family
from nbtensor._runtime.jit import Function, jitable

# Rescales a sum of `_softmax_terms` from one maximum to another, in float64 so that no error builds up.
_RESCALE = formula("select(x == 0, x, x * exp_nonpositive(y - z))", (float64,) * 3, float64)


class RowLayout(NamedTuple):
    """The compile-time layout of the rows.

    Arrays are numbered as the recipe's operands, and the result is last.
    """

    threads: int  # in a block
    held: bool  # a row fits its team's registers
    peeled: bool  # the length is not a multiple of the vector width
    repeated: tuple[int, ...]  # arrays that are broadcast along the rows
    misaligned: tuple[int, ...]  # arrays whose vectors are moved an element at a time


def _softmax_terms(source: DType) -> Program:
    """The terms `exp(x - maximum)` of a softmax.

    For a long row, an online softmax finds their sum and maximum at once.
    """
    return formula("exp_nonpositive(x - y)", (source, dtypes.computed(source)), float64)


def _rows(recipe: Recipe, reader: Reader, layout: RowLayout) -> Function:
    source = _RowSource(recipe, reader, layout)
    parameters = [f"parameter{k}" for k in source.stages]
    arguments = ", ".join([*parameters, reader.parameters, source.out, *(f"kept{k}" for k in recipe.kept)])
    return define_direct(f"run(rows, length, bits, {arguments})", source.body(), **source.names)


kernel_for = kernel_family(_rows)


class _RowSource:
    """Writes the kernel's body. Stage `k` leaves its result in `s{k}`.

    A thread's vector `u` is vector `j` of the row, which has `count` of them.
    """

    def __init__(self, recipe: Recipe, reader: Reader, layout: RowLayout) -> None:
        self.recipe, self.reader, self.layout, self.inputs = recipe, reader, layout, len(reader.kinds)
        self.stages, self.out = dict(enumerate(recipe.stages, self.inputs)), f"a{self.inputs}"
        self.arrays = [k for k, mode in enumerate(reader.modes) if mode != CONSTANT]
        self.names: dict[str, Any] = {}
        self.passes = 0

    def body(self) -> list[str]:
        lines = self._start()
        for k, (work, operands) in self.stages.items():
            if not isinstance(work, Fold):
                lines.append(f"s{k} = {self._evaluate(work, operands)}")
            elif self._is_online(k + 1):
                lines += [*self._maximum_and_sum(k), *self._join(k)]
            elif self._is_online(k):
                lines += [self._rescale(k, f"s{k - 1}"), *self._join(k)]
            else:
                lines += [
                    self._initialize(k),
                    *self._pass(functools.partial(self._fold, k)),
                    *self._join(k),
                ]
            if k in self.recipe.kept:
                kind = self.stages[k].dtype
                place = f"pointer(kept{k}, np.{in_memory(kind)})[row]"
                lines += compound("if (rank == 0) & (row < rows)", f"{place} = {stored(kind, f's{k}')}")
        return lines if self.recipe.last is None else lines + self._pass(self._results)

    def _start(self) -> list[str]:
        (threads, held, peeled, repeated, _), reader, width = self.layout, self.reader, self.reader.width
        lines = [
            *[f"bits = {tuning.ceil_log2(threads)}"] * (threads > THREADS),
            "rank = first = np.int32(thread_index() & (1 << bits) - 1)",
            f"row = block_index() * ({threads} >> bits) + (thread_index() >> bits)",
            "start, tag = min(row, rows - 1) * length, np.int64(0)",
            f"head = -start & {width - 1 if peeled else 0}",
            f"count = np.int32(length - head >> {tuning.ceil_log2(width)})",
            "last = np.int32(count - 1)",
            *reader._replace(vectors=reader.vectors + peeled).declarations(),
        ]
        for k in self.arrays:
            size = reader.kinds[k].itemsize
            lines.append(f"body{k} = a{k} + ({0 if k in repeated else 'start'} + head) * {size}")
        if peeled:  # the peeled element is kept as the start of one more vector
            lines.append(f"edge = select(rank < head, rank - head, count * {width} + rank - head)")
            for k in self.arrays:
                address = f"body{k} + min(edge, length - head - 1) * {reader.kinds[k].itemsize}"
                lines.append(f"load(r{k}, {reader.vectors * width}, {address}, 1)")
        return lines + self._loads() if held else lines

    def _over_vectors(self, *lines: str) -> list[str]:
        return loop("u", self.reader.vectors, "j = np.int32(first + (u << bits))", *lines)

    def _loads(self) -> list[str]:
        width, lines = self.reader.width, []
        for k in self.arrays:
            size = self.reader.kinds[k].itemsize
            address = f"body{k} + np.uint32(min(j, last)) * np.int64({width * size})"
            if k in self.layout.misaligned:
                lines += loop("e", width, f"load(r{k}, u * {width} + e, {address} + e * {size}, 1)")
            else:
                lines.append(f"load(r{k}, u * {width}, {address}, {width})")
        return self._over_vectors(*lines)

    def _pass(self, work: Callable[[_Elements], list[str]]) -> list[str]:
        """Source for one pass over the row: `work` on the peeled elements, and then on batches of vectors."""
        width, vectors, lines = self.reader.width, self.reader.vectors, []
        if self.layout.peeled:
            edge = _Elements(lambda *lines: [f"u = {vectors}", *lines], 1, "True", "edge")
            lines += compound("if edge < length - head", *work(edge))
        on_vectors = work(_Elements(self._over_vectors, width, "j < count", f"j * {width}"))
        if self.layout.held:
            return lines + on_vectors
        step, is_backward = vectors * self.layout.threads, self.passes % 2
        self.passes += 1
        start = f"last & {-step}" if is_backward else "0"
        return [
            *lines,
            f"first = np.int32(rank + ({start}))",
            *compound(
                f"while {'first >= 0' if is_backward else 'first < count'}",
                *self._loads(),
                *on_vectors,
                f"first = np.int32(first {'-' if is_backward else '+'} {step})",
            ),
        ]

    def _call(self, program: Program, *sources: str) -> str:
        """Source that calls `program` as its own function, since programs reuse variables' names."""
        parameters = ", ".join(f"v{k}" for k in range(len(sources)))
        function = define_direct(f"stage({parameters})", [*program.statements(), f"return {program.result}"])
        self.names[name := f"stage{len(self.names)}"] = jitable(function)
        return f"{name}({', '.join(sources)})"

    def _evaluate(self, program: Program, operands: Sequence[int]) -> str:
        return self._call(program, *(self.reader.value(k) if k < self.inputs else f"s{k}" for k in operands))

    def _fold_at(self, k: int) -> tuple[Fold, team.Combiner]:
        work = self.stages[k].work
        assert isinstance(work, Fold)
        return work, team.combiner_for(work.combine, work.terms.dtype)

    def _initialize(self, k: int) -> str:
        combiner = self._fold_at(k)[1]
        assert not combiner.tagged
        self.names |= {f"START{k}": combiner.start, f"merge{k}": combiner.merge, f"join{k}": combiner.join}
        return f"total{k}, scratch{k} = START{k}, shared(np.{combiner.dtype}, {self.layout.threads})"

    def _fold(self, k: int, each: _Elements) -> list[str]:
        work, combiner = self._fold_at(k)
        term = f"np.{combiner.dtype}({self._evaluate(work.terms, self.stages[k].operands)})"
        return each.vector(
            f"part{k} = START{k}",
            *loop("e", each.width, f"part{k} = merge{k}(part{k}, tag, {term}, tag)[0]"),
            f"total{k} = merge{k}(total{k}, tag, select({each.is_within}, part{k}, START{k}), tag)[0]",
        )

    def _finish(self, k: int) -> str:
        finish = self._fold_at(k)[0].finish
        assert finish is not None
        return self._call(finish, f"np.{finish.inputs[0]}(total{k})", f"from_bits(0.0, parameter{k})")

    def _join(self, k: int) -> list[str]:
        return [
            f"total{k} = join{k}(total{k}, tag, tag, bits, scratch{k}, scratch{k})[0]",
            f"s{k} = {self._finish(k)}",
        ]

    def _is_online(self, k: int) -> bool:
        """Whether stage `k` sums `_softmax_terms`, in the same pass that finds their maximum."""
        if self.layout.held or k not in self.stages:
            return False
        work, operands = self.stages[k]
        return (
            isinstance(work, Fold)
            and work.terms == _softmax_terms(self.reader.kinds[0])
            and operands == (0, k - 1)
        )

    def _maximum_and_sum(self, k: int) -> list[str]:
        """The online softmax: each thread sums relative to its own running maximum.

        That maximum is kept finite, so that -inf adds 0 and not NaN.
        """
        kind = self.stages[k].dtype
        self.names["LOWEST"] = np.finfo(kind).min

        def work(each: _Elements) -> list[str]:
            return [
                *self._fold(k, each),
                f"s{k} = max({self._finish(k)}, LOWEST)",
                self._rescale(k + 1, f"s{k}"),
                f"maximum = s{k}",
                *self._fold(k + 1, each),
            ]

        return [self._initialize(k), self._initialize(k + 1), "maximum = LOWEST", *self._pass(work)]

    def _rescale(self, k: int, maximum: str) -> str:
        return f"total{k} = " + self._call(
            _RESCALE, f"total{k}", "np.float64(maximum)", f"np.float64({maximum})"
        )

    def _results(self, each: _Elements) -> list[str]:
        assert self.recipe.last is not None
        last, operands = self.recipe.last
        assert isinstance(last, Program)
        size, element = last.dtype.itemsize, stored(last.dtype, self._evaluate(last, operands))
        address = f"{self.out} + (start + head + {each.place}) * {size}"
        if self.inputs in self.layout.misaligned:
            stores = loop("e", each.width, f"store({address} + e * {size}, results, e, 1)")
        else:
            stores = [f"store({address}, results, 0, {each.width})"]
        return each.vector(
            *compound(
                f"if ({each.is_within}) & (row < rows)",
                f"results = registers(np.{in_memory(last.dtype)}, {each.width})",
                *loop("e", each.width, f"results[e] = {element}"),
                *stores,
            )
        )


class _Elements(NamedTuple):
    """How to write source for the vectors that a thread holds, or for its peeled element."""

    vector: Callable[..., list[str]]  # repeats the given lines for each vector
    width: int
    is_within: str  # the condition that the vector is within the row
    place: str  # the vector's offset in elements, from the row's first whole vector
