"""The two promises: what is pinned keeps working, and a file of each format version keeps opening."""

import hashlib
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors

import nbtensor as nbt
from nbtensor.io import _native
from tests.checks import ROOT, assert_same
from tools import pins

# The SHA-256 of the file that is kept for each format version, so that none is written again.
KEPT_FILES = {1: "d862a9371c39d103b908c90b90cc512158cc7269b444a307e7f9f0ce05a3f108"}


def test_every_pinned_name_call_and_command_line_is_still_accepted():
    assert pins.broken() == []


def test_everything_public_is_pinned():
    assert set(pins.current()) - set(pins.pinned()) == set(), "run `make docs`"


def test_pickles_of_the_first_release_load():
    """The file has a pickle of each kind of object, and one of every public function and class."""
    kept = pickle.loads((ROOT / "tests/io/release_1.pickle").read_bytes())
    found = {name: pickle.loads(data) for name, data in kept.items()}
    x = np.arange(64, dtype=np.float32).reshape(2, 32)
    assert_same(found["tensor"], x)
    assert found["leaf"].grad.tolist() == [2, 4]
    assert found["nearest"].indices.tolist() == [[1], [1]]
    assert found["eigh"].eigenvalues.shape == (2,)
    assert found["model"](x).shape == (2, 2)
    assert found["fused"](nbt.zeros(())).item() == 1
    assert abs(nbt.quant.dequantize(found["quantized"]) - x).max() < 0.3
    assert found["generator"].random().item() == nbt.random.default_rng(1).random().item()
    model, optimizer = found["adam"]
    before = model.bias.detach().copy()
    optimizer.step()
    assert (model.bias < before).all()
    assert {nbt.linalg.eig, nbt.hessian, nbt.nearest, nbt.nn.functional.mse_loss} < set(found["every"])


def test_an_old_pickle_loads_before_nbtensor_is_imported():
    code = "import pickle; print(pickle.loads(b'cnbtensor._fusion.replay\\nfuse\\n.').__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "fuse"


@pytest.mark.parametrize("version", sorted({*KEPT_FILES, *range(1, _native.VERSION + 1)}))
def test_each_format_version_has_a_kept_file_that_opens(version):
    """`tests/io/test_save.py` checks the values."""
    path = ROOT / f"tests/io/version_{version}.safetensors"
    assert hashlib.sha256(path.read_bytes()).hexdigest() == KEPT_FILES[version]
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata()["nbtensor.version"] == str(version)
    assert len(nbt.load(path)) == len(nbt.load(path, mmap=True)) > 0
