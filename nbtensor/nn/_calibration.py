"""Measuring, on sample inputs, how much an error in each weight changes a module's output.

An error `e` in row `i` of a weight adds `(g[i] * (e @ x)) ** 2` to the metric for an input `x`, where `g` is
the gradient, at the layer's output, of a random projection of the module's. If each row is taken to get the
same share of `g` for all inputs, that leaves one Gram matrix: of the inputs, weighted by the norms of `g`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nbtensor._base import dtypes, trees
from nbtensor._base.diagnostics import NbtensorWarning, warn
from nbtensor._base.dtypes import float32
from nbtensor._core.apply import node_of
from nbtensor._core.grad_mode import no_grad, recording
from nbtensor._core.node import Node, ancestry
from nbtensor._core.observers import Observer, observed_by
from nbtensor._core.primitive import Primitive
from nbtensor._ops.comparison import isfinite
from nbtensor._ops.creation import eye, zeros
from nbtensor._ops.index import index_add
from nbtensor._ops.selection import where
from nbtensor._reverse.walk import Walk
from nbtensor._tensor import Tensor
from nbtensor.nn._linear import Embedding
from nbtensor.nn._module import Module
from nbtensor.nn._parameter import UninitializedParameter
from nbtensor.nn._ties import Entry, tensors_in
from nbtensor.random import Generator

GRAM_BYTES = 1 << 30  # that are held at once. A model that needs more runs its batches again for each part
EVEN_SHARE = 0.1  # of a Gram matrix, in which all inputs count alike, as one projection's gradient is noisy


class Sensitivity(NamedTuple):
    """An error `e` in row `i` of a weight is estimated to cost ``rows[i] * e @ gram @ e``."""

    gram: Tensor
    rows: Tensor | None  # None if no gradient came from the output


def batches_of(calibration: Any) -> list[Any]:
    if hasattr(calibration, "shape") or isinstance(calibration, Mapping):
        return [calibration]
    if not isinstance(calibration, Iterable) or isinstance(calibration, str):
        raise TypeError(f"quantize: calibration must be batches of inputs, not {calibration!r:.60}")
    if not (batches := list(calibration)):
        raise ValueError("quantize: calibration has no batches")
    return batches


def groups_of(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Runs of weights whose Gram matrices fit in `GRAM_BYTES`."""
    group, used = list[Entry](), 0
    for entry in entries:
        size = float32.itemsize * entry.value.shape[1] ** 2
        if group and used + size > GRAM_BYTES:
            yield group
            group, used = [], 0
        group.append(entry)
        used += size
    yield group


def measured(
    module: Module, entries: Sequence[Entry], batches: Sequence[Any], metric: str | None
) -> tuple[dict[Entry, Sensitivity], str | None]:
    """For those of `entries` that the batches reach. Also the metric, which by default the output sets."""
    totals, random, count = dict[Entry, _Totals](), Generator(0), 0
    with _calibrating(module, entries, batches):
        for batch in batches:
            with recording(True), observed_by(uses := _Uses(entries)):
                outputs = _outputs(module, batch)
            metric = metric or (_metric_for(module, outputs[0]) if outputs else None)
            with no_grad():
                seeds, terms = _seeds(outputs, metric, random)
                count += terms
                nodes = {use.node for use in uses.found if use.node}
                gradients = _gradients(seeds, nodes)
                del outputs, seeds
                while uses.found:
                    entry, x, node = uses.found.pop()
                    if entry not in totals:
                        totals[entry] = _Totals(entry.value)
                    totals[entry].add(x, gradients.pop(node, None))  # type: ignore[arg-type]
    return {entry: totals.pop(entry).sensitivity(count) for entry in list(totals)}, metric


@contextlib.contextmanager
def _calibrating(module: Module, entries: Sequence[Entry], batches: Sequence[Any]) -> Iterator[None]:
    """With dropout off, and the weights tracked so that the graph reaches their layers.

    Afterwards nothing is tracked that was not before, such as a cache that the module has written.
    """
    training = [inner for inner in module.modules() if inner.training]
    held = [*batches, *map(vars, module.modules())]
    tracked = {x for x in tensors_in(held, in_objects=True) if x.requires_grad}
    try:
        for inner in training:
            inner.training = False
        for entry in entries:
            entry.value.requires_grad_()
        yield
    finally:
        for inner in training:
            inner.training = True
        for x in tensors_in(held, in_objects=True):
            if x.requires_grad and x not in tracked and not isinstance(x, UninitializedParameter):
                x._node = None
                if x._base is not None and x._base not in tracked:  # or the view would follow it
                    x._base._node = None


def _outputs(module: Module, batch: Any) -> list[Tensor]:
    if isinstance(batch, Mapping):
        result = module(**batch)
    else:
        result = module(*batch) if isinstance(batch, tuple) else module(batch)
    leaves = trees.leaves_of(getattr(result, "logits", result))
    return [x for x in leaves if isinstance(x, Tensor) and x.requires_grad and dtypes.is_float(x.dtype)]


