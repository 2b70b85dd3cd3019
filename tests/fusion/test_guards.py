"""A replay is never stale: what a fused function reads is checked, or else it runs eagerly and says why."""

import dataclasses
import enum
import functools
import importlib
import math
import operator
import string
import sys
import time
import types

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._runtime import native
from tests.fusion.replays import assert_alike, replayed

T = nbt.Tensor


def cubes(x):
    return (x**3).sum()


@pytest.mark.parametrize(
    "transform",
    [
        nbt.grad(cubes),
        nbt.value_and_grad(cubes),
        nbt.jacobian(nbt.sin),
        nbt.hessian(cubes),
        lambda x: nbt.jvp(cubes, [x], [x]),
        lambda x: nbt.vjp(nbt.tanh, x)[1](x),
        lambda x: nbt.grad(nbt.autograd.checkpoint(cubes))(x),
    ],
)
def test_a_transform_of_a_computed_value(transform):
    function = nbt.fuse(lambda q: transform(2 * q))
    assert_alike(function(T([1.0, 2.0])), transform(T([2.0, 4.0])))
    assert_alike(replayed(function, T([3.0, 1.0])), transform(T([6.0, 2.0])))


def test_a_list_of_traced_values():
    function = nbt.fuse(lambda a, v: nbt.asarray([[nbt.cos(a), -nbt.sin(a)], [nbt.sin(a), nbt.cos(a)]]) @ v)
    function(T(0.0), T([1.0, 0.0]))
    assert_alike(replayed(function, T(1.0), T([1.0, 0.0])), T([math.cos(1), math.sin(1)]))


def test_a_length_that_depends_on_values():
    function, x = nbt.fuse(lambda x, a: len(nbt.nonzero(x > a)[0])), nbt.arange(5)
    with pytest.warns(nbt.PerformanceWarning, match="nonzero") as caught:
        assert [function(x, T(a)) for a in range(3)] == [4, 3, 2]
    assert len(caught) == 1


def test_an_array_that_changes_after_an_op_has_read_it():
    @nbt.fuse
    def function(x):
        s = np.ones(3)
        y = x * s
        s[:] = 5
        return y, x * s

    for run in (function, lambda x: replayed(function, x)):
        assert [y.tolist() for y in run(nbt.ones(3))] == [[1, 1, 1], [5, 5, 5]]


def test_a_captured_array_is_read_afresh_by_a_replay():
    data, index = np.ones(3), np.array([0, 1])
    function = nbt.fuse(lambda x: (x * data)[index], strict=True)
    function(nbt.arange(3.0))
    data[:], index[:] = 2, [2, 1]
    assert replayed(function, nbt.arange(3.0)).tolist() == [4, 2]


def test_what_numpy_computes_from_a_captured_array_is_not_stale():
    data = np.ones(3)
    function = nbt.fuse(lambda x: x * data + np.exp(data).sum() * data[0], strict=True)
    for value in (1, 1, 2, 0):
        data[:] = value
        assert_alike(function(nbt.ones(3)), function.__wrapped__(nbt.ones(3)))


class Holder:
    pass


@pytest.mark.parametrize("make", [lambda: types.ModuleType("config"), lambda: type("Config", (), {}), Holder])
def test_a_setting_is_guarded_however_it_is_reached(make):
    config = make()
    config.args = types.SimpleNamespace(scale=2.0)
    function = nbt.fuse(lambda x: x * config.args.scale, strict=True)
    assert function(T(1.0)) == replayed(function, T(1.0)) == 2
    config.args.scale = 3.0
    assert function(T(1.0)) == 3
    config.args = types.SimpleNamespace(scale=4.0)
    assert function(T(1.0)) == 4


def test_each_instance_has_the_number_that_its_first_call_set():
    class Scaled:
        def __init__(self, size):
            self.size = size

        @nbt.fuse
        def __call__(self, x):
            if not hasattr(self, "scale"):
                self.scale = 2.0 * self.size
            return x * self.scale

    models = Scaled(1), Scaled(5), Scaled(5)
    assert [model(T(1.0)).item() for model in models for _ in range(3)] == [2] * 3 + [10] * 6
    assert models[2].scale == 10


