"""The tinygrad dialect, against cases that are worked out here."""

import numpy as np
import pytest

from nbtensor.compat.tinygrad import Tensor, dtypes


def test_python_numbers_are_32_bit_and_only_floats_are_tracked():
    made = [
        Tensor([1.5]),
        Tensor([1]),
        Tensor(np.ones(1)),
        Tensor([1]) / 2,
        Tensor([1.5], requires_grad=False),
    ]
    assert [x.dtype.name for x in made] == ["float32", "int32", "float64", "float32", "float32"]
    assert [x.requires_grad for x in made] == [True, False, True, True, False]


def test_gradients_need_no_requires_grad_and_can_be_nested():
    x = Tensor([[1.0, 2]])
    (slope,) = (x**3 @ Tensor.ones(2, 1)).sum().gradient(x)
    assert (slope.tolist(), slope.sum().gradient(x)[0].tolist()) == ([[3, 12]], [[6, 12]])


def test_a_seed_of_one_element_fits_a_scalar():
    x = Tensor([1.0, 2])
    assert x.sum().gradient(x, gradient=Tensor([4.0]))[0].tolist() == [4, 4]


def test_errors_have_tinygrads_types():
    x, whole = Tensor([1.0, 2]), Tensor([1, 2])
    with pytest.raises(AssertionError, match="gradient="):
        (x * 2).backward()
    for output, target in [(x.sum(), Tensor.randn(2)), (whole.float().sum(), whole)]:
        with pytest.raises(RuntimeError):
            output.gradient(target)


def test_grad_is_one_object_across_devices_casts_and_views():
    x = Tensor([2.0])
    wide = x.expand(3, -1)
    wide.to("CPU:1").cast(dtypes.half).square().sum().backward()
    first = x.grad
    (5 - x).mean().backward()
    assert x.grad is first and (first.tolist(), first.device, first.dtype) == ([11], "CPU", dtypes.float)
    assert wide.grad.tolist() == [[4]] * 3


def test_a_training_loop_converges():
    Tensor.manual_seed(0)
    inputs, w = Tensor.randn(20, 2, requires_grad=False), Tensor.zeros(2)
    targets = (inputs @ Tensor([1.0, -2])).detach()
    for _ in range(100):
        w.grad = None
        (inputs @ w - targets).square().mean().backward()
        w.assign(w - 0.3 * w.grad)
    np.testing.assert_allclose(w.numpy(), [1, -2], atol=1e-4)


@pytest.mark.parametrize(
    ("index", "in_numpy"),
    [
        (lambda x, i: x[1, :, i], lambda x, i: x[1][:, i]),
        (lambda x, i: x[:, i, :, 0], lambda x, i: x[..., 0][:, i]),
        (lambda x, i: x[0, ..., i], lambda x, i: x[0][..., i]),
        (lambda x, i: x[1, None, i], lambda x, i: x[1][None, i]),
        (lambda x, i: x[1, ::-1, [0, 1]], lambda x, i: x[1][::-1, i]),
        (lambda x, i: x[:, i, ..., i, :], lambda x, i: x[:, i, i]),
        (lambda x, i: x[:, i, 0, i], lambda x, i: x[:, :, 0][:, i, i]),
        (lambda x, i: x[:, i, :, i], lambda x, i: x[:, i, :, i]),
        (lambda x, i: x[x > 7], lambda x, i: x[x > 7]),
    ],
)
def test_integer_indices_apply_before_tensor_indices(index, in_numpy):
    values = np.arange(120.0).reshape(2, 3, 4, 5)
    x, expected = Tensor(values), in_numpy(values, [0, 1])
    picked = index(x, Tensor([0, 1]))
    np.testing.assert_array_equal(picked.numpy(), expected, strict=True)
    np.testing.assert_array_equal(picked.sum().gradient(x)[0].numpy(), np.isin(values, expected))


def test_reading_a_prediction_before_the_loss_does_not_warn():
    w = Tensor([1.0, 2.0])
    prediction = w * 2
    assert prediction.numpy().tolist() == [2, 4]
    (prediction - 1).sum().backward()
    assert w.grad.tolist() == [2, 2]
