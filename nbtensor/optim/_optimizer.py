"""What optimizers share: groups of parameters, their state, and running a step as one pass."""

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
from nbtensor._kernels.scalar.program import named
from nbtensor._kernels.scalar.update import Update
from nbtensor._ops.creation import zeros
from nbtensor._ops.elementwise import evaluated
from nbtensor._ops.float_parts import imag, real
from nbtensor._ops.write import overwrite
from nbtensor._reverse.backward import clear_gradients
from nbtensor._tensor import Tensor

Parameters: TypeAlias = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
_INNER = {"add_param_group", "defaults", "load_state_dict", "param_groups", "state", "state_dict"}


class Optimizer:
    """The base of optimizers. One of your own defines `step`.

    Attributes
    ----------
    param_groups
        Dicts, each with a list of "params" and the settings for them, which may be changed at any time.
        Parameters that came with names, as from `named_parameters()`, have those in "param_names".
    state
        For each parameter, a dict of what its steps have gathered.
    """

    _has_state = True  # which a replay moves on

    def __init__(self, params: Parameters, defaults: dict[str, Any]) -> None:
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
        """Add "params" with their own settings, or else the defaults."""
        name = type(self).__name__
        if not isinstance(param_group, Mapping) or isinstance(param_group.get("params", set()), set):
            raise TypeError(f"{name}: a group is a dict with a list of 'params', not {param_group!r:.60}")
        group = {**self.defaults, **param_group, **_listed(param_group["params"], name)}
        for x in group["params"]:
            if not isinstance(x, Tensor) or not dtypes.is_inexact(x.dtype):
                raise TypeError(f"{name}: parameters must be float or complex tensors, not {x!r:.60}")
            if x.requires_grad and not (x._node and x._node.is_leaf):
                raise ValueError(f"{name}: a parameter is the result of an op; detach().requires_grad_() it")
        every = [*self._parameters(), *group["params"]]
        if len(set(every)) < len(every):
            raise ValueError(f"{name}: a parameter is listed twice, and would take two steps")
        if len({"param_names" in each for each in (*self.param_groups, group) if each["params"]}) > 1:
            raise ValueError(f"{name}: name the parameters of all groups, or of none")
        self._check(group)
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, or fill them with zeros."""
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Change each parameter that has a gradient. A `closure` is called first, and its result returned."""
        with recording(True):
            loss = None if closure is None else closure()
        with no_grad():
            due = [
                (x, k)
                for k, group in enumerate(self.param_groups)
                for x in group["params"]
                if x.grad is not None
            ]
            if not (due and tracing() and self._traced_step(due)):
                for x, k in due:
                    group, state = self.param_groups[k], self.state[x]
                    update, is_first = self._update(group), not state
                    states = _states(x, state, update.states)
                    _run(update, x, states, self._numbers(group, state, is_first))
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return the settings, and the state by each parameter's number, over the same memory."""
        numbers = {x: k for k, x in enumerate(self._parameters())}
        return {
            "state": {k: dict(self.state[x]) for x, k in numbers.items() if self.state.get(x)},
            "param_groups": [
                {**group, "params": [numbers[x] for x in group["params"]]} for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take a copy of what `state_dict` gave. ValueError names what does not fit, before any change."""
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
            raise ValueError("load_state_dict: an optimizer's state dict has 'state' and 'param_groups'")
        saved = state_dict["param_groups"]
        theirs, ours = ([len(group["params"]) for group in groups] for groups in (saved, self.param_groups))
        if theirs != ours:
            raise ValueError(
                f"load_state_dict: the groups have {theirs} parameters, but the optimizer's have {ours}"
            )
        owners = dict(zip((k for group in saved for k in group["params"]), self._parameters(), strict=True))
        faults = [
            f"group {k} lacks {key!r}"
            for k, group in enumerate(saved)
            for key in self.defaults
            if key not in group
        ]
        faults += [f"there is no parameter {k!r}" for k in state_dict["state"] if k not in owners]
        state = {}
        for group in saved:
            for k in (k for k in group["params"] if k in state_dict["state"]):
                state[owners[k]], wrong = self._restored(state_dict["state"][k], owners[k], group)
                faults += [f"for parameter {k}, {fault}" for fault in wrong]
        if faults:
            raise ValueError(
                "\n  ".join([f"load_state_dict: this does not fit the {type(self).__name__}:", *faults])
            )
        for group in saved:
            self._check(group)
        for own, group in zip(self.param_groups, saved, strict=True):
            own.update(copy.deepcopy({key: value for key, value in group.items() if key != "params"}))
        self.state = collections.defaultdict(dict, state)

    def __repr__(self) -> str:
        groups = [
            ", ".join(
                [
                    f"{len(group['params'])} parameters",
                    *(f"{k}={v!r}" for k, v in group.items() if k not in ("params", "param_names")),
                ]
            )
            for group in self.param_groups
        ]
        return f"{type(self).__name__}({'; '.join(groups)})"

    def _parameters(self) -> list[Tensor]:
        return [x for group in self.param_groups for x in group["params"]]

    def _check(self, group: Mapping[str, Any]) -> None:
        """Raise unless the settings make sense."""

    def _update(self, group: Mapping[str, Any]) -> Update:
        """The scalar code of a step, for these settings."""
        raise NotImplementedError(f"{type(self).__name__} has no step method")

    def _numbers(self, group: Mapping[str, Any], state: dict[str, Any], is_first: bool) -> tuple[float, ...]:
        """Those that the `_update` names, for one parameter's next step, which this counts."""
        raise NotImplementedError

    def _traced_step(self, due: list[tuple[Tensor, int]]) -> bool:
        """Each replay asks for the numbers afresh, so a changing rate needs no new trace."""
        updates = [self._update(self.param_groups[k]) for _, k in due]
        gradients: list[Any] = [x.grad for x, _ in due]
        held = [value for x, _ in due for value in self.state[x].values() if isinstance(value, Tensor)]

        places = {x: j for group in self.param_groups for j, x in enumerate(group["params"])}
        steps = [(k, places[x], not self.state[x]) for x, k in due]

        def next_numbers() -> Any:
            groups, state = self.param_groups, self.state
            rows = [self._numbers(groups[k], state[groups[k]["params"][j]], first) for k, j, first in steps]
            return np.array(rows, float)

        trace = tracing_with(*(x for x, _ in due), *gradients, *held)
        shape = len(due), len(updates[0].numbers)
        if not (
            found := trace and trace.defer("step", [self], next_numbers, results=[(shape, dtypes.float64)])
        ):
            return False
        before = {x: dict(self.state[x]) for x, _ in due}
        trace.undos.append(lambda: self.state.update(before))
        for (x, _), g, update, row in zip(due, gradients, updates, found[0], strict=True):
            _run_by_ops(update, x, g, _states(x, self.state[x], update.states), row.to(x.device))
        return True

    def _guarded(self, taken: Collection[str], reflects: bool) -> Any:
        """What a traced step depends on. None if the function may read more, such as the rate."""
        if reflects or not type(self).__module__.startswith("nbtensor.optim") or not _INNER.isdisjoint(taken):
            return None
        found: list[Any] = []
        for group in self.param_groups:
            update = self._update(group)
            found += update.lines, len(group["params"])
            for x in group["params"]:
                found += x, *map(self.state.get(x, {}).get, update.states)
        return found

    def _containers(self) -> list[Any]:
        """What steps read and change. A traced function may hold one of them by another name."""
        return [self.param_groups, *self.param_groups, self.state, *self.state.values()]

    def _state_names(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        """What a parameter's state has, once it has taken a step."""
        return ()

    def _restored(self, saved: Mapping[str, Any], x: Tensor, group: Any) -> tuple[dict[str, Any], list[str]]:
        """A copy of one parameter's state, and what is wrong with it."""
        state, needed = {}, self._state_names(group)
        faults = [f"{name!r} is missing" for name in needed if name not in saved]
        for name, value in saved.items():
            if not hasattr(value, "shape") or name == "step":
                state[name] = int(value) if name == "step" else copy.deepcopy(value)
            elif name in needed and tuple(value.shape) != x.shape:
                faults.append(f"{name!r} has shape {tuple(value.shape)}, not {x.shape}")
            else:
                state[name] = Tensor(as_tensor(value, "load_state_dict"), device=x.device)
        return state, faults


def require_within(optimizer: Optimizer, limit: float = math.inf, **settings: Any) -> None:
    for name, value in settings.items():
        if not (isinstance(value, numbers.Real) and 0 <= float(value) < limit):
            raise ValueError(
                f"{type(optimizer).__name__}: {name} must be from 0 to below {limit}, not {value!r}"
            )


def _listed(params: Any, op: str) -> dict[str, list[Any]]:
    """A group's "params", and if they are pairs of a name and a tensor, its "param_names"."""
    items = [params] if isinstance(params, Tensor) else list(params)
    pairs = [x for x in items if isinstance(x, tuple) and len(x) == 2 and isinstance(x[0], str)]
    if not pairs:
        return {"params": items}
    if len(pairs) < len(items):
        raise ValueError(f"{op}: name all the parameters of a group, or none")
    return {"params": [x for _, x in pairs], "param_names": [name for name, _ in pairs]}


def _states(x: Tensor, state: dict[str, Any], names: tuple[str, ...]) -> list[Tensor]:
    """Those of these `names`, which start as zeros."""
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


def _run(update: Update, x: Tensor, states: list[Tensor], numbers: tuple[float, ...]) -> None:
    assert x.grad is not None
    kernels, dense = kernels_for(x.device), x if x._array.flags.c_contiguous else x.copy()
    arrays = [dense._array, kernels.elementwise.contiguous(x.grad._array), *(held._array for held in states)]
    if x.dtype.kind == "c":  # whose parts take their steps as two parameters would
        arrays = [shapes.restrided(a.real, (2 * a.size,), (a.itemsize // 2,)) for a in arrays]
    overwrite([dense, *states], lambda: kernels.update.run(update, arrays, [*map(float, numbers)]), "step")
    if dense is not x:
        x[...] = dense


def _run_by_ops(update: Update, x: Tensor, g: Tensor, states: list[Tensor], numbers: Tensor) -> None:
    if x.dtype.kind == "c":
        for part in (real, imag):
            _run_by_ops(update, part(x), part(g), [*map(part, states)], numbers)
        return
    dtype, names = dtypes.computed(x.dtype), ("p", "g", *update.states, *update.numbers)
    values = {name: value.astype(dtype) for name, value in zip(names, (x, g, *states, *numbers), strict=True)}
    for target, expression in (line.split(" = ") for line in update.lines):
        used = {name: dtype for name in re.findall(r"\w+", expression) if name in values}
        values[target] = evaluated(named(expression, dtype, **used), *map(values.__getitem__, used))
    for name, tensor in zip(("p", *update.states), (x, *states), strict=True):
        tensor[...] = values[name]
