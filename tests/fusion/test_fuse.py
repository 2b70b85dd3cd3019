"""What is fused, what is replayed, and that both give what the eager function does."""

import concurrent.futures
import gc
import pickle
import random
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings

import nbtensor as nbt
from nbtensor._compile import fuse
from nbtensor._runtime import native
from tests.checks import assert_close, assert_gradients, assert_same, guarded, run_python, tracked
from tests.fusion.graphs import GRAPHS, assert_fuses

runs_eagerly = pytest.mark.filterwarnings("ignore::nbtensor.PerformanceWarning")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def kernels(function, *arguments):
    return [step for step in nbt.explain(function, *arguments).steps if step.source]


@nbt.fuse
def density(x, y):
    offsets = x[:, None] - y
    return nbt.exp(-(offsets * offsets).sum(2)).sum(1)


def gradients(x, y):
    return density(x, y).sum().gradient(x, y)


@settings(max_examples=25)
@given(GRAPHS)
def test_random_graphs(graph):
    assert_fuses(graph, "cpu")


@pytest.mark.parametrize("sizes", [(30, 600, 3), (300, 7, 2), (3, 5, 40), (1, 20, 1)])
def test_a_kernel_sum_at_any_sizes(sizes, path):
    x, y = tracked(normal(sizes[0], sizes[2]) / 4), tracked(normal(*sizes[1:], seed=1) / 4)
    plain = density.__wrapped__(x, y)
    for ours, theirs in zip(
        [density(x, y), *gradients(x, y)], [plain, *plain.sum().gradient(x, y)], strict=True
    ):
        assert_close(ours, theirs, 1000)


def test_second_derivatives_and_forward_mode():
    assert_gradients(density, [normal(4, 2), normal(5, 2, seed=1)], 2)


def test_each_pass_is_one_kernel_that_holds_no_broadcast():
    x, y = (tracked(normal(30_000, 3, seed=seed), nbt.float32) for seed in range(2))
    steps = kernels(gradients, tracked(x[:20]), tracked(y[:30]))
    assert [step.shape for step in steps if step.shape[:2] == (20, 30)] == [(20, 30), (20, 30, 3)]
    nbt.empty_cache()
    tracemalloc.start()
    try:
        found = density(x, y)
        for_x, _ = found.sum().gradient(x, y)
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
    row = density.__wrapped__(x[-1:], y)
    assert_close(found[-1:], row)
    assert_close(for_x[-1], row.gradient(x)[0][-1], 1000)


@pytest.mark.parametrize(
    "reduce",
    [
        lambda d: nbt.linalg.vector_norm(d, axis=2).min(1),
        lambda d: nbt.logsumexp(d[..., 0] * d[..., 1], 0),
        lambda d: (nbt.softmax(-(d * d).sum(2))[..., None] * d).sum(1),
        lambda d: d.T.std((0, 1)),
        lambda d: abs(d).sum(2).argmin(1),
        lambda d: (d > 0).all(2).any(0),
    ],
)
def test_other_reductions_and_views_hold_no_broadcast(reduce):
    def plain(x, y):
        return reduce(x[:, None] - y)

    def results(function):
        out = function(x, y)
        return [out, *(out.sum().gradient(x, y) if out.requires_grad else ())]

    x, y, fused = tracked(normal(700, 2)), tracked(normal(800, 2, seed=1)), nbt.fuse(plain)
    for ours, theirs in zip(results(fused), results(plain), strict=True):
        assert_close(ours, theirs, 1e4)
    nbt.empty_cache()
    tracemalloc.start()
    try:
        results(fused)
        assert tracemalloc.get_traced_memory()[1] < 700 * 800 * 2
    finally:
        tracemalloc.stop()


def test_work_is_hoisted_and_shared():
    function = nbt.fuse(lambda x, row, s: nbt.sqrt(x + 1) * nbt.sqrt(x + 1) * nbt.exp(row) * nbt.log(s))
    found = nbt.explain(function, nbt.ones((20, 30)), nbt.ones(30), nbt.ones(()))
    assert str(found) == "fused over (30,): exp\nfused over (20, 30): add, sqrt, multiply x3, log"
    assert found.source.count("math.sqrt(") == 1 and found.source.index("(log(") < found.source.rindex(
        "    for "
    )


