"""Saving and loading the native format."""

import os
import sys
import tracemalloc
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

import nbtensor as nbt
from nbtensor import quant
from nbtensor._base.diagnostics import FormatWarning
from nbtensor.compat.mxnet import nd
from nbtensor.io import _atomic
from tests.checks import ROOT, assert_same, start_python
from tests.io.samples import RAMP, described, everything


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    "make", [everything, lambda: nbt.ones(2), list, lambda: {"__metadata__": nbt.ones(1)}]
)
def test_what_is_saved_comes_back(tmp_path, make, mmap):
    nbt.save(tmp_path / "any.suffix", make())
    assert described(nbt.load(str(tmp_path / "any.suffix"), mmap=mmap)) == described(make())
    assert os.listdir(tmp_path) == ["any.suffix"]


def test_a_file_of_version_1_opens():
    assert described(nbt.load(ROOT / "tests/io/version_1.safetensors")) == described(everything())


def test_the_safetensors_package_opens_it(tmp_path):
    nbt.save(tmp_path / "f", {"layer": {"w": RAMP.T, "q": quant.quantize(RAMP, "q4_0")}, "step": np.int64(3)})
    with safetensors.safe_open(tmp_path / "f", "np") as file:
        assert set(file.keys()) == {"layer.w", "layer.q.codes", "layer.q.scale"}
        assert file.metadata()["nbtensor.version"] == "1"
        np.testing.assert_array_equal(file.get_tensor("layer.w"), RAMP.T, strict=True)
    assert nbt.load(tmp_path / "f")["step"] == 3


def test_mapped_tensors_are_read_only_and_outlive_a_new_save(tmp_path):
    nbt.save(tmp_path / "f", [nbt.ones(3, "int8"), nbt.ones(3)])
    mapped, own = nbt.load(tmp_path / "f", mmap=True)[1], nbt.load(tmp_path / "f", device="cpu:1")[1]
    own += 1
    with pytest.raises(ValueError, match="read-only"):
        mapped += 1
    nbt.save(tmp_path / "f", mapped * 3)
    assert (mapped.tolist(), own.device, nbt.load(tmp_path / "f").tolist()) == ([1] * 3, "cpu:1", [3] * 3)


def test_a_newer_version_says_to_upgrade(tmp_path):
    nbt.save(tmp_path / "f", RAMP)
    (tmp_path / "f").write_bytes((tmp_path / "f").read_bytes().replace(b'version":"1"', b'version":"2"'))
    with pytest.raises(ValueError, match=r"version '2'.*upgrade"):
        nbt.load(tmp_path / "f")


def test_a_changed_value_is_noticed_and_can_be_read_anyway(tmp_path):
    nbt.save(tmp_path / "f", {"w": nbt.zeros(4, "int8")})
    (tmp_path / "f").write_bytes((tmp_path / "f").read_bytes()[:-1] + b"\7")
    with pytest.raises(ValueError, match="'w' fails its checksum"):
        nbt.load(tmp_path / "f")
    assert nbt.load(tmp_path / "f", verify=False)["w"].tolist() == [0, 0, 0, 7]


@pytest.mark.parametrize(
    ("value", "message"),
    [({"a": [{1, 2}]}, "'a.0' is a set"), ({(1, 2): 3}, "keys must be"), ({"s": np.array(["x"])}, "'s'")],
)
def test_what_cannot_be_saved_leaves_the_old_file(tmp_path, value, message):
    nbt.save(tmp_path / "f", RAMP)
    with pytest.raises(TypeError, match=message):
        nbt.save(tmp_path / "f", value)
    assert_same(nbt.load(tmp_path / "f"), RAMP)
    assert os.listdir(tmp_path) == ["f"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs limits on files, and signals")
@pytest.mark.parametrize("action", ["SIG_IGN", "SIG_DFL"], ids=["full", "killed"])
def test_a_full_disk_or_a_kill_leaves_the_old_file_whole(tmp_path, action):
    nbt.save(tmp_path / "f", RAMP)
    child = start_python(f"""
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.{action})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        nbt.save({str(tmp_path / "f")!r}, np.ones(100_000))
    """)
    errors = child.communicate()[1]
    assert_same(nbt.load(tmp_path / "f"), RAMP)
    if action == "SIG_IGN":
        assert "File too large" in errors and os.listdir(tmp_path) == ["f"]
    else:
        assert child.returncode < 0


@pytest.mark.parametrize(("renames", "expected"), [(1, "old"), (2, "new")])
def test_an_interrupt_while_windows_moves_a_mapped_file_aside_leaves_a_file(
    tmp_path, monkeypatch, renames, expected
):
    rename, done = Path.rename, []

    def denied(*_):
        raise PermissionError

    def interrupted(source, target):
        if target.exists():  # as on Windows
            raise FileExistsError
        done.append(rename(source, target))
        if len(done) == renames:
            raise KeyboardInterrupt
        return done[-1]

    nbt.save(tmp_path / "f", "old")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_atomic, "sys", SimpleNamespace(platform="win32"))
        patch.setattr(os, "replace", denied)
        patch.setattr(Path, "rename", interrupted)
        nbt.save(tmp_path / "f", "new")
    assert nbt.load(tmp_path / "f") == expected


@pytest.mark.skipif(sys.platform == "win32", reason="needs Unix permissions, and the right to make links")
def test_a_link_is_followed_and_permissions_are_kept(tmp_path):
    nbt.save(tmp_path / "f", 1)
    (tmp_path / "f").chmod(0o640)
    (tmp_path / "link").symlink_to("f")
    nbt.save(tmp_path / "link", 2)
    assert (nbt.load(tmp_path / "f"), (tmp_path / "f").stat().st_mode & 0o777) == (2, 0o640)
    with pytest.raises(ValueError, match="not a regular file"):
        nbt.save(tmp_path, 1)
    with pytest.raises(FileNotFoundError, match=r"missing.f'"):
        nbt.save(tmp_path / "missing" / "f", 1)


