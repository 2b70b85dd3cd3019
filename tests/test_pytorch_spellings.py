"""PyTorch's spelling of something raises an error that names ours, and ours does the same thing."""

import abc
import ast
import functools
import inspect
import pickle
import pydoc
import re
import typing

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn
from nbtensor._pytorch.spellings import KEYWORDS, SPELLINGS
from tests.checks import ROOT, assert_same
from tools import public_names

ARRAYS = {
    "x": np.float32([[0.9, -0.4, 1.7], [0.3, 2.5, -1.2]]),
    "y": np.float32([[0.25, 0.5, 0.75], [0.3, 0.125, 1.0]]),
    "mask": np.array([[True, False, True], [False, False, True]]),
    "index": np.array([[2, 0, 1], [1, 2, 0]]),
    "rows": np.array([1, 1]),
    "images": np.arange(16, dtype=np.float32).reshape(2, 2, 2, 2),
}
NEEDS_A_GPU = {"x.cuda()", "model.cuda()", "x.pin_memory()"}
UNPREDICTABLE = re.compile(r"rng\.|normal_|uniform_|empty\(\W?\d|dropout")
NOT_COMPARED = re.compile(
    r"seed|Generator|_mode|_enabled|Function|compile|checkpoint|_cache|Buffer|device\(|^torch\.\w+$"
)


def evaluate(code, library):
    """Run `code` with `library`, and return the value of an expression, or else `x` after the statements."""
    scope = {name: library.asarray(array.copy()) for name, array in ARRAYS.items()}
    model = library.nn.Sequential(library.nn.Linear(3, 2))
    model.load_state_dict({"0.weight": scope["y"], "0.bias": scope["x"][:, 0]})
    w = library.asarray(ARRAYS["y"].copy()).requires_grad_()
    scope |= {"torch": library, "nbt": library, "nn": library.nn, "F": library.nn.functional, "np": np}
    scope |= {"model": model, "w": w, "loss": (w * w).sum(), "array": ARRAYS["x"]}
    scope["rng"] = nbt.random.default_rng(0)
    if isinstance(ast.parse(code).body[-1], ast.Expr) and ";" not in code:
        return scope["x"] if (value := eval(code, scope)) is None and "_module" not in code else value
    exec(code, scope)
    return scope["x"]


def values_and_dtypes(value):
    """Return pairs of values and a dtype's name, in a form that both libraries share."""
    if isinstance(value, tuple | list):
        return [pair for item in value for pair in values_and_dtypes(item)]
    if hasattr(value, "state_dict"):
        return values_and_dtypes(list(value.state_dict().values()))
    if not hasattr(value, "dtype"):
        return [(np.array(value or 0), type(value).__name__)]
    return [(np.array(value.tolist()), str(value.dtype).removeprefix("torch."))]


@pytest.mark.parametrize("theirs", SPELLINGS)
def test_each_spelling_raises_an_error_with_ours(theirs):
    with pytest.raises((AttributeError, TypeError, ValueError)) as caught:
        evaluate(theirs, nbt)
    assert f"`{SPELLINGS[theirs]}`" in str(caught.value)


@pytest.mark.parametrize("theirs", sorted(SPELLINGS.keys() - NEEDS_A_GPU))
def test_each_suggestion_runs(theirs):
    assert evaluate(SPELLINGS[theirs], nbt) is not None or "register_module" in theirs


@pytest.mark.parametrize(
    "theirs", [s for s in SPELLINGS if s not in NEEDS_A_GPU and not NOT_COMPARED.search(s)]
)
def test_each_suggestion_gives_what_pytorch_does(theirs):
    torch, ours = pytest.importorskip("torch"), SPELLINGS[theirs]
    pairs = zip(
        values_and_dtypes(evaluate(ours, nbt)), values_and_dtypes(evaluate(theirs, torch)), strict=True
    )
    for (got, dtype), (expected, wanted) in pairs:
        assert (got.shape, dtype) == (expected.shape, wanted)
        if not UNPREDICTABLE.search(ours):
            np.testing.assert_allclose(got, expected, 1e-5, 1e-6)


def test_the_manual_shows_rows_of_the_table():
    section = (ROOT / "docs" / "pytorch.md").read_text().partition("## Spellings")[2].partition("\n## ")[0]
    rows = dict(re.findall(r"(?m)^\| `([^`]+)` \| `([^`]+)` \|$", section))
    assert len(rows) == section.count("\n| `") > 20
    assert rows.items() <= SPELLINGS.items()


@functools.cache
def public_callables():
    modules = [module for module in public_names.modules() if ".compat" not in module]
    found = {f"{module}.{name}": value for module in modules for name, value in public_names.members(module)}
    return {name: value for name, value in found.items() if public_names.parameters(value)}


@pytest.mark.parametrize(
    ("ours", "theirs"), [("axis", "dim"), ("keepdims", "keepdim"), ("start_axis", "start_dim")]
)
def test_every_public_call_suggests_our_keyword_for_pytorchs(ours, theirs):
    signatures = {value: inspect.signature(value).parameters for value in public_callables().values()}
    calls = [(value, parameters) for value, parameters in signatures.items() if ours in parameters]
    assert calls
    for call, parameters in calls:
        needed = [p for p in parameters.values() if p.default is p.empty and p.kind is not p.VAR_POSITIONAL]
        arguments = [None for p in needed if p.kind is not p.KEYWORD_ONLY]
        options = {p.name: None for p in needed if p.kind is p.KEYWORD_ONLY}
        with pytest.raises(
            TypeError, match=f"argument '{theirs}'; for PyTorch's `{theirs}=`, write `{ours}=`"
        ):
            call(*arguments, **options, **{theirs: 1})


