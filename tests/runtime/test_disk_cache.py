import importlib.metadata
import os
import sys
import sysconfig
from types import SimpleNamespace

import llvmlite
import numpy as np
import pytest

from nbtensor._base.diagnostics import PerformanceWarning
from nbtensor._cli.main import main
from nbtensor._runtime import disk_cache
from nbtensor._runtime.cuda import nvidia
from tests.checks import output_of, run_python, start_python

ADD = "print((nbt.asarray(np.ones(50_000)) + 1).numpy().sum(), 'nbtensor._runtime.direct' in sys.modules)"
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
    racers = [start_python(ADD) for _ in range(8)]
    assert all(output_of(racer).startswith("100000.0") for racer in racers)
    assert run_python(ADD) == "100000.0 False"
    kernel = max(folder.iterdir(), key=os.path.getsize)
    kernel.write_bytes(kernel.read_bytes()[:100])
    assert run_python(ADD) == "100000.0 True"
    assert run_python(ADD) == "100000.0 False"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_file_is_a_miss(folder, damage):
    disk_cache.store(KEY, b"code")
    assert disk_cache.load(KEY) == b"code"
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert disk_cache.load(KEY) is None


def test_storing_a_kernel_that_another_process_is_reading_gives_no_warning(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_warned", False)
    disk_cache.store(KEY, b"code")
    with open(folder / f"{KEY}.kernel", "rb"):
        disk_cache.store(KEY, b"code")
    assert [path.name for path in folder.iterdir()] == [f"{KEY}.kernel"]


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


def block_the_directory(folder, monkeypatch):
    folder.write_text("a file in the way")


def remove_platformdirs(folder, monkeypatch):
    monkeypatch.delenv("NBTENSOR_CACHE_DIR")
    monkeypatch.setitem(sys.modules, "platformdirs", None)


def ignore_permissions(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_is_trusted", lambda status: False)


@pytest.mark.parametrize(
    ("break_cache", "cause"),
    [
        (block_the_directory, "exists"),
        (remove_platformdirs, "platformdirs"),
        (ignore_permissions, "other users"),
    ],
)
def test_an_unusable_cache_warns_once(folder, monkeypatch, break_cache, cause):
    monkeypatch.setattr(disk_cache, "_warned", False, raising=False)
    break_cache(folder, monkeypatch)
    with pytest.warns(PerformanceWarning, match=f"{cause}.*NBTENSOR_CACHE_DIR") as caught:
        for key in (KEY, "other"):
            disk_cache.store(key, b"code")
            assert disk_cache.load(key) is None
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (disk_cache, "object", SimpleNamespace(__basicsize__=2 * object.__basicsize__)),
        (sys.implementation, "cache_tag", "cpython-399"),
        (sysconfig, "get_config_var", lambda name: ".cpython-399t-x86_64-linux-gnu.so"),
        (np, "__version__", "9.0.0"),
        (llvmlite, "__version__", "9.0.0"),
    ],
    ids=["object header", "bytecode", "free threading", "numpy", "llvmlite"],
)
def test_another_installation_has_other_keys(monkeypatch, owner, name, value):
    before = disk_cache.key_for("kernel")
    monkeypatch.setattr(disk_cache, "_environment", disk_cache._environment.__wrapped__)
    assert disk_cache.key_for("kernel") == before
    monkeypatch.setattr(owner, name, value, raising=False)
    assert disk_cache.key_for("kernel") != before


def test_another_cuda_toolkit_has_other_keys(tmp_path, monkeypatch):
    def version_with(nvvm):
        for name, version in {"numba_cuda": "0.30", "cuda_bindings": "13.0", "nvidia_nvvm": nvvm}.items():
            (package := tmp_path / nvvm / f"{name}-{version}.dist-info").mkdir(parents=True)
            (package / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path / nvvm)
        assert importlib.metadata.version("nvidia-nvvm") == nvvm
        return nvidia._compiler_version.__wrapped__()

    assert "13.0.88" in version_with("13.0.88") and "13.1.80" in version_with("13.1.80")


@pytest.mark.skipif(os.name != "posix", reason="needs the Unix user database")
def test_a_user_with_no_home_loses_only_time(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "NBTENSOR_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    nobody = (
        "import pwd; pwd.getpwuid = {}.__getitem__; from nbtensor._cli.main import main; main(['info']); "
    )
    report = run_python(nobody + ADD)
    assert "Cache     none" in report and report.endswith("100000.0 True")


def test_the_least_recently_used_files_make_room(folder, monkeypatch):
    monkeypatch.setenv("NBTENSOR_CACHE_MB", "1")
    monkeypatch.setattr(disk_cache, "_bytes_until_trim", 0)
    keys = [letter * 40 for letter in "abcd"]
    for age, key in enumerate(keys[:3]):
        disk_cache.store(key, bytes(300_000))
        os.utime(folder / f"{key}.kernel", (age, age))
    for name in ("kernel-dead.partial", "notes.kernel"):
        (folder / name).touch()
        os.utime(folder / name, (0, 0))
    disk_cache.load(keys[0])
    disk_cache.store(keys[3], bytes(300_000))
    assert sorted(path.name[:3] for path in folder.iterdir()) == ["aaa", "ccc", "ddd", "not"]


@pytest.mark.skipif(os.name != "posix", reason="needs Unix permissions")
def test_a_warmed_cache_serves_every_user_when_it_is_read_only(folder):
    warming = """
        from nbtensor._cli import installation, main
        installation.COMMON = {"add": lambda x: x + 1}
        main.main(["warm", "--dtype", "float64"])
    """
    assert f"{folder}: " in run_python(warming)
    assert all(path.stat().st_mode & 0o066 == 0o044 for path in (folder, *folder.iterdir()))
    # Permissions do not stop root, so writes are refused as on a read-only mount.
    read_only = """
import os, tempfile
def refuse(*_, **__):
    raise OSError(30, "Read-only file system")
os.utime = tempfile.mkstemp = refuse
"""
    assert start_python(read_only + ADD).communicate() == ("100000.0 False\n", "")
    output, errors = start_python(read_only + ADD.replace("+ 1", "* 2")).communicate()
    assert output == "100000.0 True\n" and errors.count("PerformanceWarning") == 1 and "Read-only" in errors


def test_warm_runs_every_common_op(capsys):
    main(["warm", "--dtype", "float32"])
    assert "kernels" in capsys.readouterr().out


def test_info_describes_the_installation(folder, capsys):
    main(["info"])
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert list(rows) == ["nbtensor", "Python", "Packages", "CPU", "Threads", "Cache", "GPU"]
    assert rows["Cache"] == f"{folder}: 0 kernels, 0.0 of 500 MB"
