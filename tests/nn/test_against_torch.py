"""Values and gradients compared with PyTorch's, if it is installed."""

import functools
import itertools

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, optim
from tests.checks import assert_close

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def assert_agree(ours, theirs, *arrays, parameters=((), ()), ulps=1e3):
    """Assert that both functions give the same value, and the same gradient for every float argument."""
    left = [nbt.Tensor(a, requires_grad=a.dtype.kind == "f") for a in arrays]
    right = [torch.tensor(a, requires_grad=a.dtype.kind == "f") for a in arrays]
    got, expected = ours(*left), theirs(*right)
    assert_close(got, expected.detach().numpy(), ulps)
    seed = normal(*got.shape, seed=7).astype(got.dtype)
    gradients = got.gradient(*(x for x in (*left, *parameters[0]) if x.requires_grad), gradient=seed)
    wanted = torch.autograd.grad(
        expected, [x for x in (*right, *parameters[1]) if x.requires_grad], torch.tensor(seed)
    )
    for grad, reference in zip(gradients, wanted, strict=True):
        assert_close(grad, reference.numpy(), ulps)


def called(module, name, last, *first, **options):
    return getattr(module.functional, name)(*first, *last, **options)


def layer(name, *arguments, inputs, **options):
    return pytest.param(name, arguments, options, inputs, id=name)


IMAGES, SEQUENCES, ROWS = [normal(3, 4, 9, 11)], [normal(3, 4, 21)], [normal(5, 6) * 3]
LABELS, PROBABILITIES = np.array([0, 5, -100, 2, 2]), np.random.default_rng(0).random((2, 5, 6))
LAYERS = [
    layer("Linear", 21, 5, inputs=SEQUENCES),
    layer("Linear", 6, 2, False, inputs=[normal(6)]),
    layer("Embedding", 7, 3, -5, inputs=[np.array([[2, 6], [6, 0]])]),
    layer("Conv1d", 4, 6, 4, padding="same", dilation=3, inputs=SEQUENCES),
    layer("Conv1d", 4, 2, 3, 2, 2, padding_mode="circular", inputs=[normal(4, 9)]),
    layer("Conv2d", 4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2, inputs=IMAGES),
    *(
        layer("Conv2d", 4, 4, 3, padding=2, groups=4, padding_mode=mode, inputs=IMAGES)
        for mode in ("reflect", "replicate")
    ),
    layer("ConvTranspose1d", 4, 6, 4, 3, 2, 1, inputs=[normal(4, 9)]),
    layer("ConvTranspose2d", 4, 6, (3, 2), (2, 3), (1, 0), (1, 2), 2, inputs=IMAGES),
    layer("Upsample", (5, 20), None, "bicubic", True, inputs=IMAGES),
    layer("MaxPool1d", 3, 2, 1, 2, inputs=SEQUENCES),
    layer("MaxPool2d", 2, ceil_mode=True, inputs=[IMAGES[0].round()]),
    layer("AvgPool1d", 4, 3, 2, True, inputs=SEQUENCES),
    layer("AvgPool2d", 3, 2, 1, True, False, inputs=IMAGES),
    layer("AdaptiveAvgPool1d", 30, inputs=SEQUENCES),
    *(layer("AdaptiveAvgPool2d", size, inputs=IMAGES) for size in (1, (4, 3))),
    layer("LayerNorm", (9, 11), inputs=IMAGES),
    layer("LayerNorm", 6, 0.1, False, inputs=ROWS),
    layer("RMSNorm", 21, inputs=SEQUENCES),
    layer("GroupNorm", 2, 4, inputs=IMAGES),
    layer("GroupNorm", 2, 6, bias=False, inputs=ROWS),
    layer("GroupNorm", 1, 4, 0.1, False, inputs=SEQUENCES),
    layer("BatchNorm1d", 6, momentum=None, inputs=ROWS),
    layer("BatchNorm1d", 4, affine=False, track_running_stats=False, inputs=SEQUENCES),
    layer("BatchNorm2d", 4, inputs=IMAGES),
    *(
        layer(name, inputs=ROWS)
        for name in ("ReLU", "LeakyReLU", "ELU", "SiLU", "GELU", "Sigmoid", "Tanh", "Softplus")
    ),
    layer("GELU", "tanh", inputs=ROWS),
    *(layer(name, 1, inputs=IMAGES) for name in ("Softmax", "LogSoftmax", "Flatten", "Identity", "Dropout")),
    layer("CrossEntropyLoss", inputs=[*ROWS, LABELS]),
    layer("CrossEntropyLoss", label_smoothing=0.2, inputs=[*ROWS, PROBABILITIES[0]]),
    layer("NLLLoss", reduction="sum", inputs=[*ROWS, LABELS]),
    layer("MSELoss", inputs=list(PROBABILITIES)),
    layer("KLDivLoss", reduction="batchmean", inputs=[*ROWS, PROBABILITIES[0]]),
    layer("KLDivLoss", reduction="none", log_target=True, inputs=list(-PROBABILITIES)),
    layer("BCELoss", inputs=list(PROBABILITIES)),
    layer("BCEWithLogitsLoss", inputs=[*ROWS, PROBABILITIES[0]]),
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("name", "arguments", "options", "inputs"), LAYERS)
def test_layers(name, arguments, options, inputs, dtype, path):
    ours = getattr(nn, name)(*arguments, **options).to(dtype)
    theirs = getattr(torch.nn, name)(*arguments, **options).to(getattr(torch, dtype))
    for k, x in enumerate(theirs.parameters()):
        x.data += torch.tensor(normal(*x.shape, seed=k + 1) / 4)
    ours.load_state_dict(theirs.state_dict())
    inputs = [a.astype(dtype) if a.dtype.kind == "f" else a for a in inputs]
    for mode in (True, True, False):
        modules = ours.train(mode), theirs.train(mode)
        assert_agree(
            *modules, *inputs, parameters=[list(module.parameters()) for module in modules], ulps=256
        )
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for key, value in theirs.state_dict().items():
        assert_close(ours.state_dict()[key], value.numpy())


