"""Complex numbers: the convention for gradients, and what the sample table does not reach."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._kernels.cpu import tuning
from nbtensor._ops.float_parts import from_parts
from tests.checks import assert_close, assert_gradients, assert_same, tracked
from tests.control.plain import PLAIN
from tests.fusion.replays import assert_alike, replayed
from tests.samples.row import Make

Z = np.array([1 + 2j, -3 + 0.5j])


def squared_norm(z):
    return (abs(z) ** 2).sum()


def test_a_gradient_is_the_direction_of_steepest_ascent_however_it_is_taken():
    z = tracked(Z)
    seen = []
    z.register_hook(seen.append)
    squared_norm(z).backward()
    around = squared_norm(nbt.fuse(nbt.conj)(z)).gradient(z)
    for found in (z.grad, *seen, *around, nbt.fuse(nbt.grad(squared_norm))(z.detach())):
        assert_close(found, 2 * Z)


def test_seeds_hooks_and_custom_rules_follow_the_same_convention():
    weights, factor = np.array([2 - 1j, 1j]), 3 + 4j
    expected, z = weights * np.conj(factor), tracked(Z)
    assert_close((z * factor).gradient(z, gradient=weights)[0], expected)
    assert_close(nbt.vjp(lambda z: z * factor, z.detach())[1](weights)[0], expected)

    scaled = nbt.custom_vjp(lambda z: (z * factor, z.real))
    scaled.defvjp(lambda z: (scaled(z), None), lambda _, g: (g[0] * np.conj(factor) + g[1],))
    assert_close(nbt.vjp(scaled, z.detach())[1]((weights, np.ones(2)))[0], expected + 1)

    z.register_hook(lambda g: g * 1j)
    assert_close(squared_norm(z).gradient(z)[0], 2j * Z)


def test_a_complex_loss_is_refused():
    with pytest.raises(RuntimeError, match="the output is complex"):
        tracked(Z).sum().backward()
    with pytest.raises(RuntimeError, match="must be a real float"):
        nbt.grad(nbt.sum)(Z)


@pytest.mark.parametrize("sizes", [(1, 3), (3, 1)], ids=["forward", "reverse"])
def test_a_jacobian_may_have_complex_inputs_or_outputs_but_not_both(sizes):
    matrix = Make("complex128", (-1, 1))(*sizes[::-1])
    x = nbt.ones(sizes[0])
    assert_close(nbt.jacobian(lambda x: matrix @ x)(x), matrix)
    assert_close(nbt.jacobian(lambda z: (matrix @ z).real)(x + 0j), matrix.conj())
    with pytest.raises(TypeError, match="two derivatives"):
        nbt.jacobian(lambda z: matrix @ z)(x + 0j)


def test_gradcheck_finds_a_missing_conjugate():
    assert nbt.autograd.gradcheck(lambda z, x: nbt.exp(z * x) * z.conj(), Z, 0.5, order=2)
    rotated = nbt.custom_vjp(lambda z: z * 1j)
    rotated.defvjp(lambda z: (z * 1j, None), lambda _, g: (g * 1j,))
    with pytest.raises(AssertionError, match="gradcheck"):
        nbt.autograd.gradcheck(rotated, Z)


def test_the_gradients_of_abs_angle_and_sign_are_zero_at_zero():
    for function in (nbt.abs, nbt.angle, lambda z: nbt.sign(z).real):
        assert_same(nbt.grad(lambda z, f=function: f(z).sum())(nbt.zeros(2, complex)), np.zeros(2, complex))


def with_writes_to_parts(x, y):
    z = nbt.exp(x + 1j * y).copy()
    early = z.imag[::-1]
    z.real[1:] = y[:2] * x[0]
    z.imag[[0, 2, 0]] = x * x
    z[1] *= 2j
    z.real[...] += early
    return nbt.concat([(z * z).real, early])


def test_writes_to_the_parts_are_differentiated_and_fuse():
    arrays = [np.array([0.1, 0.5, -0.3]), np.array([1.0, -2.0, 0.7])]
    assert_gradients(with_writes_to_parts, arrays, order=2)
    eager = nbt.value_and_grad(lambda x, y: (with_writes_to_parts(x, y) ** 2).sum(), (0, 1))
    tensors = [*map(nbt.Tensor, arrays)]
    assert_alike(nbt.fuse(eager, strict=True)(*tensors), eager(*tensors))


@pytest.mark.parametrize("shape", [(2,), (6, 16)], ids=["scalar code", "kernels"])
def test_a_scan_carries_complex_numbers(shape):
    def loss(control, wave, potential):
        def step(wave, time):
            wave = wave * nbt.exp(1j * time * (potential + abs(wave) ** 2))
            wave = nbt.fft.ifft(nbt.fft.fft(wave) * potential) if wave.ndim > 1 else wave / (1 + 0.1j)
            return wave, wave[0]

        last, firsts = control.scan(step, wave, nbt.linspace(0.1, 0.3, 4))
        return (last * last).real.sum() + firsts.imag.sum()

    make = Make("complex128", (-1, 1))
    tensors = nbt.Tensor(make(*shape)), nbt.Tensor(make(*shape).real)
    ours, eager = (nbt.value_and_grad(lambda *xs, c=c: loss(c, *xs), (0, 1)) for c in (nbt, PLAIN))
    assert_alike(nbt.fuse(ours, strict=True)(*tensors), eager(*tensors), 1024)


def test_complex_arithmetic_is_one_kernel():
    def loss(z, x):
        w = nbt.exp(1j * x) * z
        return (w.real**2 + abs(w / z.conj())).sum(), w.mean()

    tensors = nbt.Tensor(Make("complex64", (1, 2))(1000)), nbt.linspace(0, 9, 1000, dtype="float32")
    fused = nbt.fuse(loss)
    assert_alike(fused(*tensors), loss(*tensors))
    assert repr(nbt.explain(fused, *tensors)).count("over (1000,)") == 1


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("name", "abs sign sqrt exp log sin cos tanh asin acos acosh atanh".split())  # noqa: SIM905
def test_kernels_are_accurate_on_branch_cuts_and_at_the_ends_of_the_range(name, dtype):
    limits = np.finfo(dtype)
    sizes = np.array([0, limits.tiny / 8, 1e-20, 0.3, 0.999, 1, 2, 30, 1e7, 1e19, limits.max], limits.dtype)
    z = np.empty((2 * len(sizes),) * 2, dtype)
    z.imag = np.concatenate([sizes, -sizes])
    z.real = z.imag.T.copy()
    found = nbt.fuse(getattr(nbt, name), strict=True)(nbt.Tensor(z)).numpy()
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(z.astype(np.clongdouble)).astype(found.dtype)
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(np.isfinite(found), finite)
        np.testing.assert_allclose(found[finite] / 2, expected[finite] / 2, 8 * limits.eps, limits.tiny)


def test_log1p_keeps_a_small_real_part(path):
    np.testing.assert_allclose(nbt.log1p(nbt.full(9, 1e-20 + 1e-30j)).numpy().real, 1e-20, rtol=1e-15)


@pytest.mark.parametrize("is_fused", [False, True])
def test_an_optimizer_treats_the_parts_as_two_parameters(is_fused):
    z, pairs = tracked(Z), tracked(np.stack([Z.real, Z.imag]))
    optimizer = nbt.optim.Adam([z, pairs], lr=0.1)

    def step():
        optimizer.zero_grad()
        sum(squared_norm(w * w - 1j) for w in (z, pairs[0] + 1j * pairs[1])).backward()
        optimizer.step()

    step = nbt.fuse(step, strict=True) if is_fused else step
    for _ in range(4):
        step()
    assert abs(z.numpy() - Z).min() > 0.3
    assert_close(z, np.array([1, 1j]) @ pairs.numpy())


def test_a_saved_complex_tensor_stays_tracked(tmp_path):
    nbt.save(tmp_path / "z.safetensors", {"z": tracked(Z), "w": nbt.Tensor(Z)})
    loaded = nbt.load(tmp_path / "z.safetensors")
    assert [x.requires_grad for x in loaded.values()] == [True, False]
    assert_same(loaded["z"], Z)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
def test_ffts_of_every_radix_and_axis_match_numpy_and_keep_their_input(name, dtype, parallel):
    for shape in [(9, 2), (13, 4), (16, 30), (9, 14, 10), (35, 64), (11, 22)]:
        x = Make(dtype, (-1, 1))(*shape)
        x = x.real if name == "rfftn" else x
        for axes in [(0,), (-1,), (1, 0), tuple(range(x.ndim))]:
            given = nbt.Tensor(x)
            found = getattr(nbt.fft, name)(given, axes=axes, norm="ortho")
            assert_close(found, getattr(np.fft, name)(x, axes=axes, norm="ortho"), 8)
            assert_same(given, x)


def test_the_gradient_of_a_large_fft_replays():
    x = nbt.Tensor(Make("float64", (-1, 1))(2 * tuning.recorded_fft // 48, 48))
    eager = nbt.grad(lambda x: abs(nbt.fft.irfft(nbt.fft.rfft(x) ** 2)).sum())
    fused = nbt.fuse(eager)
    fused(x)
    assert_alike(replayed(fused, x), eager(x))


def test_strides_need_not_be_whole_elements(path):
    z = np.arange(81 * 141, dtype=np.float32).reshape(81, 141)[:, 1:].view(np.complex64)
    assert_same(nbt.asarray(z).T.copy(), z.T)
    assert_same(nbt.asarray(z) + z[::-1], z + z[::-1])


def test_grad_takes_a_python_complex_number():
    assert nbt.grad(lambda z: abs(z) ** 2)(3 + 4j) == pytest.approx(6 + 8j)


def test_gradient_clipping_uses_the_norm_of_both_parts():
    w = tracked([3j, 4])
    squared_norm(w).backward()
    assert nbt.nn.utils.clip_grad_norm_([w], 1.0).item() == pytest.approx(10)
    np.testing.assert_allclose(w.grad.numpy(), [0.6j, 0.8], 1e-6)


def test_nan_to_num_treats_each_part_separately():
    assert nbt.nan_to_num([complex(np.nan, np.inf)], posinf=np.inf).item() == complex(0, np.inf)


def test_a_fused_function_writes_to_a_strided_argument_once():
    def change(z):
        z.imag[...] += 1
        z *= 2
        z[...] = z[::-1]
        return z * 1

    fused = nbt.fuse(change, strict=True)
    for _ in range(2):
        ours, theirs = (np.arange(6.0) + 0j for _ in range(2))
        assert_same(fused(nbt.asarray(ours)[::2]), change(theirs[::2]))
        np.testing.assert_array_equal(ours, theirs)


def test_a_real_tensor_gets_a_real_gradient_through_joined_parts():
    x = nbt.Tensor([1.0, 2.0])
    assert_same(nbt.grad(lambda x: squared_norm(from_parts(x, x * x)))(x).round(9), np.array([6.0, 36.0]))