def test_a_counter_warns_once_and_keeps_counting():
    class Clock:
        t = 0

        def tick(self, x):
            self.t += 1
            return x * self.t

    function = nbt.fuse(Clock().tick)
    with pytest.warns(nbt.PerformanceWarning, match=r"changes `.*\.t`") as caught:
        assert [function(T(1.0)).item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    assert len(caught) == 1
    strict = nbt.fuse(Clock().tick, strict=True)
    with pytest.raises(RuntimeError, match="changes"):
        strict(T(1.0)), strict(T(1.0))


def test_a_dict_whose_items_are_its_attributes():
    class Settings(dict):
        __getattr__ = dict.__getitem__

    settings = Settings(scale=2.0)
    function = nbt.fuse(lambda x: x * settings.scale, strict=True)
    assert function(T(1.0)) == replayed(function, T(1.0)) == 2
    settings["scale"] = 3.0
    assert function(T(1.0)) == 3


def test_a_getattr_method_is_guarded_only_if_it_keeps_running():
    class Lazy:
        def __getattr__(self, name):
            setattr(self, name, getattr(importlib.import_module("nbtensor"), name))
            return getattr(self, name)

    class Forwarding:
        def __getattr__(self, name):
            return table[name]

    xp, settings, table = Lazy(), Forwarding(), {"scale": 2.0}
    lazy, forwarded = nbt.fuse(lambda x: xp.exp(x), strict=True), nbt.fuse(lambda x: x * settings.scale)
    assert lazy(T(0.0)) == lazy(T(0.0)) == replayed(lazy, T(0.0)) == 1
    for table["scale"] in (2.0, 3.0, 3.0, 4.0):
        assert forwarded(T(1.0)) == table["scale"]


@pytest.mark.filterwarnings("ignore::nbtensor.PerformanceWarning")
def test_what_a_format_string_or_a_metaclass_reads_is_not_stale():
    class Making(type):
        def __call__(cls):
            return table["scale"]

    settings, table, made = types.SimpleNamespace(k=2), {"scale": 1}, Making("Made", (), {})
    formatted = nbt.fuse(lambda x: x * int("{0.k}".format(settings)))  # noqa: UP030, UP032
    scaled = nbt.fuse(lambda x: x * made())
    for settings.k in (2, 3):
        table["scale"] = settings.k
        assert formatted(T(1.0)) == scaled(T(1.0)) == settings.k


def test_the_time_module_is_refused_but_not_an_attribute_named_time():
    @dataclasses.dataclass
    class Constants:
        time: float

    c = Constants(3.0)
    function = nbt.fuse(lambda a: a * c.time, strict=True)
    assert function(T(1.0)) == replayed(function, T(1.0)) == 3
    with pytest.raises(RuntimeError, match="`time`"):
        nbt.fuse(lambda a: a * time.time(), strict=True)(T(1.0))


def test_a_number_that_keeps_changing_ends_the_tracing():
    function = nbt.fuse(lambda x, rate: x * rate)
    with pytest.warns(nbt.PerformanceWarning, match="`rate` differs at every call") as caught:
        assert [function(T(1.0), float(k)).item() for k in range(20)] == list(range(20))
    assert len(caught) == 1


def test_explain_says_why_a_call_was_not_replayed():
    scale = 2.0
    function = nbt.fuse(lambda x: nbt.exp(x) * scale)
    assert nbt.explain(function, T(1.0)).reasons == ["traced, at its first call"]
    scale = 3.0
    assert nbt.explain(function, T(1.0)).reasons == ["traced again, because scale changed"]
    assert "map[exp]" in nbt.explain(function, T(1.0)).graph


def test_the_graph_of_an_unrolled_integrator_grows_linearly():
    def integrate(u, steps, h=0.01):
        def rate(u):
            return nbt.stack([u[0] - u[0] * u[1], u[0] * u[1] - 3 * u[1]])

        for _ in range(steps):
            b = rate(u + h / 2 * (a := rate(u)))
            c = rate(u + h / 2 * b)
            u = u + h / 6 * (a + 2 * b + 2 * c + rate(u + h * c))
        return u

    function, u = nbt.fuse(integrate), T([1.0, 2.0])
    ops = [sum(len(step.ops) for step in nbt.explain(function, u, steps).steps) for steps in (5, 10, 20)]
    assert ops[2] < 2.2 * ops[1] < 2.2**2 * ops[0]
    assert_alike(replayed(function, u, 20), integrate(u, 20))


def test_a_long_loop_of_writes_needs_few_kernels():
    def decay(a, iterations):
        beta = nbt.ones_like(a)
        for _ in range(iterations):
            beta *= 1 - a * a
        return beta

    function, a, before = nbt.fuse(decay), nbt.full(40, 0.01), native.loaded()
    assert_alike(function(a, 1000), decay(a, 1000))
    assert len({step.source for step in nbt.explain(function, a, 1000).steps}) <= 4
    assert len(native.loaded()) - len(before) <= 8


def test_numpy_bools_and_extremes_in_a_scalar_function():
    assert nbt.elementwise(lambda x: x if ~np.isnan(x) else 0.0)([1.0, math.nan]).tolist() == [1, 0]
    assert math.isnan(nbt.elementwise(lambda x: np.max((2.0, x)))(math.nan).item())


def test_a_chain_of_comparisons_stops_at_the_first_that_fails():
    def steps(n):
        count = 0
        while n != 1:
            n, count = 3 * n + 1 if n % 2 else n // 2, count + 1
        return count

    assert nbt.elementwise(lambda n: 0 < n < steps(n))([0, 3, 4]).tolist() == [False, True, False]


def test_a_uint64_that_does_not_fit_raises():
    function = nbt.elementwise(lambda a: a > 0)
    assert function(np.array([5], np.uint64)).tolist() == [True]
    with pytest.raises(OverflowError, match="uint64"):
        function(np.array([2**63 + 5], np.uint64))


def test_a_helper_whose_file_has_changed_raises(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "edited_helper.py").write_text("def scaled(x):\n    return x * 2\n")
    helper = importlib.import_module("edited_helper")
    del sys.modules["edited_helper"]
    file.write_text("def scaled(x):\n    return x * 3\n")
    with pytest.raises(TypeError, match="has changed"):
        nbt.elementwise(lambda x: helper.scaled(x))(1.0)


def test_an_array_indexed_in_a_loop_points_to_njit():
    observed = np.zeros(1000)

    def total(x):
        for i in range(len(observed)):
            x += observed[i]
        return x

    with pytest.raises(TypeError, match=r"(?s)njit.*observed\[i\]"):
        nbt.elementwise(total)(1.0)


@dataclasses.dataclass
class Settings:
    method: str


@pytest.mark.parametrize("kind", [Settings, types.SimpleNamespace])
@pytest.mark.parametrize("text", [lambda s: repr(s), lambda s: f"{s}", lambda s: "%s" % (s,)])  # noqa: UP031
def test_an_attribute_that_only_formatting_reads_is_guarded(kind, text):
    settings = kind(method="ab")
    function = nbt.fuse(lambda x: x * len(text(settings)), strict=True)
    before = function(T(1.0)).item()
    settings.method = "abcd"
    assert function(T(1.0)).item() == before + 2


GET_METHOD, TEMPLATE = operator.attrgetter("method"), "{0.method}"


@pytest.mark.parametrize(
    "text",
    [GET_METHOD, lambda s: TEMPLATE.format(s), lambda s: "{0[0].method}".format([s])],  # noqa: UP030, UP032
)
def test_an_attribute_that_only_a_string_names_is_guarded(text):
    settings = Settings(method="ab")
    function = nbt.fuse(lambda x: x * len(text(settings)), strict=True)
    assert function(T(1.0)).item() == replayed(function, T(1.0)).item() == 2
    settings.method = "abcd"
    assert function(T(1.0)).item() == 4


class Labelled:
    def __init__(self):
        self.caption = "ab"

    def __repr__(self):
        return self.caption


def _holding(held, use):
    return lambda s: use(held, s)


@pytest.mark.parametrize(
    ("held", "use"),
    [
        (string.Template("$a"), lambda t, s: t.substitute(a=s)),
        (string.Template("$a").safe_substitute, lambda f, s: f(a=s)),
        (string.Formatter(), lambda f, s: f.vformat("{0}", (s,), {})),
        ("%s", operator.mod),
        ("%+s", operator.mod),
        ("%(a b)s", lambda t, s: t % {"a b": s}),
        ("{}".format, operator.call),
        (str, operator.call),
        (repr, operator.call),
        (None, lambda _, s: s.__repr__()),
        (0, lambda k, s: ("%s", "%r")[k] % s),
    ],
)
def test_an_attribute_that_only_indirect_formatting_reads_is_guarded(held, use):
    labelled, text = Labelled(), _holding(held, use)
    function = nbt.fuse(lambda x: x * len(text(labelled)), strict=True)
    assert function(T(1.0)).item() == replayed(function, T(1.0)).item() == 2
    labelled.caption = "abcd"
    assert function(T(1.0)).item() == 4


@pytest.mark.parametrize(
    ("held", "use"),
    [
        ("{0.caption}".format, operator.call),
        (functools.partial(str.format, "{0.caption}"), operator.call),
        (("{0.caption}",), lambda t, s: t[0].format(s)),
        (["{0.caption}"] * 9, lambda t, s: t[0].format(s)),
        (np.str_("{0.caption}"), lambda t, s: t.format(s)),
        ("{0[a b].caption}", lambda t, s: t.format({"a b": s})),
        ("{0.caption}", lambda t, s: string.Formatter().vformat(t, (s,), {})),
        (None, lambda _, s, t="{0.caption}": t.format(s)),
        (0, lambda k, s: ("{0.caption}", "")[k].format(s)),
        (object.__getattribute__, lambda f, s: f(s, "caption")),
        (operator.attrgetter, lambda f, s: f("caption")(s)),
    ],
)
def test_an_attribute_that_only_a_held_string_names_is_guarded(held, use):
    plain, text = type("Plain", (), {})(), _holding(held, use)
    plain.caption = "ab"
    function = nbt.fuse(lambda x: x * len(text(plain)), strict=True)
    assert function(T(1.0)).item() == replayed(function, T(1.0)).item() == 2
    plain.caption = "abcd"
    assert function(T(1.0)).item() == 4


def test_a_string_that_is_never_formatted_leaves_other_attributes_unguarded():
    labelled, patterns = Labelled(), ("{0.caption}", "10% slower")
    labelled.rate, labelled.clock = 2.0, time.time
    function = nbt.fuse(lambda x: x * labelled.rate * len(patterns), strict=True)
    assert function(T(1.0)).item() == 4
    labelled.caption = "abcd"
    assert replayed(function, T(1.0)).item() == 4


@pytest.mark.parametrize("base", [enum.IntEnum, enum.StrEnum])
def test_an_enum_does_not_count_as_formatting(base):
    mode, settings = base("Mode", "FAST SLOW"), types.SimpleNamespace(rate=2.0, clock=time.time)
    function = nbt.fuse(lambda x, s: x * s.rate if mode.FAST != mode.SLOW else x, strict=True)
    assert function(T(1.0), settings).item() == replayed(function, T(1.0), settings).item() == 2


def test_what_a_member_of_an_enum_holds_is_guarded():
    class Mode(enum.Enum):
        FAST = [2.0]  # noqa: RUF012

    Mode.FAST.gain, Mode.FAST.following = 1.0, Mode.FAST
    function = nbt.fuse(lambda x: x * Mode.FAST.following.gain * Mode.FAST.value[0], strict=True)
    assert function(T(1.0)).item() == replayed(function, T(1.0)).item() == 2
    Mode.FAST.gain = 5.0
    assert function(T(1.0)).item() == 10
    Mode.FAST.value[0] = 3.0
    assert function(T(1.0)).item() == 15


def test_an_attribute_that_a_member_of_an_enum_gains_is_guarded():
    mode = enum.Enum("Mode", "FAST")
    mode.gain = 1.0
    function = nbt.fuse(lambda x: x * mode.FAST.gain, strict=True)
    assert function(T(1.0)).item() == replayed(function, T(1.0)).item() == 1
    mode.FAST.gain = 5.0
    assert function(T(1.0)).item() == 5


def test_an_attribute_that_only_a_comparison_reads_is_guarded():
    settings, default = types.SimpleNamespace(rate=1), types.SimpleNamespace(rate=1)
    function = nbt.fuse(lambda x: x if settings == default else -x, strict=True)
    assert function(T(1.0)).item() == 1
    settings.rate = 2
    assert function(T(1.0)).item() == -1


def test_a_list_that_is_returned_twice_is_one_list():
    function = nbt.fuse(lambda x: (items := [x + 1], {"again": items}), strict=True)
    function(T(1.0))
    first, second = replayed(function, T(2.0))
    assert first is second["again"] and first[0].item() == 3