def _gradients(seeds: dict[Node, Tensor], nodes: set[Node]) -> dict[Node, Tensor]:
    """There are none if the module was written for inference alone, and overwrites what they need."""
    try:
        return Walk(ancestry(list(seeds)), nodes).run(seeds, free=True) if seeds else {}
    except RuntimeError as error:
        warn(f"quantize: calibration goes by the layers' inputs alone, since {error}", NbtensorWarning)
        return {}


def _metric_for(module: Module, output: Tensor) -> str:
    """An output with a value for each row of an embedding is taken for a language model's logits."""
    sizes = [(inner.num_embeddings,) for inner in module.modules() if isinstance(inner, Embedding)]
    return "kl" if output.shape[-1:] in sizes else "mse"


def _seeds(outputs: list[Tensor], metric: str | None, random: Generator) -> tuple[dict[Node, Tensor], int]:
    """Random cotangents whose covariance is half the metric's Hessian, and how many terms that averages.

    For KL, the gradient at a sampled label would do, but random signs on all the classes vary far less.
    """
    seeds, terms = {}, 0
    for x in outputs[: 1 if metric == "kl" else None]:
        seed = where(
            random.random(x.shape, dtype=float32, device=x.device) < 0.5, float32.type(-1), float32.type(1)
        )
        if metric == "kl":
            if not x.ndim or x.shape[-1] < 2:
                raise ValueError(f"quantize: metric='kl' needs logits along a last axis, not shape {x.shape}")
            chances = x.astype(float32, copy=False).softmax(-1)
            seed *= (chances / 2).sqrt()
            seed -= chances * seed.sum(-1, keepdims=True)
        if (node := node_of(x)) is not None and node not in seeds:
            seeds[node] = seed.astype(x.dtype, copy=False)
            terms += x.size // x.shape[-1] if metric == "kl" else x.size
    return seeds, terms


class _Uses(Observer):
    """Notes each product with one of the weights, and each look-up in one, whichever module makes it."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.weights = {entry.value: entry for entry in entries}
        self.found: list[_Use] = []

    def on_op(
        self,
        primitive: Primitive,
        out: Any,
        inputs: Sequence[Tensor],
        options: dict[str, Any],
        node: Node | None,
    ) -> None:
        if primitive.name in ("linear", "embedding"):
            weight, x = inputs[:2] if primitive.name == "embedding" else (inputs[1], inputs[0])
            if weight in self.weights and weight.size and x.size:
                with no_grad(), observed_by():  # a copy, since the module may go on to overwrite it
                    self.found.append(_Use(self.weights[weight], x.copy(), node))
        elif (
            (primitive.view or primitive.name == "copy")
            and inputs[0] in self.weights
            and out.shape[1:] == inputs[0].shape[1:]
        ):  # some of its rows, or a cast
            self.weights[out] = self.weights[inputs[0]]


class _Use(NamedTuple):
    entry: Entry
    x: Tensor  # inputs, or the integers that an embedding looked up
    node: Node | None


class _Totals:
    """Sums over the uses of one weight. Those that no gradient reaches count only if there are no others."""

    def __init__(self, weight: Tensor) -> None:
        (rows, width), device = weight.shape, weight.device
        self.gram, self.rows = zeros((width, width), float32, device=device), zeros(rows, device=device)
        self.is_weighted = False

    def add(self, x: Tensor, g: Tensor | None) -> None:
        is_product, width = dtypes.is_float(x.dtype), len(self.gram)
        if is_product:
            x, g = x.reshape(-1, width), None if g is None else g.reshape(-1, g.shape[-1])
        if g is None:
            if is_product and not self.is_weighted:
                x = x.astype(float32, copy=False)
                self.gram += x.T @ x
            return
        if not self.is_weighted:
            self.gram[...], self.is_weighted = 0, True
        squares = g.astype(float32, copy=False).square()
        squares = where(
            isfinite(squares), squares, 0
        )  # as at a singular point, which says nothing of the rest
        norms = squares.sum(-1)
        if is_product:
            x = x * ((1 - EVEN_SHARE) * norms + EVEN_SHARE * norms.mean()).sqrt()[:, None]
            x = x.astype(float32, copy=False)
            self.gram += x.T @ x
            self.rows += squares.sum(0) if g.shape[1] == len(self.rows) else norms.sum() / len(self.rows)
        else:  # a look-up passes errors on as they are, as a product would with uncorrelated inputs
            self.gram += eye(width, dtype=float32, device=g.device) * (norms.sum() / width)
            self.rows = index_add(self.rows, x.ravel(), norms.ravel())

    def sensitivity(self, count: int) -> Sensitivity:
        total = self.rows.sum().item()
        return Sensitivity(self.gram, (self.rows / (total * count)).astype(float32) if total else None)
