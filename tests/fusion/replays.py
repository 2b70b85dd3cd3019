"""Checks that a fused function replays, and gives what the eager one does."""

import warnings

import numpy as np

import nbtensor as nbt
from tests.samples.row import DOUBLE, Make

# The shape of the result depends on the values, or the result is a Python value. These run eagerly.
DEPEND_ON_VALUES = {"allclose", "nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values"}
# Masks, labels or lengths decide these shapes. Passed as NumPy arrays they are guarded, so calls replay.
DECIDED_BY_INTEGERS = ("bincount", "getitem", "one_hot", "segment_", "setitem")


def decides_shape(row, place, array):
    is_late = place > 0 or row.name in ("bincount", "one_hot")
    return row.name.startswith(DECIDED_BY_INTEGERS) and is_late and array.dtype.kind in "biu"


def replayed(function, *arguments, **options):
    """Call the fused `function`, assert that the call is a cache hit, and return its result."""
    found = []
    explanation = nbt.explain(lambda: found.append(function(*arguments, **options)))
    assert not explanation.reasons and explanation.graph, explanation
    return found[0]


def assert_alike(ours, theirs, ulps=64):
    """Compare tensors, alone or in tuples, lists and dicts."""
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(theirs, tuple | list):
        for a, b in zip(ours, theirs, strict=True):
            assert_alike(a, b, ulps)
    elif not isinstance(theirs, nbt.Tensor):
        np.testing.assert_equal(ours, theirs)
    else:
        assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)
        assert ours.requires_grad == theirs.requires_grad
        a, b = (x.detach().to("cpu").numpy() for x in (ours, theirs))
        if theirs.dtype.kind not in "fVc":
            return np.testing.assert_array_equal(a, b)
        a, b, tolerance = a.astype(complex), b.astype(complex), ulps * float(nbt.finfo(theirs.dtype).eps)
        np.testing.assert_allclose(a, b, tolerance, tolerance * np.abs(b[np.isfinite(b)]).max(initial=1))


def assert_row_replays(row, dtype, device):
    """Check a row's fused values, and in double precision its gradients, from inside and outside `fuse`."""
    first, second = Make(dtype, row.domain), Make(dtype, row.domain)
    second.random = np.random.default_rng(2)
    for pair in zip(row.calls(first), row.calls(second), strict=True):
        differentiates, function = bool(row.order) and dtype in DOUBLE, row.function
        function = nbt.nn.functional.dropout if row.name == "dropout" else function

        def forward(arguments, options, function=function):
            return function(*arguments, **options)

        def within(arguments, options):
            return _gradients(forward, arguments, options)

        def given(call, tracked=differentiates):
            nbt.nn.manual_seed(0)

            def tensor(k, a):
                if not isinstance(a, np.ndarray) or decides_shape(row, k, a):
                    return a
                return nbt.Tensor(a, device=device, requires_grad=tracked and a.dtype.kind in "fc")

            return [tensor(k, a) for k, a in enumerate(call.arguments)], call.options

        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore" if row.name in DEPEND_ON_VALUES else "error", nbt.PerformanceWarning
            )
            for plain in (forward, within) if differentiates else (forward,):
                fused = nbt.fuse(plain)
                for call in pair:
                    assert_alike(fused(*given(call)), plain(*given(call)))
                    if plain is forward and differentiates:
                        assert_alike(_gradients(fused, *given(call)), within(*given(call)))
                if row.name not in DEPEND_ON_VALUES:
                    replayed(fused, *given(call))


def _gradients(function, arguments, options):
    """The cotangents depend on the results, but do not magnify their rounding, as a sine would."""
    results = function(arguments, options)
    floats = [x for x in (results if isinstance(results, tuple) else [results]) if x.requires_grad]
    leaves = [x for x in arguments if isinstance(x, nbt.Tensor) and x.requires_grad]
    return sum((x * x + x).sum().real for x in floats).gradient(*leaves)


def assert_trains_alike(make_optimizer, device):
    """Train a model with buffers and dropout, with clipping and a schedule, all in one fused step."""
    nn, found = nbt.nn, []
    for is_fused in (True, False):
        nn.manual_seed(0)
        layers = (
            nn.Linear(5, 8),
            nn.BatchNorm1d(8),
            nn.ReLU(),
            nn.Dropout(0.25),
            nn.LayerNorm(8),
            nn.Linear(8, 3),
        )
        model = nn.Sequential(*layers).to(device, nbt.float64)
        optimizer = make_optimizer(model.parameters())
        schedule, random = nbt.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), np.random.default_rng(0)

        def step(x, labels, model=model, optimizer=optimizer, schedule=schedule):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), labels)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
            return loss.detach()

        function, losses = nbt.fuse(step, strict=True) if is_fused else step, []
        for k in range(6):
            batch = [
                nbt.Tensor(a, device=device) for a in (random.normal(size=(7, 5)), random.integers(3, size=7))
            ]
            losses.append(replayed(function, *batch) if is_fused and k > 1 else function(*batch))
        gradients = [x.grad for x in model.parameters()]
        found.append(
            [losses, gradients, dict(model.state_dict()), optimizer.state_dict(), schedule.state_dict()]
        )
    assert_alike(*found, ulps=1e6)