def test_sums_are_accurate_and_the_same_on_any_threads():
    x, function = normal(3_000_001).astype(np.float32), nbt.fuse(lambda x: (x * x + 1).sum())
    one, many = (nbt.set_num_threads(count) or function(x) for count in (1, 5))
    assert_same(many, one)
    assert_close(one, np.float32((x * x + 1).sum(dtype=float)), 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_layouts_halves_and_large_angles(dtype):
    def plain(x, y):
        return nbt.sin(x * 1e4) * y + 0.1, (x > y) ^ (y > 0)

    x, fused = nbt.Tensor(normal(300, 300), dtype), nbt.fuse(plain)
    for pair in ((x, x.T), (x[::-2], nbt.broadcast_to(x[0], (150, 300))), (x[:0], x[0])):
        for ours, theirs in zip(fused(*pair), plain(*pair), strict=True):
            assert_same(ours, theirs)


@pytest.mark.parametrize("at_end", [False, True])
def test_kernels_stay_within_their_input(at_end):
    x, y = normal(17, 3), normal(259, 3, seed=1)
    assert_same(density(guarded(x, at_end), guarded(y.T, at_end).T), density(x, y.copy("F")))


def test_a_long_chain_is_split_into_kernels():
    def plain(x):
        for _ in range(400):
            x = x * 0.5 + 1
        return x

    x = tracked(normal(5))
    assert_same(nbt.fuse(plain)(x), plain(x))


def test_a_trace_is_replayed_and_reads_what_it_captures_afresh():
    calls, held, scale = [], {"w": tracked([1.0, 2.0])}, 2.0

    @nbt.fuse
    def function(x):
        calls.append(x.shape)
        return {"y": (x @ nbt.stack([held["w"]] * 2) * held["w"] * scale).sum(), "size": x.size}

    x, first = nbt.ones(2), held["w"]
    assert function(x)["y"] == 20
    with nbt.no_grad():
        first *= 2
    assert function(x)["y"].gradient(first)[0].tolist() == [16, 32]
    held["w"] = tracked([0.0, 1.0])
    assert (function(x), len(calls)) == ({"y": 4, "size": 2}, 1)
    scale = 3.0
    assert (function(x)["y"], len(calls)) == (6, 2)


@runs_eagerly
def test_arrays_and_draws_are_fresh_at_each_call():
    array, generator, x = np.zeros(3), nbt.random.default_rng(0), nbt.ones(3)
    for source in (
        lambda: generator.normal(size=3),
        lambda: np.random.default_rng().normal(),
        lambda: random.random(),
        lambda: nbt.nn.functional.dropout(nbt.ones((500, 3)), 0.5).cumsum(0).sum(0),
        lambda: np.add(array, 1, out=array)[0],
    ):
        function = nbt.fuse(lambda x, source=source: x * source() + 1)
        assert len({tuple(function(x).tolist()) for _ in range(3)}) == 3


def test_a_module_follows_its_mode_and_learns_its_moments():
    class Model(nbt.nn.Sequential):
        @nbt.fuse
        def forward(self, x):
            return nbt.tanh(super().forward(x)) * 2

    model, x = Model(nbt.nn.Linear(3, 40), nbt.nn.Dropout()).eval(), nbt.ones((2, 3))
    assert model(x).all() and model(x).all() and not model.train()(x).all()
    model.append(nbt.nn.BatchNorm1d(40))
    model(x), model(x).sum().backward()
    assert model[2].num_batches_tracked == 2 and model[0].weight.grad is not None


@runs_eagerly
def test_indices_and_masks_are_looked_at_every_time():
    function = nbt.fuse(lambda x, index: (x[index] * 2)[x[index] > 0] + 1)
    x = nbt.Tensor([1.0, -1.0])
    assert [function(x, nbt.Tensor(index)).tolist() for index in ([0, 0], [0, 1])] == [[3, 3], [3]]
    with pytest.raises(IndexError):
        function(x, nbt.Tensor([0, 9]))


def test_writes_happen_in_order():
    def plain(x, total):
        before, view = x * 2, (y := x + 1)[1:]
        before += 1
        x += 10
        view *= before[1:]
        y[0] = x[0]
        total += y.sum()
        return before, y, view

    fused = nbt.fuse(plain)
    states = [[nbt.Tensor([1.0, 2.0]), nbt.zeros(())] for _ in range(2)]
    for _ in range(2):
        for ours, theirs in zip(
            [*fused(*states[0]), *states[0]], [*plain(*states[1]), *states[1]], strict=True
        ):
            assert_same(ours, theirs)


def test_results_are_fresh_and_keep_their_sharing():
    function = nbt.fuse(lambda x: ((y := x * 2 + 1), y[:1], nbt.zeros(2), x))
    for _ in range(2):
        y, view, zeros, same = function(x := nbt.ones(2))
        view += 1
        assert (y.tolist(), zeros.tolist(), same is x, type(y)) == ([4, 3], [0, 0], True, nbt.Tensor)
        zeros += 1


def test_no_grad_and_transforms_within_and_around():
    @nbt.fuse
    def function(x):
        with nbt.no_grad():
            fixed = x * x + 1
        return (fixed * x * 2).sum()

    x = tracked([1.0, 2.0])
    assert (
        nbt.grad(function)(x.detach()).tolist()
        == nbt.fuse(nbt.grad(function))(x.detach()).tolist()
        == [4, 10]
    )
    assert nbt.autograd.checkpoint(lambda x: function(x) ** 2)(x).gradient(x)[0].tolist() == [192, 480]
    with nbt.no_grad():
        assert not function(x).requires_grad


@pytest.mark.parametrize("read", [bool, float, int, nbt.Tensor.item, nbt.Tensor.tolist])
@pytest.mark.parametrize("make", [lambda x: x, lambda x: x.sum() * 2])
def test_reading_a_value_says_what_to_do(read, make):
    with pytest.raises(RuntimeError, match=r"nbt\.where"):
        nbt.fuse(lambda x: read(make(x)), strict=True)(nbt.ones(()))
    function = nbt.fuse(lambda x: read(make(x)))
    with pytest.warns(nbt.PerformanceWarning, match=r"nbt\.where") as caught:
        assert [function(x) for x in nbt.arange(3.0)] == [read(make(x)) for x in nbt.arange(3.0)]
    assert [(w.filename, w.lineno) for w in caught] == [
        (__file__, function.__wrapped__.__code__.co_firstlineno)
    ]


@runs_eagerly
def test_a_tensor_that_escapes_into_a_list_has_values():
    kept = []
    function = nbt.fuse(lambda x: kept.append(x * 2 + 1))
    function(nbt.ones(1)), function(nbt.zeros(1))
    assert [x.item() for x in kept] == [3, 1]


def test_traces_are_few_and_hold_no_tensor(monkeypatch):
    monkeypatch.setattr(fuse, "MAX_TRACES", 4)
    function = nbt.fuse(lambda x: x * x + 1)
    function(nbt.ones((19, 3)))
    before = native.loaded()
    gc.disable()
    try:
        for size in range(20, 30):
            references = [
                weakref.ref(x := nbt.ones((size, 3))),
                weakref.ref(function(x)),
                weakref.ref(function(x)),
            ]
            del x
            assert [reference() is None for reference in references] == [True] * 3
    finally:
        gc.enable()
    assert (len(function._replays), native.loaded()) == (4, before)


def test_a_new_process_and_a_new_size_compile_nothing(tmp_path):
    code = """
        x = nbt.ones(({}, 3), requires_grad=True)
        nbt.fuse(lambda x: nbt.exp(x[:, None] - x).sum((1, 2)))(x).gradient(x, gradient=x.detach()[:, 0])
        print("numba" in sys.modules, "nbtensor._runtime.direct.compiler" in sys.modules)
    """
    assert [run_python(code.format(size), NBTENSOR_CACHE_DIR=tmp_path) for size in (200, 317)] == [
        "False True",
        "False False",
    ]


def test_threads_and_pickles():
    x, y = nbt.Tensor(normal(20, 3)), nbt.Tensor(normal(30, 3))
    assert pickle.loads(pickle.dumps(density)) is density
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for k, found in enumerate(pool.map(lambda k: density(x[k % 4 :], y), range(24))):
            assert_same(found, density(x, y)[k % 4 :])


def test_an_explanation_from_the_first_release_loads():
    explanation = pickle.loads(
        b"\x80\x02cnbtensor._fusion.explanation\nExplanation\n]cnbtensor._fusion.explanation\nStep\n"
        b"X\x03\x00\x00\x00exp\x85K\x02\x85N\x87\x81a\x85\x81."
    )
    assert repr(explanation) == "exp to (2,)"
    assert explanation == nbt.explain(nbt.exp, nbt.ones(2))._replace(reasons=())


def test_setting_an_attribute_freezes_no_other():
    class Scaled(nbt.nn.Module):
        scale = 2.0

        def forward(self, x):
            self.last_shape = x.shape
            return x * self.factor()

        def factor(self):
            return self.scale if self.training else settings["scale"]

    model, x, settings = Scaled(), nbt.ones(2), {"scale": 5.0}
    fused = nbt.fuse(model)
    assert [fused(x)[0].item() for _ in range(3)] == [2, 2, 2]
    Scaled.scale = 3.0
    assert fused(x)[0] == 3
    model.eval()
    assert fused(x)[0] == 5
    settings["scale"] = 7.0
    assert fused(x)[0] == 7


def test_a_flag_that_the_function_sets_is_seen_by_the_next_call():
    state = {"first": True}

    @nbt.fuse
    def once(x):
        first, state["first"] = state["first"], False
        return x * first

    assert [once(nbt.ones(2))[0].item() for _ in range(3)] == [1, 0, 0]


@runs_eagerly
def test_a_generator_that_is_made_inside_draws_afresh():
    make = np.random.default_rng
    noisy, x = nbt.fuse(lambda x: x + make().normal()), nbt.zeros(2)
    assert noisy(x)[0] != noisy(x)[0]


def test_a_gradient_that_is_read_inside_is_read_afresh():
    doubled, w = nbt.fuse(lambda w: w * 0 if w.grad is None else w.grad * 2), nbt.ones(2, requires_grad=True)
    assert doubled(w)[0] == 0
    w.sum().backward()
    assert doubled(w)[0] == 2