def test_every_layer_is_compared():
    layers = {name for name in nn.__all__ if isinstance(getattr(nn, name), type)}
    elsewhere = {"GRU", "GRUCell", "LSTM", "LSTMCell", "MultiheadAttention"}  # which give several results
    assert layers - {case.id for case in LAYERS} - elsewhere == {
        "Module",
        "ModuleList",
        "Parameter",
        "ParametricAttention",
        "Sequential",
    }


@pytest.mark.parametrize(
    ("name", "sizes"), [("Linear", (300, 200)), ("Conv2d", (30, 200, 3)), ("Embedding", (300, 200))]
)
def test_default_initialization(name, sizes):
    nn.manual_seed(0), torch.manual_seed(0)
    pairs = zip(
        getattr(nn, name)(*sizes).parameters(), getattr(torch.nn, name)(*sizes).parameters(), strict=True
    )
    for ours, theirs in pairs:
        spreads = [np.quantile(x.detach().numpy(), [0.02, 0.98]) for x in (ours, theirs)]
        np.testing.assert_allclose(*spreads, 0.1 if ours.ndim == 1 else 0.02)


@pytest.mark.parametrize("seed", range(40))
def test_convolutions_and_pools_of_any_geometry(seed, path):
    random = np.random.default_rng(seed)
    kernel, stride, dilation = (tuple(random.integers(1, top, 2).tolist()) for top in (6, 5, 4))
    groups, channels, filters = random.integers(1, (4, 9, 20)).tolist()
    sizes = [(k - 1) * d + 1 + int(random.integers(40)) for k, d in zip(kernel, dilation, strict=True)]
    x, weight = normal(2, groups * channels, *sizes), normal(groups * filters, channels, *kernel, seed=1)
    padding, half = tuple(random.integers(0, 7, 2).tolist()), tuple(k // 2 for k in kernel)
    for name, arrays, options in [
        ("conv2d", (x, weight, normal(len(weight))), (stride, padding, dilation, groups)),
        ("max_pool2d", (x.round(),), (kernel, stride, half, dilation, bool(seed & 1))),
        ("avg_pool2d", (x,), (kernel, stride, half, bool(seed & 1), bool(seed & 2))),
    ]:
        calls = (functools.partial(called, module, name, options) for module in (nn, torch.nn))
        assert_agree(*calls, *arrays, ulps=1e4)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_weighted_losses(reduction):
    labels, weights = np.random.default_rng(0).integers(0, 4, (3, 9, 11)), np.array([0.5, 1, 0, 3])

    def calls(name, **options):
        for module, convert in ((nn, nbt.Tensor), (torch.nn, torch.tensor)):
            own = {key: convert(a) if isinstance(a, np.ndarray) else a for key, a in options.items()}
            yield functools.partial(called, module, name, (), reduction=reduction, **own)

    for smoothing in (0.0, 0.3):
        assert_agree(
            *calls("cross_entropy", weight=weights, ignore_index=1, label_smoothing=smoothing),
            *IMAGES,
            labels,
        )
        assert_agree(
            *calls("cross_entropy", weight=weights, label_smoothing=smoothing), *IMAGES, abs(IMAGES[0])
        )
    assert_agree(*calls("cross_entropy"), normal(4), np.array(2))
    assert_agree(*calls("nll_loss", weight=weights), *IMAGES, labels)
    assert_agree(*calls("binary_cross_entropy", weight=PROBABILITIES[0, 0]), *PROBABILITIES)
    assert_agree(
        *calls(
            "binary_cross_entropy_with_logits", weight=PROBABILITIES[0], pos_weight=PROBABILITIES[1, 0] * 4
        ),
        *ROWS,
        PROBABILITIES[0],
    )


@pytest.mark.parametrize("kind", ["none", "causal", "bools", "floats", "grouped"])
def test_attention(kind):
    seen = normal(5, 7, seed=3) > 0
    seen[2] = False
    mask = {"bools": [seen], "floats": [np.where(seen, normal(5, 7), -np.inf)]}.get(kind, [])
    options, heads = (
        {"is_causal": kind == "causal", "enable_gqa": kind == "grouped"},
        2 if kind == "grouped" else 4,
    )
    calls = (lambda *a, m=m: m.functional.scaled_dot_product_attention(*a, **options) for m in (nn, torch.nn))
    assert_agree(
        *calls, normal(2, 4, 5, 8), normal(2, heads, 7, 8, seed=1), normal(2, heads, 7, 3, seed=2), *mask
    )


SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.5, 0.6), "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"maximize": True}),
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_optimizers_with_groups_and_clipping(name, options, dtype):
    def trained(convert, library, utils):
        x, y = (convert(normal(*shape).astype(dtype), requires_grad=True) for shape in ((30, 20), (7,)))
        optimizer = getattr(library, name)([{"params": [x]}, {"params": [y], "lr": 0.2}], lr=0.05, **options)
        for step in range(12):
            optimizer.zero_grad()
            ((x.sin() * step).sum() + ((y * y).sum() if step % 3 else 0)).backward()
            utils.clip_grad_norm_([x, y], 40.0, 2 + step % 2), utils.clip_grad_value_([x, y], 3.0)
            optimizer.step()
        return x, y

    pairs = zip(
        trained(nbt.Tensor, optim, nn.utils), trained(torch.tensor, torch.optim, torch.nn.utils), strict=True
    )
    for ours, theirs in pairs:
        assert_close(ours, theirs.detach().numpy(), 256)


@pytest.mark.parametrize(
    "make",
    [
        lambda m, o: [m.StepLR(o, 3, 0.5)],
        lambda m, o: [m.CosineAnnealingLR(o, 8, 0.01)],
        lambda m, o: [m.LinearLR(o, 0.1, 0.9, 4), m.StepLR(o, 2)],
        lambda m, o: [m.LambdaLR(o, [lambda k: 1 / (k + 2), lambda k: k])],
        lambda m, o: [
            m.SequentialLR(o, [m.LinearLR(o, 0.1, total_iters=4), m.CosineAnnealingLR(o, 20)], [4])
        ],
    ],
)
def test_schedules(make):
    def rates(library, zeros):
        optimizer = library.SGD([{"params": [zeros(1)]}, {"params": [zeros(1)], "lr": 0.3}], lr=2.0)
        schedules = make(library.lr_scheduler, optimizer)
        while True:
            yield [group["lr"] for group in optimizer.param_groups]
            optimizer.step(), [schedule.step() for schedule in schedules]

    ours, theirs = (
        list(itertools.islice(rates(*pair), 20)) for pair in ((optim, nbt.zeros), (torch.optim, torch.zeros))
    )
    np.testing.assert_allclose(ours, theirs, 1e-12)
