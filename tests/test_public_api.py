"""The two promises: what is pinned keeps working, and a file of each format version keeps opening."""

import hashlib

import pytest
import safetensors

import nbtensor as nbt
from nbtensor.io import _native
from tests.checks import ROOT
from tools import pins

# The SHA-256 of the file that is kept for each format version, so that none is written again.
KEPT_FILES = {1: "d862a9371c39d103b908c90b90cc512158cc7269b444a307e7f9f0ce05a3f108"}


def test_every_pinned_name_call_and_command_line_is_still_accepted():
    assert pins.broken() == []


def test_everything_public_is_pinned():
    assert set(pins.current()) - set(pins.pinned()) == set(), "run `make docs`"


@pytest.mark.parametrize("version", sorted({*KEPT_FILES, *range(1, _native.VERSION + 1)}))
def test_each_format_version_has_a_kept_file_that_opens(version):
    """`tests/io/test_save.py` checks the values."""
    path = ROOT / f"tests/io/version_{version}.safetensors"
    assert hashlib.sha256(path.read_bytes()).hexdigest() == KEPT_FILES[version]
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata()["nbtensor.version"] == str(version)
    assert len(nbt.load(path)) == len(nbt.load(path, mmap=True)) > 0
