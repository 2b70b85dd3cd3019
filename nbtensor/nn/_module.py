"""`Module`: a function with parameters, buffers and other modules as its attributes."""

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
from nbtensor.nn._parameter import Parameter, convert
from nbtensor.nn._ties import error_attribute, joined
from nbtensor.quant import QuantizedTensor


class IncompatibleKeys(NamedTuple):
    """The result of `load_state_dict`."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(Hinted):
    """The base of layers and models. Set attributes in `__init__`, and define `forward`.

    Modules in a plain list or dict are not found; use `ModuleList`. What is shared is listed once, but is in
    the state dict under each of its names. An attribute that is a quantized tensor is saved, loaded and moved
    with the module.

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
    _buffers: Mapping[str, bool] = {}  # and whether each is saved
    _shown: tuple[str, ...] = ()  # the attributes that the repr gives
    _quantizable: tuple[str, ...] = ()  # the matrices that `forward` also takes as quantized tensors
    _weight_dtype = dtypes.float32  # that those would have as floats
    _hooks_before_forward: tuple[Hook, ...] = ()
    _hooks_after_forward: tuple[Hook, ...] = ()

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """What a call computes."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self._hooks_before_forward or self._hooks_after_forward:
            return _hooks.call_with_hooks(self, arguments, options)
        return self.forward(*arguments, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        held = vars(self).get(name)
        is_parameter = isinstance(
            held, (Parameter | QuantizedTensor) if name in self._quantizable else Parameter
        )
        kind = Tensor if name in self._buffers else Parameter if is_parameter else object
        if name in self._quantizable and isinstance(value, QuantizedTensor):
            if isinstance(held, Parameter) and held.dtype != self._weight_dtype:
                self._weight_dtype = held.dtype
        elif not (value is None or isinstance(value, kind)):
            raise TypeError(
                f"{type(self).__name__}.{name} must stay a {kind.__name__}, "
                f"not become a {type(value).__name__}; "
                "wrap the value, or assign into the old one under no_grad()"
            )
        if isinstance(value, Module) and any(module is self for module in value.modules()):
            raise ValueError(
                f"{type(self).__name__}.{name}: a module cannot hold itself; keep an owner in a list"
            )
        if isinstance(value, Parameter) and name in self._buffers:
            self._buffers = {key: saved for key, saved in self._buffers.items() if key != name}
        if name in self._quantizable:
            vars(self).pop(error_attribute(name), None)
        super().__setattr__(name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def register_buffer(self, name: str, tensor: TensorLike | None, persistent: bool = True) -> None:
        """Add a tensor that moves with the module and is not learned. If `persistent`, it is saved too."""
        self._add(name, None if tensor is None else as_tensor(tensor, "register_buffer"), Tensor)
        self._buffers = {**self._buffers, name: persistent}

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Set an attribute whose name is computed."""
        self._add(name, param, Parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        """Set an attribute whose name is computed."""
        self._add(name, module, Module)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call ``hook(module, args)`` before each `forward`. A result other than None replaces `args`.

        With `with_kwargs` it is ``hook(module, args, kwargs)``, and such a result is ``(args, kwargs)``.
        Hooks run in the order they were registered, but `prepend` puts this one first.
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

        With `with_kwargs` it is ``hook(module, args, kwargs, output)``. With `always_call` it also runs
        after an error, when `output` may be None.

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
        """Yield the modules that are attributes of this one, with their names."""
        return _distinct((name, value) for name, value in vars(self).items() if isinstance(value, Module))

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """Yield this module and all within it, with their dotted names."""
        return _distinct(self._tree(prefix))

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Yield the parameters with their dotted names: a module's own first, in the order they were set."""
        return _distinct(self._tensors(prefix, recurse, Module._parameter_names))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Yield the buffers with their dotted names."""
        return _distinct(self._tensors(prefix, recurse, lambda module: module._buffers))

    def children(self) -> Iterator[Module]:
        """Yield `named_children` without the names."""
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Module]:
        """Yield `named_modules` without the names."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Yield `named_parameters` without the names."""
        return (x for _, x in self.named_parameters("", recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Yield `named_buffers` without the names."""
        return (x for _, x in self.named_buffers("", recurse))

    def state_dict(self) -> dict[str, Any]:
        """Return the parameters, buffers and quantized tensors by name, over the same memory.

        A snapshot needs `deepcopy`.
        """
        return {
            name: x if isinstance(x, QuantizedTensor) else x.detach()
            for name, x in self._tensors("", True, Module._saved_names)
        }

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy in tensors, arrays or quantized tensors, keeping this module's dtypes and devices.

        A quantized tensor is decoded into a float parameter. But a layer that `quantize` can change takes it
        as it is with `assign`, or if it was made under `skip_init`. A quantized weight also takes it as it
        is, and quantizes floats in its own format. `num_batches_tracked` may be absent.

        Parameters
        ----------
        assign
            Share the memory of the given tensors, with their dtypes and devices, rather than copy them.
            Parameters stay the same objects, so ties hold.

        Raises
        ------
        RuntimeError
            Naming each entry that does not fit, and if `strict`, each that is missing or extra. Then nothing
            has changed.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"load_state_dict: needs a dict, such as nbt.load gives, not {type(state_dict).__name__}"
            )
        return IncompatibleKeys(*_loading.load(self, state_dict, strict, assign))

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and in all modules within, which dropout and batch norm go by."""
        if not isinstance(mode, bool):
            raise TypeError(f"train: mode must be True or False, not {mode!r:.60}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Return ``train(False)``."""
        return self.train(False)

    def to(self, device: Any = None, dtype: DTypeLike | None = None) -> Self:
        """Move the parameters, buffers and quantized tensors, and convert those of floats.

        A dtype, or a tensor to match, may come first. Parameters and buffers stay the same objects, so
        optimizers follow them.
        """
        if isinstance(device, Tensor):
            device, dtype = device.device, device.dtype
        elif dtype is None and (isinstance(device, np.dtype | type) or "float" in str(device)):
            device, dtype = None, device
        place = None if device is None else devices.as_device(device, "to")
        kind = None if dtype is None else dtypes.as_dtype(dtype, "to")
        if kind is not None and not dtypes.is_float(kind):
            raise TypeError(f"to: a module's dtype must be a float type, not {kind}")
        for x in (*self.parameters(), *self.buffers()):
            wanted = kind if kind is not None and dtypes.is_float(x.dtype) else x.dtype
            if wanted != x.dtype or place not in (None, x.device):
                convert(x, wanted, place or x.device)
        moved: dict[QuantizedTensor, QuantizedTensor] = {}
        for module in self.modules():
            module._convert_codes(moved, place, kind)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients of all parameters, or fill them with zeros."""
        clear_gradients(self.parameters(), set_to_none)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw all parameters."""
        for x in self.parameters():
            x.requires_grad_(requires_grad)
        return self

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Call `fn` on each module within, and then on this one."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def extra_repr(self) -> str:
        """Return the settings that the repr shows."""
        values = {name: getattr(self, name) for name in self._shown}
        for name in self._quantizable:
            if isinstance(x := getattr(self, name, None), QuantizedTensor):
                values |= {"scheme": x.scheme} | ({"block_size": x.block_size} if x.block_size else {})
                values |= {"activations": "int8"} if getattr(self, "activations", None) == "int8" else {}
        return ", ".join(f"{k}={v is not None if k == 'bias' else v!r}" for k, v in values.items())

    def __repr__(self) -> str:
        children = [f"({name}): {value!r}" for name, value in vars(self).items() if isinstance(value, Module)]
        lines = textwrap.indent("\n".join(filter(None, [self.extra_repr(), *children])), "  ")
        return (
            f"{type(self).__name__}(\n{lines}\n)"
            if children
            else f"{type(self).__name__}({self.extra_repr()})"
        )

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
            raise TypeError(f"{type(self).__name__}: needs a {kind.__name__}, not {type(value).__name__}")
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise ValueError(f"{type(self).__name__}: the name {name!r} is empty, has a dot, or is taken")
        setattr(self, name, value)

    def _tree(self, name: str) -> Iterator[tuple[str, Module]]:
        yield name, self
        for key, value in list(vars(self).items()):
            if isinstance(value, Module):
                yield from value._tree(joined(name, key))

    def _tensors(
        self, prefix: str, recurse: bool, names: Callable[[Module], Any]
    ) -> Iterator[tuple[str, Any]]:
        for path, module in self._tree(prefix) if recurse else [(prefix, self)]:
            yield from ((joined(path, k), x) for k in names(module) if (x := vars(module).get(k)) is not None)

    def _parameter_names(self) -> list[str]:
        return [name for name, value in vars(self).items() if isinstance(value, Parameter)]

    def _saved_names(self) -> list[str]:
        weights = [name for name, x in vars(self).items() if isinstance(x, Parameter | QuantizedTensor)]
        return weights + [name for name, saved in self._buffers.items() if saved]

    def _convert_codes(self, moved: dict[QuantizedTensor, Any], place: str | None, kind: Any) -> None:
        """Quantized tensors are frozen, so each is replaced, by what `moved` has for it if it is tied."""
        own = vars(self)
        for name, x in list(own.items()):
            if isinstance(x, QuantizedTensor):
                if place not in (None, x.device):
                    own[name] = moved[x] = moved[x] if x in moved else x.to(place)
                if kind is not None and kind != self._weight_dtype and name in self._quantizable:
                    self._weight_dtype = kind


hint_attributes(Module)


def _distinct(pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, value in pairs:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
