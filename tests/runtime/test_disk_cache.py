import os

import pytest

from nbtensor._runtime import disk_cache
from tests.checks import output_of, run_python, start_python

ADD = "print((nbt.asarray(np.ones(50_000)) + 1).numpy().sum(), 'numba' in sys.modules)"
KEY = "k" * 40


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NBTENSOR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_importing_and_small_ops_need_no_compiler():
    code = """
        x = nbt.Tensor([1.0, 2.0], requires_grad=True)
        nbt.exp(x * x)[[0]].sum().backward()
        print({"numba", "llvmlite"} & set(sys.modules))
    """
    assert run_python(code) == "set()"


def test_racing_processes_fill_a_cache_that_later_ones_use_and_repair(folder):
    racers = [start_python(ADD) for _ in range(3)]
    assert all(output_of(racer).startswith("100000.0") for racer in racers)
    assert run_python(ADD) == "100000.0 False"
    smallest = min(folder.iterdir(), key=os.path.getsize)
    smallest.write_bytes(smallest.read_bytes()[:100])
    assert run_python(ADD) == "100000.0 True"
    assert run_python(ADD) == "100000.0 False"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_file_is_a_miss(folder, damage):
    disk_cache.store(KEY, b"code")
    assert disk_cache.load(KEY) == b"code"
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert disk_cache.load(KEY) is None


def test_a_file_under_another_name_is_a_miss(folder):
    disk_cache.store(KEY, b"code")
    (folder / f"{KEY}.kernel").rename(folder / "other.kernel")
    assert disk_cache.load("other") is None


@pytest.mark.skipif(os.name != "posix", reason="needs Unix permissions")
def test_the_cache_is_private_and_files_that_others_can_write_are_not_run(folder):
    disk_cache.store(KEY, b"code")
    assert folder.stat().st_mode & 0o077 == 0
    (folder / f"{KEY}.kernel").chmod(0o666)
    assert disk_cache.load(KEY) is None


def test_an_unusable_directory_costs_only_the_cache(folder):
    folder.write_text("a file in the way")
    disk_cache.store(KEY, b"code")
    assert disk_cache.load(KEY) is None
