"""`Module`, the base class of layers and models."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import devices, dtypes
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._exchange import display
from nbtensor._pytorch.hints import Hinted, hint_attributes
from nbtensor._reverse.backward import clear_gradients
from nbtensor._tensor import Tensor
from nbtensor.nn import _hooks, _loading
from nbtensor.nn._hooks import Hook, RemovableHandle
from nbtensor.nn._parameter import Parameter, convert_leaf
from nbtensor.nn._ties import dotted_name, error_attribute
from nbtensor.quant import QuantizedTensor


class IncompatibleKeys(NamedTuple):
    """The result of `load_state_dict`."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(Hinted):
    """The base class of layers and models.

    Assign parameters and submodules as attributes in `__init__`, and define `forward`. Modules inside a plain
    list or dict are not registered, so use `ModuleList` or `ModuleDict`.

    A shared parameter or submodule is listed once, but appears in the state dict under each of its names. An
    attribute that is a `QuantizedTensor` is saved, loaded and moved with the module.

    Examples
    --------
    >>> class Scaled(nbt.nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.inner, self.gain = nbt.nn.Linear(3, 2), nbt.nn.Parameter(1.0)
    ...
    ...     def forward(self, x):
    ...         return self.inner(x) * self.gain
    >>> [name for name, _ in Scaled().named_parameters()]
    ['gain', 'inner.weight', 'inner.bias']
    """

    training = True
    _buffers: Mapping[str, bool] = {}  # each buffer's name, and whether it is persistent
    _repr_fields: tuple[str, ...] = ()  # the attributes that the repr shows
    _quantizable: tuple[str, ...] = ()  # the weights that `forward` also accepts as quantized tensors
    _weight_dtype = dtypes.float32  # the dtype that those weights would have as floats
    _hooks_before_forward: tuple[Hook, ...] = ()
    _hooks_after_forward: tuple[Hook, ...] = ()

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """Compute the output. Call the module itself, as in ``module(x)``, so that its hooks run too."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self._hooks_before_forward or self._hooks_after_forward:
            return _hooks.call_with_hooks(self, arguments, options)
        return self.forward(*arguments, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        current = vars(self).get(name)
        parameter_type = (Parameter | QuantizedTensor) if name in self._quantizable else Parameter
        kind: type = object
        if name in self._buffers:
            kind = Tensor
        elif isinstance(current, parameter_type):
            kind = Parameter
        if name in self._quantizable and isinstance(value, QuantizedTensor):
            if isinstance(current, Parameter) and current.dtype != self._weight_dtype:
                self._weight_dtype = current.dtype
        elif not (value is None or isinstance(value, kind)):
            raise TypeError(
                f"{type(self).__name__}.{name} must stay a {kind.__name__}, "
                f"not become a {type(value).__name__}; "
                f"wrap the value in {kind.__name__}(), or write `{name}[...] = value` under no_grad()"
            )
        if isinstance(value, Module) and any(module is self for module in value.modules()):
            raise ValueError(
                f"{type(self).__name__}.{name}: a module cannot hold itself; "
                "to refer to a parent module, wrap it in a plain list"
            )
        if isinstance(value, Parameter) and name in self._buffers:
            self._buffers = {key: saved for key, saved in self._buffers.items() if key != name}
        if name in self._quantizable:
            vars(self).pop(error_attribute(name), None)
        super().__setattr__(name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def register_buffer(self, name: str, tensor: TensorLike | None, persistent: bool = True) -> None:
        """Add a buffer: a tensor that moves with the module, but is not a parameter.

        A `persistent` buffer is included in the state dict.
        """
        self._add(name, None if tensor is None else as_tensor(tensor, "register_buffer"), Tensor)
        self._buffers = {**self._buffers, name: persistent}

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter under `name`, as assigning the attribute would."""
        self._add(name, param, Parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a submodule under `name`, as assigning the attribute would."""
        self._add(name, module, Module)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call ``hook(module, args)`` before each `forward`. A result other than None replaces `args`.

        With `with_kwargs`, the call is ``hook(module, args, kwargs)``, and may return ``(args, kwargs)``.
        Hooks run in the order they were registered, but `prepend` puts this one first. The result's `remove`
        method removes the hook.
        """
        entry = Hook(hook, bool(with_kwargs))
        return _hooks.register(self, "_hooks_before_forward", entry, prepend, "register_forward_pre_hook")

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Call ``hook(module, args, output)`` after `forward`. A result other than None replaces `output`.

        With `with_kwargs`, the call is ``hook(module, args, kwargs, output)``. With `always_call`, the hook
        also runs after an exception, in which case `output` may be None. `prepend` puts this hook before the
        others. To remove the hook, call the result's `remove` method, or use it in a ``with`` statement.

        Examples
        --------
        >>> layer = nbt.nn.ReLU()
        >>> with layer.register_forward_hook(lambda module, args, output: output * 10):
        ...     layer([-1.0, 2.0])
        Tensor([ 0., 20.])
        """
        entry = Hook(hook, bool(with_kwargs), bool(always_call))
        return _hooks.register(self, "_hooks_after_forward", entry, prepend, "register_forward_hook")

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Yield the immediate submodules, with their names."""
        return _distinct((name, value) for name, value in vars(self).items() if isinstance(value, Module))

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """Yield this module and all its descendants, with their dotted names, which start with `prefix`."""
        return _distinct(self._tree(prefix))

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Yield the parameters with their dotted names: a module's own first, in the order they were set.

        The names start with `prefix`. If `recurse` is False, the parameters of submodules are left out.
        """
        return _distinct(self._tensors(prefix, recurse, Module._parameter_names))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Yield the buffers with their dotted names. The parameters are those of `named_parameters`."""
        return _distinct(self._tensors(prefix, recurse, lambda module: module._buffers))

    def children(self) -> Iterator[Module]:
        """Yield the immediate submodules."""
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Module]:
        """Yield this module and all its descendants."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Yield the parameters, including those of submodules if `recurse`."""
        return (x for _, x in self.named_parameters("", recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Yield the buffers, including those of submodules if `recurse`."""
        return (x for _, x in self.named_buffers("", recurse))

    def state_dict(self) -> dict[str, Any]:
        """Return the parameters, persistent buffers and quantized tensors, by dotted name.

        The values share memory with the module, so use `copy.deepcopy` for a snapshot.
        """
        return {
            name: x if isinstance(x, QuantizedTensor) else x.detach()
            for name, x in self._tensors("", True, Module._saved_names)
        }

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy a state dict into this module, keeping the module's dtypes and devices.

        A `QuantizedTensor` is dequantized into a float parameter. It stays quantized if the layer supports
        `quantize`, and either `assign` is set or the layer was made under `skip_init`. A weight that is
        already quantized takes a `QuantizedTensor` unchanged, and quantizes floats in its own format.

        Parameters
        ----------
        state_dict
            Tensors, arrays or quantized tensors, by dotted name.
        strict
            Whether the keys must match those of `state_dict()`. `num_batches_tracked` may always be absent.
        assign
            Share the memory of the given tensors, with their dtypes and devices, rather than copy them.
            Parameters stay the same objects, so tied weights stay tied.

        Returns
        -------
        IncompatibleKeys
            A named tuple of `missing_keys` and `unexpected_keys`.

        Raises
        ------
        RuntimeError
            If an entry has the wrong shape or dtype, or with `strict`, if a key is missing or unexpected. The
            message names every such entry, and the module is left unchanged.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"load_state_dict: needs a dict, such as nbt.load gives, not {type(state_dict).__name__}"
            )
        return IncompatibleKeys(*_loading.load(self, state_dict, strict, assign))

    def train(self, mode: bool = True) -> Self:
        """Set training mode on this module and its descendants, which affects dropout and batch norm."""
        if not isinstance(mode, bool):
            raise TypeError(f"train: mode must be True or False, not {mode!r:.60}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Set evaluation mode, which is the same as ``train(False)``."""
        return self.train(False)

    def to(self, device: Any = None, dtype: DTypeLike | None = None) -> Self:
        """Move the module to a device, or cast its floating-point parameters and buffers, in place.

        The first argument may also be a dtype, or a tensor whose device and dtype to match. Quantized tensors
        move too. Parameters and buffers stay the same objects, so existing optimizers remain valid.
        """
        if isinstance(device, Tensor):
            device, dtype = device.device, device.dtype
        elif dtype is None and (isinstance(device, np.dtype | type) or "float" in str(device)):
            device, dtype = None, device
        new_device = None if device is None else devices.as_device(device, "to")
        new_dtype = None if dtype is None else dtypes.as_dtype(dtype, "to")
        if new_dtype is not None and not dtypes.is_float(new_dtype):
            raise TypeError(f"to: a module's dtype must be a float type, not {new_dtype}")
        for x in (*self.parameters(), *self.buffers()):
            wanted = new_dtype if new_dtype is not None and dtypes.is_float(x.dtype) else x.dtype
            if wanted != x.dtype or new_device not in (None, x.device):
                convert_leaf(x, wanted, new_device or x.device)
        moved: dict[QuantizedTensor, QuantizedTensor] = {}
        for module in self.modules():
            module._move_quantized(moved, new_device, new_dtype)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients of all parameters to None, or to zeros if `set_to_none` is False."""
        clear_gradients(self.parameters(), set_to_none)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` on all parameters, to freeze or unfreeze the module."""
        for x in self.parameters():
            x.requires_grad_(requires_grad)
        return self

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Call `fn` on every submodule recursively, and then on this module."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def extra_repr(self) -> str:
        """Return the settings that the repr shows. Override this to describe your own layer."""
        values = {name: getattr(self, name) for name in self._repr_fields}
        for name in self._quantizable:
            if isinstance(x := getattr(self, name, None), QuantizedTensor):
                values["scheme"] = x.scheme
                if x.block_size:
                    values["block_size"] = x.block_size
                if getattr(self, "activations", None) == "int8":
                    values["activations"] = "int8"
        if "bias" in values:
            values["bias"] = values["bias"] is not None
        return ", ".join(f"{name}={value!r}" for name, value in values.items())

    def __repr__(self) -> str:
        children = [f"({name}): {value!r}" for name, value in vars(self).items() if isinstance(value, Module)]
        if not children:
            return f"{type(self).__name__}({self.extra_repr()})"
        lines = textwrap.indent("\n".join(filter(None, [self.extra_repr(), *children])), "  ")
        return f"{type(self).__name__}(\n{lines}\n)"

    def _repr_html_(self) -> str:
        def count(module: Module) -> str:
            held = (x for _, x in _distinct(module._tensors("", True, Module._saved_names)))
            return f"{sum(x.size for x in held if isinstance(x, Parameter | QuantizedTensor)):,}"

        rows = [
            (name, type(module).__name__, module.extra_repr(), count(module))
            for name, module in self.named_modules()
            if name
        ]
        caption = f"{type(self).__name__}({self.extra_repr()}), {count(self)} parameters"
        return display.table(caption, ["Name", "Module", "Settings", "Parameters"] if rows else [], rows)

    def _add(self, name: str, value: Any, kind: type) -> None:
        if not (value is None or isinstance(value, kind)):
            raise TypeError(
                f"{type(self).__name__}: {name!r} must be a {kind.__name__} or None, "
                f"not {type(value).__name__}"
            )
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(
                f"{type(self).__name__}: a name must be a non-empty string with no dot, not {name!r}"
            )
        if hasattr(type(self), name):
            raise ValueError(
                f"{type(self).__name__}: the name {name!r} is taken by an attribute of the class; "
                "choose another"
            )
        setattr(self, name, value)

    def _tree(self, name: str) -> Iterator[tuple[str, Module]]:
        """Yield this module and its descendants. A shared one comes once under each of its names."""
        yield name, self
        for key, value in list(vars(self).items()):
            if isinstance(value, Module):
                yield from value._tree(dotted_name(name, key))

    def _tensors(
        self, prefix: str, recurse: bool, names: Callable[[Module], Any]
    ) -> Iterator[tuple[str, Any]]:
        """Yield the attributes that `names` lists for each module, by dotted name, unless they are None."""
        for path, module in self._tree(prefix) if recurse else [(prefix, self)]:
            for name in names(module):
                if (x := vars(module).get(name)) is not None:
                    yield dotted_name(path, name), x

    def _parameter_names(self) -> list[str]:
        return [name for name, value in vars(self).items() if isinstance(value, Parameter)]

    def _saved_names(self) -> list[str]:
        weights = [name for name, x in vars(self).items() if isinstance(x, Parameter | QuantizedTensor)]
        return weights + [name for name, saved in self._buffers.items() if saved]

    def _move_quantized(self, moved: dict[QuantizedTensor, Any], device: str | None, dtype: Any) -> None:
        """Replace each quantized tensor by a copy on `device`. `moved` keeps tied weights tied."""
        attributes = vars(self)
        for name, x in list(attributes.items()):
            if isinstance(x, QuantizedTensor):
                if device not in (None, x.device):
                    if x not in moved:
                        moved[x] = x.to(device)
                    attributes[name] = moved[x]
                if dtype is not None and dtype != self._weight_dtype and name in self._quantizable:
                    self._weight_dtype = dtype


hint_attributes(Module)


def _distinct(pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, value in pairs:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
