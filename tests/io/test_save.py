"""Our own files."""

import os
import sys

import numpy as np
import pytest
import safetensors.numpy

import nbtensor as nbt
from nbtensor import quant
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
