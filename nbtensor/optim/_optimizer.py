"""The base class of optimizers: parameter groups, state, and the eager and traced forms of a step."""

from __future__ import annotations

import collections
import copy
import math
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._core.grad_mode import no_grad, recording
from nbtensor._core.state import as_tensor
from nbtensor._core.targets import kernels_for
from nbtensor._core.tracing import tracing, tracing_with
from nbtensor._kernels.scalar.program import named_formula
from nbtensor._kernels.scalar.update import Update
from nbtensor._ops.creation import zeros
from nbtensor._ops.elementwise import evaluate_program
from nbtensor._ops.float_parts import imag, real
from nbtensor._ops.write import overwrite
from nbtensor._reverse.backward import clear_gradients
from nbtensor._tensor import Tensor

ParamsLike: TypeAlias = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
# A traced function that reads one of these attributes can see values that a cached trace would not update.
_STATE_ATTRIBUTES = {"add_param_group", "defaults", "load_state_dict", "param_groups", "state", "state_dict"}


class Optimizer:
    """The base class of optimizers. To write your own, subclass it and define `step`.

    Parameters
    ----------
    params
        The tensors to optimize, (name, tensor) pairs, or parameter groups: dicts with "params" and options.
    defaults
        The options, such as "lr", of each group that does not set its own.

    Attributes
    ----------
    param_groups
        A list of dicts, each with a list of "params" and their options, which may be changed at any time. If
        the parameters were given with names, as by `named_parameters()`, those are in "param_names".
    state
        A dict of state for each parameter, such as its momentum buffer.
    """

    _has_state = True  # each replay of a traced step advances the state

    def __init__(self, params: ParamsLike, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor | set | Mapping) or not (given := list(params)):
            raise ValueError(
                f"{type(self).__name__}: needs a list of parameters or of groups, not {params!r:.60}"
            )
        self.defaults = defaults
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[Tensor, dict[str, Any]] = collections.defaultdict(dict)
        groups: list[Any] = given if isinstance(given[0], Mapping) else [{"params": given}]
        for group in groups:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add a parameter group: a dict with "params", and any options that differ from the defaults."""
        name = type(self).__name__
        if not isinstance(param_group, Mapping) or isinstance(param_group.get("params", set()), set):
            raise TypeError(
                f"{name}: a parameter group must be a dict with a list of 'params', not {param_group!r:.60}"
            )
        group = {**self.defaults, **param_group, **_parse_params(param_group["params"], name)}
        for x in group["params"]:
            if not isinstance(x, Tensor) or not dtypes.is_inexact(x.dtype):
                raise TypeError(f"{name}: parameters must be float or complex tensors, not {x!r:.60}")
            if x.requires_grad and not (x._node and x._node.is_leaf):
                raise ValueError(
                    f"{name}: a parameter must be a leaf tensor, not the result of an op; "
                    "use x.detach().requires_grad_()"
                )
        every = [*self._parameters(), *group["params"]]
        if len(set(every)) < len(every):
            raise ValueError(f"{name}: a parameter is listed twice, so each step would update it twice")
        if len({"param_names" in each for each in (*self.param_groups, group) if each["params"]}) > 1:
            raise ValueError(f"{name}: name the parameters of all groups, or of none")
        self._check(group)
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients of all parameters to None, or to zeros if `set_to_none` is False."""
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient.

        If `closure` is given, it is called first with gradients enabled, and its result is returned.
        """
        with recording(True):
            loss = None if closure is None else closure()
        with no_grad():
            pending = [
                (x, k)
                for k, group in enumerate(self.param_groups)
                for x in group["params"]
                if x.grad is not None
            ]
            if not (pending and tracing() and self._traced_step(pending)):
                for x, k in pending:
                    group, state = self.param_groups[k], self.state[x]
                    update, is_first = self._update(group), not state
                    states = _state_tensors(x, state, update.states)
                    _run_update(update, x, states, self._scalars(group, state, is_first))
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return the options and the state, with parameters identified by index. Tensors are not copied."""
        indices = {x: k for k, x in enumerate(self._parameters())}
        return {
            "state": {k: dict(self.state[x]) for x, k in indices.items() if self.state.get(x)},
            "param_groups": [
                {**group, "params": [indices[x] for x in group["params"]]} for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a copy of a state dict that `state_dict` returned.

        If it does not match this optimizer, ValueError lists the mismatches and nothing is changed.
        """
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
            raise ValueError("load_state_dict: the state dict must have 'state' and 'param_groups'")
        saved = state_dict["param_groups"]
        saved_sizes, own_sizes = (
            [len(group["params"]) for group in groups] for groups in (saved, self.param_groups)
        )
        if saved_sizes != own_sizes:
            raise ValueError(
                f"load_state_dict: the groups have {saved_sizes} parameters, "
                f"but the optimizer's have {own_sizes}"
            )
        owners = dict(zip((k for group in saved for k in group["params"]), self._parameters(), strict=True))
        problems = [
            f"group {k} lacks {key!r}"
            for k, group in enumerate(saved)
            for key in self.defaults
            if key not in group
        ]
        problems += [f"there is no parameter {k!r}" for k in state_dict["state"] if k not in owners]
        state = {}
        for group in saved:
            for k in (k for k in group["params"] if k in state_dict["state"]):
                state[owners[k]], wrong = self._restore_state(state_dict["state"][k], owners[k], group)
                problems += [f"for parameter {k}, {problem}" for problem in wrong]
        if problems:
            heading = f"load_state_dict: the state dict does not match the {type(self).__name__}:"
            raise ValueError("\n  ".join([heading, *problems]))
        for group in saved:
            self._check(group)
        for own, group in zip(self.param_groups, saved, strict=True):
            own.update(copy.deepcopy({key: value for key, value in group.items() if key != "params"}))
        self.state = collections.defaultdict(dict, state)

    def __repr__(self) -> str:
        groups = []
        for group in self.param_groups:
            options = [f"{k}={v!r}" for k, v in group.items() if k not in ("params", "param_names")]
            groups.append(", ".join([f"{len(group['params'])} parameters", *options]))
        return f"{type(self).__name__}({'; '.join(groups)})"

    def _parameters(self) -> list[Tensor]:
        return [x for group in self.param_groups for x in group["params"]]

    def _check(self, group: Mapping[str, Any]) -> None:
        """Raise if the options of `group` are invalid."""

    def _update(self, group: Mapping[str, Any]) -> Update:
        """Return the scalar code of one step, for the options of `group`."""
        raise NotImplementedError(f"{type(self).__name__} has no step method")

    def _scalars(self, group: Mapping[str, Any], state: dict[str, Any], is_first: bool) -> tuple[float, ...]:
        """Return the scalars that `_update` names for one parameter's next step, and count that step.

        `is_first` says whether the parameter had no state before this step.
        """
        raise NotImplementedError

    def _traced_step(self, pending: list[tuple[Tensor, int]]) -> bool:
        """Add a step to the trace, and return whether that was possible.

        Each replay recomputes the scalars, so a changing learning rate needs no new trace.
        """
        updates = [self._update(self.param_groups[k]) for _, k in pending]
        gradients: list[Any] = [x.grad for x, _ in pending]
        held = [value for x, _ in pending for value in self.state[x].values() if isinstance(value, Tensor)]

        places = {x: j for group in self.param_groups for j, x in enumerate(group["params"])}
        # A replay finds each parameter by its group and its place there.
        steps = [(k, places[x], not self.state[x]) for x, k in pending]

        def next_scalars() -> Any:
            groups, state = self.param_groups, self.state
            rows = [self._scalars(groups[k], state[groups[k]["params"][j]], first) for k, j, first in steps]
            return np.array(rows, float)

        trace = tracing_with(*(x for x, _ in pending), *gradients, *held)
        shape = len(pending), len(updates[0].numbers)
        deferred = trace and trace.defer("step", [self], next_scalars, results=[(shape, dtypes.float64)])
        if not deferred:
            return False
        before = {x: dict(self.state[x]) for x, _ in pending}
        trace.undos.append(lambda: self.state.update(before))
        for (x, _), g, update, row in zip(pending, gradients, updates, deferred[0], strict=True):
            _trace_update(update, x, g, _state_tensors(x, self.state[x], update.states), row.to(x.device))
        return True

    def _guarded(self, attributes: Collection[str], uses_reflection: bool) -> Any:
        """Return the values that the guards of `fuse` must check for a traced step.

        Return None, so that every attribute is guarded, if the function may read more, such as `lr`.
        """
        if (
            uses_reflection
            or not type(self).__module__.startswith("nbtensor.optim")
            or not _STATE_ATTRIBUTES.isdisjoint(attributes)
        ):
            return None
        guarded: list[Any] = []
        for group in self.param_groups:
            update = self._update(group)
            guarded += update.lines, len(group["params"])
            for x in group["params"]:
                guarded += x, *map(self.state.get(x, {}).get, update.states)
        return guarded

    def _containers(self) -> list[Any]:
        """Return the lists and dicts that a step mutates, which a traced function may alias."""
        return [self.param_groups, *self.param_groups, self.state, *self.state.values()]

    def _state_names(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        """Return the keys of a parameter's state after its first step."""
        return ()

    def _restore_state(
        self, saved: Mapping[str, Any], x: Tensor, group: Any
    ) -> tuple[dict[str, Any], list[str]]:
        """Return a copy of one parameter's saved state, and a list of its mismatches."""
        state, needed = {}, self._state_names(group)
        problems = [f"{name!r} is missing" for name in needed if name not in saved]
        for name, value in saved.items():
            if not hasattr(value, "shape") or name == "step":
                state[name] = int(value) if name == "step" else copy.deepcopy(value)
            elif name in needed and tuple(value.shape) != x.shape:
                problems.append(f"{name!r} has shape {tuple(value.shape)}, not {x.shape}")
            else:
                state[name] = Tensor(as_tensor(value, "load_state_dict"), device=x.device)
        return state, problems


def require_within(optimizer: Optimizer, limit: float = math.inf, **settings: Any) -> None:
    for name, value in settings.items():
        if not (isinstance(value, numbers.Real) and 0 <= float(value) < limit):
            bounds = "non-negative and finite" if limit == math.inf else f"in [0, {limit})"
            raise ValueError(f"{type(optimizer).__name__}: {name} must be {bounds}, not {value!r}")


def _parse_params(params: Any, op: str) -> dict[str, list[Any]]:
    """Return a group's "params", and its "param_names" if they are given as (name, tensor) pairs."""
    items = [params] if isinstance(params, Tensor) else list(params)
    pairs = [x for x in items if isinstance(x, tuple) and len(x) == 2 and isinstance(x[0], str)]
    if not pairs:
        return {"params": items}
    if len(pairs) < len(items):
        raise ValueError(f"{op}: name all the parameters of a group, or none")
    return {"params": [x for _, x in pairs], "param_names": [name for name, _ in pairs]}


def _state_tensors(x: Tensor, state: dict[str, Any], names: tuple[str, ...]) -> list[Tensor]:
    """Return the state tensors called `names`, creating any that are missing as zeros."""
    dtype = dtypes.computed(x.dtype)
    for name in names:
        held = state.get(name)
        if held is None:
            state[name] = zeros(x.shape, dtype, device=x.device)
        elif held.shape != x.shape:
            raise RuntimeError(
                f"step: a parameter has gone from shape {held.shape} to {x.shape}; make a new optimizer"
            )
        elif held.dtype != dtype or held.device is not x.device or not held._array.flags.c_contiguous:
            state[name] = Tensor(held, dtype, device=x.device)
    return [state[name] for name in names]


def _run_update(update: Update, x: Tensor, states: list[Tensor], scalars: tuple[float, ...]) -> None:
    """Update `x` and its state in place, by one kernel."""
    assert x.grad is not None
    kernels = kernels_for(x.device)
    contiguous_x = x if x._array.flags.c_contiguous else x.copy()
    arrays = [
        contiguous_x._array,
        kernels.elementwise.contiguous(x.grad._array),
        *(held._array for held in states),
    ]
    if x.dtype.kind == "c":  # the real and imaginary parts are updated as separate parameters
        arrays = [shapes.restrided(a.real, (2 * a.size,), (a.itemsize // 2,)) for a in arrays]
    overwrite(
        [contiguous_x, *states], lambda: kernels.update.run(update, arrays, [*map(float, scalars)]), "step"
    )
    if contiguous_x is not x:
        x[...] = contiguous_x


def _trace_update(update: Update, x: Tensor, g: Tensor, states: list[Tensor], scalars: Tensor) -> None:
    """Trace each line of `update` as an elementwise op, and write back the parameter and its state."""
    if x.dtype.kind == "c":
        for part in (real, imag):
            _trace_update(update, part(x), part(g), [*map(part, states)], scalars)
        return
    dtype, names = dtypes.computed(x.dtype), ("p", "g", *update.states, *update.numbers)
    values = {name: value.astype(dtype) for name, value in zip(names, (x, g, *states, *scalars), strict=True)}
    for target, expression in (line.split(" = ") for line in update.lines):
        used = {name: dtype for name in re.findall(r"\w+", expression) if name in values}
        values[target] = evaluate_program(
            named_formula(expression, dtype, **used), *map(values.__getitem__, used)
        )
    for name, tensor in zip(("p", *update.states), (x, *states), strict=True):
        tensor[...] = values[name]
