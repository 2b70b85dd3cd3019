"""`tools/gpu_check.sh`, and `pytest -m gpu`, on a machine that lacks the optional packages."""

import os
import subprocess
import sys
import time

import pytest

from tests.checks import ROOT
from tools import gpu_stages, journal

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")


@pytest.fixture
def bare(tmp_path):
    """Return a function that runs a command on the simulator, with the optional packages hidden."""
    absent = ["dask", "distributed", "gguf", "platformdirs"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path), "NUMBA_ENABLE_CUDASIM": "1"}
    # Those packages may bring plugins, which pytest would then fail to import.
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    environment["PYTEST_PLUGINS"] = "xdist.plugin,pytest_benchmark.plugin"
    environment.pop("NBTENSOR_CACHE_DIR", None)

    def run(*command, cwd=ROOT, **changes):
        return subprocess.run(command, cwd=cwd, env=environment | changes, capture_output=True, text=True)

    return run


def test_the_stages_partition_the_gpu_tests_and_all_can_be_collected(bare):
    def collected(*arguments):
        done = bare(sys.executable, "-m", "pytest", "--collect-only", "-q", "-n0", *arguments)
        assert done.returncode == 0, done.stdout
        return [line for line in done.stdout.splitlines() if "::" in line]

    staged = [test for arguments in gpu_stages.STAGES.values() for test in collected(*arguments)]
    tests = [test for test in staged if not test.startswith("benchmarks/")]
    assert len(tests) < len(staged)
    assert sorted(tests) == sorted(collected("-m", "gpu"))
    files = {str(path.relative_to(ROOT)) for path in ROOT.glob("tests/cuda/**/test_*.py")}
    assert {test.partition("::")[0] for test in tests} == files


def test_the_gpu_mark_is_used_only_in_the_cuda_folder():
    marked = [path for path in ROOT.glob("tests/**/*.py") if "mark" + ".gpu" in path.read_text("utf-8")]
    assert {path.relative_to(ROOT).parts[1] for path in marked} == {"cuda"}


def test_a_stage_runs_from_any_directory(bare, tmp_path):
    done = bare(ROOT / "tools/gpu_check.sh", "libraries", "-n0", "-k", "streams_are_put", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    for text in (f"{ROOT}/build/kernels", "One kernel compiled", "\n1 passed\n", "not on a GPU"):
        assert text in done.stdout


def test_with_no_gpu_it_fails_and_does_not_skip(bare):
    done = bare(ROOT / "tools/gpu_check.sh", "table", NUMBA_ENABLE_CUDASIM="0", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, "No GPU can be used" in done.stderr) == (1, True)


def test_a_toolkit_is_found_from_nvcc(bare, tmp_path):
    for name in ("cuda/nvvm/lib64/libnvvm.so.4", "cuda/bin/nvcc", "bin/python"):
        (path := tmp_path / name).parent.mkdir(parents=True)
        path.write_text('#!/bin/sh\necho "$CUDA_HOME"')
        path.chmod(0o755)
    (tmp_path / "bin/nvcc").symlink_to(tmp_path / "cuda/bin/nvcc")
    changes = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "CUDA_HOME": "/nowhere", "CUDA_PATH": ""}
    done = bare(ROOT / "tools/gpu_check.sh", "table", PYTHON="python", **changes)
    assert done.stdout.strip() == str(tmp_path.resolve() / "cuda")


STUCK = """
import pathlib, signal, pytest

def test_good(): pass
def test_skipped(): pytest.skip("no card")
@pytest.mark.parametrize("k", range(2))
def test_bad(k): raise RuntimeError("illegal address")
def test_stuck():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    pathlib.Path(__file__).with_name("stuck").touch()
    signal.pause()
def test_never(): pass
"""


def test_a_stage_that_hangs_is_killed_and_still_reports(tmp_path, monkeypatch, capfd):
    wait = subprocess.Popen.wait

    def expire_once_stuck(process, timeout=None):
        """Time runs out when the test hangs, however slow the machine is."""
        while not (tmp_path / "stuck").exists() and process.poll() is None:
            time.sleep(0.05)
        return wait(process, timeout and 0)

    (tmp_path / "test_stage.py").write_text(STUCK)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(subprocess.Popen, "wait", expire_once_stuck)
    assert gpu_stages.run_tests([], deadline=0) == gpu_stages.TIMED_OUT
    assert capfd.readouterr().out.splitlines()[-8:] == [
        "1 skipped: Skipped: no card",
        "    test_stage.py::test_skipped",
        "2 failed: RuntimeError: illegal address",
        "    test_stage.py::test_bad[0]",
        "    test_stage.py::test_bad[1]",
        "1 unfinished:",
        "    test_stage.py::test_stuck",
        "2 failed, 1 not started, 1 passed, 1 skipped, 1 unfinished",
    ]


def test_a_line_that_a_kill_cut_short_is_left_out(tmp_path):
    (tmp_path / "journal").write_text('["passed", ["a"], ""]\n["fai')
    assert journal.summary(tmp_path / "journal") == "1 passed"
