import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._cli.main import main
from nbtensor._runtime import versions
from tests.checks import ROOT, run_python


@pytest.fixture
def pretend(monkeypatch):
    def install(package, version):
        monkeypatch.setitem(sys.modules, package.replace("-", "_"), SimpleNamespace(__version__=version))
        versions.require.cache_clear()

    yield install
    versions.require.cache_clear()


def test_the_build_files_have_the_same_bounds():
    text = "".join((ROOT / name).read_text() for name in ("pyproject.toml", "Makefile"))
    found = re.findall(r'"(llvmlite|numba|numba-cuda)(?:\[\w+\])?([<>=~][^"]*)"', text)
    assert {name + bounds for name, bounds in found} == set(map(versions.requirement, versions.BOUNDS))


@pytest.mark.parametrize(
    ("version", "suits"),
    [("0.30.0", True), ("0.30.12+g1a", True), ("0.29.9", False), ("0.31.0rc1", False), ("0.300", False)],
)
def test_releases_compare_as_numbers(pretend, monkeypatch, version, suits):
    monkeypatch.setitem(versions.BOUNDS, "numba-cuda", ("0.30", "0.31"))
    pretend("numba-cuda", version)
    assert (versions.mismatch("numba-cuda") is None) == suits


def test_another_llvmlite_is_refused_at_the_first_kernel():
    code = """
        print("nbtensor._runtime.versions" in sys.modules)
        import llvmlite
        llvmlite.__version__ = "9.1.0"
        print((nbt.ones(2) + 1).tolist())
        try:
            nbt.exp(nbt.ones(50_000))
        except RuntimeError as error:
            print(error)
    """
    at_import, small, message = run_python(code).splitlines()
    assert (at_import, small) == ("False", "[2.0, 2.0]")
    assert f"found llvmlite 9.1.0, but this release needs {versions.requirement('llvmlite')}." in message
    assert f'pip install "{versions.requirement("llvmlite")}" "{versions.requirement("numba")}"' in message


def test_another_numba_stops_only_what_uses_it(pretend, capsys):
    pretend("numba", "9.1.0")
    assert nbt.exp(np.zeros(50_000)).sum().item() == 50_000
    with pytest.raises(RuntimeError, match=r"found numba 9\.1\.0"):
        nbt.ones(2)._numba_type_  # noqa: B018
    main(["info"])
    assert "Problem   found numba 9.1.0" in capsys.readouterr().out