def test_every_keyword_that_is_suggested_exists():
    taken = {name for value in public_callables().values() for name in inspect.signature(value).parameters}
    assert {name for names in KEYWORDS.values() for name in names} <= taken


@pytest.mark.parametrize(
    ("code", "error", "ending"),
    [
        ("x.sum(dim=1, keepdim=True)", TypeError, "`axis=`; for PyTorch's `keepdim=`, write `keepdims=`"),
        (
            "x.swapaxes(dim1=0, dim0=1)",
            TypeError,
            "`dim0=`, write `axis1=`; for PyTorch's `dim1=`, write `axis2=`",
        ),
        (
            "x.diagonal(dim1=0, dim2=1)",
            TypeError,
            "`dim1=`, write `axis1=`; for PyTorch's `dim2=`, write `axis2=`",
        ),
        ("nbt.roll(x, shifts=1, dims=0)", TypeError, "`axis=`; for PyTorch's `shifts=`, write `shift=`"),
        ("nbt.triu(x, diagonal=1)", TypeError, "write `k=`"),
        ("nbt.fft.fft2(x, dim=(0, 1))", TypeError, "write `axes=`"),
        ("x.flatten(start_dim=1)", TypeError, "write `x.reshape(len(x), -1)`"),
        ("nn.LogSoftmax(dim=1)", TypeError, "write `axis=`"),
        ("nbt.zeros(2, 3, 4)", TypeError, "write `nbt.zeros((2, 3), nbt.float32)`"),
        ("images.transpose(1, 2)", ValueError, "use swapaxes"),
        ("nbt.unsqueeze(x, 1)", AttributeError, "write `nbt.expand_dims(x, 1)`"),
        ("nbt.randn(3)", AttributeError, "with `rng = nbt.random.default_rng(seed)`"),
        ("model[0].weight.numel()", AttributeError, "write `x.size`"),
        # Other mistakes get no advice.
        ("x.max(axes=1)", TypeError, "max() got an unexpected keyword argument 'axes'"),
        ("x.log_softmax(0, 1)", TypeError, "takes from 1 to 2 positional arguments but 3 were given"),
        ("nbt.swapaxes(x, 0)", TypeError, "missing 1 required positional argument: 'axis2'"),
        ("x.to('tpu')", ValueError, "or 'cuda:N'"),
        ("x.nothing", AttributeError, "'Tensor' object has no attribute 'nothing'"),
        ("F.nothing", AttributeError, "module 'nbtensor.nn.functional' has no attribute 'nothing'"),
    ],
)
def test_an_error_ends_with_advice_only_for_a_pytorch_spelling(code, error, ending):
    with pytest.raises(error, match=re.escape(ending) + "$"):
        evaluate(code, nbt)


def test_pytorchs_names_are_invisible_to_introspection():
    @typing.runtime_checkable
    class Torchlike(typing.Protocol):
        def unsqueeze(self): ...

    x = nbt.ones(2)
    for owner, name in [(x, "unsqueeze"), (nbt.Tensor, "unsqueeze"), (nn.ReLU(), "cuda"), (nbt, "cat")]:
        assert not hasattr(owner, name)
        assert name not in dir(owner)
    assert "unsqueeze" not in pydoc.render_doc(nbt.Tensor)
    assert not isinstance(x, Torchlike)
    with pytest.raises(ImportError):
        from nbtensor import cat  # noqa: F401


def test_tensor_and_module_have_no_getattr_or_metaclass():
    """A `__getattr__` or a metaclass would slow down every op."""
    for kind in (nbt.Tensor, nn.Module):
        assert type(kind) is type
        assert not hasattr(kind, "__getattr__")


def test_programs_may_use_the_names_themselves():
    class Mixin(abc.ABC):  # noqa: B024
        def half(self):
            return "mine"

    class Wide(nbt.Tensor, Mixin):
        def numel(self):
            return self.size

    class Model(nn.Module, Mixin):
        pass

    x, model = Wide([1.0, 2.0]), Model()
    x.values = "kept"
    model.add_module("cpu", nn.ReLU())
    assert (x.half(), x.numel(), x.values, model.half()) == ("mine", 2, "kept", "mine")
    assert list(model.children()) == [model.cpu]


def test_a_fused_function_sees_such_an_attribute_change():
    x = nbt.ones(3)
    scaled = nbt.fuse(lambda x: x.sum(axis=0) * x.dim, strict=True)
    for x.dim in (2.0, 2.0, 3.0):
        assert_same(scaled(x), 3 * x.dim)


def test_public_functions_keep_their_identity():
    assert nbt.amax is nbt.max is nbt.Tensor.max
    assert nn.functional.softmax is nbt.softmax
    functions = [value for value in public_callables().values() if hasattr(value, "__wrapped__")]
    assert nbt.sum in functions
    assert all(pickle.loads(pickle.dumps(function)) is function for function in functions)