def test_what_another_program_adds_is_not_lost(tmp_path):
    nbt.save(tmp_path / "f", {"a": RAMP, np.int64(3): 4})
    with safetensors.safe_open(tmp_path / "f", "np") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file({"a": RAMP, "b": RAMP}, tmp_path / "f", metadata)
    assert list(nbt.load(tmp_path / "f", verify=False)) == ["a", 3, "b"]
    safetensors.numpy.save_file({"b": RAMP}, tmp_path / "f", {"nbtensor.note": "theirs"})
    assert list(nbt.load(tmp_path / "f")) == ["b"]


def before_each_checksum(monkeypatch, action):
    """Do what another thread could do at those moments."""
    crc32 = zlib.crc32

    def interrupted(*arguments):
        action()
        return crc32(*arguments)

    monkeypatch.setattr(zlib, "crc32", interrupted)


def test_a_file_opens_though_its_tensors_were_written_during_the_save(tmp_path, monkeypatch):
    weight, quantized = np.zeros(600_000, np.float32), quant.quantize(RAMP, "int8")

    def write():
        for array in (weight, quantized.codes.numpy(), quantized.scale.numpy()):
            array += 1

    before_each_checksum(monkeypatch, write)
    nbt.save(tmp_path / "f", [nbt.asarray(weight), quantized])
    monkeypatch.undo()
    found = nbt.load(tmp_path / "f")
    assert 0 < found[0].numpy().min() <= found[0].numpy().max() <= weight[0] and found[1].shape == RAMP.shape


def test_a_parameter_that_gets_other_data_during_the_save(tmp_path, monkeypatch):
    weight = nbt.nn.Parameter(RAMP)
    before_each_checksum(monkeypatch, lambda: setattr(weight, "data", np.ones(3)))
    nbt.save(tmp_path / "f", weight)
    assert_same(nbt.load(tmp_path / "f"), RAMP)


def test_a_dict_that_grows_during_the_save(tmp_path):
    class Growing(dict):
        def __iter__(self):
            state["late"] = 2
            return super().__iter__()

        def items(self):
            return [(key, self[key]) for key in self]

        def keys(self):
            return list(self)

    state = {"inner": Growing(a=0), "step": 1}
    nbt.save(tmp_path / "f", state)
    assert "late" in state and nbt.load(tmp_path / "f") == {"inner": {"a": 0}, "step": 1}


@pytest.mark.parametrize("shape", [(1500, 1500), (1_200_000, 2)])
@pytest.mark.parametrize(
    "save", [nbt.save, lambda path, x: nd.save(path, [nd.from_tensor(x[0])])], ids=["ours", "mxnet"]
)
def test_a_strided_tensor_is_saved_without_a_whole_copy(tmp_path, save, shape):
    array = np.arange(shape[0] * shape[1], dtype=np.float32).reshape(shape).T
    tracemalloc.start()
    try:
        save(tmp_path / "f", [nbt.asarray(array)])
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 3
    finally:
        tracemalloc.stop()
    assert_same(nbt.load(tmp_path / "f")[0], array)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1,) * 63 + (2,), "float32"),
        ((1,) * 63, "complex64"),
        ((1,) * 64, "complex128"),
        ((0, 2**62), "int8"),
    ],
)
def test_any_shape_that_is_saved_comes_back(tmp_path, shape, dtype, mmap):
    nbt.save(tmp_path / "f", array := np.ones(shape, dtype))
    found = nbt.load(tmp_path / "f", mmap=mmap).numpy()
    assert (found.shape, found.dtype, found.tobytes()) == (shape, dtype, array.tobytes())


def test_64_axes_come_back_from_other_formats(tmp_path):
    array = np.ones((1,) * 64, np.float32)
    np.save(tmp_path / "f.npy", array)
    nd.save(tmp_path / "f.params", nd.from_tensor(nbt.asarray(array)))
    assert nbt.load(tmp_path / "f.npy").shape == nbt.load(tmp_path / "f.params")[0].shape == array.shape


@pytest.mark.parametrize(
    ("name", "writer"),
    [
        ("x.npy", "np.save"),
        ("X.NPZ", "np.savez"),
        ("x.gguf", "save_gguf"),
        ("x.params", "nd.save"),
        ("x.pt", "torch.save"),
    ],
)
def test_the_suffix_of_another_format_warns_and_the_file_opens(tmp_path, name, writer):
    with pytest.warns(FormatWarning, match=f"in safetensors format.*{writer}") as caught:
        nbt.save(tmp_path / name, RAMP)
    assert caught[0].filename == __file__
    assert_same(nbt.load(tmp_path / name), RAMP)


def test_mxnet_format_under_another_suffix_warns(tmp_path):
    with pytest.warns(FormatWarning, match=r"in mxnet format.*nbtensor\.save"):
        nd.save(tmp_path / "x.safetensors", nd.ones(2))
    assert nbt.load(tmp_path / "x.safetensors")[0].tolist() == [1, 1]


def test_a_tied_weight_is_there_under_each_name_for_other_readers(tmp_path):
    weight = nbt.asarray(RAMP)
    nbt.save(tmp_path / "f", {"embed": weight, "head": weight})
    for found in (nbt.load(tmp_path / "f"), safetensors.numpy.load_file(tmp_path / "f")):
        assert {name: x.tolist() for name, x in found.items()} == dict.fromkeys(
            ["embed", "head"], RAMP.tolist()
        )
