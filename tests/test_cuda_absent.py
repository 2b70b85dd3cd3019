"""What holds for CUDA on a machine with no GPU and none of its packages. `tests/cuda` has the rest."""

import sys
from types import SimpleNamespace

import pytest

import nbtensor as nbt
from nbtensor._cli.main import main
from nbtensor._runtime import versions
from nbtensor._runtime.cuda import discovery, driver, nvidia
from tests.checks import run_python


@pytest.fixture(autouse=True)
def _no_driver(monkeypatch):
    def missing(name):
        raise OSError("no such library")

    monkeypatch.delenv("NUMBA_ENABLE_CUDASIM", raising=False)
    monkeypatch.setattr(discovery, "opened", {})
    monkeypatch.setattr(driver, "function", missing)
    monkeypatch.setattr(nvidia, "PACKAGES", ("no_such_package",))


@pytest.mark.parametrize("use", [lambda: nbt.zeros(0, device="cuda"), lambda: nbt.asarray(1.0).to("cuda:1")])
def test_asking_for_a_gpu_says_what_to_install(use):
    assert not nbt.cuda.is_available()
    with pytest.raises(RuntimeError, match=r"NVIDIA GPU with its driver.*pip install 'nbtensor\[cuda13\]'"):
        use()


def test_a_gpu_without_its_packages_says_what_to_install(monkeypatch):
    monkeypatch.setattr(driver, "function", lambda name: lambda *arguments: 0)
    with pytest.raises(RuntimeError, match=r"needs no_such_package: run `pip install 'nbtensor\[cuda13\]'`"):
        nbt.ones(2, device="cuda")


def not_found(*_):
    raise RuntimeError("no libnvvm.so here")


@pytest.fixture
def searches(monkeypatch):
    """Fake a GPU and all its packages except libNVVM, and return the two modules that search for that."""
    quick, full = SimpleNamespace(load_nvidia_dynamic_lib=not_found), SimpleNamespace(libnvvm=not_found)
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", quick)
    monkeypatch.setitem(sys.modules, "nbtensor._runtime.cuda.compiler", full)
    monkeypatch.setattr(driver, "function", lambda name: lambda *arguments: 0)
    monkeypatch.setattr(driver, "result_of", lambda name: 1)
    monkeypatch.setattr(nvidia, "PACKAGES", ())
    return quick, full


def test_a_gpu_without_libnvvm_is_not_available(searches):
    assert not nbt.cuda.is_available()
    with pytest.raises(RuntimeError, match=r"needs libNVVM.*no libnvvm.so here.*pip install.*CUDA_HOME"):
        nbt.ones(2, device="cuda")


def test_either_search_may_find_libnvvm(searches):
    quick, full = searches
    full.libnvvm = lambda: "toolkit/libnvvm.so"
    assert (nbt.cuda.is_available(), nvidia.libnvvm()) == (True, "toolkit/libnvvm.so")
    quick.load_nvidia_dynamic_lib = lambda name: SimpleNamespace(abs_path="wheel/libnvvm.so")
    assert (nbt.cuda.is_available(), nvidia.libnvvm()) == (True, "wheel/libnvvm.so")


def test_a_gpu_with_an_unknown_release_of_numba_cuda_is_not_available(searches, monkeypatch):
    searches[0].load_nvidia_dynamic_lib = lambda name: SimpleNamespace(abs_path="wheel/libnvvm.so")
    monkeypatch.setitem(sys.modules, "numba_cuda", SimpleNamespace(__version__="9.0.1"))
    monkeypatch.setattr(versions, "require", versions.require.__wrapped__)
    assert not nbt.cuda.is_available()
    with pytest.raises(RuntimeError, match=r"found numba-cuda 9\.0\.1.*pip install"):
        nbt.ones(2, device="cuda")


def test_the_demo_reports_a_missing_gpu_with_no_traceback(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["demo", "--device", "cuda"])
    assert capsys.readouterr().err.startswith("nbtensor: device 'cuda' needs an NVIDIA GPU")


def test_the_simulator_needs_neither_cupy_nor_numba_cuda():
    code = """
        sys.modules["cupy"] = sys.modules["numba_cuda"] = None
        x = nbt.Tensor([1.0, 2.0], device="cuda", requires_grad=True)
        (x * x).sum().backward()
        print(x.grad)
    """
    assert run_python(code, NUMBA_ENABLE_CUDASIM=1) == "Tensor([2., 4.], device='cuda')"
